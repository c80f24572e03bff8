package steptest

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/quorate-go/quorate/upgrade"
)

// errCrash wraps context.Canceled. A runner whose save fails with that discards its state and does not retry, which is
// equivalent to being killed.
var errCrash = fmt.Errorf("steptest: simulated crash of the runner: %w", context.Canceled)

// crashingJournal simulates crashes before and after saves, and tracks which attempts have really run.
type crashingJournal struct {
	upgrade.MemoryJournal
	scenario scenario

	// visitedPoints ensures that a point that the runner reaches again after a crash is counted only once.
	visitedPoints map[string]bool
	pointCount    int
	hasCrashed    bool

	// leaseToken identifies the latest saved intent, and intentKeys holds the keys of the attempts that it added.
	leaseToken string
	intentKeys []string
	// hasRun has an entry for the key of every attempt that was saved with an intent.
	hasRun map[string]bool
}

func newCrashingJournal(s scenario) *crashingJournal {
	return &crashingJournal{scenario: s, visitedPoints: map[string]bool{}, hasRun: map[string]bool{}}
}

func (j *crashingJournal) Save(ctx context.Context, data []byte, revision string) (string, error) {
	run, err := parseRun(ctx, data)
	if err != nil {
		return "", err
	}
	step := run.Steps[run.StepIndex]
	var last upgrade.Attempt
	if len(step.Attempts) > 0 {
		last = step.Attempts[len(step.Attempts)-1]
	}
	point := fmt.Sprintln(run.Phase, step.Name, last.ID, last.Outcome)

	if j.visitPoint("before " + point) {
		return "", errCrash
	}
	revision, err = j.MemoryJournal.Save(ctx, data, revision)
	if err != nil {
		return "", err
	}
	j.recordIntent(run)
	if j.visitPoint("after " + point) {
		return "", errCrash
	}
	return revision, nil
}

// visitPoint counts point on its first visit, and reports whether the runner crashes there.
func (j *crashingJournal) visitPoint(point string) bool {
	if j.visitedPoints[point] {
		return false
	}
	j.visitedPoints[point] = true
	j.pointCount++
	j.hasCrashed = j.scenario.crashesEverywhere || j.pointCount == j.scenario.crashPoint
	return j.hasCrashed
}

// recordIntent updates intentKeys if run has a new lease.
func (j *crashingJournal) recordIntent(run storedRun) {
	if run.Lease == nil || run.Lease.Token == j.leaseToken {
		return
	}
	j.leaseToken, j.intentKeys = run.Lease.Token, nil
	step := run.Steps[run.StepIndex]
	for _, attempt := range step.Attempts {
		key := formatAttemptKey(step.Name, attempt)
		if _, isKnown := j.hasRun[key]; !isKnown {
			j.hasRun[key], j.intentKeys = false, append(j.intentKeys, key)
		}
	}
}

// trackAction is an interceptor for [upgrade.Wrap]. It marks the attempts of the latest intent as run when the proposed
// action starts.
func (j *crashingJournal) trackAction(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
	decision, err := call(ctx, s)
	if run := decision.Action.Run; run != nil {
		decision.Action.Run = func(ctx context.Context) error {
			for _, key := range j.intentKeys {
				j.hasRun[key] = true
			}
			return run(ctx)
		}
	}
	return decision, err
}

// hasUnknownActionRun reports whether the attempt that awaits Settle has really run.
func (j *crashingJournal) hasUnknownActionRun(ctx context.Context) (bool, error) {
	run, err := loadRun(ctx, j)
	if err != nil {
		return false, err
	}
	step := run.Steps[run.StepIndex]
	attempt, _ := upgrade.State{Attempts: step.Attempts}.Attempt(run.UnknownActionID)
	return j.hasRun[formatAttemptKey(step.Name, attempt)], nil
}

func formatAttemptKey(stepName string, attempt upgrade.Attempt) string {
	return fmt.Sprintln(stepName, attempt.ID, attempt.Count, attempt.Started.UnixNano())
}

// storedRun holds the fields of a journal's record that crashingJournal reads. See docs/formats.md.
type storedRun struct {
	Phase           string                  `json:"phase"`
	StepIndex       int                     `json:"current"`
	UnknownActionID string                  `json:"inDoubt"`
	Lease           *struct{ Token string } `json:"acting"`
	Steps           []struct {
		Name     string
		Attempts []upgrade.Attempt
	} `json:"steps"`
}

// parseRun decodes the data of a Save. It goes through [upgrade.Export], which applies the updates in data.
func parseRun(ctx context.Context, data []byte) (storedRun, error) {
	var journal upgrade.MemoryJournal
	if _, err := journal.Save(ctx, data, ""); err != nil {
		return storedRun{}, err
	}
	return loadRun(ctx, &journal)
}

func loadRun(ctx context.Context, journal upgrade.Journal) (storedRun, error) {
	var envelope struct{ Run storedRun }
	data, err := upgrade.Export(ctx, journal)
	if err == nil {
		err = json.Unmarshal(data, &envelope)
	}
	return envelope.Run, err
}
