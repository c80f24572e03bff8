package k3s

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// notStartedReasons are the reasons for which a container waits if its image or the sandbox's image is unavailable.
var notStartedReasons = []string{"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ContainerCreating"}

// listNotStartedImages returns the sorted images of the containers in kube-system that wait for one of notStartedReasons
// and, with includeUnscheduled, of the Pending pods that no kubelet has reported on yet.
func (r *recipe) listNotStartedImages(ctx context.Context, includeUnscheduled bool) (images []string, err error) {
	pods := r.client.CoreV1().Pods(metav1.NamespaceSystem)
	_, err = kubeutil.ForEachItem(ctx, "pods", pods.List, metav1.ListOptions{}, func(pod *corev1.Pod) {
		if pod.DeletionTimestamp != nil {
			return
		}
		statuses := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
		for _, status := range statuses {
			if waiting := status.State.Waiting; waiting != nil && slices.Contains(notStartedReasons, waiting.Reason) {
				images = append(images, status.Image)
			}
		}
		if includeUnscheduled && len(statuses) == 0 && pod.Status.Phase == corev1.PodPending {
			for _, container := range pod.Spec.Containers {
				images = append(images, container.Image)
			}
		}
	})
	slices.Sort(images)
	return slices.Compact(images), err
}

// checkSystemPodsStart blocks while a pod of kube-system cannot start, unless its image had that problem before the
// first restart. A new release deploys new add-ons, whose images an air-gapped machine may lack.
func (r *recipe) checkSystemPodsStart(ctx context.Context, s upgrade.State, includeUnscheduled bool) error {
	firstBaseline := r.slots[0].loadBaseline(s)
	if firstBaseline == nil {
		return nil
	}
	images, err := r.listNotStartedImages(ctx, includeUnscheduled)
	known := strings.Fields(firstBaseline[memoNotStartedImages])
	if images = slices.DeleteFunc(images, func(image string) bool { return slices.Contains(known, image) }); len(images) > 0 {
		return upgrade.Errorf(upgrade.Blocked, ReasonPodNotStarted, "pods in kube-system have not started with %s",
			kubeutil.JoinNames(images, 5)).
			WithHint("if the images cannot be pulled, copy the release's archive to agent/images in each machine's data directory")
	}
	return err
}

// readManifests returns the static pods that RKE2 has written, by name. k3s has none.
func (m machine) readManifests(ctx context.Context) (map[string]*corev1.Pod, error) {
	if m.installation.Program != k3sconfig.RKE2 {
		return nil, nil
	}
	directory := path.Join(m.DataDir, "agent/pod-manifests")
	entries, err := m.Host.ReadDir(ctx, directory)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	manifests := map[string]*corev1.Pod{}
	for _, entry := range entries {
		if path.Ext(entry.Name) != ".yaml" || strings.HasPrefix(entry.Name, ".") {
			continue
		}
		data, err := host.ReadFile(ctx, m.Host, path.Join(directory, entry.Name), maxServerFileSize)
		if err != nil {
			return nil, err
		}
		// Only RKE2's own manifests have a UID.
		if pod := new(corev1.Pod); yaml.Unmarshal(data, pod) == nil && pod.UID != "" && len(pod.Spec.Containers) > 0 {
			manifests[pod.Name] = pod
		}
	}
	return manifests, nil
}

// checkStaticPods returns nil if each static pod of an RKE2 machine runs its manifest, and the manifests are those of
// version. The pods outlive the service, so a ready service may still consist of the old ones.
func (m machine) checkStaticPods(ctx context.Context, s upgrade.State, version skew.Version) error {
	manifests, err := m.readManifests(ctx)
	if err != nil {
		return err
	}
	// RKE2 deletes the manifest of kube-proxy when it starts, and writes it again later.
	for name := range strings.FieldsSeq(m.loadBaseline(s)[memoStaticPods]) {
		isDisabled := m.installation.IsEnabled("disable-"+name) || m.installation.IsEnabled("disable-"+strings.TrimPrefix(name, "kube-"))
		if manifests[name] == nil && !isDisabled {
			return m.newStaticPodError(name, "has no manifest")
		}
	}
	for _, name := range slices.Sorted(maps.Keys(manifests)) {
		if err := m.checkStaticPod(ctx, manifests[name], version); err != nil {
			return err
		}
	}
	return nil
}

func (m machine) newStaticPodError(name, problem string) error {
	return upgrade.Errorf(upgrade.Blocked, ReasonPodNotStarted, "static pod %s %s", name, problem).
		On(m.Name).WithHint("check the logs of the service and of the kubelet, and that the release's images are available")
}

func (m machine) checkStaticPod(ctx context.Context, manifest *corev1.Pod, version skew.Version) error {
	if strings.HasPrefix(manifest.Name, "kube-") && m.installation.Setting(manifest.Name+"-image") == "" {
		// A tag is such as v1.37.4-rke2r1-build20261210.
		tag, _, _ := strings.Cut(skew.ImageTag(manifest.Spec.Containers[0].Image), "-build")
		if actual, err := skew.ParseKubernetes(tag); err == nil && !actual.Matches(version) {
			return m.newStaticPodError(manifest.Name, "still has the manifest of "+actual.String())
		}
	}
	mirror, err := m.directClient.CoreV1().Pods(manifest.Namespace).Get(ctx, manifest.Name+"-"+m.Name, metav1.GetOptions{})
	switch mirror, err := kubeutil.IgnoreNotFound(mirror, err, "mirror pod"); {
	case err != nil:
		return err
	case mirror == nil || mirror.Annotations[corev1.MirrorPodAnnotationKey] != string(manifest.UID):
		return m.newStaticPodError(manifest.Name, "has not been replaced")
	case !kubeutil.IsPodReady(mirror):
		return m.newStaticPodError(manifest.Name, "is not ready")
	}
	return nil
}
