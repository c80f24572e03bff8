package replace

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
)

func TestSoak(t *testing.T) {
	t.Parallel()
	for _, campaign := range []soak.Campaign{
		{Name: "replace", Schedules: 12, DefaultSchedules: 1, Parallel: 3, Setup: func(t *testing.T, r *rand.Rand) soak.Fixture {
			return newSoakFixture(t, r, false)
		}},
		{Name: "provision", Schedules: 6, Parallel: 3, Setup: func(t *testing.T, r *rand.Rand) soak.Fixture {
			return newSoakFixture(t, r, true)
		}},
		{Name: "pre-terminate", Schedules: 6, Parallel: 3, Setup: newRemovalFixture},
	} {
		soak.Run(t, campaign)
	}
}

// newRemovalFixture removes the member of one of three machines, which may be dead.
func newRemovalFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	p := startControlPlane(t, 3, 0)
	if r.IntN(2) == 0 {
		p.killOldMachine(t)
	}
	c := &soakFixture{controlPlane: p}
	buildSteps := func() []upgrade.Step {
		return replace.ControlPlane{Client: p.client, Etcd: p.newEtcdCluster(), Machines: []replace.Machine{
			{Name: "a", NodeName: "m1", IsDeleting: true}, {Name: "b", NodeName: "m2"}, {Name: "c", NodeName: "m3"},
		}}.RemovalSteps("a")
	}
	return soak.Fixture{
		Steps: buildSteps, Actions: 3, Faults: c.listFaults(r), Invariant: c.checkInvariant, PrepareNewRun: c.prepareNewRun,
		StepTimeout: time.Minute, Timeout: replacementTimeout,
		CheckResult: func(t *testing.T, err error) {
			if err != nil {
				testutil.NoError(t, upgrade.Run(t.Context(), buildSteps()...))
			}
			state := c.observeState(t)
			testutil.ExpectEqual(t, "voters", []string{"m2", "m3"}, state.Voters)
			testutil.ExpectEqual(t, "isLocked", false, state.IsLocked)
		},
	}
}

func newSoakFixture(t *testing.T, r *rand.Rand, isProvisioned bool) soak.Fixture {
	p := startControlPlane(t, []int{1, 3, 3}[r.IntN(3)], time.Duration(r.IntN(1500))*time.Millisecond)
	p.isProvisioned = isProvisioned
	if p.selfJoin = r.IntN(2) == 0 || isProvisioned; len(p.remainingMembers) > 0 && r.IntN(2) == 0 {
		p.killOldMachine(t)
	}
	failingHook := []string{"", "", "", "", "Start", "TakeOut"}[r.IntN(6)]
	p.failingHook.Store(failingHook)
	t.Logf("remaining members: %d; old machine is dead: %t; SelfJoin: %t; failing hook: %q",
		len(p.remainingMembers), p.isOldDead.Load(), p.selfJoin, failingHook)
	c := &soakFixture{controlPlane: p, stopWriting: p.startWriter(t)}
	return soak.Fixture{
		Steps: p.buildSteps, Actions: 12, Faults: c.listFaults(r),
		MayFail: failingHook != "", Secrets: []string{p.apiServer.RESTConfig().BearerToken},
		BeforeAction: c.checkAction, Invariant: c.checkInvariant, CheckResult: c.checkResult, PrepareNewRun: c.prepareNewRun,
		StepTimeout: time.Minute, Timeout: replacementTimeout,
	}
}

// soakFixture injects faults into a controlPlane, and verifies it with etcd's and Kubernetes' own clients.
type soakFixture struct {
	*controlPlane
	isJournalLost bool
	stopWriting   func() (acknowledged []string)
}

func (c *soakFixture) listFaults(r *rand.Rand) []soak.Fault {
	voters := append([]*etcdtest.Member{c.oldMember}, c.remainingMembers...)
	target, paused := voters[r.IntN(len(voters))], append(voters, c.newMember)[r.IntN(len(voters)+1)]
	faults := []soak.Fault{
		{Name: "member crash", Inject: func(*testing.T) func() {
			target.Kill()
			return func() {
				if target != c.oldMember || !c.isOldDead.Load() {
					target.Start()
				}
			}
		}},
		{Name: "member frozen", MaxDuration: 5 * time.Second, Inject: func(*testing.T) func() { paused.Pause(); return paused.Resume }},
		{Name: "partition", MaxDuration: 5 * time.Second, Inject: func(*testing.T) func() { target.Isolate(); return target.Rejoin }},
		{Name: "apiserver crash", Inject: func(t *testing.T) func() {
			c.apiServer.Stop()
			return func() { c.apiServer.Restart(t, lab.New) }
		}},
		{Name: "etcd out of space", Inject: func(t *testing.T) func() {
			c.setAlarm(t, pb.AlarmRequest_ACTIVATE)
			return func() { c.setAlarm(t, pb.AlarmRequest_DEACTIVATE) }
		}},
	}
	if len(c.remainingMembers) > 0 {
		faults = append(faults, soak.Fault{Name: "node loss", Inject: func(t *testing.T) func() { c.killOldMachine(t); return nil }})
	}
	return faults
}

// setAlarm activates or deactivates the NOSPACE alarm.
func (c *soakFixture) setAlarm(t *testing.T, action pb.AlarmRequest_AlarmAction) {
	c.waitForEtcdCall(t, "the alarm", func(ctx context.Context, client *clientv3.Client) error {
		request := &pb.AlarmRequest{Action: action, MemberID: 1, Alarm: pb.AlarmType_NOSPACE}
		_, err := pb.NewMaintenanceClient(client.ActiveConnection()).Alarm(ctx, request)
		return err
	})
}

func (c *soakFixture) checkAction(t *testing.T, step string, a upgrade.Action) {
	switch {
	case (strings.HasPrefix(a.Summary, "deregister") || strings.HasPrefix(a.Summary, "cordon")) && !c.isNewNodeRegistered.Load():
		t.Errorf("the old machine is drained or deregistered before the new Node is registered: %s", a.Summary)
	case strings.HasPrefix(step, "delete node") && !c.isOldDeleted():
		t.Errorf("the Node is deleted while the old machine may still run its pods: %s", a.Summary)
	}
}

// checkInvariant reads each running member's local member list, which needs no quorum.
func (c *soakFixture) checkInvariant(t *testing.T) {
	for _, m := range c.remainingMembers {
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		list, err := m.Client().MemberList(ctx, clientv3.WithSerializable())
		cancel()
		if err != nil {
			continue
		}
		voters := listMemberNames(list.Members, false)
		isMissing := func(m *etcdtest.Member) bool { return !slices.Contains(voters, m.Name) }
		if slices.ContainsFunc(c.remainingMembers, isMissing) || len(list.Members) > len(c.remainingMembers)+2 {
			t.Errorf("%s lists the members %v", m.Name, list.Members)
		}
	}
}

func listMemberNames(members []*pb.Member, learners bool) (names []string) {
	for _, m := range members {
		if m.IsLearner == learners {
			names = append(names, m.Name)
		}
	}
	slices.Sort(names)
	return names
}

func (c *soakFixture) prepareNewRun(t *testing.T) {
	c.isJournalLost = true
	lab.WaitUntil(t, "the lock to be broken", func(ctx context.Context) error {
		holder, err := etcdutil.ObserveLock(ctx, c.newEtcdCluster())
		if err != nil || holder == nil {
			return err
		}
		return etcdutil.BreakLock(ctx, c.newEtcdCluster(), holder.RunID)
	})
}

// clusterState is the state of the cluster after a run.
type clusterState struct {
	Voters, Learners, Nodes, Cordoned, WithPods []string
	IsLocked, IsDeregistered                    bool
}

func (c *soakFixture) observeState(t *testing.T) (r clusterState) {
	c.waitForEtcdCall(t, "a quorum", func(ctx context.Context, client *clientv3.Client) error {
		lock, err := client.Get(ctx, "/quorate/lock")
		if err != nil {
			return err
		}
		list, err := client.MemberList(ctx)
		if err == nil {
			r = clusterState{
				Voters: listMemberNames(list.Members, false), Learners: listMemberNames(list.Members, true), IsLocked: lock.Count > 0,
			}
		}
		return err
	})
	lab.WaitUntil(t, "the Nodes and pods", func(ctx context.Context) error {
		nodes, nodesErr := c.apiServer.Client().CoreV1().Nodes().List(ctx, metav1.ListOptions{})
		pods, podsErr := c.apiServer.Client().CoreV1().Pods("").List(ctx, metav1.ListOptions{})
		if err := errors.Join(nodesErr, podsErr); err != nil {
			return err
		}
		for _, node := range nodes.Items {
			if r.Nodes = append(r.Nodes, node.Name); node.Spec.Unschedulable || len(node.Spec.Taints) > 0 {
				r.Cordoned = append(r.Cordoned, node.Name)
			}
		}
		for _, pod := range pods.Items {
			r.WithPods = append(r.WithPods, pod.Spec.NodeName)
		}
		return nil
	})
	slices.Sort(r.WithPods)
	r.WithPods, r.IsDeregistered = slices.Compact(r.WithPods), c.isDeregistered.Load() && slices.Contains(r.Nodes, c.oldMember.Name)
	return r
}

// checkResult verifies the final state. After a failed run it also verifies that the next run succeeds.
func (c *soakFixture) checkResult(t *testing.T, err error) {
	if err != nil {
		time.Sleep(c.delay) // A join that was not stopped adds its learner within this time.
		state := c.observeState(t)
		// A run that started after the journal was lost cannot undo its predecessor's changes.
		if !c.isJournalLost && (state.Learners != nil || state.Cordoned != nil || state.IsLocked || state.IsDeregistered) {
			t.Fatalf("a failed run left %+v", state)
		}
		c.failingHook.Store("")
		ctx, cancel := context.WithTimeout(t.Context(), replacementTimeout/2)
		defer cancel()
		testutil.NoError(t, upgrade.Run(ctx, c.buildSteps()...))
	}
	var names []string
	for _, m := range append(slices.Clone(c.remainingMembers), c.newMember) {
		names = append(names, m.Name)
	}
	testutil.ExpectEqual(t, "final state", clusterState{Voters: names, Nodes: names, WithPods: names}, c.observeState(t))
	acknowledged := c.stopWriting()
	c.waitForEtcdCall(t, "the writes", func(ctx context.Context, client *clientv3.Client) error {
		stored, err := client.Get(ctx, "/written/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
		if err != nil {
			return err
		}
		present := map[string]bool{}
		for _, kv := range stored.Kvs {
			present[string(kv.Key)] = true
		}
		lost := slices.DeleteFunc(slices.Clone(acknowledged), func(key string) bool { return present[key] })
		if len(lost) > 0 || len(acknowledged) == 0 {
			t.Errorf("of %d acknowledged writes, these are lost: %v", len(acknowledged), lost)
		}
		return nil
	})
}

// startWriter writes through the members in rotation, until stop is called.
// At least one write is acknowledged when it returns.
func (p *controlPlane) startWriter(t *testing.T) (stop func() []string) {
	acknowledged := []string{"/written/first"}
	p.waitForEtcdCall(t, "a write", func(ctx context.Context, client *clientv3.Client) error {
		_, err := client.Put(ctx, acknowledged[0], "")
		return err
	})
	var clients []*clientv3.Client
	for _, m := range p.etcd.Members() {
		clients = append(clients, m.Client())
	}
	ctx, cancel := context.WithCancel(t.Context())
	var writer sync.WaitGroup
	t.Cleanup(writer.Wait)
	writer.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			attemptCtx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
			if _, err := clients[i%len(clients)].Put(attemptCtx, fmt.Sprint("/written/", i), ""); err == nil {
				acknowledged = append(acknowledged, fmt.Sprint("/written/", i))
			}
			<-attemptCtx.Done()
			cancel()
		}
	})
	return func() []string {
		cancel()
		writer.Wait()
		return acknowledged
	}
}
