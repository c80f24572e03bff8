package kubeadm

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// listUpgradedAddons returns the add-ons that are neither skipped, disabled nor missing. An add-on without its ConfigMap
// or its workload has been removed or replaced on purpose, although kubeadm would install it again.
func listUpgradedAddons(ctx context.Context, in renderInputs) (addons []string, err error) {
	configFields := map[string]string{coreDNS: "dns", kubeProxy: "proxy"}
	for _, addon := range []string{coreDNS, kubeProxy} {
		if in.options().skips("addon/"+addon) || asObject(in.cluster[configFields[addon]])["disabled"] == true {
			continue
		}
		_, err := in.client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(ctx, addon, metav1.GetOptions{})
		if err == nil {
			err = in.client.AppsV1().RESTClient().Get().AbsPath(getWorkloadPath(addon)).Do(ctx).Error()
		}
		if err == nil {
			addons = append(addons, addon)
		} else if !apierrors.IsNotFound(err) {
			return nil, fmt.Errorf("read add-on %s: %w", addon, err)
		}
	}
	return addons, nil
}

// renderAddons reads kubeadm-config and the add-ons, and returns their targets. It fails if an edit is rejected.
func (n Node) renderAddons(ctx context.Context, s upgrade.State, in renderInputs) (targets renderedTargets, err error) {
	if in.cluster, err = fetchClusterConfiguration(ctx, in.client.CoreV1()); err != nil {
		return targets, err
	}
	if in.addons, err = listUpgradedAddons(ctx, in); err != nil {
		return targets, err
	}
	targets, err = n.renderTargets(ctx, s, in, nil)
	return targets, cmp.Or(err, reportEdits(targets.edits).Err())
}

// verifyCoreDNS fails unless the Deployment has the tag of expectedImage. kubeadm exits with status 0 even if it cannot
// migrate the Corefile.
func verifyCoreDNS(ctx context.Context, client kubernetes.Interface, expectedImage string) error {
	deployment, err := client.AppsV1().Deployments(metav1.NamespaceSystem).Get(ctx, coreDNS, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("read Deployment %s: %w", coreDNS, err)
	}
	image := podflags.FindContainer(&corev1.Pod{Spec: deployment.Spec.Template.Spec}, coreDNS).Image
	if skew.ImageTag(image) != skew.ImageTag(expectedImage) {
		return upgrade.Errorf(upgrade.NeedsOperator, ReasonWrongVersion, "the image is %s, expected %s", image, expectedImage).
			On("Deployment " + deployment.Name).WithHint("correct the Corefile so that kubeadm can migrate it, and run again")
	}
	return nil
}

// checkKeptRepository rejects a kept apiserver image repository that differs from another node's, because kubeadm
// upgrades the add-ons only when all apiservers have the same image reference.
func checkKeptRepository(ctx context.Context, in renderInputs, edits []edit) error {
	index := slices.IndexFunc(edits, func(e edit) bool { return e.name() == apiServer+":"+imageSetting && e.disposition == editKept })
	if index < 0 || in.options().skips("addon") {
		return nil
	}
	mirrorPods, err := listAPIServerPods(ctx, in.client.CoreV1())
	if err != nil {
		return err
	}
	kept := edits[index]
	for _, pod := range mirrorPods.Items {
		if repository := getImageRepository(podflags.FindContainer(&pod, apiServer).Image); repository != kept.current {
			return upgrade.Invalidf(ReasonLocalEdit, "the node has %s, but %s has %s, so kubeadm would never upgrade the add-ons",
				kept.current, pod.Spec.NodeName, repository).
				On(kept.name()).WithHint("discard this edit, or set imageRepository in kubeadm-config")
		}
	}
	return nil
}

func listAPIServerPods(ctx context.Context, client corev1client.CoreV1Interface) (*corev1.PodList, error) {
	return client.Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "component=" + apiServer})
}

// isLastToUpgrade reports whether every apiserver runs the target. kubeadm determines that from the images of the mirror
// pods, and would skip the add-ons while those lag behind. That case is therefore a transient error.
func (n Node) isLastToUpgrade(ctx context.Context, client corev1client.CoreV1Interface, info nodeInfo) (bool, error) {
	mirrorPods, err := listAPIServerPods(ctx, client)
	if err != nil {
		return false, err
	}
	images, hasOwnPod := sets.New[string](), false
	for _, pod := range mirrorPods.Items {
		images.Insert(podflags.FindContainer(&pod, apiServer).Image)
		hasOwnPod = hasOwnPod || pod.Spec.NodeName == info.Name
	}
	if hasOwnPod && len(mirrorPods.Items) == 1 {
		return true, nil
	}
	servers, err := n.observeAPIServers(ctx, info)
	if err != nil {
		return false, err
	}
	// An apiserver that emulates while this node's does not is in a reversible upgrade, and has yet to commit it.
	emulates := slices.ContainsFunc(servers, func(server skew.Instance) bool { return server.Node == info.Name && !server.Emulated.IsZero() })
	if slices.ContainsFunc(servers, func(server skew.Instance) bool {
		return !n.mayRunTarget(server) || !emulates && !server.Emulated.IsZero()
	}) {
		return false, nil
	}
	if !hasOwnPod || images.Len() > 1 {
		return false, upgrade.Errorf(upgrade.Transient, manifests.ReasonMirrorPending,
			"not every apiserver's mirror pod has the new image yet")
	}
	return true, nil
}
