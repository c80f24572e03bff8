package etcdutil_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdload"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func describeNewMember(m *etcdtest.Member) etcdutil.Newcomer {
	return etcdutil.Newcomer{PeerURL: m.PeerURL, Name: m.Name, Start: func(ctx context.Context, join etcdutil.Join) error {
		return m.Launch(ctx, join.Flags()...)
	}}
}

// startLoad writes through the given members. The returned function checks that a member has every acknowledged write.
func startLoad(t *testing.T, e *etcdtest.Cluster, members ...*etcdtest.Member) (assertNoWritesLost func(from *etcdtest.Member)) {
	stop := etcdload.Start(t.Context(), e.Client(members...), 25*time.Millisecond)
	t.Cleanup(func() { stop() })
	return func(from *etcdtest.Member) {
		t.Helper()
		result := stop()
		from.WaitUntilReady()
		assertEqual(t, "writes were acknowledged", true, result.Acknowledged > 0)
		assertEqual(t, "writes lost", 0, must(result.CountLost(t.Context(), from.Client()))(t))
	}
}

// recordActionVerbs runs the steps, and returns the first word of each action's summary without adjacent duplicates.
func recordActionVerbs(t *testing.T, steps ...upgrade.Step) []string {
	t.Helper()
	var words []string
	p := newPipeline(steps...)
	p.StepTimeout, p.OnEvent = etcdtest.Timeout, func(e upgrade.Event) {
		if e.Kind == upgrade.EventActing {
			words = append(words, strings.Fields(e.Message)[0])
		}
	}
	testutil.NoError(t, p.Run(t.Context()))
	return slices.Compact(words)
}

func TestReplace_SingleMemberResumesAfterAnyCrash(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{TLS: true}, func(t *testing.T, e *etcdtest.Cluster) {
		old, newMember := e.Member("m1"), e.NewMember()
		assertError(t, runSteps(t, etcdutil.Remove{Cluster: newCluster(t, e, old), Member: "m1"}), upgrade.Invalid,
			etcdutil.ReasonLastVoter)
		assertNoWritesLost := startLoad(t, e)
		// Each tick has only the endpoint of the member that is removed.
		steptest.Forward(t, steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{etcdutil.Replace{Cluster: newCluster(t, e, old), Old: "m1", New: describeNewMember(newMember)}}
			},
			Done: func(t *testing.T) { assertSteadyState(t, newCluster(t, e, newMember), newMember) },
		})
		assertNoWritesLost(newMember)
		assertEqual(t, "actions of a second run", nil,
			recordActionVerbs(t, etcdutil.Replace{Cluster: newCluster(t, e, newMember), Old: "m1", New: describeNewMember(newMember)}))
	})
}

func TestReplace_OrderDependsOnOldMemberState(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Size: 3, StableLeader: true}, func(t *testing.T, e *etcdtest.Cluster) {
		c, leader, rest := newCluster(t, e), e.Leader(), e.Followers()
		m4, m5 := e.NewMember(), e.NewMember()
		assertNoWritesLost := startLoad(t, e, rest...)
		assertError(t, runSteps(t, etcdutil.Replace{Cluster: c, Old: "m11", New: describeNewMember(m4)}), upgrade.Invalid,
			etcdutil.ReasonNoSuchMember)
		assertEqual(t, "actions", []string{"acquire", "add", "start", "promote", "move", "remove", "release"},
			recordActionVerbs(t, etcdutil.Replace{Cluster: c, Old: leader.Name, New: describeNewMember(m4)}))
		assertSteadyState(t, c, rest[0], rest[1], m4)

		rest[0].Kill()
		tickUntil(t, newPipeline(etcdutil.Add{Cluster: c, New: describeNewMember(m5)}), etcdutil.ReasonQuorumAtRisk)
		tickUntil(t, newPipeline(etcdutil.Remove{Cluster: c, Member: rest[1].Name}), etcdutil.ReasonQuorumAtRisk)
		assertEqual(t, "actions", []string{"acquire", "remove", "add", "start", "promote", "release"},
			recordActionVerbs(t, etcdutil.Replace{Cluster: c, Old: rest[0].PeerURL, New: describeNewMember(m5)}))
		assertSteadyState(t, c, rest[1], m4, m5)
		assertNoWritesLost(m5)
	})
}

func TestRemove_LeaderResumesAfterAnyCrash(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Size: 3}, func(t *testing.T, e *etcdtest.Cluster) {
		leader, rest := e.Leader(), e.Followers()
		assertNoWritesLost := startLoad(t, e, rest...)
		steptest.Rollback(t, steptest.World{
			Steps: func() []upgrade.Step {
				return []upgrade.Step{etcdutil.Remove{Cluster: newCluster(t, e, leader), Member: leader.Name}}
			},
			Done:   func(t *testing.T) { t.Fatal("expected the run to fail") },
			Undone: func(t *testing.T, left *upgrade.Left) { assertContains(t, left.NoReturn, "remove "+leader.Name) },
		})
		assertSteadyState(t, newCluster(t, e, rest...), rest...)
		assertNoWritesLost(rest[0])
		assertEqual(t, "actions of a second run", nil,
			recordActionVerbs(t, etcdutil.Remove{Cluster: newCluster(t, e), Member: leader.Name}))
	})
}

func TestAdd_UnstartedLearnerKeepsQuorumAndIsRemoved(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{}, func(t *testing.T, e *etcdtest.Cluster) {
		c, m1, m2 := newCluster(t, e), e.Member("m1"), e.NewMember()
		add := etcdutil.Add{Cluster: c, New: etcdutil.Newcomer{PeerURL: m2.PeerURL, Name: "m2"}}
		p := newPipeline(add)
		assertContains(t, tickUntil(t, p, etcdutil.ReasonUnstarted).Message,
			fmt.Sprintf("--initial-cluster=m1=%s,m2=%s ", m1.PeerURL, m2.PeerURL))
		must(m1.Client().Put(t.Context(), "key", "still writable"))(t)
		testutil.NoError(t, p.Abort(t.Context()))
		assertError(t, p.Run(t.Context()), upgrade.Failed, upgrade.ReasonAborted)
		assertSteadyState(t, c, m1)

		add.New.Start = func(context.Context, etcdutil.Join) error { return errors.New("no such image") }
		assertError(t, runSteps(t, add), upgrade.Failed, etcdutil.ReasonHookFailed)
		assertSteadyState(t, c, m1)
	})
}

func TestAdd_ReportsOrAdoptsExistingLearner(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{}, func(t *testing.T, e *etcdtest.Cluster) {
		c, m1, m2, m3 := newCluster(t, e), e.Member("m1"), e.NewMember(), e.NewMember()
		must(m1.Client().MemberAddAsLearner(t.Context(), []string{m2.PeerURL}))(t)
		other := newPipeline(etcdutil.Add{Cluster: c, New: describeNewMember(m3)})
		assertContains(t, tickUntil(t, other, etcdutil.ReasonLearner).Message, m2.PeerURL)
		mustRunSteps(t, etcdutil.Remove{Cluster: c, Member: m2.PeerURL})
		assertSteadyState(t, c, m1)

		id := must(m1.Client().MemberAddAsLearner(t.Context(), []string{m3.PeerURL}))(t).Member.ID
		testutil.NoError(t, other.Run(t.Context()))
		assertEqual(t, "the adopted learner's ID", etcdutil.ID(id), must(assertSteadyState(t, c, m1, m3).Find("m3"))(t).ID)

		taken := etcdutil.Newcomer{PeerURL: m3.PeerURL, Name: "m3-0a1b2c3d"}
		assertError(t, runSteps(t, etcdutil.Add{Cluster: c, New: taken}), upgrade.Invalid, etcdutil.ReasonPeerURLTaken)
	})
}

func TestSteps_SendNoVoterRequestToLearner(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Flags: []string{"--bcrypt-cost=4"}}, func(t *testing.T, e *etcdtest.Cluster) {
		m1, m2 := e.Member("m1"), e.NewMember()
		must(m1.Client().MemberAddAsLearner(t.Context(), []string{m2.PeerURL}))(t)
		waitForStates(t, newCluster(t, e, m1), map[string]string{"m1": "serving", "": "unstarted learner"})
		testutil.NoError(t, m2.Launch(t.Context(), "--initial-cluster=m1="+m1.PeerURL+",m2="+m2.PeerURL,
			"--initial-cluster-state=existing"))
		e.EnableAuth("password")
		c := must(etcdutil.New(etcdutil.Config{Endpoints: e.Endpoints(m2, m1), User: "root", Password: "password"}))(t)
		withLearner := map[string]string{"m1": "serving", "m2": "serving learner"}
		waitForStates(t, c, withLearner)
		tickUntil(t, newPipeline(etcdutil.MoveLeader{Cluster: c}), etcdutil.ReasonNoCandidate)
		tickUntil(t, newPipeline(etcdutil.Remove{Cluster: c, Member: "m1"}), etcdutil.ReasonLastVoter)
		mustRunSteps(t, etcdutil.Defragment{Cluster: c, MinReclaim: 1})

		// A rollback must not remove a learner that was running before the step began.
		add := etcdutil.Add{Cluster: c, New: etcdutil.Newcomer{PeerURL: m2.PeerURL}}
		p := newPipeline(add)
		tickUntil(t, p, upgrade.ReasonProgressing)
		testutil.NoError(t, p.Abort(t.Context()))
		assertError(t, p.Run(t.Context()), upgrade.Failed, upgrade.ReasonAborted)
		waitForStates(t, c, withLearner)

		mustRunSteps(t, add)
		assertSteadyState(t, c, m1, m2)
	})
}

func TestAdd_SelfJoin(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	c, m1, m2 := newCluster(t, e), e.Member("m1"), e.NewMember()
	var id uint64
	add := etcdutil.Add{Cluster: c, New: etcdutil.Newcomer{PeerURL: m2.PeerURL, Name: "m2", SelfJoin: true}}
	add.New.Start = func(ctx context.Context, _ etcdutil.Join) error {
		must(m1.Client().MemberAddAsLearner(ctx, []string{m2.PeerURL}))(t)
		return errors.New("the join failed after adding the learner")
	}
	assertError(t, runSteps(t, add), upgrade.Failed, etcdutil.ReasonHookFailed)
	assertSteadyState(t, c, m1)

	// A call with an unknown outcome is repeated only if Repeatable is set.
	add.New.Start = func(context.Context, etcdutil.Join) error {
		return upgrade.Errorf(upgrade.Transient, "NoReply", "the provider did not respond")
	}
	p := newPipeline(add)
	tickUntil(t, p, upgrade.ReasonOutcomeUnknown)
	add.New.Repeatable, add.New.Start = true, func(ctx context.Context, join etcdutil.Join) error {
		// etcd derives the ID from the URL and the current second, and rejects the ID of a removed member.
		etcdtest.WaitUntil(t, "a new member ID", func(ctx context.Context) error {
			resp, err := m1.Client().MemberAddAsLearner(ctx, join.PeerURLs)
			if err == nil {
				id = resp.Member.ID
			}
			return err
		})
		return m2.Launch(ctx, join.Flags()...)
	}
	p.Steps = []upgrade.Step{add}
	tickUntil(t, p, etcdutil.ReasonLearner)
	etcdtest.WaitUntil(t, "the member to promote itself", func(ctx context.Context) error {
		_, err := m1.Client().MemberPromote(ctx, id)
		return err
	})
	testutil.NoError(t, p.Run(t.Context()))
	assertSteadyState(t, c, m1, m2)
}

func TestAdd_RemovesLearnerAddedDuringStop(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	c, m1, m2 := newCluster(t, e), e.Member("m1"), e.NewMember()
	stopCount := 0
	p := newPipeline(etcdutil.Add{Cluster: c, New: etcdutil.Newcomer{
		PeerURL: m2.PeerURL, SelfJoin: true,
		Start: func(context.Context, etcdutil.Join) error { return nil },
		Stop: func(ctx context.Context) error {
			stopCount++
			_, err := m1.Client().MemberAddAsLearner(ctx, []string{m2.PeerURL}) // The join adds it just before it stops.
			return err
		},
	}})
	tickUntil(t, p, etcdutil.ReasonUnstarted)
	testutil.NoError(t, p.Abort(t.Context()))
	assertError(t, p.Run(t.Context()), upgrade.Failed, upgrade.ReasonAborted)
	assertEqual(t, "calls of Stop", 1, stopCount)
	assertSteadyState(t, c, m1)
}

func TestAdd_DoesNotPromotePartitionedLearner(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Links: true})
	c, m1, m2 := newDefaultCluster(t, e), e.Member("m1"), e.NewMember()
	p := newPipeline(etcdutil.Add{Cluster: c, New: describeNewMember(m2)})
	partitionLearner := sync.OnceFunc(func() {
		etcdtest.WaitUntil(t, "the learner to have every entry", func(ctx context.Context) error {
			h, err := etcdutil.ObserveHealth(ctx, c, etcdutil.HealthOptions{})
			if learner, _ := h.Find("m2"); err == nil && h.Lag(learner) > 0 {
				return errors.New("the learner is lagging")
			}
			return err
		})
		m2.Isolate()
	})
	p.OnEvent = func(event upgrade.Event) {
		if event.Kind == upgrade.EventActing && strings.HasPrefix(event.Message, "promote") {
			partitionLearner()
		}
	}
	tickUntil(t, p, etcdutil.ReasonLagging)
	must(m1.Client().Put(t.Context(), "key", "still writable"))(t)
	m2.Rejoin()
	testutil.NoError(t, p.Run(t.Context()))
	assertSteadyState(t, c, m1, m2)
}

func TestReplace_RepeatsStartAfterMemberListChanges(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3, Flags: []string{"--strict-reconfig-check=false"}})
	leader, rest, m4 := e.Leader(), e.Followers(), e.NewMember()
	newMember := describeNewMember(m4)
	launch := newMember.Start
	newMember.Start = func(ctx context.Context, join etcdutil.Join) error {
		if strings.Contains(join.InitialCluster, rest[0].PeerURL) {
			rest[0].Kill()
			return nil // etcd would reject these flags by the time the machine has booted.
		}
		return launch(ctx, join)
	}
	mustRunSteps(t, etcdutil.Replace{Cluster: newCluster(t, e), Old: rest[0].Name, New: newMember})
	assertSteadyState(t, newCluster(t, e), leader, rest[1], m4)
}

func TestAdd_ResumesAfterAnyCrashAndKeepsVoter(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	m1, m2 := e.Member("m1"), e.NewMember()
	steptest.Rollback(t, steptest.World{
		Steps: func() []upgrade.Step {
			return []upgrade.Step{etcdutil.Add{Cluster: newCluster(t, e, m1), New: describeNewMember(m2)}}
		},
		Done:   func(t *testing.T) { t.Fatal("expected the run to fail") },
		Undone: func(t *testing.T, left *upgrade.Left) { assertContains(t, left.NoReturn, "is a voter") },
	})
	assertSteadyState(t, newCluster(t, e), m1, m2)
}

func TestRemove_RepeatsGuardBeforeRequest(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3, Flags: []string{"--strict-reconfig-check=false"}})
	c, rest := newCluster(t, e), e.Followers()
	p := newPipeline(etcdutil.Remove{Cluster: c, Member: rest[0].Name})
	p.OnEvent = func(event upgrade.Event) {
		if event.Kind == upgrade.EventActing && strings.HasPrefix(event.Message, "remove") {
			rest[1].Kill()
		}
	}
	tickUntil(t, p, etcdutil.ReasonQuorumAtRisk)
	assertEqual(t, "members", 3, len(must(rest[0].Client().MemberList(t.Context()))(t).Members))
}

// With --strict-reconfig-check=false, only the lock prevents two removals that are each safe on their own.
func TestRemove_ConcurrentRunsKeepQuorum(t *testing.T) {
	options := etcdtest.Options{Size: 4, Flags: []string{"--strict-reconfig-check=false"}}
	runOnEachMinor(t, options, func(t *testing.T, e *etcdtest.Cluster) {
		leader, rest := e.Leader(), e.Followers()
		rest[2].Kill()
		var passed, done sync.WaitGroup
		passed.Add(2)
		reasons := make([]string, 2)
		for i := range reasons {
			p := newPipeline(etcdutil.Remove{Cluster: newCluster(t, e), Member: rest[i].Name})
			waitForBoth := sync.OnceFunc(func() { passed.Done(); passed.Wait() })
			p.OnEvent = func(event upgrade.Event) {
				if event.Kind == upgrade.EventActing {
					waitForBoth() // Both have passed the guard before either acts.
				}
			}
			done.Go(func() {
				defer waitForBoth()
				for end := time.Now().Add(etcdtest.Timeout); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
					status := p.Tick(t.Context())
					if reasons[i] = string(status.Reason); status.Phase.Ended() || status.Reason == etcdutil.ReasonQuorumAtRisk {
						return
					}
				}
			})
		}
		done.Wait()
		slices.Sort(reasons)
		assertEqual(t, "outcomes", []string{"EtcdQuorumAtRisk", "Succeeded"}, reasons)
		assertEqual(t, "members", 3, len(must(leader.Client().MemberList(t.Context()))(t).Members))
	})
}

func TestAdd_UndoDoesNotWaitForUnresponsiveVoter(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3, StableLeader: true})
	// A cancelled run cannot wait for a timeout. This one is longer than the test's own.
	c := must(etcdutil.New(etcdutil.Config{Endpoints: e.Endpoints(), Timeout: time.Hour}))(t)
	p := newPipeline(etcdutil.Add{Cluster: c, New: etcdutil.Newcomer{PeerURL: e.NewMember().PeerURL}})
	tickUntil(t, p, etcdutil.ReasonUnstarted)
	leader, followers := e.Leader(), e.Followers()
	followers[0].Pause()
	testutil.NoError(t, p.Abort(t.Context()))
	ctx, cancel := context.WithTimeout(t.Context(), etcdtest.Timeout)
	defer cancel()
	assertError(t, p.Run(ctx), upgrade.Failed, upgrade.ReasonAborted)
	followers[0].Resume()
	assertSteadyState(t, c, leader, followers[0], followers[1])
}

func TestRemove_RejectsSimilarIdentifier(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	c, m1 := newCluster(t, e), e.Member("m1")
	for _, text := range []string{m1.ClientURL + "\r\n", "M1", "127.0.0.1", "http://127.0.0.1", m1.PeerURL + "/members"} {
		assertError(t, runSteps(t, etcdutil.Remove{Cluster: c, Member: text}), upgrade.Invalid, upgrade.ReasonBadInput)
	}
	for _, text := range []string{"m2", "0xabc", e.NewMember().PeerURL} {
		mustRunSteps(t, etcdutil.Remove{Cluster: c, Member: text})
	}
}
