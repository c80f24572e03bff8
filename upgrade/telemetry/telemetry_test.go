package telemetry_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/telemetry"
)

// fixture is a Recorder on the OpenTelemetry SDK. The tests run in a synctest bubble, so durations are exact.
type fixture struct {
	*telemetry.Recorder
	t      *testing.T
	reader *sdkmetric.ManualReader
	spans  *tracetest.SpanRecorder
}

func newFixture(t *testing.T) fixture {
	f := fixture{t: t, reader: sdkmetric.NewManualReader(), spans: tracetest.NewSpanRecorder()}
	f.Recorder = testutil.Must(telemetry.New(telemetry.Options{
		MeterProvider:  sdkmetric.NewMeterProvider(sdkmetric.WithReader(f.reader)),
		TracerProvider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(f.spans)),
	}))
	return f
}

func (f fixture) newPipeline(steps ...upgrade.Step) upgrade.Pipeline {
	return upgrade.Pipeline{
		Name: "p", Steps: steps, Journal: new(upgrade.MemoryJournal), OnTelemetry: f.RecordEvent, StepTimeout: upgrade.NoTimeout,
	}
}

// expectMetric compares the points of a metric, as "ATTRIBUTE VALUES: VALUE", without the run ID.
func (f fixture) expectMetric(name string, expected ...string) {
	f.t.Helper()
	var collected metricdata.ResourceMetrics
	testutil.NoError(f.t, f.reader.Collect(f.t.Context(), &collected))
	var points []string
	addPoint := func(attributes attribute.Set, value string) {
		var values []string
		for _, a := range attributes.ToSlice() {
			if a.Key != "quorate.run.id" {
				values = append(values, a.Value.AsString())
			}
		}
		points = append(points, strings.Join(values, " ")+": "+value)
	}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range slices.DeleteFunc(scope.Metrics, func(m metricdata.Metrics) bool { return m.Name != name }) {
			switch data := m.Data.(type) {
			case metricdata.Gauge[float64]:
				for _, point := range data.DataPoints {
					addPoint(point.Attributes, fmt.Sprintf("%.0f", point.Value))
				}
			case metricdata.Sum[int64]:
				for _, point := range data.DataPoints {
					addPoint(point.Attributes, fmt.Sprint(point.Value))
				}
			case metricdata.Histogram[float64]:
				for _, point := range data.DataPoints {
					addPoint(point.Attributes, fmt.Sprintf("%d in %.0fs", point.Count, point.Sum))
				}
			}
		}
	}
	slices.Sort(points)
	testutil.ExpectEqual(f.t, name, expected, points)
}

// expectSpans compares the ended spans, in the order of their ends, as "PARENT > NAME DURATION NODE error".
func (f fixture) expectSpans(expected ...string) {
	f.t.Helper()
	var lines []string
	for _, span := range f.spans.Ended() {
		line := fmt.Sprint(span.Name(), " ", span.EndTime().Sub(span.StartTime()).Round(time.Second))
		for _, parent := range f.spans.Ended() {
			if parent.SpanContext().Equal(span.Parent()) {
				line = parent.Name() + " > " + line
			}
		}
		attributes := attribute.NewSet(span.Attributes()...)
		if node, found := attributes.Value("k8s.node.name"); found {
			line += " " + node.AsString()
		}
		if span.Status().Code == codes.Error {
			line += " error"
		}
		lines = append(lines, line)
	}
	testutil.ExpectEqual(f.t, "spans", expected, lines)
}

// tickUntilEnd drives p with Tick, and ticks once more after its end.
func tickUntilEnd(ctx context.Context, p upgrade.Pipeline) error {
	for status := p.Tick(ctx); !status.Phase.Ended(); status = p.Tick(ctx) {
		time.Sleep(status.RequeueAfter)
	}
	return p.Tick(ctx).Err
}

// newSlowStep returns a step on node whose action, and that of its Undo, takes duration. The first returns err.
func newSlowStep(name, node string, duration time.Duration, err error) upgrade.Step {
	newFunc := func(id string, err error) upgrade.StepFunc {
		return func(_ context.Context, s upgrade.State) (upgrade.Decision, error) {
			if s.Returned(id) {
				return upgrade.Done(""), nil
			}
			run := func(context.Context) error { time.Sleep(duration); return err }
			return upgrade.Do(upgrade.Action{ID: id, Summary: id + " " + name, Repeatable: true, Run: run}), nil
		}
	}
	return steputil.NewStep(steputil.StepSpec{Name: name, Node: node, Next: newFunc("do", err), Undo: newFunc("undo", nil)})
}

// newWaitingStep returns a step on w1 that waits with *reason until that is empty.
func newWaitingStep(reason *upgrade.Reason) upgrade.Step {
	return steputil.NewStep(steputil.StepSpec{Name: "wait", Node: "w1", Next: func(context.Context, upgrade.State) (upgrade.Decision, error) {
		if *reason == "" {
			return upgrade.Done(""), nil
		}
		return upgrade.Wait(*reason, "waiting").After(time.Minute), nil
	}})
}

func TestRecorder_RunAndTickAgree(t *testing.T) {
	for name, drive := range map[string]func(upgrade.Pipeline, context.Context) error{
		"Run":  upgrade.Pipeline.Run,
		"Tick": func(p upgrade.Pipeline, ctx context.Context) error { return tickUntilEnd(ctx, p) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				f := newFixture(t)
				testutil.NoError(t, drive(f.newPipeline(newSlowStep("a", "w1", 2*time.Second, nil), newSlowStep("b", "", time.Second, nil)), t.Context()))
				f.expectSpans("a > do a 2s w1", "p > a 2s w1", "b > do b 1s", "p > b 1s", "p 3s")
				f.expectMetric("quorate.run.duration", "Succeeded p Succeeded: 1 in 3s")
				f.expectMetric("quorate.step.duration", "Running p: 2 in 3s")
				f.expectMetric("quorate.action.duration", "Running p: 2 in 3s")
				f.expectMetric("quorate.run.stuck")

				f = newFixture(t)
				failure := upgrade.Errorf(upgrade.Failed, "Broken", "password=hunter2")
				err := drive(f.newPipeline(newSlowStep("a", "w1", time.Second, failure)), t.Context())
				if !errors.Is(err, upgrade.Reason("Broken")) {
					t.Fatalf("the run returned %v, expected Broken", err)
				}
				f.expectSpans("a > do a 1s w1 error", "p > a 1s w1 error", "a > undo a 1s w1", "p > a 1s w1", "p 2s error")
				f.expectMetric("quorate.run.duration", "Failed p Broken: 1 in 2s")
				if text := fmt.Sprint(tracetest.SpanStubsFromReadOnlySpans(f.spans.Ended())); strings.Contains(text, "hunter2") {
					t.Errorf("the spans contain the password: %s", text)
				}
			})
		})
	}
}

func TestRecorder_ConcurrentActions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		testutil.NoError(t, f.newPipeline(upgrade.Together{Title: "batch", Concurrent: true, Lanes: [][]upgrade.Step{
			{newSlowStep("a", "w1", 3*time.Second, nil)}, {newSlowStep("b", "w2", time.Second, nil)},
		}}).Run(t.Context()))
		f.expectSpans("batch > do a 3s w1", "batch > do b 1s w2", "p > batch 3s", "p > batch 0s", "p 3s")
	})
}

func TestRecorder_StuckRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, reason := newFixture(t), upgrade.Reason("BudgetUnmet")
		p := f.newPipeline(newWaitingStep(&reason))
		tickFor := func(minuteCount int) {
			for range minuteCount {
				p.Tick(t.Context())
				time.Sleep(time.Minute)
			}
		}
		tickFor(29)
		f.expectMetric("quorate.run.stuck", "p: 0")
		tickFor(2)
		f.expectMetric("quorate.run.stuck", "p: 1")
		f.expectMetric("quorate.run.progress.age", "w1 Running p BudgetUnmet: 1860")
		f.expectMetric("quorate.events", "waiting Running p BudgetUnmet: 1")

		f = newFixture(t) // A restart of the controller does not hide the stuck run.
		p.OnTelemetry = f.RecordEvent
		tickFor(1)
		f.expectMetric("quorate.run.stuck", "p: 1")

		for _, reason = range []upgrade.Reason{kubeadm.ReasonWindowClosed, upgrade.ReasonApprovalRequired} {
			tickFor(60)
			f.expectMetric("quorate.run.stuck", "p: 0")
		}
		reason = "BudgetUnmet"
		tickFor(1)
		f.expectMetric("quorate.run.stuck", "p: 0")
		time.Sleep(time.Hour) // The controller has stopped ticking.
		f.expectMetric("quorate.run.stuck", "p: 1")
		f.Forget("p")
		f.expectMetric("quorate.run.stuck")
	})
}

func TestRecorder_RepeatedActionIsNotProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		p := f.newPipeline(steputil.NewStep(steputil.StepSpec{Name: "loop", Next: func(context.Context, upgrade.State) (upgrade.Decision, error) {
			return upgrade.Do(upgrade.Action{ID: "x", Summary: "x", Repeatable: true, Run: func(context.Context) error { return nil }}), nil
		}}))
		for range 31 {
			p.Tick(t.Context())
			time.Sleep(time.Minute)
		}
		f.expectMetric("quorate.run.stuck", "p: 1")
	})
}

func TestRecorder_HaltedRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		err := error(upgrade.Errorf(upgrade.NeedsOperator, "Locked", "locked"))
		p := f.newPipeline(steputil.NewStep(steputil.StepSpec{Name: "a", Next: func(context.Context, upgrade.State) (upgrade.Decision, error) {
			return upgrade.Done(""), err
		}}))
		for range 3 {
			p.Tick(t.Context())
		}
		f.expectMetric("quorate.run.stuck", "p: 1")
		f.expectSpans("p > a 0s", "p 0s error")
		err = nil
		testutil.NoError(t, p.Run(t.Context()))
		f.expectMetric("quorate.run.stuck")
		f.expectMetric("quorate.events", "done Running p: 1", "ended Succeeded p Succeeded: 1", "halted Running p Locked: 1")
	})
}

// The gauge must not drop during each retry, or an alert with a "for" clause would never fire.
func TestRecorder_RetryAfterHaltIsNotProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, attemptCount := newFixture(t), 0
		action := upgrade.Action{ID: "x", Summary: "x", Repeatable: true, Run: func(context.Context) error {
			if attemptCount++; attemptCount > 1 {
				f.expectMetric("quorate.run.stuck", "p: 1")
			}
			if attemptCount < 3 {
				return upgrade.Errorf(upgrade.NeedsOperator, "Denied", "denied")
			}
			return nil
		}}
		p := f.newPipeline(steputil.NewStep(steputil.StepSpec{Name: "a", Next: func(context.Context, upgrade.State) (upgrade.Decision, error) {
			return upgrade.Do(action), nil
		}}))
		for range 3 {
			p.Tick(t.Context())
			time.Sleep(time.Minute)
		}
		testutil.ExpectEqual(t, "attempt count", 3, attemptCount)
		f.expectMetric("quorate.run.stuck", "p: 0")
	})
}

func TestRecorder_CorruptJournalIsStuckUntilRestored(t *testing.T) {
	f, path := newFixture(t), filepath.Join(t.TempDir(), "journal")
	p := f.newPipeline(newWaitingStep(new(upgrade.Reason("BudgetUnmet"))))
	p.Journal = upgrade.FileJournal(path)
	p.Tick(t.Context())
	content := testutil.Must(os.ReadFile(path))
	testutil.NoError(t, os.WriteFile(path, []byte("corrupt"), 0o600))
	p.Tick(t.Context())
	f.expectMetric("quorate.run.stuck", "p: 0", "p: 1")
	testutil.NoError(t, os.WriteFile(path, content, 0o600))
	p.Tick(t.Context())
	f.expectMetric("quorate.run.stuck", "p: 0")
}

type unwritableJournal struct{ upgrade.Journal }

func (unwritableJournal) Save(context.Context, []byte, string) (string, error) {
	return "", errors.New("the disk is full")
}

// Each tick starts a run with a new ID, and finishes its first step.
func TestRecorder_UnsavedRunsDoNotAccumulate(t *testing.T) {
	f := newFixture(t)
	p := f.newPipeline(upgrade.Gate("gate", func(context.Context) (upgrade.Findings, error) { return nil, nil }), newSlowStep("a", "", 0, nil))
	p.Journal = unwritableJournal{p.Journal}
	for range 3 {
		p.Tick(t.Context())
	}
	f.expectMetric("quorate.run.stuck", "p: 1")
}

func TestRecorder_CancelledRunIsNotStuck(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour+time.Second)
		defer cancel()
		if err := f.newPipeline(newWaitingStep(new(upgrade.Reason("BudgetUnmet")))).Run(ctx); !errors.Is(err, upgrade.ReasonPaused) {
			t.Fatalf("Run = %v, expected Paused", err)
		}
		f.expectMetric("quorate.run.stuck")
		f.expectSpans("p > wait 1h0m1s w1", "p 1h0m1s")
	})
}

func TestRecorder_CloseEndsSpans(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.newPipeline(newWaitingStep(new(upgrade.Reason("BudgetUnmet")))).Tick(t.Context())
		f.expectSpans()
		testutil.NoError(t, f.Close())
		f.expectSpans("p > wait 0s w1", "p 0s")
	})
}

func TestRecorder_EventWithoutRun(t *testing.T) {
	f := newFixture(t)
	event := upgrade.Event{Time: time.Now(), Pipeline: "failover", Node: "w1", Duration: time.Second, Message: "mark w1"}
	event.Step = eviction.Fence{Target: eviction.Target{Node: "w1"}}.Name()
	for _, event.Kind = range []upgrade.EventKind{upgrade.EventActing, upgrade.EventDone} {
		f.RecordEvent(event)
	}
	f.expectSpans("mark w1 0s w1", "fence node w1 1s w1")
	f.expectMetric("quorate.events", "acting failover fence: 1", "done failover: 1")
	f.expectMetric("quorate.run.stuck")
}

func TestRecorder_BackupAgesGrowWithoutReports(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t)
		f.RecordBackup(telemetry.Backup{Name: "new", Lag: time.Second, Err: errors.New("no such bucket")})
		f.RecordBackup(telemetry.Backup{Name: "old", Lag: 2 * time.Second, Age: 3 * time.Second, BaseTime: time.Now().Add(-time.Hour)})
		time.Sleep(time.Minute)
		f.expectMetric("quorate.backup.lag", "new: 61", "old: 62")
		f.expectMetric("quorate.backup.age", "old: 63")
		f.expectMetric("quorate.backup.base.age", "old: 3660")
		f.expectMetric("quorate.backup.failing", "new: 1", "old: 0")
	})
}

func TestNew_Options(t *testing.T) {
	if _, err := telemetry.New(telemetry.Options{StuckAfter: -time.Second}); !errors.Is(err, upgrade.ReasonBadInput) {
		t.Errorf("New with a negative StuckAfter = %v, expected BadInput", err)
	}
	recorder, err := telemetry.New(telemetry.Options{})
	testutil.NoError(t, err)
	step := newSlowStep("a", "", 0, nil)
	testutil.NoError(t, upgrade.Pipeline{Steps: []upgrade.Step{step}, OnTelemetry: recorder.RecordEvent}.Run(t.Context()))
	testutil.NoError(t, recorder.Close())
}
