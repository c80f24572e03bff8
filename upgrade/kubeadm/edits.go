package kubeadm

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// An edit is a setting whose value on the node differs from the one that kubeadm would write. It is rejected unless the
// caller keeps or discards it. A kept edit is recorded on the node by name and not by value, so later upgrades copy the
// value that the node has at that time.
type edit struct {
	// component is a static pod, the kubelet or an add-on.
	component, setting string
	// current is the node's value, and configured is kubeadm's. Nil means that the setting is absent.
	current, configured any
	// isInherent marks a value that kubeadm itself took from the node. It is kept without a record.
	isInherent bool
	// unkeepableReason, if set, explains why the value cannot be kept.
	unkeepableReason string
	disposition      disposition
	// isRecorded means that an earlier run kept the edit, and the configured value has not changed since.
	isRecorded bool
}

type disposition int

const (
	editRejected disposition = iota
	editKept
	editDiscarded
)

// name returns COMPONENT:SETTING, the form that [Options.DiscardEdits] takes.
func (e edit) name() string { return e.component + ":" + e.setting }

// diffSettings returns the settings that differ, in order of name.
func diffSettings(component string, current, configured settings) (edits []edit) {
	union := maps.Clone(current)
	maps.Copy(union, configured)
	for _, name := range slices.Sorted(maps.Keys(union)) {
		if !reflect.DeepEqual(current[name], configured[name]) {
			edits = append(edits, edit{component: component, setting: name, current: current[name], configured: configured[name]})
		}
	}
	return edits
}

// resolveEdits sets the disposition of each edit from the options and the node's record.
func (o Options) resolveEdits(edits []edit, record keptEdits) {
	for i, e := range edits {
		edits[i].isRecorded = record[e.name()] == e.configuredDigest()
		switch {
		case slices.Contains(o.DiscardEdits, e.name()):
			edits[i].disposition = editDiscarded
		case e.unkeepableReason == "" && (o.KeepEdits || e.isInherent || edits[i].isRecorded):
			edits[i].disposition = editKept
		}
	}
}

func validateEditName(name string) error {
	component, setting, _ := strings.Cut(name, ":")
	components := []string{apiServer, controllerManager, scheduler, etcd, kubelet, coreDNS, kubeProxy}
	if !slices.Contains(components, component) || setting == "" || strings.ContainsAny(setting, "= \t\r\n") {
		return upgrade.BadInput("Options.DiscardEdits has %q; expected COMPONENT:SETTING without a value, such as "+
			"kube-apiserver:--audit-log-path, where COMPONENT is one of %s", name, strings.Join(components, ", "))
	}
	return nil
}

// describeDifference returns a message with the node's value and kubeadm's.
func (e edit) describeDifference() string {
	switch current, configured := e.formatValue(e.current), e.formatValue(e.configured); {
	case e.configured == nil:
		return "the node has " + current + ", which kubeadm would drop"
	case e.current == nil:
		return "it was removed on the node, and kubeadm would write " + configured
	default:
		return "the node has " + current + ", and kubeadm would write " + configured
	}
}

func (e edit) formatValue(value any) string {
	const maxLength = 160
	switch {
	case e.maySetSecret():
		return "a redacted value"
	case strings.HasPrefix(e.setting, flagPrefix):
		return strings.Trim(fmt.Sprint(value), "[]")
	case strings.HasPrefix(e.setting, volumePrefix):
		volume := asObject(asObject(value)["volume"])
		text := cmp.Or(getString(asObject(volume["hostPath"]), "path"), fmt.Sprintf("%.*s", 2*maxLength, formatJSON(volume)))
		for _, mount := range asList(asObject(value)["mounts"]) {
			text += fmt.Sprint(" at ", asObject(mount)["mountPath"])
			if asObject(mount)["readOnly"] == true {
				text += " (read-only)"
			}
		}
		return text
	}
	return fmt.Sprintf("%.*s", maxLength, formatJSON(value))
}

// maySetSecret reports whether the setting holds environment variables, HTTP headers or a kubeconfig.
func (e edit) maySetSecret() bool {
	prefixes := []string{envPrefix, containerPrefix, specPrefix + "initContainers", "staticPodURLHeader", configMapRole}
	return strings.Contains(formatJSON([]any{e.current, e.configured}), `"httpHeaders"`) ||
		slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(e.setting, prefix) })
}

func formatJSON(value any) string {
	text, _ := json.Marshal(value) // Every value was decoded from JSON.
	return string(text)
}

const editHint = "move each setting into kubeadm's ConfigMaps or patches; or keep them all (KeepEdits, --keep-edits); " +
	"or discard those that you name (DiscardEdits, --discard-edit COMPONENT:SETTING)"

// reportEdits returns a critical finding for each rejected edit, and an informational one for each other edit.
// All have the same remedy, so only the first critical finding in sorted order has the hint.
func reportEdits(edits []edit) (findings upgrade.Findings) {
	for _, e := range edits {
		f := upgrade.Finding{Severity: upgrade.Info, Reason: ReasonLocalEdit, Subject: e.name(), Message: e.describeDifference()}
		switch e.disposition {
		case editDiscarded:
			f.Message += "; it is discarded"
		case editKept:
			f.Message += "; it is kept by this library's upgrades"
		case editRejected:
			f.Severity, f.Class = upgrade.Critical, upgrade.Invalid
			if e.unkeepableReason != "" {
				f.Message += "; it cannot be kept, because " + e.unkeepableReason
			}
		}
		findings = append(findings, f)
	}
	if findings = findings.Sorted(); !findings.Healthy() {
		findings[0].Hint = editHint
	}
	return findings
}

// summarizeEdits returns a suffix for an action summary that lists the kept and the discarded edits.
func summarizeEdits(edits []edit) (summary string) {
	names := map[disposition][]string{}
	for _, e := range edits {
		names[e.disposition] = append(names[e.disposition], e.name())
	}
	const maxLength = 1000 // The summary is saved in the journal.
	if kept := names[editKept]; kept != nil {
		summary += fmt.Sprintf("; keep %.*s", maxLength, strings.Join(kept, ", "))
	}
	if discarded := names[editDiscarded]; discarded != nil {
		summary += fmt.Sprintf("; discard %.*s", maxLength, strings.Join(discarded, ", "))
	}
	return summary
}
