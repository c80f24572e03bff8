package kubeadm

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// EtcdPatchSteps returns the steps of [Node.Steps] up to the swap of [EtcdPatch]. They check the node's whole upgrade,
// but only update its etcd member to the minimum patch version. Every member needs that before the first node's upgrade.
func (n Node) EtcdPatchSteps() []upgrade.Step {
	steps := n.Steps()
	return steps[:1+slices.IndexFunc(steps, func(step upgrade.Step) bool { return step.Name() == Swap{n, EtcdPatch}.Name() })]
}

// ListEtcdPatchNodes returns the sorted names of the control-plane nodes that may need [Node.EtcdPatchSteps] before an
// upgrade to options.To. It reads the image tags of the mirror pods, and includes a node whose version they do not show.
// The result is empty for an external etcd.
func ListEtcdPatchNodes(ctx context.Context, client kubernetes.Interface, options Options) ([]string, error) {
	if err := cmp.Or(kubeutil.ValidateClient(client), options.validateFields()); err != nil {
		return nil, err
	}
	pods, err := client.CoreV1().Pods(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: "component=" + etcd})
	if err != nil {
		return nil, fmt.Errorf("list etcd's mirror pods: %w", err)
	}
	images := map[string]string{}
	for _, pod := range pods.Items {
		if kubeutil.IsMirrorPod(&pod) {
			images[pod.Spec.NodeName] = podflags.FindContainer(&pod, etcd).Image
		}
	}
	if len(images) == 0 {
		return nil, nil
	}
	nodes, err := client.CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: kubeutil.ControlPlaneLabel})
	if err != nil {
		return nil, fmt.Errorf("list the control-plane nodes: %w", err)
	}
	var names []string
	for _, node := range nodes.Items {
		running, parseErr := skew.ParseEtcd(skew.ImageTag(images[node.Name]))
		patchImage, err := options.selectPatchImage(running, options.Policy.KubeadmEtcd(options.To), images[node.Name])
		if err != nil {
			return nil, err
		}
		if parseErr != nil || patchImage != "" {
			names = append(names, node.Name)
		}
	}
	slices.Sort(names)
	return names, nil
}
