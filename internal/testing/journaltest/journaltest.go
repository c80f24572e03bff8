// Package journaltest resumes and rolls back journals that an earlier release wrote.
//
// A journal is valid only for the servers against which it was written. [Interrupt]
// therefore runs the current code on new servers up to the action at which the
// release was interrupted, and replaces the current journal with the stored one.
// Only values that are specific to a test environment, such as IDs, are substituted.
// Whatever the current code has added to the journal is dropped, and whatever it
// has renamed or no longer writes fails the test.
//
// docs/formats.md describes the fixtures and how to record them.
package journaltest

import (
	"context"
	"errors"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// runTimeout bounds each call of Interrupt and End.
const runTimeout = 10 * time.Minute

// Scenario describes a run, and the point at which it is interrupted.
type Scenario struct {
	// Fixture is the path below testdata/journals without an extension: RELEASE/NAME.
	Fixture string
	// Steps builds the steps. It is called again after the interruption, as a new process would.
	Steps func() []upgrade.Step
	// Prepare, if set, drives the pipeline to a state that ticks alone do not reach. It is called before the first tick.
	Prepare func(upgrade.Pipeline)
	// Checkpoint is the last action before the interruption.
	Checkpoint Checkpoint
	// Artifacts, if set, lists what the run has stored outside the journal, one item per line.
	Artifacts func() []string
	// RemoveArtifact, if set, is called for each artifact that the release had not stored by the checkpoint.
	RemoveArtifact func(line string)
	// OptionalActions, if set, matches the IDs of actions that depend on timing, so that a run may lack them.
	OptionalActions *regexp.Regexp
	// OpaqueMemoKeys are the keys whose whole value is specific to the test environment.
	OpaqueMemoKeys []string
}

// Checkpoint selects an attempt.
type Checkpoint struct {
	// Step is a substring of the step's name, and Action a substring of the action's ID.
	Step, Action string
	// Failed selects an attempt that returned an error, instead of one that returned nil.
	Failed bool
	// OutcomeLost interrupts the run after the action, but before its outcome is saved.
	OutcomeLost bool
	// Reason, if set, replaces the other fields. It selects the first tick whose status has this reason.
	Reason upgrade.Reason
}

// Run is an interrupted run whose journal is the stored one.
type Run struct {
	// Left is the result of the rollback, once [Run.End] has returned.
	Left *upgrade.Left
	// Pipeline has the stored journal, and steps that have not been called yet.
	Pipeline upgrade.Pipeline

	t        *testing.T
	scenario Scenario
}

// Interrupt runs the scenario up to its checkpoint, and installs the stored journal.
func Interrupt(t *testing.T, scenario Scenario) *Run {
	t.Helper()
	r := &Run{t: t, scenario: scenario}
	current := r.runToCheckpoint()
	adapted, err := adaptJournal(r.loadStoredJournal(current), current, scenario)
	if err != nil {
		t.Fatalf("the current code does not write the journal of fixture %s:\n%v", scenario.Fixture, err)
	}
	for _, line := range r.checkNames("interrupted", r.listArtifacts()) {
		if scenario.RemoveArtifact != nil {
			scenario.RemoveArtifact(line)
		}
	}
	r.Pipeline = r.newPipeline(new(upgrade.MemoryJournal))
	if _, err := r.Pipeline.Journal.Save(t.Context(), adapted, ""); err != nil {
		t.Fatal(err)
	}
	return r
}

// End runs the pipeline, after an abort if outcome is RolledBack. The run must succeed
// or, after the abort, end with [upgrade.ReasonAborted]; End then sets [Run.Left].
func (r *Run) End(outcome Outcome) {
	r.t.Helper()
	if outcome == RolledBack {
		if err := r.Pipeline.Abort(r.t.Context()); err != nil {
			r.t.Fatalf("abort fixture %s: %v", r.scenario.Fixture, err)
		}
	}
	ctx, cancel := context.WithTimeout(r.t.Context(), runTimeout)
	defer cancel()
	err := r.Pipeline.Run(ctx)
	left, hasFailed := errors.AsType[*upgrade.Left](err)
	if !Select(outcome, hasFailed && errors.Is(err, upgrade.ReasonAborted), err == nil) {
		r.t.Fatalf("expected fixture %s to be %s, got: %v", r.scenario.Fixture, outcome, err)
	}
	data, err := upgrade.Export(r.t.Context(), r.Pipeline.Journal)
	if err != nil {
		r.t.Fatal(err)
	}
	r.checkNames(string(outcome), append(r.listActions(r.parseRun(data)), r.listArtifacts()...))
	r.Left = left
}

func (r *Run) newPipeline(journal upgrade.Journal) upgrade.Pipeline {
	return upgrade.Pipeline{
		Name: "released", Steps: r.scenario.Steps(), Journal: journal, OnEvent: func(e upgrade.Event) { r.t.Log(e) },
	}
}

// historyJournal keeps every record that was saved, as a snapshot.
type historyJournal struct {
	upgrade.MemoryJournal
	records [][]byte
}

func (j *historyJournal) Save(ctx context.Context, data []byte, revision string) (string, error) {
	revision, err := j.MemoryJournal.Save(ctx, data, revision)
	if err != nil {
		return "", err
	}
	snapshot, err := upgrade.Export(ctx, j)
	j.records = append(j.records, snapshot)
	return revision, err
}

// runToCheckpoint returns the journal that the current code has written at the checkpoint.
func (r *Run) runToCheckpoint() []byte {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), runTimeout)
	defer cancel()
	journal, checkpoint := new(historyJournal), r.scenario.Checkpoint
	pipeline := r.newPipeline(journal)
	if r.scenario.Prepare != nil {
		r.scenario.Prepare(pipeline)
	}
	for {
		status := pipeline.Tick(ctx)
		last := len(journal.records) - 1
		if last >= 0 && checkpoint.matches(status, r.parseRun(journal.records[last])) {
			// The last record with a lease is the intent of the checkpoint's action.
			for checkpoint.OutcomeLost && last > 0 && r.parseRun(journal.records[last]).Lease == nil {
				last--
			}
			return journal.records[last]
		}
		if status.Phase.Ended() || upgrade.ClassOf(status.Err) == upgrade.NeedsOperator || ctx.Err() != nil {
			r.t.Fatalf("fixture %s: the run stopped before checkpoint %+v, with status %+v", r.scenario.Fixture,
				checkpoint, status)
		}
		time.Sleep(min(status.RequeueAfter, 250*time.Millisecond))
	}
}

func (c Checkpoint) matches(status upgrade.Status, run runRecord) bool {
	if c.Reason != "" {
		return status.Reason == c.Reason
	}
	step := run.Steps[run.StepIndex]
	if len(step.Attempts) == 0 || !strings.Contains(step.Name, c.Step) {
		return false
	}
	last := step.Attempts[len(step.Attempts)-1]
	return strings.Contains(last.ID, c.Action) && (last.Err != nil) == c.Failed
}
