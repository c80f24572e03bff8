// Package telemetry converts the events of pipelines, and the status of backups, to OpenTelemetry traces and metrics.
// It links only the OpenTelemetry API; the caller selects the SDK and the exporters. See docs/telemetry.md.
package telemetry

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	scopeName         = "github.com/quorate-go/quorate/upgrade/telemetry"
	defaultStuckAfter = 30 * time.Minute
)

// The attributes. Only gauges and spans have those whose values are unbounded, such as a run's ID.
const (
	pipelineKey    attribute.Key = "quorate.pipeline"
	runIDKey       attribute.Key = "quorate.run.id"
	phaseKey       attribute.Key = "quorate.phase"
	reasonKey      attribute.Key = "quorate.reason"
	kindKey        attribute.Key = "quorate.event.kind"
	messageKey     attribute.Key = "quorate.message"
	remediationKey attribute.Key = "quorate.remediation"
	backupKey      attribute.Key = "quorate.backup"
	nodeKey        attribute.Key = "k8s.node.name"
)

// Options are the options of [New].
type Options struct {
	// MeterProvider and TracerProvider default to OpenTelemetry's global providers.
	MeterProvider  metric.MeterProvider
	TracerProvider trace.TracerProvider
	// StuckAfter is how long a run may make no progress before it is reported as stuck. The default is 30 minutes.
	// Progress is a finished step, an action that returned nil and differs from the previous one, or [upgrade.Progress].
	StuckAfter time.Duration
}

// Recorder records any number of pipelines and backups. It is safe for concurrent use.
// A controller creates one, and passes it to the pipeline that it builds for each tick.
type Recorder struct {
	tracer       trace.Tracer
	instruments  instruments
	registration metric.Registration
	stuckAfter   time.Duration

	mu sync.Mutex
	// runs holds the runs that have not ended, by pipeline name and run ID.
	runs    map[string]map[string]*run
	backups map[string]backupReport
}

// New returns a Recorder. Call [Recorder.Close] before the providers are shut down.
func New(options Options) (*Recorder, error) {
	if options.StuckAfter < 0 {
		return nil, upgrade.BadInput("Options.StuckAfter must not be negative, got %v", options.StuckAfter)
	}
	if options.MeterProvider == nil {
		options.MeterProvider = otel.GetMeterProvider()
	}
	if options.TracerProvider == nil {
		options.TracerProvider = otel.GetTracerProvider()
	}
	r := &Recorder{
		tracer: options.TracerProvider.Tracer(scopeName), stuckAfter: cmp.Or(options.StuckAfter, defaultStuckAfter),
		runs: map[string]map[string]*run{}, backups: map[string]backupReport{},
	}
	if err := r.registerInstruments(options.MeterProvider.Meter(scopeName)); err != nil {
		return nil, errors.Join(errors.New("create the instruments of Options.MeterProvider"), err)
	}
	return r, nil
}

// RecordEvent is the callback for [upgrade.Pipeline.OnTelemetry], and for the OnEvent of an eviction.Failover.
// A pipeline's OnEvent is not sufficient, because it is not told when a run halts or ends.
func (r *Recorder) RecordEvent(e upgrade.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if e.RunID == "" && e.Kind != upgrade.EventHalted { // The event is a controller's, and belongs to no run.
		r.recordControllerEvent(e)
		return
	}
	if unidentified := r.runs[e.Pipeline][""]; unidentified != nil && e.RunID != "" { // The journal is readable again.
		r.removeRuns(e.Pipeline, e.Time, func(other *run) bool { return other == unidentified })
	}
	current, isTracked := r.runs[e.Pipeline][e.RunID]
	if !isTracked {
		r.removeRuns(e.Pipeline, e.Time, func(other *run) bool { return other.isHalted() })
		if e.Kind == upgrade.EventEnded { // The end was recorded before, or by another process.
			return
		}
		current = r.addRun(e)
	}
	if current.isRepeat(e) {
		return
	}
	if e.Kind == upgrade.EventEnded {
		e.Duration = max(e.Duration, e.Time.Sub(current.startTime))
	}
	r.instruments.record(e)
	current.update(r.tracer, e)
	if e.Kind == upgrade.EventEnded || isReleased(e) {
		r.removeRuns(e.Pipeline, e.Time, func(other *run) bool { return other == current })
	}
}

// recordControllerEvent records an event of an eviction.Failover. That reports the start of each action, but not its end,
// and it reports no step as done that it has stopped planning. Only the actions therefore count all remediations.
func (r *Recorder) recordControllerEvent(e upgrade.Event) {
	switch e.Kind {
	case upgrade.EventActing:
		remediation := strings.TrimSuffix(strings.TrimSuffix(e.Step, " node "+e.Node), " of")
		r.instruments.record(e, remediationKey.String(remediation))
		e.Duration, e.Reason = 0, ""
		recordActionSpan(context.Background(), r.tracer, e)
	case upgrade.EventDone:
		r.instruments.record(e)
		startStepSpan(context.Background(), r.tracer, e).End(trace.WithTimestamp(e.Time))
	default:
		r.instruments.record(e)
	}
}

func (r *Recorder) addRun(e upgrade.Event) *run {
	if r.runs[e.Pipeline] == nil {
		r.runs[e.Pipeline] = map[string]*run{}
	}
	added := newRun(e)
	r.runs[e.Pipeline][e.RunID] = added
	return added
}

// removeRuns ends the spans of the pipeline's runs that match, and stops reporting them.
func (r *Recorder) removeRuns(pipeline string, endTime time.Time, matches func(*run) bool) {
	for id, candidate := range r.runs[pipeline] {
		if matches(candidate) {
			candidate.endSpans(endTime)
			delete(r.runs[pipeline], id)
		}
	}
	if len(r.runs[pipeline]) == 0 {
		delete(r.runs, pipeline)
	}
}

// Forget stops reporting the runs of the named pipeline, until their next event. Call it when this process stops
// ticking a run that has not ended; otherwise that run becomes stuck.
func (r *Recorder) Forget(pipeline string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.removeRuns(pipeline, time.Now(), func(*run) bool { return true })
}

// Close ends the open spans, so that they are exported, and stops reporting the gauges.
func (r *Recorder) Close() error {
	r.mu.Lock()
	for pipeline := range r.runs {
		r.removeRuns(pipeline, time.Now(), func(*run) bool { return true })
	}
	r.mu.Unlock() // Unregister waits for a collection, which takes the lock.
	return r.registration.Unregister()
}
