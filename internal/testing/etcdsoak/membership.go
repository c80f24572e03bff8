package etcdsoak

import (
	"context"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func excludeMember(members []*etcdtest.Member, excluded *etcdtest.Member) []*etcdtest.Member {
	return slices.DeleteFunc(slices.Clone(members), func(m *etcdtest.Member) bool { return m == excluded })
}

// NewAddFixture adds a member to a cluster of one to three. In a third of the schedules the member adds itself.
func NewAddFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	s := newEnvironment(t, r, etcdtest.Options{Size: pickRandom(r, 1, 2, 3, 3)}, nil)
	m := s.NewMember()
	newMember := s.describeNewMember(m)
	if r.IntN(3) == 0 {
		newMember = s.newSelfJoiningMember(m)
	}
	return s.addCompetingRunFault(s.newFixture(5, func(c *etcdutil.Cluster) []upgrade.Step {
		return []upgrade.Step{etcdutil.Add{Cluster: c, New: newMember}}
	}, func(err error) { s.checkVoters(err, s.Members(), s.initialMembers) }))
}

// NewRemoveFixture removes a member from a cluster of two to four.
func NewRemoveFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	s := newEnvironment(t, r, etcdtest.Options{Size: pickRandom(r, 2, 3, 3, 3, 4)}, nil)
	old := s.pickMember()
	waitForRestart := func() {}
	if len(s.initialMembers) == 3 && r.IntN(2) == 0 { // The removal is unsafe until this member has restarted.
		waitForRestart = s.killTemporarily(excludeMember(s.initialMembers, old)[0], 10*time.Second)
	}
	return s.addLossFault(old, s.addCompetingRunFault(s.newFixture(3, func(c *etcdutil.Cluster) []upgrade.Step {
		return []upgrade.Step{etcdutil.Remove{Cluster: c, Member: old.PeerURL}}
	}, func(err error) {
		waitForRestart()
		s.checkVoters(err, excludeMember(s.initialMembers, old), s.initialMembers)
	})))
}

// killTemporarily kills m, and hands it to the supervisor after d. The returned function waits for that.
func (s *environment) killTemporarily(m *etcdtest.Member, d time.Duration) (waitForRestart func()) {
	s.withMutex(func() { m.Kill(); s.faults[m] = &memberFault{} })
	started := make(chan struct{})
	time.AfterFunc(d, func() {
		defer close(started)
		s.withMutex(func() { delete(s.faults, m); s.supervised[m] = true })
	})
	return func() { <-started }
}

// NewReplaceFixture replaces one member of one or three, with a new member or with itself on an empty data directory.
func NewReplaceFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	s := newEnvironment(t, r, etcdtest.Options{Size: pickRandom(r, 1, 3, 3)}, nil)
	old := s.pickMember()
	replacement := old
	if len(s.initialMembers) == 1 || r.IntN(4) > 0 {
		replacement = s.NewMember()
	}
	step := etcdutil.Replace{Old: etcdutil.ID(s.fetchStatus(old).Header.MemberId).String(), New: s.describeNewMember(replacement)}
	fixture := s.addCompetingRunFault(s.newFixture(7, func(c *etcdutil.Cluster) []upgrade.Step {
		step.Cluster = c
		return []upgrade.Step{step}
	}, func(err error) {
		expected := s.Members()
		if replacement != old {
			expected = excludeMember(expected, old)
		}
		s.checkVoters(err, expected, s.initialMembers, s.Members(), excludeMember(s.initialMembers, old))
	}))
	prepareNewRun := fixture.PrepareNewRun
	fixture.PrepareNewRun = func(t *testing.T) {
		prepareNewRun(t)
		// If the old member is removed and no learner exists yet, a new Replace would reject Old as a typo.
		if slices.Equal(s.fetchVoters(), excludeMember(s.initialMembers, old)) {
			testutil.NoError(t, upgrade.Run(t.Context(), etcdutil.Add{Cluster: s.newCluster(), New: step.New}))
		}
	}
	if replacement == old {
		return fixture
	}
	return s.addLossFault(old, fixture)
}

// NewMoveLeaderFixture replaces a single member through separate Add, MoveLeader and Remove steps under one lock.
// The steps have only the endpoint of the member that is removed.
func NewMoveLeaderFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	s := newEnvironment(t, r, etcdtest.Options{Size: 1}, nil)
	old, replacement := s.initialMembers[0], s.NewMember()
	newMember := s.describeNewMember(replacement)
	s.config.Dial = nil
	return s.addCompetingRunFault(s.newFixture(7, func(c *etcdutil.Cluster) []upgrade.Step {
		return []upgrade.Step{
			etcdutil.Lock{Cluster: c}, etcdutil.Add{Cluster: c, New: newMember},
			etcdutil.MoveLeader{Cluster: c, To: replacement.Name}, etcdutil.Remove{Cluster: c, Member: old.Name},
		}
	}, func(err error) { s.checkVoters(err, excludeMember(s.Members(), old), s.initialMembers, s.Members()) }))
}

func (s *environment) pickMember() *etcdtest.Member {
	if s.r.IntN(2) == 0 || len(s.initialMembers) == 1 {
		return s.Leader()
	}
	return pickRandom(s.r, s.Followers()...)
}

// addLossFault adds a fault in which m is permanently lost, if the cluster keeps its quorum without it.
func (s *environment) addLossFault(m *etcdtest.Member, fixture soak.Fixture) soak.Fixture {
	if len(s.initialMembers) > 2 {
		fixture.Faults = append(fixture.Faults, s.newLossFault(m))
	}
	return fixture
}

// describeNewMember returns hooks that start m with an empty data directory for each new member ID.
func (s *environment) describeNewMember(m *etcdtest.Member) etcdutil.Newcomer {
	var id etcdutil.ID
	return etcdutil.Newcomer{
		Name: m.Name, PeerURL: m.PeerURL,
		Start: func(_ context.Context, join etcdutil.Join) error {
			s.mu.Lock()
			defer s.mu.Unlock()
			if join.ID != id {
				s.killMember(m)
				if err := os.RemoveAll(m.DataDir); err != nil {
					return err
				}
			}
			id, m.Flags = join.ID, join.Flags()
			return s.startMember(m)
		},
		Stop: func(context.Context) error {
			s.withMutex(func() { s.killMember(m) })
			return nil
		},
	}
}

// newSelfJoiningMember returns hooks that add, start and promote m in the background, as kubeadm join does.
func (s *environment) newSelfJoiningMember(m *etcdtest.Member) etcdutil.Newcomer {
	var once sync.Once
	hooks, client, stop := s.describeNewMember(m), s.Client(s.initialMembers...), func() {}
	return etcdutil.Newcomer{
		Name: m.Name, PeerURL: m.PeerURL, SelfJoin: true, Repeatable: true,
		Start: func(_ context.Context, join etcdutil.Join) error {
			once.Do(func() {
				stop = s.runPeriodically(100*time.Millisecond, func(ctx context.Context) {
					ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
					defer cancel()
					list, err := client.MemberList(ctx)
					if err != nil {
						return
					}
					// Errors are ignored, because the next interval retries.
					switch i := slices.IndexFunc(list.Members, func(l *pb.Member) bool { return l.PeerURLs[0] == m.PeerURL }); {
					case i < 0:
						_, _ = client.MemberAddAsLearner(ctx, join.PeerURLs)
					case list.Members[i].Name == "":
						join.ID = etcdutil.ID(list.Members[i].ID)
						_ = hooks.Start(ctx, join)
					case list.Members[i].IsLearner:
						_, _ = client.MemberPromote(ctx, list.Members[i].ID)
					}
				})
			})
			return nil
		},
		Stop: func(context.Context) error {
			stop()
			return nil
		},
	}
}
