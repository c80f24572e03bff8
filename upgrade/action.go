package upgrade

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"
)

const (
	defaultActionTimeout = 30 * time.Second
	maxMemoSize          = 16 << 10
)

// Action is one change that a step proposes.
type Action struct {
	// ID identifies the action within its step, and is the same after a restart.
	// Actions of Undo and Cleanup need IDs that differ from those of Next.
	ID string
	// Summary describes the action in one line.
	Summary string
	// Memo is saved before the action runs, and is returned in [Attempt.Memo]. The memo of a repeated action replaces
	// the earlier one. It must not hold secrets, and its keys and values may total at most 16 KiB.
	Memo map[string]string
	// Repeatable means that the action is idempotent. If it is false, and the step proposes the action again while its
	// outcome is unknown, the run stops for the operator. To avoid that, store a value in Memo, such as a boot ID,
	// from which the step can tell whether the action took effect.
	Repeatable bool
	// PointOfNoReturn means that the action is irreversible. Once it may have taken effect, neither this step nor an
	// earlier one is undone.
	PointOfNoReturn bool
	// ForwardOnly marks a point of no return after which the run must finish, because ending it would leave the cluster
	// inconsistent. A failure or timeout then halts the run as [NeedsOperator] with its locks held, and
	// [Pipeline.Abort] fails.
	ForwardOnly bool
	// Outage describes what the action makes unavailable, if anything.
	Outage string
	// Diff shows how the action changes a file, as a unified diff. Only [Pipeline.Plan] uses it.
	Diff string
	// Timeout bounds Run. The default is 30 seconds, and a plan marks an action that has more.
	Timeout time.Duration
	// Run makes the change. If it is nil, the runner only saves Memo, PointOfNoReturn and ForwardOnly.
	Run func(ctx context.Context) error

	// parts is set for a batch of a concurrent [Together]. Each part has its own attempt, and Run runs them all.
	parts []actionPart
	// node is the node of the branch that proposed the action, within a [Together].
	node string
}

// actionPart is an action together with the result of its Run. The result is nil until Run has returned.
type actionPart struct {
	Action
	result *atomic.Pointer[actionResult]
}

type actionResult struct {
	err     error
	endTime time.Time
}

// setResult stores err, unless a result is already stored.
func (p actionPart) setResult(err error) {
	p.result.CompareAndSwap(nil, &actionResult{err, time.Now()})
}

// listParts returns the parts of a batch, or the action itself as a single part.
func (a Action) listParts() []actionPart {
	if a.parts != nil {
		return a.parts
	}
	return []actionPart{{a, new(atomic.Pointer[actionResult])}}
}

func (a Action) getTimeout() time.Duration { return cmp.Or(a.Timeout, defaultActionTimeout) }

// hasEffect reports whether the action does more than save a memo.
func (a Action) hasEffect() bool { return a.Run != nil || a.isIrreversible() }

func (a Action) isIrreversible() bool { return a.PointOfNoReturn || a.ForwardOnly }

func (a Action) measureMemo() (size int) {
	for key, value := range a.Memo {
		size += len(key) + len(value)
	}
	return size
}
