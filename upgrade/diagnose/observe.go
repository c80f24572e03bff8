package diagnose

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
)

// maxConcurrentMachines keeps the calls to thousands of machines from timing out while they wait for this process's CPU.
const maxConcurrentMachines = 32

// Observation is the state of a cluster at one time. Its methods do no I/O.
type Observation struct {
	time    time.Time
	upgrade Upgrade
	// endpoint is the server in the kubeconfig, usually a load balancer. It is nil if there is no API client.
	endpoint *apiServer
	// clientCertificate is the kubeconfig's, or zero.
	clientCertificate certificate
	// apiServers are the individual apiservers, sorted by address.
	apiServers []*apiServer
	machines   []*machineState
	apiObjects
	// etcd is nil if there was no way to connect to etcd.
	etcd *etcdState
	// sqlFindings is nil if Cluster.Datastore is nil.
	sqlFindings *upgrade.Findings
}

// observer fills in an Observation from concurrent tasks. Most fields have a single
// writer. mu guards those that have several: apiServers, failedReads and etcd.
type observer struct {
	Observation
	cluster Cluster
	timeout time.Duration
	mu      sync.Mutex
	// directProbeSucceeded is set once an apiserver has responded at its own address.
	directProbeSucceeded atomic.Bool
}

// Observe reads all parts of the cluster concurrently, and returns within [Options.Timeout].
// An unreachable component or a forbidden request is recorded in the result.
// The error is non-nil only for invalid arguments, or if ctx has ended.
func Observe(ctx context.Context, cluster Cluster, opts Options) (Observation, error) {
	if err := cmp.Or(cluster.validate(), opts.validate(cluster.Machines)); err != nil {
		return Observation{}, err
	}
	o := &observer{
		Observation: Observation{time: time.Now(), upgrade: opts.Upgrade},
		cluster:     cluster, timeout: cmp.Or(opts.Timeout, defaultTimeout),
	}
	conn, err := o.connectEndpoint()
	if err != nil {
		return Observation{}, err
	}
	defer conn.close()
	timeoutCtx, cancel := context.WithTimeout(ctx, o.timeout)
	defer cancel()

	var tasks sync.WaitGroup
	tasks.Go(func() { o.observeAPI(timeoutCtx, conn) })
	tasks.Go(func() { o.observeMachines(timeoutCtx) })
	for _, address := range cluster.APIServers {
		tasks.Go(func() { o.probeAPIServer(timeoutCtx, apiServer{address: address, fromCaller: true}, nil) })
	}
	if cluster.Etcd != nil {
		tasks.Go(func() {
			health, err := etcdutil.ObserveHealth(timeoutCtx, cluster.Etcd, etcdutil.HealthOptions{})
			o.recordEtcdState(&etcdState{health: health, err: err})
		})
	}
	if cluster.Datastore != nil {
		tasks.Go(func() { o.sqlFindings = new(datastore.Check(timeoutCtx, cluster.Datastore, cluster.DatastoreOptions)) })
	}
	tasks.Wait()
	o.retryEtcdWithAllMembers(timeoutCtx)
	o.normalizeResults()
	o.excludeForeignMachine()
	return o.Observation, ctx.Err()
}

func (o *observer) observeMachines(ctx context.Context) {
	var tasks sync.WaitGroup
	semaphore := make(chan struct{}, maxConcurrentMachines)
	for _, m := range o.cluster.Machines {
		state := &machineState{name: cmp.Or(m.Name, "this machine")}
		o.machines = append(o.machines, state)
		tasks.Go(func() {
			semaphore <- struct{}{}
			release := sync.OnceFunc(func() { <-semaphore })
			defer release()
			// An unresponsive machine releases the semaphore early, so that the others are still checked.
			defer time.AfterFunc(o.timeout/20, release).Stop()
			o.observeMachine(ctx, m, state)
		})
	}
	tasks.Wait()
}

// normalizeResults assigns each apiserver its node and sorts the shared lists,
// so that the observation does not depend on the order in which the tasks ran.
func (o *observer) normalizeResults() {
	for _, s := range o.apiServers {
		for _, m := range o.machines {
			if m == s.k3sMachine || slices.ContainsFunc(m.pods, func(p *staticPod) bool { return p.address == s.address }) {
				s.node = m.name
			}
		}
		s.node = cmp.Or(s.node, o.findNodeByAddress(s.address))
	}
	o.dropDuplicateK3sProbes()
	slices.SortFunc(o.apiServers, func(a, b *apiServer) int { return cmp.Compare(a.address, b.address) })
	slices.SortFunc(o.failedReads, func(a, b failedRead) int { return cmp.Compare(a.resource, b.resource) })
}

// excludeForeignMachine discards the results from an unnamed machine that is a node of
// another cluster, such as a workstation that runs a local cluster.
func (o *observer) excludeForeignMachine() {
	if len(o.machines) != 1 || !o.machines[0].nameFromCertificate || len(o.nodes.Nodes) == 0 {
		return
	}
	m := o.machines[0]
	if _, isNode := o.nodeHealth.Node(m.name); isNode || m.trustsCertificate(o.endpoint.servingCertificate) {
		return
	}
	o.machines[0] = &machineState{name: m.name, foreign: true}
	o.apiServers = slices.DeleteFunc(o.apiServers, func(s *apiServer) bool { return s.fromManifest })
	if o.cluster.Etcd == nil {
		o.etcd = nil
	}
}

// Report evaluates the observation.
func (o Observation) Report() Report {
	faults := slices.Concat(
		o.checkMachines(), o.checkDatastore(), o.checkAPIServers(), o.checkCertificates(), o.checkTokens(),
		o.checkLeaderLeases(), o.checkNodes(), o.checkSystemPods(), o.checkVersions(), o.checkUncommitted(), o.checkMasterSelectors(),
		o.checkRotations(), o.reportFailedReads(), o.reportSkippedLayers())
	if o.upgrade.hasTarget() {
		faults = slices.Concat(faults, o.checkComponentFlags(), o.checkRequestedAPIs(), o.checkStoredResources(), o.checkBudgets())
	}
	return Report{Findings: sortByCause(faults), Inventory: o.Inventory()}
}

// Findings returns the findings of [Observation.Report] without their layers and causes.
func (o Observation) Findings() upgrade.Findings { return o.Report().Plain() }
