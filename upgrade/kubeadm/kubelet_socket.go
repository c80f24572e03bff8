package kubeadm

import (
	"context"
	"errors"
	"io/fs"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	socketAnnotation = "kubeadm.alpha.kubernetes.io/cri-socket"
	// instanceConfigFile replaces socketAnnotation in newer releases of kubeadm.
	instanceConfigFile = kubeletDirectory + "/instance-config.yaml"
)

// restoreSocketAnnotation repairs the state that an interrupted kubeadm can leave: it removes socketAnnotation from the
// Node before it writes instanceConfigFile. If both are missing, the returned action sets the annotation to socket.
func (n Node) restoreSocketAnnotation(
	ctx context.Context, client corev1client.CoreV1Interface, nodeName, socket string,
) (upgrade.Decision, error) {
	switch _, err := n.host().Stat(ctx, instanceConfigFile); {
	case err != nil && !host.Answered(err):
		return upgrade.Decision{}, err
	case socket == "" || !errors.Is(err, fs.ErrNotExist):
		return upgrade.Done(""), nil
	}
	node, err := client.Nodes().Get(ctx, nodeName, metav1.GetOptions{})
	if err != nil || node.Annotations[socketAnnotation] != "" {
		return upgrade.Done(""), err
	}
	patch := formatJSON(object{"metadata": object{"annotations": object{socketAnnotation: socket}}})
	return upgrade.Do(upgrade.Action{
		ID: restoreSocketAction, Summary: "restore the Node's CRI socket annotation", Repeatable: true,
		Run: func(ctx context.Context) error {
			_, err := client.Nodes().Patch(ctx, nodeName, types.MergePatchType, []byte(patch), metav1.PatchOptions{})
			return err
		},
	}), nil
}
