package upgrade

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
)

// This file observes the branches of a [Together], and merges their results into one decision.

// stepCall is a step of a branch, and the method that the current phase calls on it.
type stepCall struct {
	step   Step
	method StepFunc
}

// listStepCalls returns the calls that phase makes on branch, in order.
func listStepCalls(scoped State, branch []Step, phase Phase) (calls []stepCall) {
	order := slices.Backward(branch)
	if phase == PhaseRunning {
		order = slices.All(branch)
	}
	for _, step := range order {
		attempts := scoped.ForStep(step.Name()).Attempts
		irreversibleIndex := slices.IndexFunc(attempts, isIrreversibleAttempt)
		switch selectVisit(step, phase, stepHistory{
			hasAttempts:    len(attempts) > 0,
			hasChanged:     slices.ContainsFunc(attempts, isChangeAttempt),
			isIrreversible: irreversibleIndex >= 0,
		}) {
		case visitCall:
			method, _ := findStepFunc(step, phase)
			calls = append(calls, stepCall{step, method})
		case visitNoReturn:
			noReturn := NoReturn("%s", attempts[irreversibleIndex].Summary)
			return append(calls, stepCall{step, func(context.Context, State) (Decision, error) { return noReturn, nil }})
		}
	}
	return calls
}

// position is the progress of a branch in one phase. It is saved in a memo, so that a step that is done is not called
// again.
type position struct {
	// doneCount is the number of the branch's calls that are done, and since is when the next one became current.
	doneCount int
	since     time.Time
}

// newPositionsAction returns the action that saves the positions in results. Its memo maps each branch index to
// "DONECOUNT UNIXMILLI".
func newPositionsAction(phase Phase, results []branchResult) Action {
	memo := make(map[string]string, len(results))
	for index, result := range results {
		memo[strconv.Itoa(index)] = fmt.Sprint(result.doneCount, result.since.UnixMilli())
	}
	return Action{ID: formatPositionsID(phase), Summary: "record the progress of each branch", Memo: memo, Repeatable: true}
}

// loadPositions returns the saved position of each branch. A branch without one is at its start.
func (t Together) loadPositions(s State, phase Phase) []position {
	saved, _ := s.Attempt(formatPositionsID(phase))
	positions := make([]position, len(t.Lanes))
	for index := range positions {
		countText, sinceText, _ := strings.Cut(saved.Memo[strconv.Itoa(index)], " ")
		doneCount, _ := strconv.Atoi(countText)
		positions[index] = position{since: s.getUnadjustedStart()}
		if since, err := strconv.ParseInt(sinceText, 10, 64); err == nil {
			positions[index] = position{max(doneCount, 0), time.UnixMilli(since).UTC()}
		}
	}
	return positions
}

// branchResult is the first step of a branch that is not done, with its decision or error.
// If all steps are done, it has the decision of the last one.
type branchResult struct {
	branchIndex int
	position
	step Step
	Decision
	// lastAttempt is the latest attempt at the proposed action.
	lastAttempt Attempt
	err         error
}

func (b branchResult) isProposal() bool { return b.err == nil && b.Verdict == VerdictDo }

func (b branchResult) needsOperator() bool { return shouldAwaitOperator(b.Action, b.lastAttempt) }

// decide implements Next, Undo and Cleanup.
func (t Together) decide(ctx context.Context, s State, phase Phase) (Decision, error) {
	if decision, ok, err := t.continueRound(ctx, s, phase); ok {
		return decision, err
	}
	if err := t.validate(); err != nil {
		return Decision{}, err
	}
	scoped, positions := t.buildScopedState(s), t.loadPositions(s, phase)
	results := make([]branchResult, len(t.Lanes))
	runConcurrently(len(t.Lanes), func(index int) {
		results[index] = t.observeBranch(ctx, scoped, phase, index, positions[index])
	})

	var memoActions []Action
	hasAdvanced := func(result branchResult) bool { return result.doneCount != positions[result.branchIndex].doneCount }
	if !s.Planning && slices.ContainsFunc(results, hasAdvanced) {
		memoActions = []Action{newPositionsAction(phase, results)}
	}
	byVerdict, err := groupResults(results)
	proposals, waits := sortProposals(byVerdict[VerdictDo]), byVerdict[VerdictWait]
	isFinished := err == nil && len(proposals) == 0 && len(waits) == 0
	// The order of the cases matters. A retryable error or a wait in one branch must not delay another branch's action,
	// and positions must be saved no later than the next action, which may invalidate a step that is done.
	switch {
	case !ClassOf(err).isRetryable():
		return setNode(Decision{}, byVerdict[verdictError]), err
	case isFinished && len(byVerdict[VerdictNoReturn]) > 0:
		return setNode(NoReturn("%s", joinMessages(byVerdict[VerdictNoReturn])), byVerdict[VerdictNoReturn]), nil
	case isFinished:
		return setNode(Done("%s", joinMessages(byVerdict[VerdictDone])), results), nil
	case t.Concurrent && !s.Planning && len(proposals) > 0 && !proposals[0].needsOperator():
		return setNode(Do(buildBatch(scoped, phase, memoActions, proposals)), proposals), nil
	case len(memoActions) > 0:
		return Do(memoActions[0]), nil
	case len(proposals) > 0:
		next := &round{
			title: t.Title, phase: phase, start: s.Now, scope: scoped.scope, positions: positions, queue: proposals,
		}
		return next.proposeHead(s), nil
	case err != nil:
		return setNode(Decision{}, byVerdict[verdictError]), err
	}
	return setNode(mergeWaits(s, waits), waits), nil
}

// setNode returns decision with the node of results, unless they have different nodes.
func setNode(decision Decision, results []branchResult) Decision {
	if len(results) > 0 && !slices.ContainsFunc(results, func(r branchResult) bool { return r.Node != results[0].Node }) {
		decision.Node = results[0].Node
	}
	return decision
}

// verdictError is the key under which groupResults returns the results with an error.
const verdictError Verdict = -1

// groupResults returns the results by verdict, and their joined errors.
func groupResults(results []branchResult) (map[Verdict][]branchResult, error) {
	var errs []error
	byVerdict := map[Verdict][]branchResult{}
	for _, result := range results {
		if result.err != nil {
			errs, result.Verdict = append(errs, result.err), verdictError
		}
		byVerdict[result.Verdict] = append(byVerdict[result.Verdict], result)
	}
	return byVerdict, errors.Join(errs...)
}

// observeBranch calls the steps of one branch, beginning at start, until one is not done.
func (t Together) observeBranch(ctx context.Context, scoped State, phase Phase, index int, start position) branchResult {
	result := branchResult{branchIndex: index, position: start, Decision: Done("")}
	calls := listStepCalls(scoped, t.Lanes[index], phase)
	for ; result.doneCount < len(calls); result.position = (position{result.doneCount + 1, scoped.Now}) {
		call, elapsed := calls[result.doneCount], scoped.Since(result.since)
		stepState := scoped.ForStep(call.step.Name())
		stepState.Started, stepState.unadjustedStart = scoped.Now.Add(-elapsed), result.since
		result.step = call.step
		stepState.Overdue = scoped.Overdue || isPastOwnTimeout(call.step, phase, elapsed)
		if result.Decision, result.err = call.method(ctx, stepState); result.err == nil {
			result.err = validateDecision(result.Decision, phase)
		}
		result.Node = cmp.Or(result.Node, getNodeName(call.step))
		if result.err != nil || !result.IsDone() {
			result.lastAttempt, _ = stepState.Attempt(result.Action.ID)
			result.applyRules(phase, elapsed)
			break
		}
	}
	return result
}

// applyRules applies the rule for non-repeatable actions, and the timeout of a step that has been current for elapsed.
// In a rollback or cleanup, only the timeout of the Together applies.
func (b *branchResult) applyRules(phase Phase, elapsed time.Duration) {
	if b.Verdict == VerdictDo && shouldAwaitEffect(b.Action, b.lastAttempt) {
		node := b.Node
		b.Decision = newAwaitEffectDecision(b.Action)
		b.Node = node
	}
	if isPastOwnTimeout(b.step, phase, elapsed) && ClassOf(b.err).isRetryable() {
		b.err = newTimeoutError(getOwnTimeout(b.step), cmp.Or(b.err, newWaitError(b.Decision)))
	}
	if b.err != nil {
		b.err = wrapStepError(b.step, b.err)
	}
}

func isPastOwnTimeout(step Step, phase Phase, elapsed time.Duration) bool {
	timeout := getOwnTimeout(step)
	return phase == PhaseRunning && timeout > 0 && elapsed > timeout
}

// mergeWaits returns a wait that ends when the first of waits would.
func mergeWaits(s State, waits []branchResult) Decision {
	merged := Wait(waits[0].Reason, "%s", joinMessages(waits))
	var wakeFuncs []func(context.Context) error
	for _, wait := range waits {
		interval := wait.pollInterval
		if interval <= 0 && wait.wake == nil {
			interval = syncutil.ComputePollInterval(s.Since(wait.since))
		}
		if interval > 0 {
			merged.pollInterval = min(cmp.Or(merged.pollInterval, syncutil.MaxPollInterval), interval)
		}
		if wait.wake != nil {
			wakeFuncs = append(wakeFuncs, wait.wake)
		}
		merged.approvals = append(merged.approvals, wait.approvals...)
	}
	if len(wakeFuncs) == 0 {
		return merged
	}
	return merged.WakeOn(func(ctx context.Context) error {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		errs := make(chan error, len(wakeFuncs))
		runConcurrently(len(wakeFuncs), func(index int) {
			defer cancel()
			errs <- wakeFuncs[index](ctx)
		})
		return <-errs
	})
}

// sortProposals orders proposals by priority. An action with an unknown outcome is first, so that the run stops before
// any other action. Actions that only save a memo follow. The least recently attempted action is next, so that a
// branch that keeps failing does not starve the others.
func sortProposals(proposals []branchResult) []branchResult {
	rank := func(proposal branchResult) int {
		switch {
		case proposal.needsOperator():
			return 0
		case proposal.Action.Run == nil:
			return 1
		}
		return 2
	}
	slices.SortStableFunc(proposals, func(a, b branchResult) int {
		return cmp.Or(rank(a)-rank(b), a.lastAttempt.Started.Compare(b.lastAttempt.Started))
	})
	return proposals
}

func joinMessages(results []branchResult) string {
	var messages []string
	for _, result := range results {
		if result.Message != "" {
			messages = append(messages, result.Message)
		}
	}
	return strings.Join(messages, "; ")
}
