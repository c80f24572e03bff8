package etcdsoak

import (
	"context"
	"errors"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// NewUpgradeFixture upgrades one or three members to the next patch or minor version.
// In a quarter of the schedules one restart fails and leaves its member stopped.
func NewUpgradeFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	versions := pickRandom(r, [2]string{testbin.Etcd35Early, testbin.Etcd35},
		[2]string{testbin.Etcd35, testbin.Etcd36}, [2]string{testbin.Etcd36, testbin.Etcd37})
	return newRestartFixture(t, r, versions, 0, func(step etcdutil.Upgrade) upgrade.Step { return step })
}

// NewDowngradeFixture is like [NewUpgradeFixture], but downgrades the members to the previous minor version.
func NewDowngradeFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	versions := pickRandom(r, [2]string{testbin.Etcd36, testbin.Etcd35}, [2]string{testbin.Etcd37, testbin.Etcd36})
	return newRestartFixture(t, r, versions, 2, func(step etcdutil.Upgrade) upgrade.Step { return etcdutil.Downgrade(step) })
}

// newRestartFixture takes the members from versions[0] to versions[1] with the step that convert returns.
// extraActionCount is the number of actions that the step has beyond those of an upgrade.
func newRestartFixture(
	t *testing.T, r *rand.Rand, versions [2]string, extraActionCount int, convert func(etcdutil.Upgrade) upgrade.Step,
) soak.Fixture {
	s := newEnvironment(t, r, etcdtest.Options{Size: pickRandom(r, 1, 3, 3, 3), Version: versions[0]}, nil)
	to, err := skew.ParseEtcd(versions[1])
	testutil.NoError(t, err)
	restartCount, failingRestart := 0, 0
	if r.IntN(4) == 0 {
		failingRestart = 1 + r.IntN(len(s.initialMembers))
	}
	step := etcdutil.Upgrade{
		To: to, Available: func(context.Context, etcdutil.Member, skew.Version) error { return nil },
		Restart: func(ctx context.Context, member etcdutil.Member, release skew.Version) error {
			m := s.Member(member.Name)
			s.withMutex(func() { s.killMember(m) })
			if restartCount++; release == to && restartCount == failingRestart {
				return errors.New("the new version does not start")
			}
			time.Sleep(50 * time.Millisecond) // A runner that is killed now leaves the member stopped.
			if ctx.Err() != nil {
				return ctx.Err()
			}
			s.mu.Lock()
			defer s.mu.Unlock()
			m.Version = release.String()
			return m.Launch(t.Context())
		},
	}
	fixture := s.addCompetingRunFault(s.newFixture(2+extraActionCount+len(s.initialMembers)+len(s.initialMembers)/2,
		func(c *etcdutil.Cluster) []upgrade.Step {
			step.Cluster = c
			return []upgrade.Step{convert(step)}
		}, func(err error) {
			expected := versions[1]
			if left, ok := errors.AsType[*upgrade.Left](err); ok {
				if expected = versions[0]; left.NoReturn != "" || s.journalLost {
					expected = "" // Both versions are valid.
				}
				if left.NoReturn != "" && failingRestart > 0 {
					s.startStoppedMembers(versions[1]) // An operator would do this after the hook's error.
				}
			}
			s.checkVoters(err, s.initialMembers)
			for _, m := range s.initialMembers {
				status := s.fetchStatus(m)
				if !strings.HasPrefix(status.Version, expected) {
					t.Errorf("%s runs %s, expected %s", m.Name, status.Version, expected)
				}
				if status.DowngradeInfo.GetEnabled() && !s.journalLost {
					t.Errorf("the downgrade is still enabled on %s", m.Name)
				}
			}
		}, etcdutil.ReasonHookFailed))
	prepareNewRun := fixture.PrepareNewRun
	fixture.MayFail = failingRestart > 0
	fixture.PrepareNewRun = func(t *testing.T) { s.startStoppedMembers(versions[1]); prepareNewRun(t) }
	return fixture
}

// startStoppedMembers starts each initial member that is not running, with the version release.
func (s *environment) startStoppedMembers(release string) {
	s.withMutex(func() {
		for _, m := range s.initialMembers {
			if !m.Running() {
				m.Version = release
				m.Start()
			}
		}
	})
}

// NewDefragmentSetup returns a setup that defragments one or three members. If disk is not nil, their disks can fill up.
func NewDefragmentSetup(disk DiskFactory) func(*testing.T, *rand.Rand) soak.Fixture {
	return func(t *testing.T, r *rand.Rand) soak.Fixture {
		s := newEnvironment(t, r, etcdtest.Options{Size: pickRandom(r, 1, 3, 3)}, disk)
		s.FragmentDatabases(3)
		var reasons []upgrade.Reason
		if disk != nil {
			reasons = append(reasons, etcdutil.ReasonDefragmentFailed)
		}
		fixture := s.newFixture(2+len(s.initialMembers)+len(s.initialMembers)/2, func(c *etcdutil.Cluster) []upgrade.Step {
			return []upgrade.Step{etcdutil.Defragment{Cluster: c, MinReclaim: 1 << 20}}
		}, func(err error) {
			if s.checkVoters(err, s.initialMembers); err == nil {
				s.checkDefragmented()
			}
		}, reasons...)
		fixture.BeforeAction = func(t *testing.T, step string, a upgrade.Action) {
			s.checkProposedAction(t, step, a)
			if strings.HasPrefix(a.ID, "defragment") && len(s.listObservedFaults()) > 0 && len(s.initialMembers) > 1 {
				t.Errorf("a member is defragmented while another has a fault: %s", a.Summary)
			}
		}
		return s.addCompetingRunFault(fixture)
	}
}

func (s *environment) checkDefragmented() {
	for _, m := range s.excludeLost(s.initialMembers) {
		if size := s.fetchStatus(m).DbSize; size > 3<<19 {
			s.t.Errorf("%s still has a database of %d bytes", m.Name, size)
		}
	}
}

// NewRecoverSpaceFixture recovers one or three members whose quota is filled by history.
func NewRecoverSpaceFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	flags := []string{"--quota-backend-bytes=3145728", "--backend-batch-limit=4"}
	s := newEnvironment(t, r, etcdtest.Options{Size: pickRandom(r, 1, 3, 3), Flags: flags}, nil)
	s.startLoad()
	s.FillQuota(func(int) string { return "one key" })
	missedRecovery := false // A member that misses the recovery raises the alarm again when it restarts.
	fixture := s.newFixture(2+len(s.initialMembers)+len(s.initialMembers)/2, func(c *etcdutil.Cluster) []upgrade.Step {
		return []upgrade.Step{etcdutil.RecoverSpace{Cluster: c}}
	}, func(err error) {
		s.checkVoters(err, s.initialMembers)
		if missedRecovery || err != nil {
			s.config.Timeout = etcdtest.Timeout
			testutil.NoError(t, upgrade.Run(t.Context(), etcdutil.RecoverSpace{Cluster: s.newCluster()}))
		}
		for _, m := range s.initialMembers {
			etcdtest.WaitUntil(t, "a write through "+m.Name, func(ctx context.Context) error {
				_, err := m.Client().Put(ctx, "key", "value")
				return err
			})
		}
	})
	for i, fault := range fixture.Faults {
		fixture.Faults[i].Inject = func(t *testing.T) func() { missedRecovery = len(s.initialMembers) > 1; return fault.Inject(t) }
	}
	return fixture
}
