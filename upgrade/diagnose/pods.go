package diagnose

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/skew"
)

// componentPod is the pod of a control-plane component or of kube-proxy, from the API or from a manifest.
type componentPod struct {
	component skew.Component
	node      string
	pod       *corev1.Pod
	static    bool
}

// listComponentPods returns the pods of all components. A manifest takes precedence over its mirror pod, which may be stale.
func (o Observation) listComponentPods() []componentPod {
	var pods []componentPod
	for _, m := range o.machines {
		for _, p := range m.pods {
			if component := identifyComponent(p.pod); component != "" {
				pods = append(pods, componentPod{component, m.name, p.pod, true})
			}
		}
	}
	fromManifests := slices.Clone(pods)
	for _, pod := range o.systemPods {
		p := componentPod{identifyComponent(pod), pod.Spec.NodeName, pod, kubeutil.IsMirrorPod(pod)}
		// An etcd that is not a static pod belongs to an add-on.
		if p.component != "" && p.node != "" && (p.static || p.component != skew.Etcd) &&
			!slices.ContainsFunc(fromManifests,
				func(other componentPod) bool { return other.component == p.component && other.node == p.node }) {
			pods = append(pods, p)
		}
	}
	return pods
}

func containsComponent(pods []componentPod, component skew.Component) bool {
	return slices.ContainsFunc(pods, func(p componentPod) bool { return p.component == component })
}

// identifyComponent returns the component that the labels of pod name. It returns "" for any other pod, and for a terminated one.
func identifyComponent(pod *corev1.Pod) skew.Component {
	switch component := skew.Component(cmp.Or(pod.Labels["component"], pod.Labels["k8s-app"])); component {
	case skew.Etcd, skew.APIServer, skew.ControllerManager, skew.Scheduler, skew.KubeProxy:
		if len(pod.Spec.Containers) > 0 && !kubeutil.IsPodTerminated(pod) {
			return component
		}
	}
	return ""
}

func findMainContainer(pod *corev1.Pod) corev1.Container {
	return podflags.FindContainer(pod, string(identifyComponent(pod)))
}

func parsePodFlags(pod *corev1.Pod) skew.Flags {
	return podflags.Parse(pod, string(identifyComponent(pod)))
}

func findComponentLayer(component skew.Component) Layer {
	switch component {
	case skew.Etcd:
		return LayerDatastore
	case skew.APIServer:
		return LayerAPIServer
	case skew.ControllerManager, skew.Scheduler:
		return LayerControllers
	}
	return LayerPods
}
