package kubeadm

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// A reversible upgrade keeps all its state in the manifests of emulatingPods. Each has the new image, --emulated-version,
// and annotations with the old image and its version. The state therefore changes atomically with the pod, never
// expires, and is visible in the mirror pods. A revert changes only those settings, so it keeps every other edit.
//
// kubeadm-config keeps the old version until the commit. A node that joins in the meantime runs the old binaries.

// emulatingPods are the static pods whose binaries can emulate an older minor version.
var emulatingPods = []string{apiServer, controllerManager, scheduler}

// The settings that a reversible upgrade adds to a manifest.
const (
	emulationSetting     = flagPrefix + "emulated-version"
	revertImageSetting   = annotationPrefix + podflags.RevertImageAnnotation
	revertVersionSetting = annotationPrefix + podflags.RevertVersionAnnotation
)

var reversibleSettings = []string{emulationSetting, revertImageSetting, revertVersionSetting}

// isUncommitted reports whether m is the manifest of a reversible upgrade.
func isUncommitted(m manifests.Manifest) bool { return !podflags.ParseRevertVersion(m.Pod()).IsZero() }

// parseImageVersion returns the version in the image tag of component, or zero.
func parseImageVersion(m manifests.Manifest, component string) skew.Version {
	version, _ := skew.ParseKubernetes(skew.ImageTag(getImage(m, component)))
	return version
}

// previousSeries returns the minor version before To, which a reversible upgrade emulates.
func (o Options) previousSeries() skew.Version {
	series := o.To.Series()
	series.Minor--
	return series
}

// makeReversible reduces plan, which has passed the checks of an ordinary upgrade, to the binaries of emulatingPods.
func (n Node) makeReversible(ctx context.Context, plan *nodePlan, in renderInputs, targets renderedTargets) error {
	if server := targets.current[apiServer]; !isUncommitted(server) && parseImageVersion(server, apiServer).Minor == n.To.Minor {
		return upgrade.Invalidf(skew.ReasonNotReversible,
			"the node already runs %s, and only an upgrade to the next minor version is reversible", n.To.Series()).
			WithHint("upgrade without Reversible (--reversible)")
	}
	servers, err := n.observeAPIServers(ctx, in.node)
	if err != nil {
		return err
	}
	emulated := n.previousSeries()
	if err := cmp.Or(n.Policy.CheckRevert(servers, emulated).Err(), checkRecordedVersion(in.cluster, emulated)); err != nil {
		return err
	}
	plan.Emulated, plan.Changes, plan.Images = emulated, map[string]manifestChange{}, nil
	plan.Etcd, plan.CertificatesDir = etcdPlan{Etcd: plan.Etcd.Etcd}, ""
	delete(plan.files, etcd+".yaml")
	for _, pod := range emulatingPods {
		current := targets.current[pod]
		target, err := addEmulation(pod, current, targets.target[pod], emulated)
		if err != nil {
			return err
		}
		if plan.files[pod+".yaml"] = target.Bytes(); !target.Equivalent(current) {
			plan.Changes[pod] = manifestChange{From: current.SHA256(), To: target.SHA256()}
			revertImage := target.Pod().Annotations[podflags.RevertImageAnnotation]
			plan.Images = slices.Concat(plan.Images, current.Images(), target.Images(), []string{revertImage})
		}
	}
	plan.Images, plan.Finished = slices.Compact(slices.Sorted(slices.Values(plan.Images))), !plan.changesPods()
	return nil
}

// checkReversibleFlags rejects a flag that would make a revert unsafe. uncommitted maps pod names to manifests.
func (o Options) checkReversibleFlags(uncommitted map[string]manifests.Manifest) error {
	var findings upgrade.Findings
	for pod, m := range uncommitted {
		flags, expected := podflags.Parse(m.Pod(), pod), podflags.ParseRevertVersion(m.Pod()).Series()
		if emulated := flags.EmulatedVersion(); emulated != expected {
			return upgrade.Invalidf(skew.ReasonNotReversible, "%s must be %s in a reversible upgrade, got %s",
				emulationSetting, expected, emulated).On(pod).WithHint("first commit or revert the upgrade")
		}
		findings = append(findings, o.Policy.CheckReversibleFlags(skew.Instance{Component: skew.Component(pod)}, flags)...)
	}
	return findings.Sorted().Err()
}

// checkRecordedVersion rejects a ClusterConfiguration of a later minor version than emulated. A node that joins with
// it runs without emulation, and it is the only trace of a committed node that has since been removed.
func checkRecordedVersion(cluster object, emulated skew.Version) error {
	recorded, err := skew.ParseKubernetes(getString(cluster, "kubernetesVersion"))
	if err != nil || recorded.Minor <= emulated.Minor {
		return nil
	}
	return upgrade.Invalidf(skew.ReasonNotReversible, "kubernetesVersion is %s, expected a release of %s", recorded, emulated.Series()).
		On("ConfigMap kubeadm-config").
		WithHint("finish the upgrade; only if no apiserver has ever run that version without emulation, set the field back")
}

// addEmulation returns target with the reversibleSettings, for a node that has the manifest current.
func addEmulation(component string, current, target manifests.Manifest, emulated skew.Version) (manifests.Manifest, error) {
	previous, err := removeEmulation(component, current)
	if err != nil {
		return target, err
	}
	previousDocument, err := parsePodDocument(previous, component)
	if err != nil {
		return target, err
	}
	document, err := parsePodDocument(target, component)
	if err != nil {
		return target, err
	}
	previousSettings, configured := previousDocument.readSettings(), document.readSettings()
	version := cmp.Or(podflags.ParseRevertVersion(current.Pod()), parseImageVersion(previous, component), emulated)
	reject := func(format string, args ...any) error {
		return upgrade.Invalidf(skew.ReasonNotReversible, format, args...).On(component).WithHint("upgrade without emulation")
	}
	switch {
	case version.Series() != emulated:
		return target, reject("the version before the upgrade is %s, expected a release of %s", version, emulated)
	case configured[emulationSetting] != nil:
		return target, reject("the configuration already sets %s", emulationSetting)
	case len(asList(configured[commandSetting])) > 1:
		return target, reject("the command is a wrapper, to which %s cannot be added", emulationSetting)
	}
	// What only the old release of kubeadm writes stays until the commit, because a revert cannot restore it.
	for _, e := range diffSettings(component, previousSettings, configured) {
		if e.current != nil && isGeneratedByKubeadm(e, previousSettings, version) {
			document.applyEdit(e)
		}
	}
	document.setValue(emulationSetting, []any{fmt.Sprintf("%s=%d.%d", emulationSetting, emulated.Major, emulated.Minor)})
	document.setValue(revertImageSetting, getImage(previous, component))
	document.setValue(revertVersionSetting, version.String())
	return document.encode()
}

// removeEmulation returns m with its image from before a reversible upgrade, and without the reversibleSettings.
// It returns any other manifest unchanged.
func removeEmulation(component string, m manifests.Manifest) (manifests.Manifest, error) {
	if !isUncommitted(m) {
		return m, nil
	}
	image := m.Pod().Annotations[podflags.RevertImageAnnotation]
	if image == "" {
		return m, upgrade.Invalidf(skew.ReasonNotReversible, "the manifest has no annotation %s", podflags.RevertImageAnnotation).
			On(component).WithHint("set the annotation to the image from before the upgrade")
	}
	document, err := parsePodDocument(m, component)
	if err != nil {
		return m, err
	}
	document.setValue(imageSetting, image)
	for _, setting := range reversibleSettings {
		document.setValue(setting, nil)
	}
	if len(asObject(document.metadata["annotations"])) == 0 {
		delete(document.metadata, "annotations")
	}
	return document.encode()
}

// checkRevertStartup checks that the old binaries accept the manifests that a revert would derive from uncommitted,
// which maps pod names to manifests.
func (n Node) checkRevertStartup(ctx context.Context, info nodeInfo, uncommitted map[string]manifests.Manifest) error {
	var reverted []manifests.Manifest
	for _, pod := range slices.Sorted(maps.Keys(uncommitted)) {
		m, err := removeEmulation(pod, uncommitted[pod])
		if err != nil {
			return err
		}
		reverted = append(reverted, m)
	}
	return manifests.CheckStartup(ctx, n.staticPods(info), reverted...)
}

// finishReversible replaces kubeadm in the [Finish] of a reversible upgrade.
func (n Node) finishReversible(ctx context.Context, s upgrade.State, plan nodePlan) (upgrade.Decision, error) {
	if s.Planning {
		return upgrade.Done("kubeadm runs only in the commit"), nil
	}
	server, err := n.fetchAPIServerInstance(ctx, plan.Node)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if !server.Version.Matches(n.To.Release()) || server.Emulated != plan.Emulated {
		return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, ReasonWrongVersion,
			"the process reports version %s and emulates %s, expected %s and %s", server.Version, server.Emulated, n.To, plan.Emulated).
			On(apiServer)
	}
	state := fmt.Sprintf("%s runs %s and emulates %s", plan.Node.Name, n.targetVersion(), plan.Emulated)
	if plan.Finished {
		return upgrade.Done("nothing to do: %s", state), nil
	}
	return keepChanges(s, upgrade.Done("%s until the upgrade is committed or reverted", state)), nil
}

// keepChanges returns done once the journal has a point of no return, so that a later failure of the run does not roll
// back this step or an earlier one.
func keepChanges(s upgrade.State, done upgrade.Decision) upgrade.Decision {
	if s.Returned(keepChangesAction) || s.Planning {
		return done
	}
	return upgrade.Do(upgrade.Action{ID: keepChangesAction, Summary: "record the pods as replaced", Repeatable: true, PointOfNoReturn: true})
}
