package kubeadm

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	kubeletDirectory  = "/var/lib/kubelet"
	kubeletConfigFile = kubeletDirectory + "/config.yaml"
)

// findKubeletEdits compares the node's kubelet configuration with the one that kubeadm would write.
// A field that only kubeadm's version has is not an edit, because it may have been added to the ConfigMap.
func (n Node) findKubeletEdits(ctx context.Context, configuredText []byte) ([]edit, error) {
	currentText, err := host.ReadFile(ctx, n.host(), kubeletConfigFile, maxFileSize)
	if host.Answered(err) {
		return nil, upgrade.Invalidf(ReasonKubeadmFailed, "kubeadm requires the kubelet's configuration: %w", err).
			WithHint("restore the file, or add kubelet-config to skipPhases")
	} else if err != nil {
		return nil, err
	}
	record, err := n.loadKeptEdits(ctx)
	if err != nil {
		return nil, err
	}
	edits, err := diffKubeletConfigs(currentText, configuredText)
	for i, e := range edits {
		edits[i].unkeepableReason = n.explainRejectedGate(e)
	}
	n.resolveEdits(edits, record)
	return edits, err
}

// explainRejectedGate returns the reason why the run's final kubelet would not start with e, if e sets a feature gate.
// Package diagnose checks only the gates that kubeadm writes.
func (o Options) explainRejectedGate(e edit) string {
	gate, ok := strings.CutPrefix(e.setting, "featureGates/")
	if !ok {
		return ""
	}
	flags := skew.Flags{"feature-gates": fmt.Sprint(gate, "=", e.current)}
	for _, f := range o.Policy.CheckFlags(skew.Instance{Component: skew.Kubelet}, flags, o.finalTarget()) {
		if f.Severity == upgrade.Critical {
			return f.Message
		}
	}
	return ""
}

func diffKubeletConfigs(currentText, configuredText []byte) ([]edit, error) {
	var current, configured object
	if err := errors.Join(yaml.Unmarshal(currentText, &current), yaml.Unmarshal(configuredText, &configured)); err != nil {
		return nil, upgrade.BadInput("parse the KubeletConfiguration: %w", err).On(kubeletConfigFile)
	}
	return slices.DeleteFunc(diffSettings(kubelet, flattenFields(current, ""), flattenFields(configured, "")), func(e edit) bool {
		switch current := formatJSON(e.current); {
		case e.setting == "containerRuntimeEndpoint":
			return true // It comes from instance-config.yaml, which the dry run does not read.
		case e.current == nil:
			return e.setting != "staticPodPath" // kubeadm always writes this field.
		default:
			// kubeadm writes these zero values for fields that are not set.
			return current == `"0s"` || strings.HasPrefix(e.setting, "logging/") && (current == "0" || current == `"0"`)
		}
	}), nil
}

// flattenFields names each value that is not an object by its path, such as "evictionHard/memory.available".
// As in a JSON pointer, a slash within a key is written "~1".
func flattenFields(fields object, prefix string) settings {
	all := settings{}
	for name, value := range fields {
		name = prefix + strings.ReplaceAll(name, "/", "~1")
		if nested := asObject(value); nested != nil {
			maps.Copy(all, flattenFields(nested, name+"/"))
		} else {
			all[name] = value
		}
	}
	return all
}

// formatKubeletPatch returns a merge patch with the kept edits, or nil if none is kept.
func formatKubeletPatch(edits []edit) []byte {
	patch := object{}
	for _, e := range edits {
		if e.disposition != editKept {
			continue
		}
		parent, names := patch, strings.Split(e.setting, "/")
		for i, name := range names {
			if name = strings.ReplaceAll(name, "~1", "/"); i == len(names)-1 {
				parent[name] = e.current
			} else {
				if parent[name] == nil {
					parent[name] = object{}
				}
				parent = asObject(parent[name])
			}
		}
	}
	if len(patch) == 0 {
		return nil
	}
	return []byte(formatJSON(patch))
}
