package upgrade

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"
)

// RunStatus is the state of a run according to its journal.
type RunStatus struct {
	Pipeline string `json:"pipeline"`
	// RunID identifies the run, for example to break its lock.
	RunID string `json:"runID"`
	Phase Phase  `json:"phase"`
	// Step is the name of the current step or, if the run has failed, of the step that failed.
	Step string `json:"step,omitempty"`
	// DisplayName is the name of Step to show to an operator. See [DisplayNamer].
	DisplayName string `json:"displayName,omitempty"`
	// StepNumber is the position of Step, counted from 1.
	StepNumber int `json:"stepNumber,omitempty"`
	StepCount  int `json:"stepCount"`
	// Reason and Message describe the current action or wait, or why the run has stopped or ended.
	Reason  Reason `json:"reason"`
	Message string `json:"message,omitempty"`
	// Saved is when a runner last saved. It is not a heartbeat, because an unchanged wait saves nothing.
	Saved time.Time `json:"saved"`
	// IsPauseRequested is true from [Pause] until [Resume].
	IsPauseRequested bool `json:"pauseRequested,omitempty"`
	// Approvals holds the names of the gates that are waiting for [Approve].
	Approvals []string `json:"approvals,omitempty"`
	// Changed holds the names of the steps whose actions may have changed something, including those that were undone.
	Changed []string `json:"changed,omitempty"`
	// Failure is why the run failed, and Left is what its rollback has undone.
	Failure *Error `json:"failure,omitempty"`
	Left    *Left  `json:"left,omitempty"`
}

// Inspect returns the status of the journal's run, or fails with [ReasonNoRun].
// It needs no steps and takes no lock, so any process can call it during a run.
func Inspect(ctx context.Context, journal Journal) (RunStatus, error) {
	rec, err := (&store{journal: journal}).loadExisting(ctx)
	if err != nil {
		return RunStatus{}, err
	}
	return rec.buildRunStatus(), nil
}

// Export returns the journal's run, with all its attempts, as one indented JSON object that is itself a valid journal.
// Like [Inspect], it takes no lock.
func Export(ctx context.Context, journal Journal) ([]byte, error) {
	rec, err := (&store{journal: journal}).loadExisting(ctx)
	if err != nil {
		return nil, err
	}
	content, err := rec.encodeSnapshot()
	if err != nil {
		return nil, err
	}
	return indentJSON(content.data)
}

func (r *record) buildRunStatus() RunStatus {
	s := RunStatus{
		Pipeline: r.Pipeline, RunID: r.ID, Phase: r.Phase, StepCount: len(r.Steps), Reason: ReasonProgressing,
		Saved: r.Saved, IsPauseRequested: r.PauseBefore > 0, Approvals: r.listPendingApprovals(),
		Changed: r.listChangedSteps(), Failure: r.Failure, Left: r.describeLeft(),
	}
	if !r.Phase.Ended() {
		s.Step, s.StepNumber = r.currentStep().Name, r.StepIndex+1
	}
	switch {
	case r.Phase == PhaseSucceeded:
		s.Reason = ReasonSucceeded
	case r.Phase == PhaseFailed:
		s.Step, s.StepNumber = r.Left.Step, r.stepIndexes[r.Left.Step]+1
		s.Reason, s.Message = r.Failure.Reason, r.Failure.Message
	case r.Lease != nil:
		s.Message = r.Lease.Summary
	case r.Wait.Reason != "":
		s.Reason, s.Message = r.Wait.Reason, r.Wait.Message
	}
	s.DisplayName = r.getDisplayName(s.Step)
	return s
}

func (r *record) listChangedSteps() (names []string) {
	for _, step := range r.Steps {
		if step.HasChanged {
			names = append(names, step.Name)
		}
	}
	return names
}

func (r *record) listPendingApprovals() []string {
	isApproved := func(name string) bool { return slices.Contains(r.Approved, name) }
	return slices.DeleteFunc(slices.Clone(r.Wait.Approvals), isApproved)
}

// String formats the status as lines for a terminal.
func (s RunStatus) String() string {
	lines := []string{
		fmt.Sprintf("run %s of pipeline %q: %s, saved at %s", s.RunID, s.Pipeline, s.Phase, s.Saved.Format(time.RFC3339)),
	}
	if s.Step != "" {
		lines = append(lines,
			fmt.Sprintf("step %d of %d: %s", s.StepNumber, s.StepCount, cmp.Or(s.DisplayName, s.Step)),
			joinText(string(s.Reason), s.Message))
	}
	if s.IsPauseRequested {
		lines = append(lines, "a pause is requested")
	}
	if s.Failure != nil && !s.Phase.Ended() {
		lines = append(lines, "original failure: "+s.Failure.Error())
	}
	if s.Left != nil && s.Left.Error() != "" {
		lines = append(lines, s.Left.Error())
	}
	return strings.Join(lines, "\n")
}
