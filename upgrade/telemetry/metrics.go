package telemetry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/quorate-go/quorate/upgrade"
)

// durationBuckets, in seconds, range from one API request to the rollout of a large cluster.
var durationBuckets = []float64{0.1, 0.5, 1, 5, 15, 30, 60, 120, 300, 600, 1800, 3600, 14400}

type instruments struct {
	events                                    metric.Int64Counter
	runDuration, stepDuration, actionDuration metric.Float64Histogram

	runStuck, runProgressAge                           metric.Float64ObservableGauge
	backupLag, backupAge, backupBaseAge, backupFailing metric.Float64ObservableGauge
}

func (r *Recorder) registerInstruments(meter metric.Meter) error {
	var errs []error
	var gauges []metric.Observable
	newHistogram := func(name, description string) metric.Float64Histogram {
		histogram, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
			metric.WithExplicitBucketBoundaries(durationBuckets...))
		errs = append(errs, err)
		return histogram
	}
	newGauge := func(name, unit, description string) metric.Float64ObservableGauge {
		gauge, err := meter.Float64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
		gauges, errs = append(gauges, gauge), append(errs, err)
		return gauge
	}
	events, err := meter.Int64Counter("quorate.events", metric.WithUnit("{event}"), metric.WithDescription("Events by kind and reason."))
	r.instruments = instruments{
		events:         events,
		runDuration:    newHistogram("quorate.run.duration", "Duration of the runs that have ended."),
		stepDuration:   newHistogram("quorate.step.duration", "Duration of the steps that are done or have failed."),
		actionDuration: newHistogram("quorate.action.duration", "Duration of the actions that have returned."),
		runStuck:       newGauge("quorate.run.stuck", "", "1 if the run has halted or makes no progress, otherwise 0."),
		runProgressAge: newGauge("quorate.run.progress.age", "s", "Time since the run last made progress."),
		backupLag:      newGauge("quorate.backup.lag", "s", "Time since the archive was known to have every acknowledged write."),
		backupAge:      newGauge("quorate.backup.age", "s", "Age of the last durable revision. It grows while the source is idle."),
		backupBaseAge:  newGauge("quorate.backup.base.age", "s", "Age of the newest base."),
		backupFailing:  newGauge("quorate.backup.failing", "", "1 while the writer retries an error, otherwise 0."),
	}
	if err := errors.Join(append(errs, err)...); err != nil {
		return err
	}
	r.registration, err = meter.RegisterCallback(r.observeGauges, gauges...)
	return err
}

func (i instruments) record(e upgrade.Event, extra ...attribute.KeyValue) {
	ctx := context.Background()
	attributes := metric.WithAttributes(omitEmpty(
		pipelineKey.String(e.Pipeline), phaseKey.String(string(e.Phase)), reasonKey.String(string(e.Reason)))...)
	i.events.Add(ctx, 1, attributes, metric.WithAttributes(append(extra, kindKey.String(string(e.Kind)))...))
	switch e.Kind {
	case upgrade.EventActed:
		i.actionDuration.Record(ctx, e.Duration.Seconds(), attributes)
	case upgrade.EventDone, upgrade.EventFailed:
		i.stepDuration.Record(ctx, e.Duration.Seconds(), attributes)
	case upgrade.EventEnded:
		i.runDuration.Record(ctx, e.Duration.Seconds(), attributes)
	}
}

// observeGauges computes each age at the time of the collection, so that it grows if its reporter hangs.
func (r *Recorder) observeGauges(_ context.Context, observer metric.Observer) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	for _, runs := range r.runs {
		for _, current := range runs {
			e := current.lastEvent
			identity := metric.WithAttributes(omitEmpty(pipelineKey.String(e.Pipeline), runIDKey.String(e.RunID))...)
			state := metric.WithAttributes(omitEmpty(
				phaseKey.String(string(e.Phase)), reasonKey.String(string(e.Reason)), nodeKey.String(e.Node))...)
			observer.ObserveFloat64(r.instruments.runStuck, convertBool(current.isStuck(now, r.stuckAfter)), identity)
			observer.ObserveFloat64(r.instruments.runProgressAge, max(now.Sub(current.progressTime), 0).Seconds(), identity, state)
		}
	}
	for _, report := range r.backups {
		report.observe(observer, r.instruments, now)
	}
	return nil
}

func convertBool(value bool) float64 {
	if value {
		return 1
	}
	return 0
}
