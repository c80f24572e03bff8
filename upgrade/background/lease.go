package background

import (
	"context"
	"crypto/rand"
	"os"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/leaderelection"
	"k8s.io/client-go/tools/leaderelection/resourcelock"
	"k8s.io/klog/v2"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
)

// callUnderLease waits for the journal's Lease, and holds it while call runs. It returns nil if ctx ends first.
//
// The Lease only selects the replica that works. The journal keeps two runners from acting at the same time.
func callUnderLease(
	ctx context.Context, journal kubejournal.ConfigMap, duration time.Duration, call func(context.Context) error,
) error {
	hostname, _ := os.Hostname() // It only tells an operator which replica holds the Lease.
	// An elector retries every error silently, so a missing permission must end the wait.
	ctx, reject := context.WithCancelCause(ctx)
	defer reject(nil)
	acquired := make(chan context.Context, 1)
	elector, err := leaderelection.NewLeaderElector(leaderelection.LeaderElectionConfig{
		Lock: ownedLease{owner: journal.Owner, reject: reject, LeaseLock: &resourcelock.LeaseLock{
			LeaseMeta:  metav1.ObjectMeta{Namespace: journal.Namespace, Name: journal.Name},
			Client:     journal.Client.CoordinationV1(),
			LockConfig: resourcelock.ResourceLockConfig{Identity: hostname + "_" + rand.Text()},
		}},
		LeaseDuration: duration, RenewDeadline: duration * 2 / 3, RetryPeriod: duration * 2 / 15, ReleaseOnCancel: true,
		Callbacks: leaderelection.LeaderCallbacks{
			OnStartedLeading: func(ctx context.Context) { acquired <- ctx },
			OnStoppedLeading: func() {},
		},
	})
	if err != nil {
		return err
	}
	// The elector outlives ctx, so that the Lease is released only after call has returned.
	electorCtx, stopElector := context.WithCancel(klog.NewContext(context.WithoutCancel(ctx), klog.Logger{}))
	var electing sync.WaitGroup
	electing.Go(func() { elector.Run(electorCtx) })
	defer electing.Wait()
	defer stopElector()

	select {
	case <-ctx.Done():
	case leaseCtx := <-acquired:
		defer context.AfterFunc(leaseCtx, func() { reject(nil) })()
		err = call(ctx)
	}
	if cause := context.Cause(ctx); apierrors.IsForbidden(cause) {
		return upgrade.Errorf(upgrade.Blocked, upgrade.ReasonJournalUnavailable, "%w", cause).
			WithHint("grant get, create and update on Leases in namespace " + journal.Namespace)
	}
	return err
}

// ownedLease is a lock whose Lease is garbage-collected with owner. It passes a Forbidden error to reject.
type ownedLease struct {
	*resourcelock.LeaseLock
	owner  metav1.OwnerReference
	reject context.CancelCauseFunc
}

func (l ownedLease) checkPermission(err error) error {
	if apierrors.IsForbidden(err) {
		l.reject(err)
	}
	return err
}

func (l ownedLease) Get(ctx context.Context) (*resourcelock.LeaderElectionRecord, []byte, error) {
	record, raw, err := l.LeaseLock.Get(ctx)
	return record, raw, l.checkPermission(err)
}

func (l ownedLease) Update(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	return l.checkPermission(l.LeaseLock.Update(ctx, record))
}

func (l ownedLease) Create(ctx context.Context, record resourcelock.LeaderElectionRecord) error {
	_, err := l.Client.Leases(l.LeaseMeta.Namespace).Create(ctx, &coordinationv1.Lease{
		Name: l.LeaseMeta.Name, OwnerReferences: []metav1.OwnerReference{l.owner},
		Spec: resourcelock.LeaderElectionRecordToLeaseSpec(&record),
	}, metav1.CreateOptions{})
	return l.checkPermission(err) // The first renewal then reads the Lease, because LeaseLock has no copy of it.
}
