package steputil

import "github.com/quorate-go/quorate/upgrade"

// lockLostHint covers both causes of a missing lock, which the lock's datastore cannot tell apart.
// Abandoning the run is wrong for the first: a new run would build on the outdated data.
const lockLostHint = "first check whether the datastore restarted on outdated data, such as an old data directory or a " +
	"restored backup: if so, start it on its current data, which still holds the lock, and run again to resume; " +
	"if the lock was broken or the restore was intended, check the cluster for other changes, " +
	"end this run with Pipeline.Abandon, and start a new one"

// NewLockLostError returns the [upgrade.ReasonLockLost] error of the run with runID.
// holder describes the run that holds the lock now, and is nil if the lock is free or its holder is unknown.
func NewLockLostError(runID string, holder error) *upgrade.Error {
	return &upgrade.Error{
		Class: upgrade.NeedsOperator, Reason: upgrade.ReasonLockLost, NotApplied: true, Cause: holder,
		Message: "run " + runID + " no longer holds the cluster lock", Hint: lockLostHint,
	}
}
