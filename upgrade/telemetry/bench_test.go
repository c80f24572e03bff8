package telemetry_test

import (
	"context"
	"fmt"
	"testing"

	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/telemetry"
)

// BenchmarkRecorder measures what a Recorder on the SDK adds to a step with one action. It replays the events of a run,
// because the variance of the runner's own time, which is the peer, exceeds the recorder's time.
func BenchmarkRecorder(b *testing.B) {
	recorder := testutil.Must(telemetry.New(telemetry.Options{
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader())),
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSyncer(tracetest.NewNoopExporter())),
	}))
	for _, stepCount := range []int{100, 1000} {
		var events []upgrade.Event
		tickSteps(b, stepCount, func(e upgrade.Event) { events = append(events, e) })
		measure := func(name string, run func(b *testing.B)) {
			b.Run(fmt.Sprintf("steps=%d/%s", stepCount, name), func(b *testing.B) {
				for b.Loop() {
					run(b)
				}
				b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*stepCount), "µs/step")
			})
		}
		measure("runner", func(b *testing.B) { tickSteps(b, stepCount, nil) })
		measure("recorder", func(*testing.B) {
			for _, e := range events {
				recorder.RecordEvent(e)
			}
		})
	}
}

// tickSteps completes a pipeline of steps with one action each. Run would sleep for a millisecond after each action.
func tickSteps(b *testing.B, stepCount int, onTelemetry func(upgrade.Event)) {
	p := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), OnTelemetry: onTelemetry}
	for index := range stepCount {
		p.Steps = append(p.Steps, upgrade.Func(fmt.Sprint("step ", index), func(context.Context) error { return nil }))
	}
	for status := p.Tick(b.Context()); status.Phase != upgrade.PhaseSucceeded; status = p.Tick(b.Context()) {
		testutil.NoError(b, status.Err)
	}
}
