package syncutil_test

import (
	"os"
	"os/exec"
	"testing"

	"github.com/quorate-go/quorate/internal/syncutil"
)

func TestProcess_HasExited(t *testing.T) {
	child := exec.CommandContext(t.Context(), "true")
	if err := child.Run(); err != nil {
		t.Fatal(err)
	}
	current, exitedPID := syncutil.CurrentProcess(), child.Process.Pid
	for name, test := range map[string]struct {
		process  syncutil.Process
		expected bool
	}{
		"current process":      {current, false},
		"running process":      {syncutil.Process{ID: "other", PIDScope: current.PIDScope, PID: os.Getppid()}, false},
		"exited process":       {syncutil.Process{ID: "other", PIDScope: current.PIDScope, PID: exitedPID}, true},
		"PID reused by caller": {syncutil.Process{ID: "other", PIDScope: current.PIDScope, PID: current.PID}, true},
		"other PID scope":      {syncutil.Process{ID: "other", PIDScope: "other", PID: exitedPID}, false},
		"unknown PID scope":    {syncutil.Process{ID: "other", PID: exitedPID}, false},
		"invalid PID":          {syncutil.Process{ID: "other", PIDScope: current.PIDScope, PID: -exitedPID}, false},
	} {
		if actual := test.process.HasExited(); actual != test.expected {
			t.Errorf("%s: HasExited() of %+v = %t, expected %t", name, test.process, actual, test.expected)
		}
	}
}
