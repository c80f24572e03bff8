package main

import (
	"os"
	"testing"

	"github.com/quorate-go/quorate/examples/internal/calltest"
)

// The tests in internal/testing/e2e/kubeadm run the program on real nodes.
func TestRun_InvalidArgumentsChangeNothing(t *testing.T) {
	dir := t.TempDir()
	required := " --kubeadm true --state-dir " + dir + "/state"
	calltest.Run(t, "upgrade-node", []calltest.Call{
		{Args: "-h", ExpectedCode: 0, ExpectedOutput: "Usage: upgrade-node"},
		{Args: "--to v1.34.3", ExpectedCode: 2, ExpectedOutput: "--state-dir"},
		{Args: "-to=secret", ExpectedCode: 2, ExpectedOutput: "'t'; long flags take two dashes"},
		{Args: "--to latest" + required, ExpectedCode: 2, ExpectedOutput: "latest"},
		{Args: "--to 1.34" + required, ExpectedCode: 1, ExpectedOutput: "with a patch version"},
		{Args: "--to v1.34.3" + required + " --kubeadm " + dir + "/absent", ExpectedCode: 1, ExpectedOutput: "absent"},
		{Args: "--to v1.34.3" + required + " --kubeadm-config main.go", ExpectedCode: 1, ExpectedOutput: "UpgradeConfiguration"},
		{Args: "--revert", ExpectedCode: 2, ExpectedOutput: "--state-dir"},
		{Args: "--to v1.34.3 --revert --reversible" + required, ExpectedCode: 2, ExpectedOutput: "mutually exclusive"},
		{Args: "--to v1.34.3 --dry-run" + required, ExpectedCode: 1, ExpectedOutput: "is not kubeadm"},
	})
	if entries, err := os.ReadDir(dir); err != nil || len(entries) > 0 {
		t.Errorf("expected an empty directory, got %v and error %v", entries, err)
	}
}
