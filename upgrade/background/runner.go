// Package background runs a pipeline outside the call that requests it, in one of several replicas. It serves a caller
// whose deadline is shorter than an action, such as a Cluster API Runtime Extension, whose hooks have at most 30 seconds.
//
//	status := runner.Poll(ctx, journal, func(ctx context.Context) error {
//		return upgrade.Pipeline{Steps: steps, Journal: journal}.Run(ctx)
//	})
//
// See docs/in-place.md.
package background

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
)

const (
	defaultLeaseDuration = 15 * time.Second
	// pollInterval is the RequeueAfter of a run that has not ended.
	pollInterval = 5 * time.Second
	// errorRetention is how long the error of an attempt is kept for a Poll that may never come.
	errorRetention = time.Hour
)

// Runner runs pipelines in the background. Use one for each process. The zero value is ready for use, and must be closed.
type Runner struct {
	// LeaseDuration is how long the other replicas wait after the last renewal of a Lease, and the delay before an attempt
	// that has returned an error is repeated. It must be a whole number of seconds. The default is 15 seconds.
	LeaseDuration time.Duration

	mu       sync.Mutex
	attempts map[attemptKey]*attempt
	isClosed bool
	running  sync.WaitGroup
}

type attemptKey struct{ namespace, name, ownerUID string }

// attempt is a goroutine that waits for a journal's Lease, and then calls the run function.
type attempt struct {
	cancel context.CancelFunc
	// hasSeenRun means that the journal has had a run. If it has none later, it was deleted.
	hasSeenRun atomic.Bool
	// returnTime and err are set when the goroutine returns an error. Runner.mu guards them.
	returnTime time.Time
	err        error
}

// Poll returns the status of the journal's run, which costs one request. Unless the run has ended, it also ensures that
// this process competes for the Lease that has the journal's name and owner. The holder of the Lease calls run, with a
// context that ends when the Lease is lost or the Runner is closed. run must call [upgrade.Pipeline.Run] with journal.
//
// If run returns an error and the run has not ended, this replica reports the error in Status.Err, and a later Poll calls
// run again. An ended run repeats its result until its journal is deleted.
func (r *Runner) Poll(ctx context.Context, journal kubejournal.ConfigMap, run func(context.Context) error) upgrade.Status {
	switch {
	case run == nil:
		return withError(upgrade.Status{}, upgrade.BadInput("Runner.Poll: run is required"))
	case r.LeaseDuration < 0 || r.LeaseDuration%time.Second != 0:
		return withError(upgrade.Status{}, upgrade.BadInput("Runner.LeaseDuration must be a whole, positive number of seconds, got %v",
			r.LeaseDuration))
	case journal.Finalizer != "": // Only ConfigMap.Tick removes it.
		return withError(upgrade.Status{}, upgrade.BadInput("Runner.Poll: ConfigMap.Finalizer must be empty, got %q", journal.Finalizer))
	}
	stored, err := upgrade.Inspect(ctx, journal)
	if err != nil && !errors.Is(err, upgrade.ReasonNoRun) {
		return withError(upgrade.Status{}, err)
	}
	status := convertStatus(stored)
	if !status.Phase.Ended() {
		if err := r.ensureAttempt(ctx, journal, run, stored.RunID != ""); err != nil {
			return withError(status, err)
		}
	}
	return status
}

// Close interrupts the runs, releases their Leases, and returns when they have stopped. Another replica resumes them.
func (r *Runner) Close() {
	r.mu.Lock()
	r.isClosed = true
	for _, a := range r.attempts {
		a.cancel()
	}
	r.mu.Unlock()
	r.running.Wait()
}

func convertStatus(stored upgrade.RunStatus) upgrade.Status {
	status := upgrade.Status{
		Phase: stored.Phase, Step: stored.Step, DisplayName: stored.DisplayName, Reason: stored.Reason, Message: stored.Message,
	}
	switch stored.Phase {
	case upgrade.PhaseSucceeded:
	case upgrade.PhaseFailed:
		status.Err = stored.Failure
	case "":
		status.Reason, status.Message, status.RequeueAfter = upgrade.ReasonProgressing, "the run is starting", pollInterval
	default:
		status.RequeueAfter = pollInterval
	}
	return status
}

func withError(status upgrade.Status, err error) upgrade.Status {
	status.Reason, status.Message, status.Err = upgrade.AsError(err).Reason, redact.String(err.Error()), err
	status.RequeueAfter = pollInterval
	return status
}

func (r *Runner) getLeaseDuration() time.Duration {
	return cmp.Or(r.LeaseDuration, defaultLeaseDuration)
}

// ensureAttempt starts an attempt unless one is active or has just failed. It returns the error of the previous attempt.
func (r *Runner) ensureAttempt(
	ctx context.Context, journal kubejournal.ConfigMap, run func(context.Context) error, hasRun bool,
) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.isClosed {
		return upgrade.Errorf(upgrade.Transient, upgrade.ReasonPaused, "this replica is shutting down").Unapplied()
	}
	key := attemptKey{journal.Namespace, journal.Name, string(journal.Owner.UID)}
	previous := cmp.Or(r.attempts[key], new(attempt))
	isActive := previous.cancel != nil && previous.err == nil
	if isActive && hasRun {
		previous.hasSeenRun.Store(true)
	}
	if isActive || time.Since(previous.returnTime) < r.getLeaseDuration() {
		return previous.err
	}

	if r.attempts == nil {
		r.attempts = map[attemptKey]*attempt{}
	}
	maps.DeleteFunc(r.attempts, func(_ attemptKey, a *attempt) bool {
		return a.err != nil && time.Since(a.returnTime) > errorRetention
	})
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	current := &attempt{cancel: cancel}
	current.hasSeenRun.Store(hasRun)
	r.attempts[key] = current
	r.running.Go(func() {
		defer cancel()
		err := callUnderLease(ctx, journal, r.getLeaseDuration(), func(ctx context.Context) error {
			return current.runUnlessEnded(ctx, journal, run)
		})
		r.mu.Lock()
		defer r.mu.Unlock()
		if current.err, current.returnTime = err, time.Now(); err == nil {
			delete(r.attempts, key)
		}
	})
	return previous.err
}

// runUnlessEnded calls run, unless the previous holder of the Lease has ended the run or the journal has been deleted.
// It returns nil once the run has ended, because the journal then has the result.
func (a *attempt) runUnlessEnded(ctx context.Context, journal upgrade.Journal, run func(context.Context) error) error {
	switch stored, err := upgrade.Inspect(ctx, journal); {
	case stored.Phase.Ended(), errors.Is(err, upgrade.ReasonNoRun) && a.hasSeenRun.Load():
		return nil
	case err != nil && !errors.Is(err, upgrade.ReasonNoRun):
		return err
	}
	runErr := run(ctx)
	stored, err := upgrade.Inspect(ctx, journal)
	switch {
	case stored.Phase.Ended(), ctx.Err() != nil: // After the loss of the Lease, another replica reports the status.
		return nil
	case runErr == nil && (err == nil || errors.Is(err, upgrade.ReasonNoRun)):
		return upgrade.BadInput("Runner.Poll: run returned nil, but the journal has no ended run; set Pipeline.Journal")
	}
	return runErr
}
