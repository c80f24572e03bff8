package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/examples/internal/calltest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// The tests in internal/testing/e2e/recovery run the program against real clusters.
func TestRun_RejectsInvalidCalls(t *testing.T) {
	directory := t.TempDir()
	empty := filepath.Join(directory, "empty")
	testutil.NoError(t, os.WriteFile(empty, []byte("\n"), 0o600))
	local := " --state-dir " + directory
	calltest.Run(t, "recover", []calltest.Call{
		{Args: "-h", ExpectedCode: 0, ExpectedOutput: "Usage: recover"},
		{Args: "", ExpectedCode: 2, ExpectedOutput: "exactly one of"},
		{Args: "--survivor --snapshot x", ExpectedCode: 2, ExpectedOutput: "exactly one of"},
		{Args: "--snapshot x --time 2027-01-01T00:00:00Z", ExpectedCode: 2, ExpectedOutput: "require --archive"},
		{Args: "--survivor --roll-back", ExpectedCode: 2, ExpectedOutput: "--roll-back with --survivor"},
		{Args: "--survivor --inventory " + empty, ExpectedCode: 2, ExpectedOutput: "field controlPlanes is required"},
		{Args: "--survivor --inventory " + empty + local, ExpectedCode: 2, ExpectedOutput: "cannot be combined with --inventory"},
		{Args: "--snapshot x --bundle " + empty + local, ExpectedCode: 2, ExpectedOutput: "Restore.Bundle"},
		{Args: "--archive " + directory + " --time yesterday" + local, ExpectedCode: 2, ExpectedOutput: "RFC 3339"},
		{Args: "--status" + local, ExpectedCode: 1, ExpectedOutput: "NoRun"},
	})
}
