package manifests_test

import (
	"regexp"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/journaltest"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

// At the checkpoint the old pod has stopped, and the new manifest is written.
func TestSwap_ResumeReleasedJournal(t *testing.T) {
	p := startStaticPod(t, getSharedCluster(t).Node("w1"), "released")
	defer p.node.Run(t, "rm", p.path())
	journaltest.RunOutcomes(t, func(t *testing.T, outcome journaltest.Outcome) {
		swap := p.newSwap(addRevisionAnnotation)
		swap.BackupDir = "/var/backups/released"
		defer p.node.Run(t, "rm", "-r", swap.BackupDir)
		journaltest.Interrupt(t, journaltest.Scenario{
			Fixture: "27a4e7f/swap", Checkpoint: journaltest.Checkpoint{Action: "start released"},
			Steps:           func() []upgrade.Step { return []upgrade.Step{swap} },
			Artifacts:       func() []string { return journaltest.ListFiles(t, p.node.Host(), swap.BackupDir) },
			RemoveArtifact:  func(path string) { p.node.Run(t, "rm", path) },
			OptionalActions: regexp.MustCompile(`^(undo )?mark again `), OpaqueMemoKeys: []string{"before"},
		}).End(outcome)
		journaltest.Select(outcome, p.assertRestored, p.assertSwapped)(t)
	})
}

// The stored attempt has the reason ImageMissing, by which the step counts failed pulls.
func TestPull_ResumeReleasedJournal(t *testing.T) {
	const image = "lab.test/released:1"
	n := getSharedCluster(t).Node("w1")
	pull := manifests.Pull{Node: manifests.Node{Host: n.Host()}, Images: []string{image}}
	journaltest.RunOutcomes(t, func(t *testing.T, outcome journaltest.Outcome) {
		interrupted := journaltest.Interrupt(t, journaltest.Scenario{
			Fixture: "27a4e7f/pull", Checkpoint: journaltest.Checkpoint{Action: "pull ", Failed: true},
			Steps: func() []upgrade.Step { return []upgrade.Step{pull} },
		})
		if outcome == journaltest.Resumed {
			n.Run(t, "ctr", "--namespace", "k8s.io", "images", "tag", lab.PauseImage, image)
			defer func() { n.RemoveImage(t, image) }()
		}
		interrupted.End(outcome)
		missing, err := manifests.MissingImages(t.Context(), pull.Node, image)
		if expected := journaltest.Select(outcome, image, ""); err != nil || strings.Join(missing, " ") != expected {
			t.Errorf("expected the missing images %q, got %q and error %v", expected, missing, err)
		}
	})
}
