package upgrade

import (
	"cmp"
	"context"
	"time"
)

// This file builds the runner's events, and passes them to the pipeline's callbacks.

// withProgress returns a context in which [Progress] emits events of the current step. It reads the record now, because
// the action must not read it concurrently with saveBatchProgress.
func (r *runner) withProgress(ctx context.Context) context.Context {
	template := r.newStepEvent(EventProgress, ReasonProgressing, "")
	return context.WithValue(ctx, progressKey{}, func(message string) {
		event := template
		event.Time, event.Message = r.now(), message
		event.Duration += max(event.Time.Sub(template.Time), 0)
		r.emitEvent(event)
	})
}

// newStepEvent returns an event of the current step. It requires r.record.
func (r *runner) newStepEvent(kind EventKind, reason Reason, message string) Event {
	rec, now := r.record, r.now()
	event := Event{
		Time: now, Pipeline: r.pipeline.Name, RunID: rec.ID, Kind: kind, Phase: rec.Phase,
		Step: r.currentStepName(), DisplayName: r.currentStepDisplayName(), Reason: reason, Message: message,
	}
	if !rec.Phase.Ended() {
		event.Node, event.Duration = getNodeName(r.currentStep()), measureElapsed(rec.Started, now, rec.Gaps)
		if r.decidedNode.stepIndex == rec.StepIndex {
			event.Node = cmp.Or(r.decidedNode.name, event.Node)
		}
	}
	return event
}

// newActionEvent returns an event of the part at index in e.
func (r *runner) newActionEvent(kind EventKind, reason Reason, e *execution, index int) Event {
	event := r.newStepEvent(kind, reason, e.attempts[index].Summary)
	event.Node = cmp.Or(e.parts[index].node, event.Node)
	return event
}

func (r *runner) emitStepEvent(kind EventKind, reason Reason, message string) {
	r.emitEvent(r.newStepEvent(kind, reason, message))
}

// emitEvent calls OnTelemetry, and then OnEvent unless event repeats this runner's last EventWaiting.
func (r *runner) emitEvent(event Event) {
	r.eventMu.Lock()
	defer r.eventMu.Unlock()
	r.emitTelemetry(event)
	if r.pipeline.OnEvent == nil {
		return
	}
	if event.Kind == EventWaiting {
		wait := event
		if wait.Time, wait.Duration = (time.Time{}), 0; wait == r.lastWaitEvent {
			return
		}
		r.lastWaitEvent = wait
	}
	r.pipeline.OnEvent(event)
}

// emitTelemetryOnly emits an event that OnEvent does not receive.
func (r *runner) emitTelemetryOnly(event Event) {
	r.eventMu.Lock()
	defer r.eventMu.Unlock()
	r.emitTelemetry(event)
}

// emitTelemetry requires r.eventMu.
func (r *runner) emitTelemetry(event Event) {
	if r.pipeline.OnTelemetry != nil {
		r.pipeline.OnTelemetry(event)
	}
}

// emitActed emits an EventActed for each part of e that has run. startTime is when they started.
func (r *runner) emitActed(e *execution, startTime time.Time) {
	for index, part := range e.parts {
		if part.Run == nil || r.pipeline.OnTelemetry == nil {
			continue
		}
		event, result := r.newActionEvent(EventActed, "", e, index), part.result.Load()
		if result.err != nil {
			event.Reason = flattenError(result.err).Reason
		}
		event.Time, event.Duration = event.Time.Add(-time.Since(result.endTime)), result.endTime.Sub(startTime)
		r.emitTelemetryOnly(event)
	}
}

// emitResult emits the EventEnded or EventHalted for err, the result of a Run or a Tick.
func (r *runner) emitResult(err error) {
	if r.pipeline.OnTelemetry == nil {
		return
	}
	status := r.buildStatus(cmp.Or[error](err, &Error{Reason: ReasonSucceeded}))
	event := Event{
		Time: r.now(), Pipeline: r.pipeline.Name, RunID: r.ownedRunID, Kind: EventHalted, Phase: status.Phase,
		Reason: status.Reason, Message: status.Message,
	}
	if r.record != nil {
		event = r.newStepEvent(EventHalted, status.Reason, status.Message)
	} else if r.discardedRecord != nil {
		event.RunID = r.discardedRecord.ID
	}
	if event.Phase.Ended() {
		event.Kind, event.Duration = EventEnded, r.measureRunDuration()
	}
	r.emitTelemetryOnly(event)
}

// measureRunDuration returns the duration of an ended run. The journal stores no start time, so the first attempt
// stands in for it if an earlier runner began the run.
func (r *runner) measureRunDuration() time.Duration {
	start := r.createdAt
	for _, step := range r.record.Steps {
		for _, attempt := range step.Attempts {
			if attempt.First.Before(start) {
				start = attempt.First
			}
		}
	}
	return max(r.record.Started.Sub(start), 0)
}
