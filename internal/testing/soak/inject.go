package soak

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// injectDueFaults injects the faults that are scheduled for the current action, and reports whether its request
// or response is lost.
func (e *executor) injectDueFaults(timings ...timing) (lost bool) {
	for _, s := range e.injections {
		switch {
		case s.actionIndex != e.actionCount || !slices.Contains(timings, s.timing):
		case s.timing == duringAction:
			time.AfterFunc(s.delay, func() { e.callOnTestGoroutine(func() { e.inject(s) }) })
		default:
			e.inject(s)
			lost = lost || s.fault == nil && (s.name == faultLostRequest || s.name == faultLostResponse)
		}
	}
	return lost
}

func (e *executor) inject(s injection) {
	switch {
	case e.t.Failed():
		return
	case s.fault != nil && e.activeFaultCount > 0 && !e.fixture.Overlap:
		e.logf("skipped, because another fault is active: %v", s)
		return
	}
	e.logf("FAULT: %v", s)
	if s.fault != nil {
		e.injectServerFault(s)
		return
	}
	switch s.name {
	case faultJournalDiskFull:
		e.savesToFail.Store(1 + int32(s.fraction*2))
	case faultInterrupt:
		e.process.cancel()
	case faultCorruptJournal:
		e.killProcess(func() { e.corruptJournal(s.fraction) })
		return
	case faultAbort:
		e.killProcess(e.abort)
	case faultKill:
		e.killProcess(func() {})
	}
	e.recordFault(s.name)
}

func (e *executor) killProcess(then func()) {
	e.process.killed.Store(true)
	e.process.cancel()
	e.afterExit = append(e.afterExit, then)
}

func (e *executor) injectServerFault(s injection) {
	e.mayFail = true
	e.recordFault(s.name)
	recoverFault := s.fault.Inject(e.t)
	e.activeFaultCount++
	if recoverFault == nil {
		return
	}
	once := sync.OnceFunc(func() {
		e.logf("recovering from: %s", s.name)
		e.activeFaultCount--
		recoverFault()
	})
	e.recoveries = append(e.recoveries, once)
	duration := time.Duration((0.1 + 0.9*s.fraction) * float64(cmp.Or(s.fault.MaxDuration, 2*time.Second)))
	time.AfterFunc(duration, func() { e.callOnTestGoroutine(once) })
}

func (e *executor) recoverAll() {
	for len(e.recoveries) > 0 {
		recoverFault := e.recoveries[len(e.recoveries)-1]
		e.recoveries = e.recoveries[:len(e.recoveries)-1]
		recoverFault()
	}
}

// corruptJournal corrupts the journal, checks that the runner rejects it, and recovers as an operator would.
func (e *executor) corruptJournal(fraction float64) {
	path := string(e.journal)
	original, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return
	}
	testutil.NoError(e.t, err)
	e.recordFault(faultCorruptJournal)
	variant := int(fraction * 1e6)
	corrupted, offset := slices.Clone(original), int(fraction*float64(len(original)-2))
	switch variant % 3 {
	case 0:
		corrupted = corrupted[:offset]
	case 1:
		corrupted[offset] ^= 1
	default:
		clear(corrupted[offset:])
	}
	testutil.NoError(e.t, os.WriteFile(path, corrupted, 0o600))

	pipeline := e.newPipeline()
	pipeline.OnEvent = func(event upgrade.Event) { e.t.Errorf("the runner continued with a corrupt journal: %v", event) }
	status := pipeline.Tick(e.t.Context())
	e.checkStatus(status)
	// A flipped bit can increase the format version.
	isRejected := status.Reason == upgrade.ReasonJournalDamaged || status.Reason == upgrade.ReasonJournalFormat
	if kept, _ := os.ReadFile(path); !isRejected || !slices.Equal(kept, corrupted) {
		e.t.Fatalf("expected the corrupt journal to be rejected and unchanged, got %+v", status)
	}

	if e.fixture.PrepareNewRun == nil || variant%2 == 0 {
		testutil.NoError(e.t, os.WriteFile(path, original, 0o600))
		return
	}
	e.logf("starting a new run")
	e.mayFail = true
	e.recoverAll()
	testutil.NoError(e.t, os.Remove(path))
	e.fixture.PrepareNewRun(e.t)
}
