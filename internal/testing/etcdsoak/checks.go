package etcdsoak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	lockKey      = "/quorate/lock"
	otherRunLock = `{"runID":"other"}`
)

// membershipChange records the state at the time when a promotion or removal was proposed.
type membershipChange struct {
	summary        string
	voters         []*etcdtest.Member
	observedFaults map[*etcdtest.Member]*memberFault
}

// checkProposedAction checks the invariants that must hold before an action, and records a membership change.
func (s *environment) checkProposedAction(t *testing.T, _ string, a upgrade.Action) {
	kind, _, _ := strings.Cut(a.ID, " ")
	known := s.listObservedFaults()
	needsLock := slices.Contains([]string{
		"add", "promote", "remove", "withdraw", "restart", "revert", "defragment", "enable-downgrade", "end-downgrade", "cancel-downgrade",
	}, kind)
	if s.lockedByOtherRun && needsLock {
		t.Errorf("action proposed while another run holds the lock: %s", a.Summary)
	}
	switch kind {
	case "promote", "remove":
		s.pendingChange = &membershipChange{a.Summary, s.fetchVoters(), known}
	case "restart", "revert": // Only upgrades and downgrades have these actions, and their membership does not change.
		available := slices.DeleteFunc(slices.Clone(s.initialMembers), func(m *etcdtest.Member) (isStoppedByLibrary bool) {
			s.withMutex(func() { isStoppedByLibrary = !m.Running() && s.faults[m] == nil })
			return isStoppedByLibrary || known[m] != nil || strings.Contains(a.Summary, " "+m.Name+" ")
		})
		if len(s.initialMembers) > 2 && 2*len(available) <= len(s.initialMembers) {
			t.Errorf("quorum lost through the library: %s leaves only %s", a.Summary, listNames(available))
		}
	}
}

// checkQuorumKept fails if the last action changed the voters, and those without a fault that the library had
// observed are no longer a majority.
func (s *environment) checkQuorumKept(t *testing.T) {
	p := s.pendingChange
	if s.pendingChange = nil; p == nil {
		return
	}
	after, observedAfter := s.fetchVoters(), s.listObservedFaults()
	available := slices.DeleteFunc(slices.Clone(after), func(m *etcdtest.Member) bool {
		return p.observedFaults[m] != nil && p.observedFaults[m] == observedAfter[m]
	})
	if p.voters != nil && after != nil && len(after) != len(p.voters) && 2*len(available) <= len(after) {
		t.Fatalf("quorum lost through the library: %s leaves only %s of %s", p.summary, listNames(available), listNames(after))
	}
}

// fetchVoters returns the voters according to the responding member with the highest applied index, or nil if no
// member responds. It needs no quorum.
func (s *environment) fetchVoters() (voters []*etcdtest.Member) {
	var applied uint64
	for _, m := range s.listHealthyMembers() {
		ctx, cancel := context.WithTimeout(s.t.Context(), 500*time.Millisecond)
		// A removed member can panic on a Status request, so check its member list first.
		list, err := m.Client().MemberList(ctx, clientv3.WithSerializable())
		if err == nil && slices.Contains(s.filterListed(list.Members, false), m) {
			if status, err := m.Client().Status(ctx, m.ClientURL); err == nil && status.RaftAppliedIndex > applied {
				voters, applied = s.filterListed(list.Members, false), status.RaftAppliedIndex
			}
		}
		cancel()
	}
	return voters
}

// filterListed returns the members that list has as learners or, if learners is false, as voters.
func (s *environment) filterListed(list []*pb.Member, learners bool) []*etcdtest.Member {
	return slices.DeleteFunc(s.Members(), func(m *etcdtest.Member) bool {
		return !slices.ContainsFunc(list, func(l *pb.Member) bool { return l.IsLearner == learners && l.PeerURLs[0] == m.PeerURL })
	})
}

func listNames(members []*etcdtest.Member) []string {
	list := []string{}
	for _, m := range members {
		list = append(list, m.Name)
	}
	return list
}

// callAnyMember calls f with each healthy member in rotation until it succeeds.
func (s *environment) callAnyMember(description string, f func(context.Context, *clientv3.Client) error) {
	s.t.Helper()
	attempt := 0
	etcdtest.WaitUntil(s.t, description, func(ctx context.Context) error {
		members := s.listHealthyMembers()
		if attempt++; len(members) == 0 {
			return errors.New("no member is running")
		}
		return f(ctx, members[attempt%len(members)].Client())
	})
}

// checkSteadyState checks the postconditions of every run: no lock, no learner, and every acknowledged write on every
// voter. It returns the voters.
func (s *environment) checkSteadyState() (voters []*etcdtest.Member) {
	s.t.Helper()
	var learners []*etcdtest.Member
	var lock *clientv3.GetResponse
	s.callAnyMember("a quorum", func(ctx context.Context, client *clientv3.Client) (err error) {
		if _, err = client.Delete(ctx, "nothing"); err != nil { // This entry is ordered after any request in flight.
			return err
		}
		if lock, err = client.Get(ctx, lockKey); err != nil {
			return err
		}
		list, err := client.MemberList(ctx)
		if err == nil {
			voters, learners = s.filterListed(list.Members, false), s.filterListed(list.Members, true)
		}
		return err
	})
	if lock.Count > 0 {
		s.t.Errorf("a lock is left behind: %s", lock.Kvs[0].Value)
	}
	if len(learners) > 0 && !s.journalLost { // A new run does not remove a learner that was already running.
		s.t.Errorf("a learner is left behind: %s", listNames(learners))
	}
	writes := s.stopLoad()
	for _, m := range s.excludeLost(voters) {
		etcdtest.WaitUntil(s.t, m.Name+" to serve", func(ctx context.Context) error {
			lost, err := writes.CountLost(ctx, m.Client())
			if lost > 0 {
				s.t.Errorf("%s has lost %d of %d acknowledged writes", m.Name, lost, writes.Acknowledged)
			}
			return err
		})
	}
	return voters
}

// excludeLost returns members without the permanently lost ones. All other faults must have been healed.
func (s *environment) excludeLost(members []*etcdtest.Member) (remaining []*etcdtest.Member) {
	s.withMutex(func() {
		remaining = slices.DeleteFunc(slices.Clone(members), func(m *etcdtest.Member) bool { return s.faults[m] != nil })
	})
	return remaining
}

// checkVoters calls checkSteadyState. The voters must equal choices[0] if err is nil, and otherwise any of choices.
func (s *environment) checkVoters(err error, choices ...[]*etcdtest.Member) {
	s.t.Helper()
	if err == nil {
		choices = choices[:1]
	}
	actual := s.checkSteadyState()
	if !slices.ContainsFunc(choices, func(expected []*etcdtest.Member) bool { return slices.Equal(expected, actual) }) {
		s.t.Errorf("the voters (-expected +actual):\n%s", cmp.Diff(listNames(choices[0]), listNames(actual)))
	}
}

func (s *environment) fetchStatus(m *etcdtest.Member) (status *clientv3.StatusResponse) {
	etcdtest.WaitUntil(s.t, "the status of "+m.Name, func(ctx context.Context) (err error) {
		status, err = m.Client().Status(ctx, m.ClientURL)
		return err
	})
	return status
}

// addCompetingRunFault adds a fault in which another run acquires the lock if it is free.
func (s *environment) addCompetingRunFault(fixture soak.Fixture) soak.Fixture {
	if fixture.Overlap { // The fault would wait for a quorum, and so delay the healing of the other faults.
		return fixture
	}
	fixture.Faults = append(fixture.Faults, soak.Fault{Name: "another run", Inject: func(t *testing.T) func() {
		isOtherRun := clientv3.Compare(clientv3.Value(lockKey), "=", otherRunLock)
		s.callAnyMember("the other run to try the lock", func(ctx context.Context, client *clientv3.Client) error {
			free := clientv3.Compare(clientv3.CreateRevision(lockKey), "=", 0)
			resp, err := client.Txn(ctx).If(free).Then(clientv3.OpPut(lockKey, otherRunLock)).
				Else(clientv3.OpTxn([]clientv3.Cmp{isOtherRun}, nil, nil)).Commit()
			s.lockedByOtherRun = err == nil && (resp.Succeeded || resp.Responses[0].GetResponseTxn().Succeeded)
			return err
		})
		return func() {
			s.callAnyMember("the other run to release the lock", func(ctx context.Context, client *clientv3.Client) error {
				held, err := client.Txn(ctx).If(isOtherRun).Commit()
				if err != nil {
					return err
				} else if s.lockedByOtherRun && !held.Succeeded {
					t.Error("the library deleted another run's lock")
				}
				s.lockedByOtherRun = false
				_, err = client.Txn(ctx).If(isOtherRun).Then(clientv3.OpDelete(lockKey)).Commit()
				return err
			})
		}
	}})
	return fixture
}

// breakLock follows the runbook's procedure for a lost journal.
func (s *environment) breakLock(t *testing.T) {
	s.journalLost = true
	s.config.Endpoints = s.Endpoints()
	c := s.newCluster()
	s.callAnyMember("requests in flight", func(ctx context.Context, client *clientv3.Client) error {
		_, err := client.Delete(ctx, "nothing")
		return err
	})
	etcdtest.WaitUntil(t, "the lock to be broken", func(context.Context) error {
		holder, err := etcdutil.ObserveLock(t.Context(), c)
		if holder != nil {
			return errors.Join(etcdutil.BreakLock(t.Context(), c, holder.RunID), fmt.Errorf("held by %s", holder.RunID))
		}
		return err
	})
}
