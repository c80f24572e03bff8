package scratch_test

import (
	"os"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab/internal/scratch"
)

func TestNew_RemovesOnlyUnlockedDirectories(t *testing.T) {
	parent := t.TempDir()
	create := func() *os.File {
		dir, err := scratch.New(parent)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = dir.Close() })
		return dir
	}
	held, abandoned := create(), create()
	_ = abandoned.Close()
	create()
	_, heldErr := os.Stat(held.Name())
	_, abandonedErr := os.Stat(abandoned.Name())
	if heldErr != nil || abandonedErr == nil {
		t.Errorf("the held directory: %v; the abandoned one: %v; expected only the second to be removed", heldErr, abandonedErr)
	}
}
