package upgrade

// Reasons of the runner, and reasons that every package shares.
const (
	// ReasonUnclassified means that an error contains no [Error]. The runner retries it.
	ReasonUnclassified Reason = "Unclassified"
	// ReasonBadInput means that an option, argument or file is invalid. Correct it and call again.
	ReasonBadInput Reason = "BadInput"
	// ReasonBadStep means that a step violated the [Step] contract or panicked. Fix the step.
	ReasonBadStep Reason = "BadStep"
	// ReasonStepFailed means that a caller's function returned an error: that of a [Func], StopServers or PowerOff.
	ReasonStepFailed Reason = "StepFailed"
	// ReasonDeadlineExceeded means that a step timed out. The error's cause is the step's last status.
	ReasonDeadlineExceeded Reason = "DeadlineExceeded"
	// ReasonPaused means that the context was cancelled or its deadline passed. Run again to resume.
	ReasonPaused Reason = "Paused"
	// ReasonPauseRequested means that [Pause] has stopped the run between two steps. Call [Resume], and run again.
	ReasonPauseRequested Reason = "PauseRequested"
	// ReasonApprovalRequired means that the run is waiting at an [Approval] gate. Call [Approve].
	ReasonApprovalRequired Reason = "ApprovalRequired"
	// ReasonActionInFlight means that another runner's action may still be running. Wait until its timeout has expired.
	ReasonActionInFlight Reason = "ActionInFlight"
	// ReasonLockLost means that the run no longer holds its lock, so it starts no action. If the datastore restarted on
	// outdated data, start it on its current data and run again. If the lock was broken, end the run with
	// [Pipeline.Abandon] and start a new one.
	ReasonLockLost Reason = "LockLost"
	// ReasonAborted means that [Pipeline.Abort] or [Pipeline.Abandon] ended the run.
	ReasonAborted Reason = "Aborted"
	// ReasonNoRun means that the journal holds no run to inspect or control. Check its path.
	ReasonNoRun Reason = "NoRun"
	// ReasonTooLate means that a run cannot be aborted, because it has succeeded or is past a forward-only action.
	// Let it finish.
	ReasonTooLate Reason = "TooLateToAbort"
	// ReasonOutcomeUnknown means that a non-repeatable action was interrupted or failed, and may have taken effect.
	// Check whether it did, then call [Pipeline.Settle].
	ReasonOutcomeUnknown Reason = "OutcomeUnknown"
	// ReasonUndoFailed means that a rollback or cleanup could not finish. Fix the cause and run again.
	ReasonUndoFailed Reason = "UndoFailed"
	// ReasonJournalDamaged means that the journal is corrupt, or was deleted during a run. Check the state of the cluster
	// before you delete the journal.
	ReasonJournalDamaged Reason = "JournalDamaged"
	// ReasonJournalFormat means that a newer release wrote the journal. Use that release.
	ReasonJournalFormat Reason = "JournalFormat"
	// ReasonJournalMismatch means that the journal belongs to another pipeline. Finish that run, or use another journal.
	ReasonJournalMismatch Reason = "JournalMismatch"
	// ReasonJournalBusy means that another runner has locked or changed the journal. Wait for it to finish.
	ReasonJournalBusy Reason = "JournalBusy"
	// ReasonJournalUnavailable means that the journal cannot be read or written. No action starts until it can.
	ReasonJournalUnavailable Reason = "JournalUnavailable"
	// ReasonProgressing means that the run has just run an action, or is waiting for an action to take effect.
	ReasonProgressing Reason = "Progressing"
	// ReasonSucceeded means that all steps are done.
	ReasonSucceeded Reason = "Succeeded"
	// ReasonRotationInProgress means that a CA or key is being rotated, and the operation would corrupt that rotation.
	// Complete or revert the rotation first.
	ReasonRotationInProgress Reason = "RotationInProgress"
)
