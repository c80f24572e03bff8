package eviction

import (
	"context"
	"fmt"
	"sync"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"

	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// reconcileInterval is the pause between reconciliations. One that finds no unhealthy node sends no request.
	reconcileInterval = 500 * time.Millisecond
	// sampleInterval is the longest time between two samples in the history.
	sampleInterval = 2 * time.Second
)

// Run applies the policy until ctx ends, and then returns nil. It returns an error if the policy is
// invalid or the first read of the nodes fails. Later errors are passed to OnEvent and retried.
func (f *Failover) Run(ctx context.Context) error {
	if err := f.validate(); err != nil {
		return err
	}
	first, err := f.recordSample(ctx, f.Cache)
	if err != nil {
		return err
	}
	var group sync.WaitGroup
	defer group.Wait()
	backgroundCtx := klog.NewContext(ctx, klog.Logger{}) // Informers must not log.

	readCache := f.Cache
	if readCache == nil {
		nodeAPI, leaseAPI := f.Client.CoreV1().Nodes(), f.Client.CoordinationV1().Leases(corev1.NamespaceNodeLease)
		nodes := newInformer(f, &corev1.Node{}, nodeAPI.List, nodeAPI.Watch)
		leases := newInformer(f, &coordinationv1.Lease{}, leaseAPI.List, leaseAPI.Watch)
		group.Go(func() { nodes.RunWithContext(backgroundCtx) })
		group.Go(func() { leases.RunWithContext(backgroundCtx) })
		if !cache.WaitForCacheSync(ctx.Done(), nodes.HasSynced, leases.HasSynced) {
			return nil
		}
		readCache = func() (nodehealth.Observation, error) {
			return nodehealth.Observation{Nodes: listCached[corev1.Node](nodes), Leases: listCached[coordinationv1.Lease](leases)}, nil
		}
	}
	f.emitEvent(upgrade.Event{
		Kind: upgrade.EventProgress, Step: "observe", Reason: upgrade.ReasonProgressing,
		Message: fmt.Sprintf("watching %d nodes", len(first.Nodes)),
	})

	// A slow fencer can delay a reconciliation, so the history is also sampled independently.
	// Both loops discard errors, which reconcile passes to OnEvent.
	group.Go(func() {
		wait.UntilWithContext(backgroundCtx, func(ctx context.Context) { _, _ = f.recordSample(ctx, readCache) }, sampleInterval)
	})
	wait.UntilWithContext(ctx, func(ctx context.Context) { _, _ = f.reconcile(ctx, readCache) }, reconcileInterval)
	return nil
}

// newInformer returns an informer whose watch errors restart the history's timers, because its cache may be stale.
func newInformer[L runtime.Object](
	f *Failover, exampleObject runtime.Object,
	list func(context.Context, metav1.ListOptions) (L, error), watch func(context.Context, metav1.ListOptions) (watch.Interface, error),
) cache.SharedInformer {
	informer := cache.NewSharedInformer(&cache.ListWatch{
		ListWithContextFunc:  func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) { return list(ctx, opts) },
		WatchFuncWithContext: watch,
	}, exampleObject, 0)
	// This fails only for an informer that has already started.
	_ = informer.SetWatchErrorHandlerWithContext(func(ctx context.Context, _ *cache.Reflector, err error) {
		if ctx.Err() == nil {
			f.history.ResetTimers()
			f.emitError("observe", err)
		}
	})
	return informer
}

func listCached[T any](informer cache.SharedInformer) []*T {
	items := informer.GetStore().List()
	objects := make([]*T, len(items))
	for i, item := range items {
		objects[i] = item.(*T)
	}
	return objects
}
