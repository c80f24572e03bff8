package kubeadm

import (
	"maps"
	"slices"
	"strings"
)

// generatedAnnotations are written by controllers, kubectl or kubeadm, and are never edits.
var generatedAnnotations = []string{
	"deployment.kubernetes.io/revision", "deprecated.daemonset.template.generation", "kubernetes.io/change-cause",
	"kubectl.kubernetes.io/last-applied-configuration", "kubectl.kubernetes.io/restartedAt",
	"kubeadm.kubernetes.io/component-config.hash",
}

func (a addonState) getPod(addon string) (podDocument, error) {
	return newPodDocument(asObject(asObject(a[workloadRole]["spec"])["template"]), addon)
}

// readSettings returns the settings of all objects. Those of the pod template have the same names as in a static pod.
// The others are prefixed with their object's role.
func (a addonState) readSettings(addon, targetImage string) (settings, error) {
	pod, err := a.getPod(addon)
	if err != nil {
		return nil, err
	}
	all := pod.readSettings()
	all[imageSetting] = reduceImage(getString(pod.container, imageSetting), targetImage)
	for role, o := range a {
		add := func(prefix string, fields any) {
			for name, value := range asObject(fields) {
				all[role+"/"+prefix+name] = value
			}
		}
		add(labelPrefix, asObject(o["metadata"])["labels"])
		add(annotationPrefix, asObject(o["metadata"])["annotations"])
		add("", o["spec"])
		add("", o["data"])
		for _, field := range []string{"rules", "imagePullSecrets", "automountServiceAccountToken"} {
			all[role+"/"+field] = o[field]
		}
	}
	maps.DeleteFunc(all, func(name string, value any) bool {
		_, annotation, _ := strings.Cut(name, annotationPrefix)
		// kubeadm keeps the replica count and kube-proxy's configuration. The selector is immutable.
		return value == nil || slices.Contains(generatedAnnotations, annotation) ||
			slices.Contains([]string{"workload/template", "workload/replicas", "workload/selector", "configMap/config.conf"}, name)
	})
	return all, nil
}

// addonTarget is the target state of an add-on.
type addonTarget struct {
	image string
	edits []edit
	// patch is a JSON patch that gives the workload the target's pod template and the kept edits.
	// It is nil if no edit is kept.
	patch []byte
}

// mergeAddonEdits finds and resolves the edits of an add-on, by the rule of [manifestComparison]. It modifies target.
func (o Options) mergeAddonEdits(
	addon string, current, target addonState, record keptEdits, fetchDefaults func() (addonState, error),
) (addonTarget, error) {
	pod, err := target.getPod(addon)
	if err != nil {
		return addonTarget{}, err
	}
	edits, err := findAddonEdits(addon, getString(pod.container, imageSetting), current, target, fetchDefaults)
	if err != nil {
		return addonTarget{}, err
	}
	o.resolveEdits(edits, record)

	currentPod, _ := current.getPod(addon) // findAddonEdits has already parsed it.
	kept := listKeptEdits(edits, currentPod)
	metadata := asObject(target[workloadRole]["metadata"])
	fields := object{"/spec/template": pod.root}
	for _, e := range edits {
		if field, ok := strings.CutPrefix(e.setting, workloadRole+"/"); ok && !strings.Contains(field, "/") {
			fields["/spec/"+field] = e.configured
		}
	}
	for _, e := range kept {
		switch role, field, _ := strings.Cut(e.setting, "/"); {
		case role == workloadRole && strings.Contains(field, "/"):
			podDocument{metadata: metadata}.setValue(field, e.current)
		case role == workloadRole:
			fields["/spec/"+field] = e.current
		case current[role] == nil:
			pod.applyEdit(e)
		}
	}
	result := addonTarget{image: getString(pod.container, imageSetting), edits: edits}
	if len(kept) > 0 {
		fields["/metadata/labels"], fields["/metadata/annotations"] = metadata["labels"], metadata["annotations"]
		var operations []object
		for _, path := range slices.Sorted(maps.Keys(fields)) {
			operations = append(operations, object{"op": "add", "path": path, "value": fields[path]})
		}
		result.patch = []byte(formatJSON(operations))
	}
	return result, nil
}

func findAddonEdits(addon, targetImage string, current, target addonState, fetchDefaults func() (addonState, error)) ([]edit, error) {
	currentSettings, err := current.readSettings(addon, targetImage)
	if err != nil {
		return nil, err
	}
	configured, err := target.readSettings(addon, targetImage)
	if err != nil {
		return nil, err
	}
	edits := slices.DeleteFunc(diffSettings(addon, currentSettings, configured), func(e edit) bool {
		// kubeadm 1.34 added these ports.
		return e.current == nil && (e.setting == portPrefix+"liveness-probe" || e.setting == portPrefix+"readiness-probe")
	})
	edits, err = dropDefaults(edits, func() (settings, error) {
		defaults, err := fetchDefaults()
		if err != nil {
			return nil, err
		}
		return defaults.readSettings(addon, targetImage)
	})
	for i, e := range edits {
		edits[i].isInherent = e.isInherent && addon == kubeProxy
		if role, _, _ := strings.Cut(e.setting, "/"); addon == coreDNS && role != workloadRole && current[role] != nil {
			edits[i].unkeepableReason = "kubeadm supports no patch for that object; to leave CoreDNS unchanged, " +
				"add addon/coredns to skipPhases"
		}
	}
	return edits, err
}
