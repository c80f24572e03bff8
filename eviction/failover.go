package eviction

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// resyncInterval is how often an unhealthy node is inspected, and how often a remediation that waits or failed is retried.
const resyncInterval = 5 * time.Second

// Failover is a controller that applies a [Policy] to a cluster. A program calls [Failover.Run].
// A reconciler keeps one Failover and calls [Failover.Reconcile] every few seconds.
//
// All state that must survive a restart is on the Nodes. It keeps in memory only how long it
// has observed each node to be down, so a restart can delay an action but never hastens one.
// Do not copy it or change its fields after the first call.
type Failover struct {
	Client kubernetes.Interface
	Policy Policy
	// Cache, if set, returns the Nodes and Leases from the caller's informers.
	// Without it, Run starts its own informers and Reconcile sends list requests.
	Cache func() (nodehealth.Observation, error)
	// DryRun reports each remediation instead of applying it. The fencer is still queried.
	DryRun bool
	// OnEvent receives an event before each action, and one for each hold or error until that changes.
	// Their Pipeline is "failover" and their RunID is empty. Duration counts from the start of the node's remediation.
	OnEvent func(upgrade.Event)

	history nodehealth.History
	// sampleMu orders the samples in history. Two recorded out of order would look like a heartbeat.
	sampleMu sync.Mutex
	// reconcileMu is held for a whole reconciliation, and guards nodes.
	reconcileMu sync.Mutex
	nodes       map[types.UID]*nodeState
	events      eventDeduplicator
}

// nodeState is what a Failover keeps about an unhealthy node between reconciliations.
type nodeState struct {
	UnhealthyNode
	// inspectedAt is when UnhealthyNode was filled in. The zero time forces a new inspection.
	inspectedAt time.Time
	// renewTime is the Lease's renewTime at the last observation.
	renewTime    time.Time
	poweredOffAt time.Time
	lastResult   applyResult
}

// cacheFunc is the type of [Failover.Cache].
type cacheFunc = func() (nodehealth.Observation, error)

// Observe returns the input of [JudgeFailover]. It queries the fencer, and changes nothing.
// If it cannot inspect some nodes, it returns the others together with the error.
func (f *Failover) Observe(ctx context.Context) (FailoverObservation, error) {
	if err := f.validate(); err != nil {
		return FailoverObservation{}, err
	}
	f.reconcileMu.Lock()
	defer f.reconcileMu.Unlock()
	return f.observe(ctx, f.Cache)
}

// Reconcile observes the cluster, plans and applies the remediations. It never sleeps.
// It returns the plan and any errors; the next call retries what failed.
func (f *Failover) Reconcile(ctx context.Context) (Plan, error) {
	if err := f.validate(); err != nil {
		return Plan{}, err
	}
	return f.reconcile(ctx, f.Cache)
}

func (f *Failover) validate() error {
	if f == nil {
		return upgrade.BadInput("Failover must not be nil")
	}
	return cmp.Or(kubeutil.ValidateClient(f.Client), f.Policy.validate())
}

func (f *Failover) reconcile(ctx context.Context, cache cacheFunc) (Plan, error) {
	f.reconcileMu.Lock()
	defer f.reconcileMu.Unlock()
	defer f.events.rotate()

	o, observeErr := f.observe(ctx, cache)
	plan, err := JudgeFailover(o, f.Policy)
	if err = errors.Join(observeErr, err); err != nil && ctx.Err() == nil {
		f.emitError("observe", err)
	}
	for _, hold := range plan.Holds {
		f.emitWait(hold.Subject, hold.Reason, hold.Message)
	}
	for _, uid := range plan.MassOutageNodes {
		f.nodes[uid].LastMassOutage = o.Report.Time
	}
	byNode := map[*nodeState][]Remediation{}
	for _, r := range plan.Remediations {
		state := f.nodes[r.Target.UID]
		byNode[state] = append(byNode[state], r)
	}
	return plan, errors.Join(err, runBatch(slices.Collect(maps.Keys(byNode)), func(state *nodeState) error {
		return f.applyRemediations(ctx, state, byNode[state], o.Report.Time)
	}))
}
