package telemetry

import (
	"cmp"
	"context"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/quorate-go/quorate/upgrade"
)

// intendedWaitReasons are those of the waits that an operator has asked for, which may last any time.
// The last is kubeadm.ReasonWindowClosed, whose package is in a higher layer.
var intendedWaitReasons = []upgrade.Reason{upgrade.ReasonPauseRequested, upgrade.ReasonApprovalRequired, "MaintenanceWindowClosed"}

// isReleased reports whether e is a cancellation or a takeover, after which this process no longer drives the run.
func isReleased(e upgrade.Event) bool {
	return e.Kind == upgrade.EventHalted && (e.Reason == upgrade.ReasonPaused || e.Reason == upgrade.ReasonJournalBusy)
}

// run is the state of a run that has not ended.
type run struct {
	lastEvent upgrade.Event
	// startTime is the start of the step in which this process first saw the run.
	startTime    time.Time
	progressTime time.Time
	// lastAction is the summary of the latest action that returned nil.
	lastAction string
	// hasHalted is set from a halt until the next progress. A ticked run retries after a halt, which is no progress.
	hasHalted bool
	// runSpan is nil while the run is halted, and stepSpan is also nil between two steps.
	runSpan, stepSpan trace.Span
}

func newRun(first upgrade.Event) *run {
	startTime := first.Time.Add(-first.Duration)
	return &run{startTime: startTime, progressTime: startTime}
}

func (r *run) isHalted() bool { return r.lastEvent.Kind == upgrade.EventHalted }

func (r *run) isWaitIntended() bool { return slices.Contains(intendedWaitReasons, r.lastEvent.Reason) }

// isRepeat reports whether e is another poll of the same wait or halt.
func (r *run) isRepeat(e upgrade.Event) bool {
	e.Time, e.Duration = r.lastEvent.Time, r.lastEvent.Duration
	return (e.Kind == upgrade.EventWaiting || e.Kind == upgrade.EventHalted) && e == r.lastEvent
}

func (r *run) isStuck(now time.Time, stuckAfter time.Duration) bool {
	return !r.isWaitIntended() && (r.hasHalted || now.Sub(r.progressTime) > stuckAfter)
}

// update applies an event that is not a repeat.
func (r *run) update(tracer trace.Tracer, e upgrade.Event) {
	isNewAction := e.Kind == upgrade.EventActed && e.Reason == "" && e.Message != r.lastAction
	if isNewAction {
		r.lastAction = e.Message
	}
	if isNewAction || r.isWaitIntended() || e.Kind == upgrade.EventDone || e.Kind == upgrade.EventProgress {
		r.progressTime, r.hasHalted = e.Time, false
	}
	r.hasHalted = r.hasHalted || e.Kind == upgrade.EventHalted
	if r.runSpan == nil {
		r.startRunSpan(tracer, e)
	}
	r.updateSpans(tracer, e)
}

func (r *run) startRunSpan(tracer trace.Tracer, e upgrade.Event) {
	_, r.runSpan = tracer.Start(context.Background(), cmp.Or(e.Pipeline, "run"), trace.WithTimestamp(e.Time.Add(-e.Duration)),
		trace.WithAttributes(pipelineKey.String(e.Pipeline), runIDKey.String(e.RunID)))
}

// updateSpans also makes e the last event.
func (r *run) updateSpans(tracer trace.Tracer, e upgrade.Event) {
	if e.Step != r.lastEvent.Step || e.Phase != r.lastEvent.Phase {
		r.endStepSpan(e.Time)
	}
	if r.stepSpan == nil && e.Step != "" {
		start := e
		start.Node = "" // The branches of a Together differ in their nodes, so the step's last event sets it.
		r.stepSpan = startStepSpan(trace.ContextWithSpan(context.Background(), r.runSpan), tracer, start)
	}
	span := cmp.Or(r.stepSpan, r.runSpan)
	r.lastEvent = e
	switch e.Kind {
	case upgrade.EventActing: // The span of the action is created when it has returned.
	case upgrade.EventActed:
		recordActionSpan(trace.ContextWithSpan(context.Background(), span), tracer, e)
	case upgrade.EventDone:
		r.endStepSpan(e.Time)
	case upgrade.EventFailed:
		span.SetStatus(codes.Error, e.Message)
		span.SetAttributes(reasonKey.String(string(e.Reason)))
		r.endStepSpan(e.Time)
	case upgrade.EventHalted, upgrade.EventEnded:
		r.runSpan.SetAttributes(phaseKey.String(string(e.Phase)), reasonKey.String(string(e.Reason)))
		if e.Phase != upgrade.PhaseSucceeded && !isReleased(e) && !r.isWaitIntended() {
			r.runSpan.SetStatus(codes.Error, e.Message)
		}
		r.endSpans(e.Time) // The process may exit now, and only an ended span is exported.
	default:
		span.AddEvent(string(e.Kind), trace.WithTimestamp(e.Time),
			trace.WithAttributes(reasonKey.String(string(e.Reason)), messageKey.String(e.Message)))
	}
}

func (r *run) endStepSpan(endTime time.Time) {
	if r.stepSpan != nil {
		r.stepSpan.SetAttributes(omitEmpty(nodeKey.String(r.lastEvent.Node))...)
		r.stepSpan.End(trace.WithTimestamp(endTime))
		r.stepSpan = nil
	}
}

func (r *run) endSpans(endTime time.Time) {
	r.endStepSpan(endTime)
	if r.runSpan != nil {
		r.runSpan.End(trace.WithTimestamp(endTime))
		r.runSpan = nil
	}
}

func startStepSpan(parent context.Context, tracer trace.Tracer, e upgrade.Event) trace.Span {
	_, span := tracer.Start(parent, cmp.Or(e.DisplayName, e.Step), trace.WithTimestamp(e.Time.Add(-e.Duration)),
		trace.WithAttributes(listSpanAttributes(e)...))
	return span
}

func recordActionSpan(parent context.Context, tracer trace.Tracer, e upgrade.Event) {
	_, span := tracer.Start(parent, cmp.Or(e.Message, "action"), trace.WithTimestamp(e.Time.Add(-e.Duration)),
		trace.WithAttributes(listSpanAttributes(e)...))
	if e.Reason != "" {
		span.SetStatus(codes.Error, string(e.Reason))
		span.SetAttributes(reasonKey.String(string(e.Reason)))
	}
	span.End(trace.WithTimestamp(e.Time))
}

func listSpanAttributes(e upgrade.Event) []attribute.KeyValue {
	return omitEmpty(pipelineKey.String(e.Pipeline), runIDKey.String(e.RunID), phaseKey.String(string(e.Phase)), nodeKey.String(e.Node))
}

func omitEmpty(attributes ...attribute.KeyValue) []attribute.KeyValue {
	return slices.DeleteFunc(attributes, func(a attribute.KeyValue) bool { return a.Value.AsString() == "" })
}
