package replace

import (
	"context"
	"errors"
	"fmt"
	"net/http/httptrace"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// kubeletClientBinding is the ClusterRoleBinding that authorizes an apiserver to call kubelets.
	// "kubeadm init" and "kubeadm upgrade apply" create it. "kubeadm join" relies on it but does not.
	kubeletClientBinding = "kubeadm:apiserver-kubelet-client"
	kubeletClientUser    = "kube-apiserver-kubelet-client"
	kubeletAdminRole     = "system:kubelet-api-admin"

	advertiseAddressAnnotation = "kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"
	kubeletCallTimeout         = 5 * time.Second
)

func isKubeadmAPIServer(pod corev1.Pod) bool {
	return kubeutil.IsMirrorPod(&pod) && pod.Labels["component"] == "kube-apiserver" && pod.Annotations[advertiseAddressAnnotation] != ""
}

// planBinding returns one action that creates kubeletClientBinding if a kubeadm cluster lacks it, and otherwise none.
// Missing permissions are not an error: verifyKubeletAccess detects later whether the binding was needed.
func (r Replacement) planBinding(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	if s.Returned(actionCreateBinding) {
		return nil, nil
	}
	bindings := r.Client.RbacV1().ClusterRoleBindings()
	if _, err := bindings.Get(ctx, kubeletClientBinding, metav1.GetOptions{}); err == nil || apierrors.IsForbidden(err) {
		return nil, nil
	} else if !apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("get ClusterRoleBinding %s: %w", kubeletClientBinding, err)
	}
	if pods, err := listControlPlanePods(ctx, r.Client); err != nil || !slices.ContainsFunc(pods, isKubeadmAPIServer) {
		return nil, err
	}
	return []upgrade.Action{{
		ID: actionCreateBinding, Summary: "create ClusterRoleBinding " + kubeletClientBinding + ", if permitted", Repeatable: true,
		Run: func(ctx context.Context) error {
			_, err := bindings.Create(ctx, &rbacv1.ClusterRoleBinding{
				ObjectMeta: metav1.ObjectMeta{Name: kubeletClientBinding},
				RoleRef:    rbacv1.RoleRef{APIGroup: rbacv1.GroupName, Kind: "ClusterRole", Name: kubeletAdminRole},
				Subjects:   []rbacv1.Subject{{APIGroup: rbacv1.GroupName, Kind: rbacv1.UserKind, Name: kubeletClientUser}},
			}, metav1.CreateOptions{})
			if apierrors.IsAlreadyExists(err) || apierrors.IsForbidden(err) {
				return nil
			}
			return err
		},
	}}, nil
}

// verifyKubeletAccess makes the new apiserver call its kubelet, by requesting one byte of the apiserver pod's log.
// It returns a clause for the step's message that states what was verified, or "" if kubeadm does not manage the apiserver.
func (r Replacement) verifyKubeletAccess(ctx context.Context, pods []corev1.Pod) (string, error) {
	index := slices.IndexFunc(pods, func(pod corev1.Pod) bool { return pod.Spec.NodeName == r.New && isKubeadmAPIServer(pod) })
	if index < 0 {
		return "", nil
	}
	pod, result := &pods[index], "; its apiserver can call the kubelet"
	isConclusive, err := r.readLogDirectly(ctx, pod)
	if !isConclusive {
		result = "; its apiserver's own address is unreachable, so the kubelet was called through Replacement.Client"
		err = readLogByte(ctx, r.Client.CoreV1(), pod)
	}
	switch {
	case err == nil:
		return result, nil
	case kubeutil.IsPermissionDenied(err):
		return "; its access to the kubelet is NOT verified, because Replacement.Client may not get pods/log in kube-system", nil
	}
	hint := fmt.Sprintf("check the kubelet's port, and that ClusterRoleBinding %s binds the user %s to %s",
		kubeletClientBinding, kubeletClientUser, kubeletAdminRole)
	err = kubeutil.RemoveLocalPort(err)
	return "", upgrade.Errorf(upgrade.Blocked, ReasonSuccessorNotReady, "its apiserver cannot call the kubelet: %w", err).
		On("machine " + r.New).WithHint(hint)
}

// readLogDirectly calls readLogByte at the apiserver pod's advertised address, with the transport and credentials of
// r.Client. isConclusive is false if no verified connection was made, or if the credentials are not valid there.
func (r Replacement) readLogDirectly(ctx context.Context, pod *corev1.Pod) (isConclusive bool, err error) {
	restClient, _ := r.Client.CoreV1().RESTClient().(*rest.RESTClient)
	if restClient == nil || restClient.Client == nil { // A fake clientset has no transport.
		return false, nil
	}
	address := pod.Annotations[advertiseAddressAnnotation]
	directClient, err := corev1client.NewForConfigAndClient(&rest.Config{Host: "https://" + address}, restClient.Client)
	if err != nil {
		return false, err
	}
	// A port-forward first sends a request to another apiserver, so only a request for address counts as sent.
	var isSent atomic.Bool
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{WroteHeaderField: func(name string, values []string) {
		if (name == ":authority" || name == "Host") && slices.Contains(values, address) {
			isSent.Store(true)
		}
	}})
	err = readLogByte(kubeutil.WithPodRoute(ctx, pod.Name), directClient, pod)
	// A failed port-forward is conclusive: it is a kubelet call too, and the new apiserver may have made it.
	return err == nil || errors.Is(err, kubeutil.ErrPodRoute) || isSent.Load() && !apierrors.IsUnauthorized(err), err
}

func readLogByte(ctx context.Context, client corev1client.PodsGetter, pod *corev1.Pod) error {
	ctx, cancel := context.WithTimeout(ctx, kubeletCallTimeout)
	defer cancel()
	options := &corev1.PodLogOptions{LimitBytes: new(int64(1))}
	if len(pod.Spec.Containers) > 0 {
		options.Container = pod.Spec.Containers[0].Name
	}
	return client.Pods(pod.Namespace).GetLogs(pod.Name, options).MaxRetries(0).Do(ctx).Error()
}
