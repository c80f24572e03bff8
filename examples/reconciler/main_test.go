package main

import (
	"testing"

	"github.com/quorate-go/quorate/examples/internal/calltest"
)

// The tests in internal/testing/e2e/replace run the program against real clusters.
func TestReconciler_ExitCodes(t *testing.T) {
	calltest.Run(t, "reconciler", []calltest.Call{
		{Args: "-h", ExpectedCode: 0, ExpectedOutput: "Usage: reconciler"},
		{Args: "cp1", ExpectedCode: 2, ExpectedOutput: "no arguments"},
		{Args: "--workers 0", ExpectedCode: 2, ExpectedOutput: "at least 1, got 0"},
		{Args: "--kubeconfig missing", ExpectedCode: 1, ExpectedOutput: "missing"},
		{Args: "--dry-run", ExpectedCode: 1, ExpectedOutput: "out of order"},
	})
}
