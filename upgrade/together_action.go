package upgrade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
)

// This file converts the actions that the branches of a [Together] propose into actions of the Together.

// batchID is the ID of a batch. It is never stored, because only the parts of a batch have attempts.
const batchID = "batch"

// qualifyAction returns the proposed action with its step's name in its ID, and with the memo entries for a rollback.
func (b branchResult) qualifyAction(scoped State, phase Phase) Action {
	stepState := scoped.ForStep(b.step.Name())
	qualify := func(action Action) Action {
		last, _ := stepState.Attempt(action.ID)
		action.ID, action.node = formatActionIDPrefix(b.step)+action.ID, cmp.Or(action.node, b.Node)
		if phase != PhaseRunning || !action.hasEffect() || scoped.Planning {
			return action
		}
		memo := map[string]string{effectMemoKey: effectChange}
		maps.Copy(memo, action.Memo)
		action.Memo = memo
		if isChangeAttempt(last) {
			memo[earlierAttemptMemoKey] = "true"
		}
		if action.isIrreversible() {
			// The mark moves to the memo. On the Together itself, it would keep the other branches from being undone.
			action.PointOfNoReturn, memo[effectMemoKey] = false, effectIrreversible
		}
		return action
	}
	action := qualify(b.Action)
	action.parts = slices.Clone(action.parts) // It is set if the step is a nested Together.
	for index := range action.parts {
		action.parts[index].Action = qualify(action.parts[index].Action)
	}
	return action
}

// buildBatch returns one action that saves memoActions and runs proposals concurrently. It omits the proposals that are
// in backoff after a failure. If nothing else remains, it returns the first of those, and the runner waits for it.
func buildBatch(scoped State, phase Phase, memoActions []Action, proposals []branchResult) Action {
	actions := memoActions
	for _, proposal := range proposals {
		if computeRetryDelay(proposal.lastAttempt, scoped.Now) <= 0 {
			actions = append(actions, proposal.qualifyAction(scoped, phase))
		}
	}
	switch len(actions) {
	case 0:
		return proposals[0].qualifyAction(scoped, phase)
	case 1:
		return actions[0]
	}
	return mergeActions(actions)
}

// mergeActions returns a batch whose parts are actions, and whose Run runs them concurrently.
func mergeActions(actions []Action) Action {
	batch := Action{ID: batchID, Summary: actions[len(actions)-1].Summary, Repeatable: true}
	var runnable []Action
	for _, action := range actions {
		action.parts = action.listParts()
		batch.parts = append(batch.parts, action.parts...)
		if action.Run != nil {
			runnable, batch.Timeout = append(runnable, action), max(batch.Timeout, action.getTimeout())
		}
	}
	if len(runnable) == 0 {
		return batch
	}
	batch.Summary = runnable[0].Summary
	if len(runnable) > 1 {
		batch.Summary += fmt.Sprintf(", and %d more", len(runnable)-1)
	}
	batch.Run = func(ctx context.Context) error {
		errs := make([]error, len(runnable))
		runConcurrently(len(runnable), func(index int) { errs[index] = runBatchAction(ctx, runnable[index]) })
		return errors.Join(errs...)
	}
	return batch
}

// runBatchAction runs action with its own timeout, and stores the result in its parts as soon as it returns.
func runBatchAction(ctx context.Context, action Action) error {
	ctx, cancel := context.WithTimeout(ctx, action.getTimeout())
	defer cancel()
	err := action.Run(ctx)
	for _, part := range action.parts {
		part.setResult(err)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", action.Summary, err)
	}
	return nil
}

// round is the queue of the branches that proposed an action at the last observation of all branches.
//
// A sequential Together runs one action for each call. Observing all branches for each would cost time quadratic in
// their number. So within a round it observes only two: the branch that has just acted, to detect a failure, and the
// next one, so that its precondition sees the previous action. A round is only a cache in the runner's memory, and
// discarding it is always safe.
type round struct {
	title     string
	phase     Phase
	start     time.Time
	scope     *attemptScope
	positions []position
	// queue starts with the branch whose action was proposed last.
	queue []branchResult
}

// proposeHead returns the action at the head of the queue, and stores the round for the runner's next call.
func (r *round) proposeHead(s State) Decision {
	if s.round != nil {
		s.round.Store(r)
	}
	s.scope = r.scope
	return setNode(Do(r.queue[0].qualifyAction(s, r.phase)), r.queue[:1])
}

// takeRound returns the runner's round with the latest attempt added to its scope. It returns nil if the round belongs
// to another step or phase, is exhausted, is older than the longest poll interval, or if its last action was not saved.
func (t Together) takeRound(s State, phase Phase) *round {
	if s.round == nil || len(s.Attempts) == 0 {
		return nil
	}
	r := s.round.Swap(nil)
	if r == nil || r.title != t.Title || r.phase != phase || len(r.positions) != len(t.Lanes) {
		return nil
	}
	head, latest := r.queue[0], s.Attempts[len(s.Attempts)-1]
	isExpired := s.Now.Sub(r.start).Abs() > syncutil.MaxPollInterval
	if len(r.queue) == 1 || isExpired || latest.ID != formatActionIDPrefix(head.step)+head.Action.ID {
		return nil
	}
	latest.ID = head.Action.ID
	attempts := slices.Clone(r.scope.attemptsByStep[head.step.Name()])
	attempts = slices.DeleteFunc(attempts, func(a Attempt) bool { return a.ID == latest.ID })
	r.scope.attemptsByStep[head.step.Name()] = append(attempts, latest)
	return r
}

// continueRound proposes the next action of the current round. If ok is false, all branches must be observed.
func (t Together) continueRound(ctx context.Context, s State, phase Phase) (decision Decision, ok bool, err error) {
	r := t.takeRound(s, phase)
	if r == nil {
		return Decision{}, false, nil
	}
	scoped := s
	scoped.scope, scoped.round = r.scope, nil
	for queueIndex, queued := range r.queue {
		result := t.observeBranch(ctx, scoped, phase, queued.branchIndex, r.positions[queued.branchIndex])
		switch {
		case !ClassOf(result.err).isRetryable():
			return Decision{Node: result.Node}, true, result.err
		case result.isProposal() && result.needsOperator():
			return Decision{}, false, nil
		case queueIndex > 0 && result.isProposal() && result.doneCount == queued.doneCount:
			// A branch that has advanced is skipped, because its position must be saved before its next action.
			r.queue = r.queue[queueIndex:]
			r.queue[0] = result
			return r.proposeHead(s), true, nil
		}
	}
	return Decision{}, false, nil
}
