package upgrade

import (
	"testing"

	"github.com/quorate-go/quorate/internal/syncutil"
)

// SetMaxForwardSize lowers the journal's size limit until the test ends.
func SetMaxForwardSize(t *testing.T, size int) {
	previous := maxForwardSize
	maxForwardSize = size
	t.Cleanup(func() { maxForwardSize = previous })
}

// SimulateNewProcess makes the next Tick that of a process that has not ticked before.
func SimulateNewProcess(t *testing.T, id string) {
	previous := currentProcess
	currentProcess = func() syncutil.Process { return syncutil.Process{ID: id} }
	t.Cleanup(func() { currentProcess = previous })
	duePolls.Lock()
	defer duePolls.Unlock()
	clear(duePolls.byRunID)
}
