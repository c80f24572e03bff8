package kubeadm

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// Render is the step in which the target kubeadm renders the node's manifests into the state directory. Before any
// change, it rejects what would lose a setting or fail later:
//   - an edit that is neither kept nor discarded
//   - a different etcd data directory
//   - a setting that the target's binaries do not accept
//   - a failing dry run of [Finish]
//   - too little disk space
type Render struct{ Node Node }

// Name implements [upgrade.Step].
func (r Render) Name() string { return r.Node.formatStepName(renderStepName) }

// Next implements [upgrade.Step].
func (r Render) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	n := r.Node
	if s.Returned(renderAction) {
		return n.withPlan(ctx, s, func(plan nodePlan) (upgrade.Decision, error) { return r.verifySavedManifests(ctx, s, plan) })
	}
	if err := checkNoRotation(ctx, n.machine()); err != nil {
		return upgrade.Decision{}, err
	}
	plan, err := n.inspectCached(ctx, s, inspectForUpgrade)
	if err != nil {
		return upgrade.Decision{}, err
	}
	if plan.NeverPull { // A missing image can then be reported before the first action.
		if _, err := n.newPullStep(plan).Next(ctx, s); err != nil {
			return upgrade.Decision{}, err
		}
	}
	memo, err := json.Marshal(plan)
	if err != nil {
		return upgrade.Decision{}, err
	}
	action := upgrade.Action{
		ID: renderAction, Summary: "save the new manifests in " + n.StateDir + summarizeEdits(plan.edits),
		Repeatable: true, Memo: map[string]string{nodePlanKey: string(memo)},
	}
	switch {
	case plan.changesPods() || plan.KeepsKubeletEdits || changesRecord(plan.edits):
		action.Run = func(ctx context.Context) error {
			return errors.Join(n.scheduleExpiry(ctx, s), n.writeFiles(ctx, n.renderedPath(s, ""), plan.files),
				n.saveKeptEdits(ctx, plan.edits))
		}
	case s.Planning:
		return r.verifySavedManifests(ctx, s, plan)
	}
	return upgrade.Do(action), nil // Without Run, the action only saves the memo.
}

// verifySavedManifests returns Done if the node has the target manifest of each pod that changes.
func (r Render) verifySavedManifests(ctx context.Context, s upgrade.State, plan nodePlan) (upgrade.Decision, error) {
	if !plan.changesPods() {
		return upgrade.Done("the manifests already match %s", r.Node.targetVersion()), nil
	}
	pods := slices.Sorted(maps.Keys(plan.Changes))
	for _, pod := range pods {
		if _, err := r.Node.loadTargetManifest(ctx, s, plan, pod); err != nil {
			return upgrade.Decision{}, err
		}
	}
	return upgrade.Done("new manifests for %s", strings.Join(pods, ", ")), nil
}
