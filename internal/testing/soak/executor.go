package soak

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	pipelineName = "soak"
	// maxStops is the maximum number of times that a schedule may stop for the operator.
	maxStops = 6
)

// executor runs one schedule. Only the test's goroutine accesses its fields, except for savesToFail and the observer.
type executor struct {
	schedule
	*observer
	fixture Fixture
	journal upgrade.FileJournal

	calls    chan func()
	finished chan struct{}

	process          *simulatedProcess
	actionCount      int
	actionSucceeded  map[string]bool // by step name: whether its latest action returned nil
	recoveries       []func()
	activeFaultCount int // server faults without recovery so far
	afterExit        []func()
	mayFail          bool // an injected fault or an abort allows the run to fail
	savesToFail      atomic.Int32
}

func executeSchedule(t *testing.T, fixture Fixture, s schedule) {
	if fixture.Steps == nil || fixture.CheckResult == nil {
		t.Fatal("soak: Fixture.Steps and Fixture.CheckResult are required")
	}
	e := &executor{
		schedule: s, observer: newObserver(t, fixture.Secrets), fixture: fixture, journal: upgrade.FileJournal(filepath.Join(t.TempDir(), "journal")),
		calls: make(chan func()), finished: make(chan struct{}), actionSucceeded: map[string]bool{}, mayFail: fixture.MayFail,
	}
	defer close(e.finished)
	defer e.recoverAll()
	e.logf("by Tick: %t; schedule: %v", s.byTick, s.injections)
	ctx, cancel := context.WithTimeout(t.Context(), cmp.Or(fixture.Timeout, 5*time.Minute))
	defer cancel()

	e.injectDueFaults(beforeAction, duringAction, afterAction)
	err := e.runUntilEnded(ctx)
	e.recoverAll()
	e.logf("result: %v", err)
	if err != nil && !e.mayFail {
		t.Errorf("the run failed although no server had a fault: %v", err)
	}
	fixture.CheckResult(t, err)
	e.logReport(err)
}

// runUntilEnded starts one process after another, and acts as the operator, until the run has ended.
func (e *executor) runUntilEnded(ctx context.Context) error {
	for stops := 0; ; {
		interrupted, err := e.runProcess(ctx)
		switch {
		case ctx.Err() != nil:
			e.t.Fatalf("the run did not end within Fixture.Timeout: %v", err)
		case e.t.Failed():
			e.t.FailNow()
		case interrupted:
			for _, f := range e.afterExit {
				f()
			}
			e.afterExit = nil
			continue
		}
		e.checkStop(err)
		if isFinalResult(err) {
			return err
		}
		if stops++; stops > maxStops {
			e.t.Fatalf("the run stopped more than %d times: %v", maxStops, err)
		}
		if !e.handleStop(ctx, err) {
			return err
		}
	}
}

// handleStop handles err as an operator would, and reports whether to resume.
func (e *executor) handleStop(ctx context.Context, err error) bool {
	e.logf("stopped: %v", err)
	if stop := upgrade.AsError(err); stop.Reason == upgrade.ReasonOutcomeUnknown {
		if e.newPipeline().Settle(ctx, e.actionSucceeded[stop.Subject]) == nil {
			return true
		}
	}
	e.recoverAll()
	return e.fixture.Operator == nil || upgrade.ClassOf(err) != upgrade.NeedsOperator || e.fixture.Operator(e.t, err)
}

// runProcess runs one process until it exits, and reports whether a fault interrupted it.
func (e *executor) runProcess(ctx context.Context) (interrupted bool, err error) {
	ctx, cancel := context.WithCancel(ctx)
	c := &simulatedProcess{FileJournal: e.journal, executor: e, cancel: cancel}
	e.process = c
	done := make(chan struct{})
	go func() {
		defer close(done)
		err = c.runPipeline(ctx)
	}()
	defer func() { // t.Fatal in a check exits this goroutine, and must not leak that of the process.
		c.killed.Store(true)
		cancel()
		e.serveCalls(done)
	}()
	e.serveCalls(done)
	if e.fixture.Invariant != nil {
		e.fixture.Invariant(e.t)
	}
	return ctx.Err() != nil, err
}

func (e *executor) serveCalls(until <-chan struct{}) {
	for {
		select {
		case f := <-e.calls:
			if f(); e.t.Failed() {
				e.killProcess(func() {})
			}
		case <-until:
			return
		}
	}
}

// callOnTestGoroutine runs f on the test's goroutine and waits for it. It does nothing once the schedule has finished.
func (e *executor) callOnTestGoroutine(f func()) {
	done := make(chan struct{})
	select {
	case e.calls <- func() { defer close(done); f() }:
		<-done
	case <-e.finished:
	}
}

func (e *executor) beforeAction(step string, a upgrade.Action) (lost bool) {
	e.actionSucceeded[step] = false
	if e.process.killed.Load() {
		return true
	}
	if e.fixture.BeforeAction != nil {
		e.fixture.BeforeAction(e.t, step, a)
	}
	e.actionCount++
	return e.injectDueFaults(beforeAction, duringAction)
}

func (e *executor) afterAction(step string, a upgrade.Action, err error) (lost bool) {
	e.actionSucceeded[step] = err == nil
	if err != nil {
		e.logf("%s: %v", a.Summary, err)
	}
	if e.fixture.Invariant != nil && !e.t.Failed() {
		e.fixture.Invariant(e.t)
	}
	return e.injectDueFaults(afterAction)
}

// newPipeline returns the pipeline without fault injection, for the operator's calls.
func (e *executor) newPipeline() upgrade.Pipeline {
	return upgrade.Pipeline{Name: pipelineName, Steps: e.fixture.Steps(), Journal: e.journal}
}

func (e *executor) abort() {
	err := e.newPipeline().Abort(e.t.Context())
	if err != nil && !errors.Is(err, upgrade.ReasonNoRun) && !errors.Is(err, upgrade.ReasonTooLate) {
		e.t.Fatalf("abort: %v", err)
	}
	e.mayFail = e.mayFail || err == nil
}
