package nodehealth

// These strings are stored in journals and must not change. See docs/formats.md.
const (
	// waitReadyStepPrefix starts the name of [WaitReady].
	waitReadyStepPrefix = "wait for node "

	// actionBaseline records the heartbeat that precedes the step.
	actionBaseline = "baseline"
	// actionRenewal records when the step first observed a newer Lease renewal.
	actionRenewal = "renewal"

	// memoLease is the Lease's renewTime, and memoStatus is the Ready condition's lastHeartbeatTime.
	memoLease, memoStatus = "lease", "status"
)
