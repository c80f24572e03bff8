package upgrade

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
)

// Plan is the result of a dry run: what a pipeline would do now.
type Plan struct {
	Pipeline string `json:"pipeline,omitempty"`
	// Phase is that of the journal's run. In a rollback or cleanup, Steps holds only the current step.
	Phase Phase         `json:"phase"`
	Steps []PlannedStep `json:"steps"`
}

// PlannedStep is one step of a [Plan].
type PlannedStep struct {
	Name string `json:"name"`
	// DisplayName is the name to show to an operator. See [DisplayNamer].
	DisplayName string `json:"displayName,omitempty"`
	// Done means that the step has nothing to do.
	Done bool `json:"done"`
	// Provisional means that an earlier step is not done, and its actions may change this step's result.
	Provisional bool `json:"provisional"`
	// Reason and Message describe the step's wait or error, or what it observed if it is done.
	Reason  Reason          `json:"reason,omitempty"`
	Message string          `json:"message,omitempty"`
	Actions []PlannedAction `json:"actions,omitempty"`
}

// PlannedAction describes an [Action].
type PlannedAction struct {
	Summary         string `json:"summary"`
	PointOfNoReturn bool   `json:"pointOfNoReturn,omitempty"`
	Outage          string `json:"outage,omitempty"`
	// Diff is the [Action.Diff], with credentials masked.
	Diff string `json:"diff,omitempty"`
	// LongRunning is the [Action.Timeout] if that exceeds the default of 30 seconds, and otherwise zero.
	LongRunning time.Duration `json:"long,omitempty"`
}

// Plan calls every step to report what it would do. It changes nothing, including the journal. If the first step that
// is not done returns an error, Plan returns both the plan and that error. If the journal's run has ended, Plan
// describes a new run.
func (p Pipeline) Plan(ctx context.Context) (Plan, error) {
	if err := p.validate(); err != nil {
		return Plan{}, err
	}
	if p.Journal == nil {
		p.Journal = new(MemoryJournal)
	}
	r := newRunner(ctx, p, modePlan)
	if err := r.load(ctx); err != nil {
		return Plan{}, err
	}
	if r.record.Phase.Ended() {
		r.record = newRecord(p, r.now())
	}
	plan := Plan{Pipeline: p.Name, Phase: r.record.Phase}
	if plan.Phase == PhaseRollingBack || plan.Phase == PhaseCleaningUp {
		step, err := r.planStep(ctx, false)
		plan.Steps = []PlannedStep{step}
		return plan, err
	}
	var err error
	plan.Steps, err = r.planForwardSteps(ctx)
	return plan, err
}

// planForwardSteps returns every step, and the error of the first one that is not done.
func (r *runner) planForwardSteps(ctx context.Context) (steps []PlannedStep, firstErr error) {
	isProvisional, startIndex := false, r.record.StepIndex
	for index, step := range r.pipeline.Steps {
		if index < startIndex {
			steps = append(steps, PlannedStep{Name: step.Name(), DisplayName: getDisplayName(step), Done: true})
			continue
		}
		r.record.StepIndex = index
		planned, err := r.planStep(ctx, isProvisional)
		if ctx.Err() != nil {
			return steps, r.newPausedError(ctx, nil)
		}
		if !isProvisional {
			firstErr = err
		}
		steps = append(steps, planned)
		isProvisional = isProvisional || !planned.Done
	}
	return steps, firstErr
}

// planStep describes the current step, and returns the error of its Next, Undo or Cleanup.
func (r *runner) planStep(ctx context.Context, isProvisional bool) (PlannedStep, error) {
	step := PlannedStep{Name: r.currentStepName(), DisplayName: r.currentStepDisplayName(), Provisional: isProvisional}
	var actions []Action
	decision, err := r.callStep(ctx, false)
	switch {
	case err != nil:
		e := flattenError(err)
		err, step.Reason, step.Message = e, e.Reason, e.formatWithoutReason()
	case decision.Verdict == VerdictDo:
		actions = []Action{decision.Action}
	default:
		step.Done, step.Reason, step.Message = decision.IsDone(), decision.Reason, redact.String(decision.Message)
	}
	if isProvisional || !step.Done {
		switch preview, previewErr := r.previewStep(ctx); {
		case previewErr != nil && err == nil:
			e := flattenError(previewErr)
			step.Reason, step.Message = e.Reason, "preview failed: "+e.formatWithoutReason()
		case len(preview) > 0:
			actions = preview
			if isProvisional { // The decision refers to a cluster state that earlier steps will change.
				step.Done, step.Reason, step.Message = false, "", ""
			}
		}
	}
	for _, action := range actions {
		step.Actions = append(step.Actions, newPlannedAction(action))
	}
	return step, err
}

// previewStep returns nothing unless the current step is a [Previewer] and the phase is PhaseRunning.
func (r *runner) previewStep(ctx context.Context) ([]Action, error) {
	previewer, ok := findMethod[Previewer](r.currentStep())
	if !ok || r.record.Phase != PhaseRunning {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(ctx, getObserveTimeout(r.currentStep()))
	defer cancel()
	return previewer.Preview(ctx, r.buildState())
}

func newPlannedAction(action Action) PlannedAction {
	planned := PlannedAction{
		Summary: redact.String(cmp.Or(action.Summary, action.ID)), PointOfNoReturn: action.isIrreversible(),
		Outage: action.Outage, Diff: redact.String(action.Diff),
	}
	if action.Timeout > defaultActionTimeout {
		planned.LongRunning = action.Timeout
	}
	return planned
}

// String formats the plan as a numbered list, with each action's diff. It omits a step that is done and has no warning,
// and a step that only repeats the message of an earlier one.
func (p Plan) String() string {
	if len(p.Steps) == 0 { // Pipeline.Plan has failed before the first step, so there may be work to do.
		return "No step was planned."
	}
	var text strings.Builder
	if p.Phase == PhaseRollingBack || p.Phase == PhaseCleaningUp {
		fmt.Fprintf(&text, "The run is in phase %s, at:\n", p.Phase)
	}
	stepNumber, shownMessages := 0, map[string]bool{}
	for _, step := range p.Steps {
		isIdle := step.Done && len(step.Actions) == 0 && !strings.Contains(step.Message, warningPrefix)
		isDuplicate := !step.Done && len(step.Actions) == 0 && shownMessages[step.Message]
		if p.Phase == PhaseRunning && (isIdle || isDuplicate) {
			continue
		}
		stepNumber++
		shownMessages[step.Message] = step.Message != ""
		step.writeText(&text, stepNumber)
	}
	return cmp.Or(strings.TrimSuffix(text.String(), "\n"), "There is nothing to do.")
}

func (s PlannedStep) writeText(text *strings.Builder, number int) {
	fmt.Fprintf(text, "%d. %s", number, cmp.Or(s.DisplayName, s.Name))
	if s.Provisional {
		text.WriteString(" (provisional)")
	}
	text.WriteByte('\n')
	switch {
	case s.Done:
		fmt.Fprintf(text, "   %s\n", joinText("nothing to do", s.Message))
	case s.Message != "":
		fmt.Fprintf(text, "   %s\n", joinText(string(s.Reason), strings.ReplaceAll(s.Message, "\n", "\n   ")))
	}
	for _, action := range s.Actions {
		fmt.Fprintf(text, "   - %s\n", action)
		for line := range strings.Lines(action.Diff) {
			fmt.Fprintf(text, "       %s\n", strings.TrimSuffix(line, "\n"))
		}
	}
}

// String returns the summary, followed by the action's timeout, outage and point of no return in brackets.
func (a PlannedAction) String() string {
	text := a.Summary
	if a.LongRunning > 0 {
		text += fmt.Sprintf(" [may take up to %s]", a.LongRunning)
	}
	if a.Outage != "" {
		text += " [OUTAGE: " + a.Outage + "]"
	}
	if a.PointOfNoReturn {
		text += " [POINT OF NO RETURN]"
	}
	return text
}
