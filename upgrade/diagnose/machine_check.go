package diagnose

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

func (o Observation) checkMachines() []fault {
	var faults []fault
	for _, m := range o.machines {
		faults = append(faults, slices.Concat(o.checkMachineAccess(m), o.checkRuntime(m))...)
		if m.kubeletHealthErr != nil {
			faults = append(faults, newFault(LayerKubelet, m.name, upgrade.Finding{
				Severity: upgrade.Critical, Reason: ReasonKubeletDown, Subject: "kubelet on " + m.name,
				Message: "health check failed: " + summarizeError(m.kubeletHealthErr),
				Hint:    "systemctl restart kubelet; if it fails again, journalctl -u kubelet",
			}).asSymptom(scopeProcess).withAffectedLayers(o.listMachineLayers(m)...))
		}
		for _, f := range newFaults(LayerArtifacts, m.name, m.executableFindings...) {
			f.Subject += " on " + m.name
			faults = append(faults, f)
		}
		for _, f := range newFaults(LayerKubelet, m.name, m.manifestFindings...) {
			f.Subject += " on " + m.name
			faults = append(faults, f.withAffectedLayers(o.listMachineLayers(m)...))
		}
	}
	return faults
}

// listMachineLayers returns the layers that a failure of m, its runtime or its kubelet affects.
// An unreachable machine of unknown role is treated as a control-plane machine.
func (o Observation) listMachineLayers(m *machineState) []Layer {
	node, isNode := o.nodeHealth.Node(m.name)
	if node.ControlPlane || len(m.pods) > 0 || !isNode && m.err != nil {
		return append(listAffectedLayers(LayerDatastore), LayerKubelet)
	}
	return append(listAffectedLayers(LayerNodes), LayerKubelet)
}

// checkMachineAccess reports a machine that is foreign, unreachable or partly unreadable.
func (o Observation) checkMachineAccess(m *machineState) []fault {
	subject := "machine " + m.name
	switch {
	case m.foreign:
		return newFaults(LayerKubelet, "", upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonMachineForeign, Subject: subject,
			Message: "the machine is not a node of this cluster, and was not checked", Hint: "check the kubeconfig's context",
		})
	case m.err != nil:
		return []fault{newFault(LayerRuntime, m.name, upgrade.Finding{
			Severity: upgrade.Critical, Reason: ReasonMachineUnreachable, Subject: subject,
			Message: summarizeError(m.err), Hint: "check the machine's power and network",
		}).withAffectedLayers(o.listMachineLayers(m)...)}
	case len(m.unreadablePaths) > 0:
		return newFaults(LayerKubelet, m.name, upgrade.Finding{
			Severity: upgrade.Unknown, Reason: ReasonNotChecked, Subject: subject,
			Message: fmt.Sprintf("could not read %s: %s", kubeutil.JoinNames(m.unreadablePaths, 3), m.readError),
			Hint:    "run this check as root, and inspect the files",
		})
	}
	return nil
}

// checkRuntime checks the container runtime, the required images and the static pods.
func (o Observation) checkRuntime(m *machineState) []fault {
	if m.runtimeErr != nil {
		return []fault{newFault(LayerRuntime, m.name, upgrade.Finding{
			Severity: upgrade.Critical, Reason: manifests.ReasonRuntimeUnreachable, Subject: "container runtime on " + m.name,
			Message: upgrade.FindingOf(upgrade.Critical, m.runtimeErr).Message,
			Hint:    "restart the runtime and read its log; if it is running, check the socket path",
		}).withAffectedLayers(o.listMachineLayers(m)...)}
	}
	if !m.runtimeRead {
		return nil
	}
	var faults []fault
	for _, a := range m.requiredImages {
		if slices.Contains(m.missingImages, a.Image) {
			faults = append(faults, m.newMissingImageFault(a.Image, upgrade.Critical, "required for "+a.purpose()))
		}
	}
	for _, p := range m.pods {
		podFaults := o.checkStaticPod(m, p)
		if o.upgrade.ControlPlaneOnly && identifyComponent(p.pod) == "" {
			podFaults = limitSeverity(podFaults, upgrade.Warning)
		}
		faults = append(faults, podFaults...)
	}
	return faults
}

func (m *machineState) newMissingImageFault(image string, severity upgrade.Severity, requirement string) fault {
	return newFault(LayerArtifacts, m.name, upgrade.Finding{
		Severity: severity, Class: upgrade.Invalid, Reason: ReasonArtifactMissing, Subject: image + " on " + m.name,
		Message: "the image is missing, and is " + requirement, Hint: "pull or import the image: crictl pull " + image,
	})
}

// checkStaticPod checks the current and next images of p, and then its container.
func (o Observation) checkStaticPod(m *machineState, p *staticPod) []fault {
	// checkRuntime reports the missing images that are artifacts of the upgrade.
	isUnreported := func(image string) bool {
		return slices.Contains(m.missingImages, image) &&
			!slices.ContainsFunc(m.requiredImages, func(a Artifact) bool { return a.Image == image })
	}
	var faults []fault
	if image := p.predictTargetImage(o.upgrade.To); isUnreported(image) && !slices.Contains(p.images, image) {
		faults = append(faults, m.newMissingImageFault(image, upgrade.Warning, "probably required for the upgrade"))
	}
	for _, image := range p.images {
		switch {
		case !p.container.Running && slices.Contains(m.missingImages, image):
			f := m.newMissingImageFault(image, upgrade.Critical, "required by "+p.manifestPath)
			return append(faults, f.withAffectedLayers(listAffectedLayers(p.layer())...))
		case isUnreported(image) && o.upgrade.hasTarget() && o.upgrade.Kubeadm.IsZero():
			faults = append(faults, m.newMissingImageFault(image, upgrade.Critical, "required to roll back "+p.pod.Name))
		case isUnreported(image):
			faults = append(faults, m.newMissingImageFault(image, upgrade.Warning, "required to restart "+p.pod.Name))
		}
	}
	if f, failed := p.checkContainer(m.name); failed {
		faults = append(faults, f.withAffectedLayers(listAffectedLayers(p.layer())...))
	}
	return faults
}

// execErrorPattern matches a runtime's error for an image whose executable is missing or is for another architecture.
var execErrorPattern = regexp.MustCompile(`exec: .*(not found|no such file)|^exec \S+: (exec format error|no such file)`)

// checkContainer returns a fault unless the main container is running or has completed.
func (p *staticPod) checkContainer(node string) (f fault, failed bool) {
	container, restartPolicy := p.container, p.pod.Spec.RestartPolicy
	runsToCompletion := restartPolicy == corev1.RestartPolicyNever || restartPolicy == corev1.RestartPolicyOnFailure
	switch {
	case container.Running, runsToCompletion && container.ExitCode == 0:
		return fault{}, false
	case container.Exited && (execErrorPattern.MatchString(container.Message) || execErrorPattern.MatchString(p.logTail)):
		return newFault(LayerArtifacts, node, upgrade.Finding{
			Severity: upgrade.Critical, Reason: ReasonArtifactBroken, Subject: findMainContainer(p.pod).Image + " on " + node,
			Message: fmt.Sprintf("%s cannot start from this image: %s", p.pod.Name, cmp.Or(container.Message, p.logTail)),
			Hint:    "restore the previous image in " + p.manifestPath,
		}), true
	case container.Exited:
		details := cmp.Or(p.logTail, container.Message)
		return newFault(p.layer(), node, upgrade.Finding{
			Severity: upgrade.Critical, Reason: ReasonStaticPodExited, Subject: p.pod.Name + " on " + node,
			Message: strings.TrimSpace(fmt.Sprintf("the container exited with status %d\n%s", container.ExitCode, details)),
			Hint:    "read " + container.LogPath,
		}).asSymptom(scopeProcess), true
	}
	return newFault(LayerKubelet, node, upgrade.Finding{
		Severity: upgrade.Critical, Reason: ReasonStaticPodNotStarted, Subject: p.pod.Name + " on " + node,
		Message: "the kubelet has not started a container for " + p.manifestPath,
		Hint:    "if this persists, read the kubelet's log and restart the kubelet",
	}).asSymptom(scopeInstance), true
}
