package k3s

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// maxRecordedImages keeps a baseline within the size limit of a memo.
const maxRecordedImages = 40

// buildSteps returns the steps that upgrade the slot's machine.
func (t slot) buildSteps() []upgrade.Step {
	drainSpec := steputil.StepSpec{
		Name: eviction.Drain{Node: t.label}.Name(), Next: bind(t, machine.drainNode),
		Undo: bind(t, machine.undoDrain), Cleanup: bind(t, machine.cleanUpDrain), Preview: bind(t, machine.previewDrain),
	}
	waitSpec := steputil.StepSpec{
		Name: nodehealth.WaitReady{Node: t.label, Version: t.To}.Name(), Next: bind(t, withDiscovery(machine.waitForHeartbeat)),
		Preview: steputil.NewStaticPreview(upgrade.Action{Summary: "wait for a heartbeat at the new version"}),
	}
	if t.isDynamic {
		drainSpec.DisplayName, waitSpec.DisplayName = "drain "+t.label, "wait for the node of "+t.label
	}
	return []upgrade.Step{
		t.newStep(steputil.StepSpec{
			Name: fmt.Sprintf(stepRecordBaseline, t.label), DisplayName: "inspect " + t.label,
			Next:    bind(t, withDiscovery(machine.recordBaseline)),
			Preview: steputil.NewStaticPreview(upgrade.Action{Summary: "check the datastore and the other servers"}),
		}),
		t.newStep(drainSpec),
		t.newStep(steputil.StepSpec{
			Name: fmt.Sprintf(stepInstall, t.To, t.label), Next: bind(t, withDiscovery(machine.installRelease)),
			Undo: bind(t, withDiscovery(machine.undoInstall)), Preview: bind(t, withDiscovery(machine.previewInstall)),
		}),
		t.newStep(waitSpec),
		t.newStep(steputil.StepSpec{
			Name: fmt.Sprintf(stepCommit, t.label), DisplayName: "verify and uncordon " + t.label,
			Next: bind(t, withDiscovery(machine.commitUpgrade)),
			// A failed run reports a step without Undo as a remaining change, and an uncordon is none.
			Undo: func(context.Context, upgrade.State) (upgrade.Decision, error) {
				return upgrade.Done("nothing to undo"), nil
			},
			Preview: steputil.NewStaticPreview(upgrade.Action{Summary: "verify that the CAs and keys are unchanged, and uncordon"}),
		}),
	}
}

// newStep returns the step of spec, which is skipped if the machine was already up to date.
func (t slot) newStep(spec steputil.StepSpec) upgrade.Step {
	next := spec.Next
	spec.AfterChange = true
	if !t.isDynamic {
		spec.Node = t.label
	}
	spec.Next = func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		if baseline := t.loadBaseline(s); baseline[memoUpToDate] != "" {
			return upgrade.Done("%s already runs %s", cmp.Or(baseline[memoMachine], t.label), t.To), nil
		}
		return next(ctx, s)
	}
	spec.Next, spec.Undo, spec.Cleanup = t.withNodeName(spec.Next), t.withNodeName(spec.Undo), t.withNodeName(spec.Cleanup)
	return steputil.NewStep(spec)
}

func (m machine) waitForHeartbeat(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	return m.waitForHeartbeatAt(ctx, s, m.loadNewVersion(s))
}

// waitForHeartbeatAt waits for a new heartbeat at version. A server's Node is read through that server.
func (m machine) waitForHeartbeatAt(ctx context.Context, s upgrade.State, version skew.Version) (upgrade.Decision, error) {
	if !m.installation.HasNode() {
		return upgrade.Done("%s has no Node", m.Name), nil
	}
	return nodehealth.WaitReady{Client: m.directClient, Node: m.Name, Version: version}.Next(ctx, s)
}

// loadOldVersion returns the version in the baseline. If that is missing it returns
// the zero Version, which compares as an older minor version and so prevents a rollback.
func (m machine) loadOldVersion(s upgrade.State) skew.Version {
	version, _ := skew.ParseKubernetes(m.loadBaseline(s)[memoVersion])
	return version
}

// loadNewVersion returns the version of the new binary, which has a build suffix even if Upgrade.To has none.
func (m machine) loadNewVersion(s upgrade.State) skew.Version {
	version, _ := skew.ParseKubernetes(m.loadBaseline(s)[memoNewVersion])
	return cmp.Or(version, m.To)
}

// recordBaseline saves the machine's versions and the digests of its binary, CAs and keys, before any of them changes.
func (m machine) recordBaseline(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if m.loadBaseline(s) != nil {
		return upgrade.Done("%s runs %s", m.Name, m.loadOldVersion(s)), nil
	}
	if decision, err := m.checkSafeToStop(ctx, s); err != nil || !decision.IsDone() {
		return decision, err
	}
	memo, err := m.observeBaseline(ctx, s)
	return upgrade.Do(upgrade.Action{ID: actionRecordBaseline, Summary: "record the version and digests of " + m.Name, Memo: memo}), err
}

func (m machine) observeBaseline(ctx context.Context, s upgrade.State) (map[string]string, error) {
	version, err := m.fetchVersionIfReady(ctx)
	if err != nil {
		return nil, err
	}
	memo, trustErr := m.fetchTrustDigests(ctx)
	installed, target, identityErr := m.fetchIdentities(ctx)
	drainMode, modeErr := m.loadDrainMode(ctx, s)
	isCordoned, cordonErr := m.hasOwnCordon(ctx)
	member, memberErr := m.observeMember(ctx)
	images, imagesErr := m.listNotStartedImages(ctx, true)
	manifests, manifestsErr := m.readManifests(ctx)
	if err := errors.Join(trustErr, identityErr, modeErr, cordonErr, memberErr, imagesErr, manifestsErr); err != nil {
		return nil, err
	}
	newVersion, err := m.verifyStagedRelease(ctx, s, installed == target)
	if err != nil {
		return nil, err
	}
	memo[memoMachine], memo[memoVersion], memo[memoNewVersion] = m.Name, version.String(), newVersion.String()
	memo[memoOldDigest], memo[memoNewDigest], memo[memoDrainMode] = installed, target, string(drainMode)
	memo[memoNotStartedImages] = strings.Join(images[:min(len(images), maxRecordedImages)], " ")
	memo[memoStaticPods] = strings.Join(slices.Sorted(maps.Keys(manifests)), " ")
	if member != nil {
		if member.Version == "" {
			return nil, m.newNotServingError("its etcd member %s is %s", member.Name, member.State)
		}
		memo[memoEtcdVersion] = member.Version
	}
	if version.Matches(newVersion) && installed == target && !isCordoned {
		memo[memoUpToDate] = memoTrue
	}
	return memo, nil
}

// hasOwnCordon reports whether a run of this recipe has cordoned the machine's Node.
func (m machine) hasOwnCordon(ctx context.Context) (bool, error) {
	if !m.installation.HasNode() {
		return false, nil
	}
	node, err := m.client.CoreV1().Nodes().Get(ctx, m.Name, metav1.GetOptions{})
	return err == nil && eviction.CordonedBy(node, cordonOwner), err
}

// commitUpgrade verifies and uncordons the machine. It ends with a point of no return,
// so that the failure of a later machine does not roll back and restart this healthy one.
func (m machine) commitUpgrade(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if s.Returned(actionCommit) {
		return upgrade.Done("%s is upgraded", m.Name), nil
	}
	if err := m.verifyUpgraded(ctx, s); err != nil {
		return upgrade.Decision{}, err
	}
	if err := m.checkSystemPodsStart(ctx, s, false); err != nil {
		return upgrade.Decision{}, err
	}
	if m.installation.HasNode() {
		uncordon := eviction.Uncordon{Client: m.client, Node: m.Name, Owner: cordonOwner}
		if decision, err := uncordon.Next(ctx, s); err != nil || !decision.IsDone() {
			return decision, err
		}
	}
	// A pod may have had no other Node on which to start.
	if err := m.checkSystemPodsStart(ctx, s, true); err != nil {
		return upgrade.Decision{}, err
	}
	return upgrade.Do(upgrade.Action{
		ID: actionCommit, Summary: fmt.Sprintf("commit %s on %s", m.To, m.Name), Repeatable: true, PointOfNoReturn: true,
	}), nil
}
