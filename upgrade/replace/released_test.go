package replace_test

import (
	"testing"

	"github.com/quorate-go/quorate/internal/testing/journaltest"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// At the checkpoint the new member is a voter, and the old machine is drained and deregistered from the load balancer.
func TestReplacement_ResumeReleasedJournal(t *testing.T) {
	t.Parallel()
	journaltest.RunOutcomes(t, func(t *testing.T, outcome journaltest.Outcome) {
		f := newFixture(t, 1)
		run := journaltest.Interrupt(t, journaltest.Scenario{
			Fixture:    "27a4e7f/replacement",
			Steps:      f.Steps,
			Checkpoint: journaltest.Checkpoint{Step: "out of service", Action: "hook"},
			Artifacts:  func() []string { return append(f.newMember.ListKeys("/quorate/"), nodetest.ListMarks(t, f.Client)...) },
		})
		f.recorder.RecordComment("a new process resumes a run that was interrupted after TakeOut")
		run.Pipeline.OnEvent = f.recorder.RecordEvent
		run.End(outcome)
		isResumed := outcome == journaltest.Resumed
		f.expectMachines(t, journaltest.Select(outcome, []string{"m1", "m2"}, []string{"m2"})...)
		testutil.ExpectEqual(t, "isDeregistered", isResumed, f.isDeregistered)
		testutil.ExpectEqual(t, "isDeleted", isResumed, f.isDeleted)
		if isResumed {
			f.recorder.RecordResult(run.Pipeline.Run(t.Context())) // An ended run repeats its result.
			f.recorder.Compare(t, "resume")
		}
	})
}
