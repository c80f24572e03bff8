package upgrade

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
)

// maxStoredTextSize bounds a message in the journal.
const maxStoredTextSize = 4 << 10

// record is a run's durable state, described in docs/formats.md.
//
// A save may append only the header and pendingChanges to the journal. The header may therefore be assigned freely, but
// any other change must go through commitChange or set needsSnapshot.
type record struct {
	Pipeline string `json:"pipeline"`
	ID       string `json:"id"`
	header
	Steps []stepRecord `json:"steps"`
	// Failure is why the run failed, and Left is the progress of its rollback. Both are set or neither is.
	Failure *Error `json:"failure,omitempty"`
	Left    *Left  `json:"left,omitempty"`

	// stepNames holds the names of Steps, and stepIndexes maps them to their indexes. Both are immutable.
	stepNames   []string
	stepIndexes map[string]int
	// isStored is false for a new run until its first save.
	isStored bool
	// pendingChanges holds the changes of Steps since the last save.
	pendingChanges []stepChange
	needsSnapshot  bool
}

// header is the part of a record whose size does not depend on the number of steps.
type header struct {
	Phase Phase `json:"phase"`
	// StepIndex is the index of the current step. It decreases during a rollback and a cleanup.
	StepIndex int `json:"current"`
	// Started is when the current step began in this phase, moved forward by the time for which the run was stopped.
	Started time.Time `json:"started"`
	// Gaps holds the longest intervals since Started in which no runner polled the step.
	Gaps  []gap     `json:"gaps,omitempty"`
	Saved time.Time `json:"saved"`
	// RunnerID identifies the runner that saved last. It is empty while the run is stopped for or by the operator.
	RunnerID string `json:"runner"`
	// Resumed is when the step's clock was last restarted after a stop.
	Resumed time.Time `json:"resumed"`
	// Lease is set from the save of an action's intent until the save of its outcome.
	Lease *lease `json:"acting,omitempty"`
	// Wait is why the current step waits, or why the run has stopped.
	Wait waitRecord `json:"waiting,omitzero"`
	// UnknownActionID is the ID of the current step's action whose unknown outcome awaits [Pipeline.Settle].
	UnknownActionID string `json:"inDoubt,omitempty"`
	// IsCleanupBlocked means that the current step's cleanup has failed or timed out, so [Pipeline.Abandon] may skip it.
	IsCleanupBlocked bool `json:"stuck,omitempty"`
	// PauseBefore, if positive, is the index of the step before which the run pauses.
	PauseBefore int `json:"pauseBefore,omitempty"`
	// Approved holds the names of the current step's [Approval] gates that have been approved.
	Approved []string `json:"approved,omitempty"`
	// IsAbandoned means that the operator has called [Pipeline.Abandon]. The cleanup then runs even if a lock is lost.
	IsAbandoned bool `json:"abandoned,omitempty"`
}

type waitRecord struct {
	Since   time.Time `json:"since"`
	Reason  Reason    `json:"reason"`
	Message string    `json:"message,omitempty"`
	// Approvals holds the names of the [Approval] gates that are waiting.
	Approvals []string `json:"approvals,omitempty"`
}

type stepRecord struct {
	Name string `json:"name"`
	// DisplayName is set if it differs from Name. It is stored for [Inspect], which has no steps to call.
	DisplayName string    `json:"displayName,omitempty"`
	Attempts    []Attempt `json:"attempts,omitempty"`
	stepMarks

	// attemptIndexes maps action IDs to indexes of Attempts. It is built on first use.
	attemptIndexes map[string]int
}

// stepMarks summarizes a step's attempts for a rollback. Attempts alone would not do: it holds only the latest attempt
// at each action, and an earlier one may have taken effect.
type stepMarks struct {
	// NoReturn is the summary of the first irreversible action that may have taken effect.
	NoReturn string `json:"noReturn,omitempty"`
	// ForwardOnly is the summary of the first [Action.ForwardOnly] action that may have taken effect.
	ForwardOnly string `json:"forwardOnly,omitempty"`
	// HasChanged means that an action of Next may have changed something.
	HasChanged bool `json:"touched,omitempty"`
	// NoCleanup means that the step is known not to be a [Cleaner]. [Abandon] needs this, as it has no steps.
	NoCleanup bool `json:"noCleanup,omitempty"`
}

// newRecord returns a run of p that has not started, and so has no ID.
func newRecord(p Pipeline, now time.Time) *record {
	rec := &record{Pipeline: p.Name, header: header{Phase: PhaseRunning, Started: now, Saved: now}, needsSnapshot: true}
	for _, step := range p.Steps {
		rec.Steps = append(rec.Steps, stepRecord{Name: step.Name()})
	}
	if len(rec.Steps) == 0 {
		rec.Phase = PhaseSucceeded
	}
	rec.indexSteps()
	rec.setDisplayNames(p.Steps)
	return rec
}

func (r *record) indexSteps() {
	r.stepIndexes = make(map[string]int, len(r.Steps))
	for index, step := range r.Steps {
		r.stepNames, r.stepIndexes[step.Name] = append(r.stepNames, step.Name), index
	}
}

// setDisplayNames takes the display names from steps. The journal receives them with its next snapshot.
func (r *record) setDisplayNames(steps []Step) {
	for index, step := range steps {
		stored := &r.Steps[index]
		if stored.DisplayName = getDisplayName(step); stored.DisplayName == stored.Name {
			stored.DisplayName = ""
		}
	}
}

// getDisplayName returns the display name of the step with the given name.
func (r *record) getDisplayName(name string) string {
	if index, found := r.stepIndexes[name]; found {
		return cmp.Or(r.Steps[index].DisplayName, name)
	}
	return name
}

// describeLeft returns a copy of r.Left whose text shows display names, or nil if the run has not failed.
func (r *record) describeLeft() *Left {
	if r.Left == nil {
		return nil
	}
	left := *r.Left
	left.displayNames = map[string]string{}
	for _, step := range r.Steps {
		if step.DisplayName != "" {
			left.displayNames[step.Name] = step.DisplayName
		}
	}
	return &left
}

func (r *record) currentStep() *stepRecord { return &r.Steps[r.StepIndex] }

func (r *record) isStopped() bool { return r.RunnerID == "" }

func (r *record) hasChanges() bool {
	return slices.ContainsFunc(r.Steps, func(step stepRecord) bool { return step.HasChanged })
}

// isRejected reports whether the run ended with an [Invalid] error before it had changed anything.
func (r *record) isRejected() bool {
	return r.Phase == PhaseFailed && r.Failure.Class == Invalid && !r.hasChanges()
}

// findForwardOnlyAction returns the summary of the first action that prevents a rollback of the whole run, or "".
func (r *record) findForwardOnlyAction() (summary string) {
	for _, step := range r.Steps {
		summary = cmp.Or(summary, step.ForwardOnly)
	}
	return summary
}

// isConsistent reports whether a decoded record has the fields that its phase requires. The runner relies on them.
func (r *record) isConsistent() bool {
	hasValidIndex := r.StepIndex >= 0 && r.StepIndex < len(r.Steps)
	hasFailed := r.Failure != nil && r.Left != nil
	switch r.Phase {
	case PhaseRunning:
		return hasValidIndex && r.Failure == nil
	case PhaseRollingBack:
		return hasValidIndex && hasFailed
	case PhaseCleaningUp:
		return hasValidIndex && (r.Failure == nil || hasFailed)
	case PhaseSucceeded:
		return r.Failure == nil
	case PhaseFailed:
		return hasFailed
	}
	return r.Phase == phaseCleared
}

// newStoredError returns err as the journal stores it: without a Cause, with credentials masked, and truncated.
func newStoredError(err error) *Error {
	e := flattenError(err)
	return &Error{
		Class: e.Class, Reason: e.Reason, Subject: redact.String(e.Subject),
		Message: truncateText(e.formatDetail()), Hint: redact.String(e.Hint), NotApplied: e.NotApplied,
	}
}

// truncateText cuts text at maxStoredTextSize. The result is valid UTF-8, so a save and a load do not change it.
func truncateText(text string) string {
	if len(text) > maxStoredTextSize {
		text = text[:maxStoredTextSize] + "…"
	}
	return strings.ToValidUTF8(text, "\uFFFD")
}
