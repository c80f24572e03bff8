package upgrade

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
)

// EventKind is the type of an [Event].
type EventKind string

// The kinds of event.
const (
	// EventActing is emitted just before an action runs. The action does not start if the runner then finds that it has
	// lost its lock or its journal, or that the step's observation is stale.
	EventActing EventKind = "acting"
	// EventProgress is emitted by a running action; see [Progress].
	EventProgress EventKind = "progress"
	// EventWaiting is emitted when a step starts to wait, and when its reason or message changes.
	EventWaiting EventKind = "waiting"
	// EventDone is emitted when a step is done, undone or cleaned up, depending on Phase.
	EventDone EventKind = "done"
	// EventFailed is emitted when the run fails and its rollback starts.
	EventFailed EventKind = "failed"
	// EventNoReturn is emitted when a rollback stops at a point of no return.
	EventNoReturn EventKind = "no return"
)

// The kinds of event that only [Pipeline.OnTelemetry] receives.
const (
	// EventActed is emitted when an action has returned. Reason is that of its error, or empty if it returned nil.
	EventActed EventKind = "acted"
	// EventHalted is emitted when Run returns before the run has ended, by each Tick that returns an error for which
	// Run would return, and when the first save of a run fails. Reason and Message are those of the error.
	EventHalted EventKind = "halted"
	// EventEnded is emitted by each Run or Tick that returns the result of an ended run, so it can repeat.
	EventEnded EventKind = "ended"
)

// Event reports the progress of a run.
type Event struct {
	Time time.Time
	// Pipeline is [Pipeline.Name], and RunID is [State.RunID]. RunID is empty if the journal could not be loaded.
	Pipeline string
	RunID    string
	Kind     EventKind
	Phase    Phase
	// Step is the step's [Step.Name], and DisplayName the name to show to an operator. See [DisplayNamer].
	Step        string
	DisplayName string
	// Node names the node that the event is about, if there is exactly one. See [NodeNamer].
	Node    string
	Reason  Reason
	Message string
	// Duration is the time that the step has used in this phase, as counted against its timeout. For EventActed it is
	// the duration of the action. For EventEnded it is the time from the run's first action to its end, or from the
	// call of Run if that is earlier.
	Duration time.Duration
}

// String formats the event as one line for a terminal.
func (e Event) String() string {
	step := cmp.Or(e.DisplayName, e.Step)
	switch e.Phase {
	case PhaseRollingBack:
		step = "undo " + step
	case PhaseCleaningUp:
		step = "clean up " + step
	}
	return fmt.Sprintf("%-8s %s", e.Kind, joinText(step, e.Message))
}

// Log returns an event callback that writes to logger, or to the default logger if it is nil.
func Log(logger *slog.Logger) func(Event) {
	if logger == nil {
		logger = slog.Default()
	}
	return func(e Event) {
		level := slog.LevelInfo
		if e.Kind == EventFailed || e.Kind == EventNoReturn {
			level = slog.LevelWarn
		}
		attributes := []any{"kind", e.Kind, "phase", e.Phase, "step", e.Step, "reason", string(e.Reason)}
		if e.DisplayName != "" && e.DisplayName != e.Step {
			attributes = append(attributes, "displayName", e.DisplayName)
		}
		for _, pair := range [][2]string{{"pipeline", e.Pipeline}, {"runID", e.RunID}, {"node", e.Node}} {
			if pair[1] != "" {
				attributes = append(attributes, pair[0], pair[1])
			}
		}
		if e.Duration > 0 {
			attributes = append(attributes, "duration", e.Duration)
		}
		logger.Log(context.Background(), level, e.Message, attributes...)
	}
}

type progressKey struct{}

// Progress emits an [EventProgress]. ctx must derive from the context of an action's Run; otherwise it does nothing.
func Progress(ctx context.Context, format string, args ...any) {
	if report, ok := ctx.Value(progressKey{}).(func(string)); ok {
		report(redact.String(fmt.Sprintf(format, args...)))
	}
}
