package kubeadm

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	defaultReturnTimeout = 20 * time.Minute
	// bootIDTimeout bounds a call to a machine that may be down, and may then drop packets without a response.
	bootIDTimeout = 5 * time.Second
	// rebootHookTimeout bounds [Reboot.Start], whose connection may end without a response.
	rebootHookTimeout = time.Minute
)

// Reboot drains, patches and reboots each node, and waits for its return before it starts the next.
// A new boot ID proves each reboot, and no run reboots a node twice. See docs/maintenance.md.
type Reboot struct {
	// Rolling holds the cluster. Its Client is required.
	Rolling Rolling
	// Patch, if set, is called on each drained node before its reboot. It must not reboot the node itself.
	Patch Hook
	// Start begins the reboot. The default runs "systemctl reboot" on the node. Unlike other hooks, it is called at most
	// once for a node, has a timeout of one minute, and may return an error because the machine has gone down.
	Start Hook
	// TimeLimit is how long a node may take to return. The run then stops for the operator, and keeps the lock.
	// Until then [eviction.Failover] leaves the node alone. The default is 20 minutes.
	TimeLimit time.Duration
}

// Steps returns the steps of the rolling reboot.
func (b Reboot) Steps() []upgrade.Step {
	if b.TimeLimit < 0 {
		return []upgrade.Step{upgrade.Reject(upgrade.BadInput("Reboot.TimeLimit must not be negative, got %v", b.TimeLimit))}
	}
	b.TimeLimit = cmp.Or(b.TimeLimit, defaultReturnTimeout)
	if b.Start == nil {
		b.Start = ShellOnNode("systemctl reboot")
	}
	return b.Rolling.Steps(Pass{
		Name: rebootPassName, Drain: true, Commit: true, verifiesReadiness: true,
		KeepLeader:   true, // The reboot step transfers the leadership, after the apiserver has stopped.
		ControlPlane: func(m Machine) []upgrade.Step { return nodeReboot{b, m, true}.listSteps() },
		Worker:       func(m Machine) []upgrade.Step { return nodeReboot{b, m, false}.listSteps() },
	})
}

// nodeReboot holds the steps of one node.
type nodeReboot struct {
	Reboot
	machine        Machine
	isControlPlane bool
}

func (b nodeReboot) listSteps() []upgrade.Step {
	steps := []upgrade.Step{
		steputil.NewStep(steputil.StepSpec{
			Name: rebootStepName, Next: b.startReboot, Undo: b.restoreNode, Cleanup: b.restoreNode,
			Preview: steputil.NewStaticPreview(b.newRebootAction("", "")),
		}),
		steputil.NewStep(steputil.StepSpec{Name: awaitReturnStepName, Timeout: upgrade.NoTimeout, Next: b.awaitReturn}),
	}
	patch := b.Patch.newAction(b.machine, patchAction, "patch "+b.machine.Name)
	patch.PointOfNoReturn = true // A node that may be partially patched stays cordoned.
	// The step exists without a hook too, so that a run that is resumed without one keeps its position.
	spec := steputil.StepSpec{
		Name: patchStepName, Timeout: 3 * steputil.DefaultHookTimeout,
		Next: func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
			if b.Patch == nil || s.Returned(patchAction) {
				return upgrade.Done(""), nil
			}
			return upgrade.Do(patch), nil
		},
	}
	if b.Patch != nil {
		spec.Preview = steputil.NewStaticPreview(patch)
	}
	return append([]upgrade.Step{steputil.NewStep(spec)}, steps...)
}

// startReboot is done when Start may have been called, or the machine has rebooted for another reason.
func (b nodeReboot) startReboot(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	baseline, hasBaseline := s.Attempt(baselineAction)
	if !hasBaseline {
		return b.recordBaseline(ctx)
	}
	started, oldBootID := upgrade.Done("the reboot has started"), baseline.Memo[bootIDKey]
	markerPath := rebootMarkerPrefix + s.RunID
	last, wasAttempted := s.Attempt(rebootAction)
	if last.Outcome == upgrade.OutcomeReturned {
		return started, nil
	}
	if wasAttempted && last.Outcome != upgrade.OutcomeNotApplied {
		// The action writes the marker before it calls Start, and a boot deletes it. It is read before the boot ID, so
		// its absence and the old boot ID together prove that Start was not called.
		statCtx, cancel := context.WithTimeout(ctx, bootIDTimeout)
		defer cancel()
		if _, err := b.machine.Host.Stat(statCtx, markerPath); !errors.Is(err, fs.ErrNotExist) {
			return started, ctx.Err()
		}
	}
	if bootID, err := b.readBootID(ctx); err != nil || bootID != oldBootID {
		return started, err
	}
	if decision, err := b.prepareNode(ctx, s); err != nil || !decision.IsDone() {
		return decision, err
	}
	return upgrade.Do(b.newRebootAction(oldBootID, markerPath)), nil
}

func (b nodeReboot) readBootID(ctx context.Context) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, bootIDTimeout)
	defer cancel()
	return readBootID(ctx, b.machine.Host)
}

func (b nodeReboot) newRebootAction(oldBootID, markerPath string) upgrade.Action {
	m := b.machine
	action := upgrade.Action{
		ID: rebootAction, Summary: "reboot " + m.Name, Repeatable: true, PointOfNoReturn: true, Timeout: rebootHookTimeout,
		Run: func(ctx context.Context) error {
			bootID, err := b.readBootID(ctx)
			if err == nil && bootID != oldBootID {
				return nil
			}
			if err == nil {
				err = m.Host.WriteFile(ctx, markerPath, strings.NewReader(bootID+"\n"), host.WriteOptions{})
			}
			if err != nil {
				return upgrade.Errorf(upgrade.Transient, upgrade.AsError(err).Reason, "%w", err).Unapplied()
			}
			// An error does not prove that the machine stays up, so it must neither start a rollback nor allow a retry.
			if err := steputil.RemoveHookOutput(b.Start(ctx, m)); err != nil {
				return upgrade.Errorf(upgrade.Transient, ReasonHookFailed, "%s", err.Error())
			}
			return nil
		},
	}
	if count := len(b.Rolling.ControlPlanes); b.isControlPlane && count < 3 {
		action.Outage = "the API is down until the node returns, unless there is another apiserver and etcd is external"
	}
	return action
}
