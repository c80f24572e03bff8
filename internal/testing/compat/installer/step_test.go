package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func TestSetReleaseSurvivesCrashes(t *testing.T) {
	steptest.Run(t, func(t *testing.T) steptest.World {
		path := filepath.Join(t.TempDir(), "release")
		if err := os.WriteFile(path, []byte("v1"), 0o600); err != nil {
			t.Fatal(err)
		}
		assertContent := func(t *testing.T, expected string) {
			if got, err := os.ReadFile(path); err != nil || string(got) != expected {
				t.Errorf("the file contains %q (%v), expected %q", got, err, expected)
			}
		}
		return steptest.World{
			Steps:  func() []upgrade.Step { return []upgrade.Step{setRelease{host.Local(), path, "v2"}} },
			Done:   func(t *testing.T) { assertContent(t, "v2") },
			Undone: func(t *testing.T, _ *upgrade.Left) { assertContent(t, "v1") },
		}
	})
}
