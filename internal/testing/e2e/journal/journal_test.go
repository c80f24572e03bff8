//go:build linux

package journal_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/upgrade"
)

func TestFileJournal_SurvivesFullDisk(t *testing.T) {
	directory := t.TempDir()
	if err := syscall.Mount("tmpfs", directory, "tmpfs", 0, "size=64k"); err != nil {
		t.Fatalf("mount a 64 KiB tmpfs (requires root): %v", err)
	}
	t.Cleanup(func() { _ = syscall.Unmount(directory, syscall.MNT_DETACH) })

	var calls []string
	newStep := func(name string) upgrade.Step {
		return upgrade.Func(name, func(context.Context) error { calls = append(calls, name); return nil })
	}
	p := upgrade.Pipeline{
		Steps: []upgrade.Step{
			newStep("first"), newStep("second"),
		}, Journal: upgrade.FileJournal(filepath.Join(directory, "journal")),
	}
	p.Tick(t.Context())

	fillerPath := filepath.Join(directory, "filler")
	if err := os.WriteFile(fillerPath, make([]byte, 1<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		t.Fatalf("expected ENOSPC from filling the disk, got %v", err)
	}
	status := p.Tick(t.Context())
	if status.Reason != upgrade.ReasonJournalUnavailable || !errors.Is(status.Err, syscall.ENOSPC) || len(calls) != 1 {
		t.Fatalf("expected 1 call and ENOSPC on a full disk, got calls %v and status %+v", calls, status)
	}

	if err := errors.Join(os.Remove(fillerPath), p.Run(t.Context())); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff([]string{"first", "second"}, calls); diff != "" {
		t.Errorf("calls (-expected +got):\n%s", diff)
	}
	if files, _ := os.ReadDir(directory); len(files) != 2 {
		t.Errorf("expected only the journal and its lock file, got %v", files)
	}
}
