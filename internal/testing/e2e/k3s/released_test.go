package k3s

import (
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/journaltest"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
)

// listLockEntries returns the data of the lock's ConfigMap, one entry per line.
func (c *cluster) listLockEntries(t *testing.T) (lines []string) {
	lock, err := c.client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(t.Context(), lockName, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	testutil.NoError(t, err)
	for _, key := range slices.Sorted(maps.Keys(lock.Data)) {
		lines = append(lines, fmt.Sprintf("ConfigMap %s: %s=%s", lock.Name, key, lock.Data[key]))
	}
	return lines
}

// Only a patch upgrade can be rolled back, so the servers already run the target version, and
// at the checkpoint the agent is cordoned and has restarted with the new binary.
func TestUpgrade_ResumeReleasedJournal(t *testing.T) {
	t.Parallel()
	series, _, _ := strings.CutLast(lab.New, ".")
	c, firstPatch := startCluster(t, 1), series+".0"
	c.forceVersion(t, "s1", lab.New)
	c.forceVersion(t, "s2", lab.New)
	c.forceVersion(t, "a1", firstPatch)
	journaltest.RunOutcomes(t, func(t *testing.T, outcome journaltest.Outcome) {
		u, recorder := c.newUpgrade(t, lab.New), newRecorder()
		run := journaltest.Interrupt(t, journaltest.Scenario{
			Fixture: "27a4e7f/upgrade", Steps: u.Steps, Checkpoint: journaltest.Checkpoint{Step: " on a1", Action: "restart"},
			Artifacts: func() []string {
				return slices.Concat(
					c.listLockEntries(t), nodetest.ListMarks(t, c.client),
					journaltest.ListFiles(t, host.Local(), filepath.Dir(u.BackupPath)),
					journaltest.ListFiles(t, host.Local(), filepath.Dir(c.nodes["a1"].Path)),
				)
			},
			OptionalActions: regexp.MustCompile(`^renewal$`),
		})
		recorder.RecordComment("a new process resumes a run that was interrupted after the restart of a1")
		run.Pipeline.OnEvent = recorder.RecordEvent
		run.End(outcome)
		c.expectCleanState(t, lab.New, lab.New, journaltest.Select(outcome, firstPatch, lab.New))
		expectedRestarts := journaltest.Select(outcome, []string{"a1 " + lab.New, "a1 " + firstPatch}, []string{"a1 " + lab.New})
		testutil.ExpectEqual(t, "restarts", expectedRestarts, c.restarts)
		_, err := datastore.VerifyBackup(t.Context(), u.BackupPath)
		testutil.NoError(t, err)
		if outcome == journaltest.Resumed {
			recorder.RecordResult(run.Pipeline.Run(t.Context())) // An ended run repeats its result.
			recorder.Compare(t, "resume")
		}
	})
}
