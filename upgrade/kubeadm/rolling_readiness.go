package kubeadm

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// maxRelistedNodes is the cluster size up to which a list is faster than waiting for a bookmark.
	maxRelistedNodes = 100
	// bookmarkWatchSeconds is the timeout of a watch. The apiserver sends a bookmark two seconds before it.
	bookmarkWatchSeconds = 3
)

// checkNodesStep delays a batch while a listed node outside it is not Ready, because that node is unavailable too.
type checkNodesStep struct {
	rolling Rolling
	name    string
	batch   []Machine
}

func (o checkNodesStep) Name() string { return o.name }

func (o checkNodesStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	r := o.rolling
	unready, err := observeCached(r.cache, s, "unready nodes", 0, func() ([]string, error) {
		client, err := r.Connect(ctx)
		if err != nil {
			return nil, err
		}
		return r.readiness.listUnready(ctx, client)
	})
	if err != nil {
		return upgrade.Decision{}, err
	}
	batch := listNames(o.batch)
	others := slices.DeleteFunc(slices.Clone(unready), func(name string) bool { return slices.Contains(batch, name) })
	if len(others) > 0 {
		return upgrade.Wait(ReasonPeerDown, "not Ready: %s", kubeutil.JoinNames(others, maxListedNodes)), nil
	}
	return upgrade.Done("the other nodes are Ready"), nil
}

// readinessCache keeps the result of a Node list between batches, so that each reads only the changes.
type readinessCache struct {
	isListed map[string]bool

	mu              sync.Mutex
	unready         map[string]bool
	nodeCount       int
	resourceVersion string
}

func newReadinessCache(machines []Machine) *readinessCache {
	cache := &readinessCache{isListed: map[string]bool{}}
	for _, m := range machines {
		cache.isListed[m.Name] = true
	}
	return cache
}

// listUnready returns the names of the listed machines whose Nodes are not Ready at the time of the call.
func (r *readinessCache) listUnready(ctx context.Context, client kubernetes.Interface) (names []string, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.resourceVersion == "" || r.nodeCount <= maxRelistedNodes || !r.applyChanges(ctx, client) {
		r.unready, r.nodeCount = map[string]bool{}, 0
		r.resourceVersion, err = kubeutil.ForEachNode(ctx, client, func(node *corev1.Node) {
			r.nodeCount++
			r.updateNode(node, true)
		})
	}
	return slices.Collect(maps.Keys(r.unready)), err
}

// applyChanges watches from the cached resource version, and reports whether no event is outstanding.
// A bookmark proves that. The apiserver sends none unless a change follows the replayed events, so a watch that is idle
// for the last second before its timeout also counts as proof.
func (r *readinessCache) applyChanges(ctx context.Context, client kubernetes.Interface) bool {
	started, lastEvent := time.Now(), time.Time{}
	events, err := client.CoreV1().Nodes().Watch(ctx, metav1.ListOptions{
		ResourceVersion: r.resourceVersion, AllowWatchBookmarks: true, TimeoutSeconds: new(int64(bookmarkWatchSeconds)),
	})
	if err != nil {
		return false
	}
	defer events.Stop()
	for {
		var event watch.Event
		select {
		case <-ctx.Done():
			return false
		case event = <-events.ResultChan():
		}
		node, ok := event.Object.(*corev1.Node)
		if !ok { // The watch has ended, or its resource version has expired.
			return event.Type == "" && time.Since(lastEvent) >= time.Second && time.Since(started) >= bookmarkWatchSeconds*time.Second
		}
		if r.resourceVersion = node.ResourceVersion; event.Type == watch.Bookmark {
			return true
		}
		r.updateNode(node, event.Type != watch.Deleted)
		lastEvent = time.Now()
	}
}

func (r *readinessCache) updateNode(node *corev1.Node, exists bool) {
	delete(r.unready, node.Name)
	if exists && r.isListed[node.Name] && kubeutil.ReadyCondition(node).Status != corev1.ConditionTrue {
		r.unready[node.Name] = true
	}
}
