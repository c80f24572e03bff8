package main

import (
	"testing"

	"github.com/quorate-go/quorate/examples/internal/calltest"
)

// The tests in internal/testing/e2e/maintenance run the program on real nodes.
func TestRun_InvalidArguments(t *testing.T) {
	state := " --state-dir " + t.TempDir()
	calltest.Run(t, "maintain", []calltest.Call{
		{Args: "-h", ExpectedCode: 0, ExpectedOutput: "reconfigure FILE"},
		{Args: "", ExpectedCode: 2, ExpectedOutput: "renew-certs"},
		{Args: "reconfigure", ExpectedCode: 2, ExpectedOutput: "reconfigure takes FILE"},
		{Args: "renew-certs now", ExpectedCode: 2, ExpectedOutput: "takes no argument"},
		{Args: "renew-certs --json", ExpectedCode: 2, ExpectedOutput: "requires --dry-run"},
		{Args: "renew-certs --dry-run --window weekends", ExpectedCode: 2, ExpectedOutput: `got "weekends"`},
		{Args: "renew-certs --inventory main.go", ExpectedCode: 2, ExpectedOutput: "main.go"},
		{Args: "reconfigure absent.yaml --dry-run" + state, ExpectedCode: 1, ExpectedOutput: "absent.yaml"},
		{Args: "reconfigure main.go --dry-run" + state, ExpectedCode: 1, ExpectedOutput: "Reconfigure.Config"},
	})
}
