package kubeadm

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// Restart describes a restart of static pods on a control-plane node. See [Rolling.RestartSteps].
type Restart struct {
	// Pods holds any of [skew.Etcd], [skew.APIServer], [skew.ControllerManager] and [skew.Scheduler]. A restart of etcd
	// also restarts the apiserver. etcd is ignored on a node that has no manifest for it.
	Pods []skew.Component
	// Prepare holds steps that run before the restart, such as writes of the files that the pods read at startup.
	// A rollback undoes them, and then restarts the pods again.
	Prepare []upgrade.Step
	// Edit, if set, returns the new manifest of each pod. A rollback restores the old one.
	Edit func(ctx context.Context, pod skew.Component, current manifests.Manifest) (manifests.Manifest, error)
	// Skip, if set, is called before the restart begins, and reports whether pod needs none.
	// A pod whose manifest Edit changes is restarted regardless.
	Skip func(ctx context.Context, pod skew.Component) (bool, error)
	// Check, if set, is an additional health check of each new process, as in [manifests.Replacement.Check].
	Check func(ctx context.Context, pod skew.Component) error
}

// restartGroups holds the pods that are swapped together, in stop order.
var restartGroups = []struct {
	name Pods
	pods []skew.Component
}{
	{Servers, []skew.Component{skew.APIServer, skew.Etcd}},
	{Controllers, []skew.Component{skew.ControllerManager, skew.Scheduler}},
}

// RestartSteps returns steps for [Pass.ControlPlane] that restart static pods of m with [manifests.Swap]. They are done
// when each new process is healthy. The apiserver stops only while the others are ready, and finishes its requests.
// etcd stops only as a follower, if the quorum allows it, and must return with its data.
// One pass can use them once for each node.
func (r Rolling) RestartSteps(m Machine, restart Restart) []upgrade.Step {
	var undoSteps, swapSteps []upgrade.Step
	validCount := 0
	for _, group := range restartGroups {
		pods := slices.DeleteFunc(slices.Clone(group.pods), func(pod skew.Component) bool { return !slices.Contains(restart.Pods, pod) })
		if validCount += len(pods); len(pods) == 0 {
			continue
		}
		step := restartStep{rolling: r, node: r.newNode(m), group: group.name, pods: pods, restart: restart}
		if swapSteps = append(swapSteps, step); len(restart.Prepare) > 0 {
			undoSteps = slices.Insert(undoSteps, 0, step.newUndoStep())
		}
	}
	if validCount == 0 || validCount != len(restart.Pods) {
		return []upgrade.Step{upgrade.Reject(upgrade.BadInput(
			"Restart.Pods must hold distinct static pods of the control plane, got %q", restart.Pods))}
	}
	return slices.Concat(undoSteps, restart.Prepare, swapSteps)
}

// restartStep restarts the pods of one of restartGroups.
type restartStep struct {
	rolling Rolling
	node    Node
	group   Pods
	pods    []skew.Component
	restart Restart
}

func (p restartStep) Name() string { return restartStepName + string(p.group) }

func (p restartStep) DisplayName() string {
	return restartStepName + strings.Trim(strings.ReplaceAll(fmt.Sprint(p.pods), " ", ", "), "[]")
}

func (restartStep) Timeout() time.Duration { return manifests.Swap{}.Timeout() }

func (p restartStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return p.delegate(ctx, s, manifests.Swap.Next)
}

func (p restartStep) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return p.delegate(ctx, s, manifests.Swap.Undo)
}

func (p restartStep) Preview(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
	swap, err := p.buildSwap(ctx, s)
	if err != nil || len(swap.Pods) == 0 {
		return nil, err
	}
	return swap.Preview(ctx, s)
}

func (p restartStep) delegate(ctx context.Context, s upgrade.State, method stepMethod[manifests.Swap]) (upgrade.Decision, error) {
	swap, err := p.buildSwap(ctx, s)
	if err != nil || len(swap.Pods) == 0 {
		return upgrade.Done("not needed"), err
	}
	return p.node.callSwap(ctx, s, swap, method)
}

// newUndoStep returns a step that precedes [Restart.Prepare], so that its Undo can restart the pods after theirs.
func (p restartStep) newUndoStep() upgrade.Step {
	return steputil.NewStep(steputil.StepSpec{
		Name: undoRestartStepName + string(p.group), Timeout: p.Timeout(),
		Next: func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
			if s.Returned(armAction) || s.Planning {
				return upgrade.Done(""), nil
			}
			// The runner calls Undo only after an action that has Run.
			return upgrade.Do(upgrade.Action{
				ID: armAction, Summary: "prepare the rollback", Repeatable: true, Run: func(context.Context) error { return nil },
			}), nil
		},
		Undo: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			forward := s.ForStep(p.Name())
			again := p
			again.restart = Restart{Skip: func(_ context.Context, pod skew.Component) (bool, error) {
				return !isSwapped(forward, pod), nil
			}}
			return again.Next(ctx, s)
		},
	})
}

// isSwapped reports whether the swap with state s includes pod. The memo of its backup action has a key for each pod.
func isSwapped(s upgrade.State, pod skew.Component) bool {
	return slices.ContainsFunc(s.Attempts, func(a upgrade.Attempt) bool { return a.Memo[string(pod)] != "" })
}

// buildSwap returns the swap of the pods that must restart. It may have no pods.
func (p restartStep) buildSwap(ctx context.Context, s upgrade.State) (manifests.Swap, error) {
	n := p.node
	node, err := n.observeStaticPods(ctx)
	if err != nil {
		return manifests.Swap{}, err
	}
	selected, err := p.selectPods(ctx, s, node)
	swap := manifests.Swap{Node: n.staticPods(node.info), BackupDir: n.StateDir, Independent: p.group == Controllers}
	for _, pod := range selected {
		replacement := manifests.Replacement{Name: string(pod), Restart: true}
		switch pod {
		case skew.APIServer:
			p.addAPIServerGuards(&replacement, node)
		case skew.Etcd:
			p.addMemberGuards(&replacement, s, node)
		default:
		}
		if slices.Contains(p.pods, pod) {
			p.addCallbacks(ctx, &replacement, pod)
		}
		swap.Pods = append(swap.Pods, replacement)
	}
	return swap, err
}

// selectPods returns the pods to restart, in stop order. The selection does not change once the swap has saved it.
func (p restartStep) selectPods(ctx context.Context, s upgrade.State, node controlPlanePods) (selected []skew.Component, err error) {
	selected = slices.DeleteFunc(slices.Clone(p.pods), func(pod skew.Component) bool { return !isSwapped(s, pod) })
	if len(selected) == 0 {
		for _, pod := range p.pods {
			if isNeeded, err := p.needsRestart(ctx, node, pod); err != nil {
				return nil, err
			} else if isNeeded {
				selected = append(selected, pod)
			}
		}
	}
	if slices.Contains(selected, skew.Etcd) { // etcd would wait for the apiserver's watches, and block the kubelet.
		return []skew.Component{skew.APIServer, skew.Etcd}, nil
	}
	return selected, nil
}

func (p restartStep) needsRestart(ctx context.Context, node controlPlanePods, pod skew.Component) (bool, error) {
	if pod == skew.Etcd && !node.hasPod(etcd) {
		return false, nil
	}
	if p.restart.Skip == nil {
		return true, nil
	}
	if isSkipped, err := p.restart.Skip(ctx, pod); !isSkipped || err != nil || p.restart.Edit == nil {
		return !isSkipped, err
	}
	file, err := node.dir.Find(string(pod))
	if err != nil {
		return false, err
	}
	target, err := p.restart.Edit(ctx, pod, file.Manifest)
	return err == nil && !target.Equivalent(file.Manifest), err
}

// addCallbacks adds [Restart.Edit] and [Restart.Check] to replacement.
func (p restartStep) addCallbacks(ctx context.Context, replacement *manifests.Replacement, pod skew.Component) {
	if edit := p.restart.Edit; edit != nil {
		replacement.New = func(current manifests.Manifest) (manifests.Manifest, error) { return edit(ctx, pod, current) }
	}
	if check, builtIn := p.restart.Check, replacement.Check; check != nil {
		replacement.Check = func(ctx context.Context, sandbox manifests.Pod) error {
			if builtIn != nil {
				if err := builtIn(ctx, sandbox); err != nil {
					return err
				}
			}
			return check(ctx, pod)
		}
	}
}
