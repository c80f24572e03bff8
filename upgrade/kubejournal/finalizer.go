package kubejournal

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/quorate-go/quorate/upgrade"
)

// Tick is [upgrade.Pipeline.Tick] with this journal. Once the returned phase has ended, the journal's finalizer has been
// removed, and the caller may remove the owner's.
func (j ConfigMap) Tick(ctx context.Context, p upgrade.Pipeline) upgrade.Status {
	p.Journal = j
	return j.releaseIfEnded(ctx, p.Tick(ctx))
}

// WindDown is Tick for an owner that is being deleted. It starts no run, rolls back an unfinished one, and finishes one
// that is past a forward-only action.
func (j ConfigMap) WindDown(ctx context.Context, p upgrade.Pipeline) upgrade.Status {
	p.Journal = j
	switch err := p.Abort(ctx); {
	case errors.Is(err, upgrade.ReasonNoRun):
		return j.releaseIfEnded(ctx, upgrade.Status{
			Phase: upgrade.PhaseFailed, Reason: upgrade.ReasonAborted, Message: "no run had started",
		})
	case err == nil, errors.Is(err, upgrade.ReasonTooLate):
		return j.Tick(ctx, p)
	default:
		return newRetryStatus("", err)
	}
}

// releaseIfEnded removes the finalizers if status has ended. If that fails, it returns a status that has not ended, so
// that the caller keeps the owner's finalizer and retries. The journal's finalizer goes last, as it marks unfinished work.
func (j ConfigMap) releaseIfEnded(ctx context.Context, status upgrade.Status) upgrade.Status {
	if j.Finalizer == "" || !status.Phase.Ended() {
		return status
	}
	err := retry.OnError(retry.DefaultRetry, isWriteConflict, func() error {
		stored, err := j.fetchConfigMap(ctx)
		if err != nil || stored == nil || !slices.Contains(stored.Finalizers, j.Finalizer) {
			return err
		}
		index, err := j.parseIndex(stored)
		if err == nil {
			err = j.removeSegmentFinalizers(ctx, index)
		}
		if err != nil {
			return err
		}
		return j.removeFinalizer(ctx, stored)
	})
	if err != nil {
		return newRetryStatus(upgrade.PhaseCleaningUp, err)
	}
	return status
}

// needsFinalizer reports whether stored lacks j.Finalizer. A finalizer cannot be added to an object that is terminating.
func (j ConfigMap) needsFinalizer(stored *corev1.ConfigMap) bool {
	return j.Finalizer != "" && stored.DeletionTimestamp == nil && !slices.Contains(stored.Finalizers, j.Finalizer)
}

func (j ConfigMap) removeFinalizer(ctx context.Context, stored *corev1.ConfigMap) error {
	if !slices.Contains(stored.Finalizers, j.Finalizer) {
		return nil
	}
	stored.Finalizers = slices.DeleteFunc(stored.Finalizers, func(name string) bool { return name == j.Finalizer })
	_, err := j.configMaps().Update(ctx, stored, metav1.UpdateOptions{})
	return j.classifyRequestError(err)
}

func newRetryStatus(phase upgrade.Phase, err error) upgrade.Status {
	return upgrade.Status{
		Phase: phase, Reason: upgrade.AsError(err).Reason, Message: err.Error(), Err: err, RequeueAfter: time.Second,
	}
}
