package soak

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// ReportPrefix marks the line of a test's output that holds a [Report] as JSON.
const ReportPrefix = "soak report: "

// Report describes the coverage of one schedule.
type Report struct {
	// Result is the reason with which the run ended.
	Result upgrade.Reason
	// Faults holds the name of each injected fault, and Steps the Go type of each step.
	Faults, Steps []string
}

// observer checks the events, statuses and errors of a run, and records a timeline that is logged if the test fails.
// It is safe for concurrent use.
type observer struct {
	t         *testing.T
	secrets   []string
	startTime time.Time

	mu        sync.Mutex
	timeline  []string
	faults    []string
	stepTypes map[string]bool
}

func newObserver(t *testing.T, secrets []string) *observer {
	o := &observer{t: t, secrets: secrets, startTime: time.Now(), stepTypes: map[string]bool{}}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log("timeline:\n" + strings.Join(o.timeline, "\n"))
		}
	})
	return o
}

func (o *observer) logf(format string, args ...any) {
	o.mu.Lock()
	defer o.mu.Unlock()
	line := fmt.Sprintf(format, args...)
	if n := len(o.timeline); n == 0 || !strings.HasSuffix(o.timeline[n-1], line) {
		o.timeline = append(o.timeline, fmt.Sprintf("%7.3f %s", time.Since(o.startTime).Seconds(), line))
	}
}

func (o *observer) recordEvent(e upgrade.Event) {
	o.logf("%v", e)
	o.checkSecrets("an event", e.String())
}

func (o *observer) recordFault(fault string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.faults = append(o.faults, fault)
}

func (o *observer) recordStepType(step upgrade.Step) {
	if together, ok := step.(upgrade.Together); ok {
		for _, inner := range slices.Concat(together.Lanes...) {
			o.recordStepType(inner)
		}
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.stepTypes[strings.TrimPrefix(fmt.Sprintf("%T", step), "*")] = true
}

func (o *observer) checkSecrets(where, text string) {
	for _, secret := range o.secrets {
		if strings.Contains(text, secret) {
			o.t.Errorf("a secret is in %s: %s", where, text)
		}
	}
}

func (o *observer) checkError(err error) {
	if err != nil {
		o.checkSecrets("an error", fmt.Sprintf("%v; %s", err, upgrade.AsError(err).Hint))
	}
}

func (o *observer) checkStatus(s upgrade.Status) {
	o.checkSecrets("a status", s.Message)
	o.checkError(s.Err)
	if s.Reason == "" || s.Phase.Ended() == (s.RequeueAfter > 0) {
		o.t.Errorf("expected a Reason, and a RequeueAfter until the run has ended, got %+v", s)
	}
}

func (o *observer) checkStop(err error) {
	o.checkError(err)
	if e := upgrade.AsError(err); e != nil && (e.Reason == "" || e.Reason == upgrade.ReasonUnclassified) {
		o.t.Errorf("the run stopped with no typed reason: %v", err)
	}
}

func (o *observer) logReport(err error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	r := Report{Result: upgrade.ReasonSucceeded, Faults: o.faults, Steps: slices.Sorted(maps.Keys(o.stepTypes))}
	if err != nil {
		r.Result = upgrade.AsError(err).Reason
	}
	r.log(o.t)
}

func (r Report) log(t *testing.T) {
	line, _ := json.Marshal(r) // It holds only strings.
	t.Log(ReportPrefix + string(line))
}
