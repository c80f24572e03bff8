package diagnose

import (
	"context"
	"io/fs"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// runtimeState holds a machine's static pods and images.
type runtimeState struct {
	pods             []*staticPod
	manifestFindings upgrade.Findings
	// runtimeRead is false if the runtime was not queried, or if the query failed with runtimeErr.
	runtimeRead bool
	runtimeErr  error
	// lacksRuntimeConfig means that the CRI call RuntimeConfig is unimplemented. runtimeConfigErr is any other failure of it.
	lacksRuntimeConfig bool
	runtimeConfigErr   error
	// requiredImages are the image artifacts of the upgrade.
	requiredImages []Artifact
	// missingImages are the absent ones among requiredImages and the current and next images of pods.
	missingImages []string
}

// staticPod is a manifest and the state of its container.
type staticPod struct {
	manifestPath string
	pod          *corev1.Pod
	images       []string
	// address is the advertised host:port if the pod is an apiserver.
	address string
	// container is the latest attempt of the main container in a ready sandbox.
	container manifests.Container
	// logTail is the end of the container's log if it has exited.
	logTail string
}

func (p *staticPod) layer() Layer { return findComponentLayer(identifyComponent(p.pod)) }

func (m *machineState) readManifests(ctx context.Context, node manifests.Node) {
	dir, err := manifests.ObserveDir(ctx, node)
	if m.recordReadError(node.ManifestDir, err) {
		return
	}
	m.manifestFindings = dir.Findings()
	for _, file := range dir.Files {
		// A duplicate manifest is in manifestFindings, and does not run as a second pod.
		pod := file.Manifest.Pod()
		if file.Err == nil && !slices.ContainsFunc(m.pods, func(p *staticPod) bool { return p.pod.Name == pod.Name }) {
			m.pods = append(m.pods, &staticPod{manifestPath: file.Path, pod: pod, images: file.Manifest.Images()})
		}
	}
}

// predictTargetImage returns the image of a Kubernetes component's pod with its tag replaced by target.
// It returns "" unless both the tag and target are plain upstream versions.
func (p *staticPod) predictTargetImage(target skew.Version) string {
	component := identifyComponent(p.pod)
	if component == "" || component == skew.Etcd || target.IsZero() || target.MinorOnly || target.Suffix != "" {
		return ""
	}
	image := findMainContainer(p.pod).Image
	if current := parseVersion(component, skew.ImageTag(image)); !current.IsZero() && current.Suffix == "" {
		if repository, ok := strings.CutSuffix(image, ":"+current.String()); ok {
			return repository + ":" + target.String()
		}
	}
	return ""
}

// readRuntime fills in m.missingImages and the container of each static pod.
func (m *machineState) readRuntime(ctx context.Context, node manifests.Node, target skew.Version) {
	var images []string
	for _, a := range m.requiredImages {
		images = append(images, a.Image)
	}
	for _, p := range m.pods {
		images = append(images, p.images...)
		if targetImage := p.predictTargetImage(target); targetImage != "" {
			images = append(images, targetImage)
		}
	}
	sandboxes, err := manifests.ObservePods(ctx, node)
	if err == nil {
		m.missingImages, err = manifests.MissingImages(ctx, node, images...)
	}
	if err != nil && strings.Contains(err.Error(), fs.ErrPermission.Error()) { // gRPC preserves only the text of a dial error.
		m.recordReadError("the container runtime's socket", fs.ErrPermission)
		return
	}
	if m.runtimeErr, m.runtimeRead = err, err == nil; err != nil {
		return
	}
	for _, sandbox := range sandboxes {
		if p := m.findSandboxOwner(sandbox.Name); p != nil && sandbox.Up {
			p.container, _ = sandbox.Latest(findMainContainer(p.pod).Name)
		}
	}
	for _, p := range m.pods {
		if p.container.Exited {
			p.logTail, _ = manifests.LogTail(ctx, node, p.container, 3) // The exit is reported even without its log.
		}
	}
}

// findSandboxOwner returns the static pod of the sandbox named POD-NODE, or nil.
// The longest pod name wins, because "etcd-" is also a prefix of "etcd-events-cp1".
func (m *machineState) findSandboxOwner(sandboxName string) (owner *staticPod) {
	for _, p := range m.pods {
		if strings.HasPrefix(sandboxName, p.pod.Name+"-") && (owner == nil || len(p.pod.Name) > len(owner.pod.Name)) {
			owner = p
		}
	}
	return owner
}
