package replace

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// joinStep creates kubeletClientBinding if it is missing, and then runs [etcdutil.Add].
type joinStep struct {
	etcdutil.Add
	replacement Replacement
}

func (r Replacement) newJoinStep() joinStep {
	return joinStep{etcdutil.Add{Cluster: r.Etcd, New: r.Join}, r}
}

func (j joinStep) NodeName() string { return j.replacement.New }

func (j joinStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	// A join that has started must depend on etcd only, because it can make the API temporarily unavailable.
	isJoinStarted := slices.ContainsFunc(s.Attempts, func(a upgrade.Attempt) bool { return a.ID != actionCreateBinding })
	if !isJoinStarted {
		if actions, err := j.replacement.planBinding(ctx, s); err != nil {
			return upgrade.Decision{}, err
		} else if len(actions) > 0 {
			return upgrade.Do(actions[0]), nil
		}
	}
	decision, err := j.Add.Next(ctx, s)
	return decision, upgrade.AfterChange(err)
}

func (j joinStep) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	bindingActions, err := j.replacement.planBinding(ctx, s)
	if err != nil {
		return nil, err
	}
	joinActions, err := j.Add.Preview(ctx, s)
	return append(bindingActions, joinActions...), err
}

func (r Replacement) waitForNewMachine(ctx context.Context, s upgrade.State, old identity) (upgrade.Decision, error) {
	// The journal may come from a release of this library whose join step created no binding.
	if actions, err := r.planBinding(ctx, s); err != nil {
		return upgrade.Decision{}, err
	} else if len(actions) > 0 {
		return upgrade.Do(actions[0]), nil
	}
	kubeletResult, err := r.verifyNewMachine(ctx, old)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return upgrade.Done("node %s and its control plane are ready%s", r.New, kubeletResult), nil
}

// verifyNewMachine succeeds if the new machine could run the control plane now. kubeletResult is that of verifyKubeletAccess.
func (r Replacement) verifyNewMachine(ctx context.Context, old identity) (kubeletResult string, err error) {
	health, err := observeEtcd(ctx, r.Etcd)
	if err != nil {
		return "", err
	}
	node, err := kubeutil.GetNode(ctx, r.Client, r.New)
	if err != nil {
		return "", err
	}
	pods, err := listControlPlanePods(ctx, r.Client)
	if err != nil {
		return "", err
	}
	if problem := r.findReadinessProblem(health, node, pods, old); problem != "" {
		return "", upgrade.Errorf(upgrade.Blocked, ReasonSuccessorNotReady, "%s", problem).On("machine " + r.New).
			WithHint("check the new machine; the old one is kept until the new one is ready")
	}
	return r.verifyKubeletAccess(ctx, pods)
}

// findReadinessProblem describes the first component of the new machine that is not ready, or returns "".
func (r Replacement) findReadinessProblem(health etcdutil.Health, node *corev1.Node, pods []corev1.Pod, old identity) string {
	if member, err := health.Find(r.Join.PeerURL); err != nil || member.ID == old.memberID || !isHealthyVoter(member) {
		return "its etcd member is not a healthy voter"
	}
	return findUnreadyComponent(node, pods)
}

// findUnreadyComponent describes why node cannot run the control plane, or returns "". node may be nil.
// A static pod is required if any machine has it, so none is in a k3s cluster.
func findUnreadyComponent(node *corev1.Node, pods []corev1.Pod) string {
	switch {
	case node == nil:
		return "its Node is not registered yet"
	case !isNodeReady(node):
		return "its Node is not Ready"
	}
	for _, component := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		if pod, isRequired := findStaticPod(pods, component, node.Name); isRequired && (pod == nil || !kubeutil.IsPodReady(pod)) {
			return "its " + component + " is not Ready"
		}
	}
	return ""
}

// findStaticPod returns the mirror pod of component on the node, or nil. isRequired reports whether any node has one.
func findStaticPod(pods []corev1.Pod, component, nodeName string) (found *corev1.Pod, isRequired bool) {
	for _, pod := range pods {
		if pod.Labels["component"] == component && kubeutil.IsMirrorPod(&pod) {
			if isRequired = true; pod.Spec.NodeName == nodeName && (found == nil || kubeutil.IsPodReady(&pod)) {
				found = &pod
			}
		}
	}
	return found, isRequired
}
