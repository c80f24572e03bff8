// Package etcdsoak provides the fixtures of etcdutil's fault-injection suites: clusters of real etcd processes under a
// write load, whose members are killed, paused, partitioned and permanently lost. The checks use etcd's own client and
// programs, never etcdutil.
package etcdsoak

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdload"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/linearizability"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

const password = "correct-horse-battery"

// MaxClusters is the maximum number of concurrent clusters in one process, across all suites.
const MaxClusters = 12

var clusterSlots = make(chan struct{}, MaxClusters)

// DiskFactory creates a file system for the test. fill uses up its free space until the returned function is called.
type DiskFactory func(t *testing.T) (dir string, fill func() (free func()))

// environment is one cluster and its injected faults.
type environment struct {
	t *testing.T
	r *rand.Rand
	*etcdtest.Cluster
	initialMembers []*etcdtest.Member
	config         etcdutil.Config
	stopLoad       func() etcdload.Result
	diskFillers    []func() func()

	// lockedByOtherRun is true while the competing run holds the lock, and journalLost after a journal is deleted.
	lockedByOtherRun, journalLost bool
	// pendingChange is the membership change in progress, or nil.
	pendingChange *membershipChange

	// mu also guards the members' fields, and serialises hooks and fault injection.
	mu         sync.Mutex
	faults     map[*etcdtest.Member]*memberFault
	supervised map[*etcdtest.Member]bool // The members that are restarted whenever they exit.
}

// memberFault is an active fault of one member.
type memberFault struct {
	// observed means that the library has dialled the member since the fault began.
	observed bool
	// survivesRestart means that a restart of the member does not end the fault.
	survivesRestart bool
}

// scaleTimeout triples timeout for the subset that `make test` runs, which shares the machine with other tests.
func scaleTimeout(timeout time.Duration) time.Duration {
	if os.Getenv("QUORATE_SOAK") == "" {
		return 3 * timeout
	}
	return timeout
}

func pickRandom[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// newEnvironment starts a cluster, by default of a random minor version. If disk is not nil, each member gets its own.
func newEnvironment(t *testing.T, r *rand.Rand, opts etcdtest.Options, disk DiskFactory) *environment {
	return startEnvironment(t, r, opts, disk, true)
}

func startEnvironment(t *testing.T, r *rand.Rand, opts etcdtest.Options, disk DiskFactory, mayUseTLS bool) *environment {
	clusterSlots <- struct{}{}
	t.Cleanup(func() { <-clusterSlots })
	s := &environment{t: t, r: r, faults: map[*etcdtest.Member]*memberFault{}, supervised: map[*etcdtest.Member]bool{}}
	if opts.Version == "" {
		opts.Version = pickRandom(r, testbin.Etcd35, testbin.Etcd36, testbin.Etcd37)
	}
	opts.Links, opts.TLS = true, r.IntN(6) == 0 && mayUseTLS
	opts.Flags = append(opts.Flags, fmt.Sprint("--election-timeout=", scaleTimeout(500*time.Millisecond).Milliseconds()),
		"--bcrypt-cost=4")
	if r.IntN(6) > 0 { // Disable etcd's own check, which would mask an unsafe change by the library.
		opts.Flags = append(opts.Flags, "--strict-reconfig-check=false")
	}
	if disk != nil {
		opts.Dir = func() string {
			dir, fill := disk(t)
			s.diskFillers = append(s.diskFillers, fill)
			return dir
		}
	}
	t.Logf("%d members of etcd %s; TLS and a password: %t; %s", opts.Size, opts.Version, opts.TLS, opts.Flags)
	s.Cluster = etcdtest.Start(t, opts)
	s.initialMembers = s.Members()
	s.config = etcdutil.Config{Endpoints: s.Endpoints(), TLS: s.TLS(), Dial: s.dial, Timeout: scaleTimeout(time.Second)}
	if opts.TLS {
		s.EnableAuth(password)
		s.config.User, s.config.Password = "root", password
	}
	for _, m := range s.initialMembers {
		s.supervised[m] = disk != nil // A full disk can crash the member.
	}
	s.startSupervisor()
	return s
}

// newFixture starts the load, and returns a fixture with the faults and checks that all suites share.
// The run may fail only with one of reasons, or by an abort.
func (s *environment) newFixture(
	actions int, steps func(*etcdutil.Cluster) []upgrade.Step, checkResult func(error), reasons ...upgrade.Reason,
) soak.Fixture {
	s.startLoad()
	fixture := soak.Fixture{
		Steps:   func() []upgrade.Step { return steps(s.newCluster()) },
		Actions: actions, Secrets: []string{password}, Overlap: s.r.IntN(4) == 0,
		Faults: []soak.Fault{
			s.newMemberFault("member killed", false, (*etcdtest.Member).Kill, (*etcdtest.Member).Start),
			s.newMemberFault("member paused", false, (*etcdtest.Member).Pause, (*etcdtest.Member).Resume),
			s.newMemberFault("partition", true, (*etcdtest.Member).Isolate, (*etcdtest.Member).Rejoin),
		},
		BeforeAction: s.checkProposedAction, Invariant: s.checkQuorumKept, PrepareNewRun: s.breakLock,
		StepTimeout: scaleTimeout(2 * time.Minute), Timeout: scaleTimeout(3 * time.Minute),
		CheckResult: func(t *testing.T, err error) {
			if err != nil && !slices.Contains(append(reasons, upgrade.ReasonAborted), upgrade.AsError(err).Reason) {
				t.Errorf("the run failed with an unexpected reason: %v", err)
			}
			checkResult(err)
		},
	}
	if len(s.diskFillers) > 0 {
		fullDisk := soak.Fault{Name: "full disk", Inject: func(*testing.T) func() { return pickRandom(s.r, s.diskFillers...)() }}
		fixture.Faults = append(fixture.Faults, fullDisk, fullDisk, fullDisk, fullDisk, fullDisk, fullDisk)
	}
	return fixture
}

func (s *environment) newCluster() *etcdutil.Cluster {
	c, err := etcdutil.New(s.config)
	testutil.NoError(s.t, err)
	return c
}

// startLoad writes and reads through every member created so far. stopLoad checks that the history is linearizable.
func (s *environment) startLoad() {
	if s.stopLoad == nil {
		stopWrites := etcdload.Start(s.t.Context(), s.Client(), 100*time.Millisecond)
		stopClients := linearizability.Record(s.t.Context(), s.Client(), 100*time.Millisecond)
		s.stopLoad = sync.OnceValue(func() etcdload.Result {
			if err := stopClients().Check(); err != nil {
				s.t.Error(err)
			}
			return stopWrites()
		})
		s.t.Cleanup(func() { stopWrites(); stopClients() })
	}
}

func (s *environment) dial(ctx context.Context, network, address string) (net.Conn, error) {
	s.withMutex(func() {
		for m, h := range s.faults {
			h.observed = h.observed || strings.HasSuffix(m.ClientURL, "/"+address)
		}
	})
	return new(net.Dialer).DialContext(ctx, network, address)
}

func (s *environment) withMutex(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// listHealthyMembers returns the running members that have no fault.
func (s *environment) listHealthyMembers() (members []*etcdtest.Member) {
	s.withMutex(func() {
		members = slices.DeleteFunc(s.Members(), func(m *etcdtest.Member) bool { return !m.Running() || s.faults[m] != nil })
	})
	return members
}

// listObservedFaults returns the faults that the library must have observed.
func (s *environment) listObservedFaults() (known map[*etcdtest.Member]*memberFault) {
	s.withMutex(func() {
		known = maps.Clone(s.faults)
		maps.DeleteFunc(known, func(_ *etcdtest.Member, h *memberFault) bool { return !h.observed })
	})
	return known
}

func (s *environment) newMemberFault(name string, survivesRestart bool, inject, heal func(*etcdtest.Member)) soak.Fault {
	return soak.Fault{Name: name, MaxDuration: 3 * time.Second, Inject: func(t *testing.T) func() {
		candidates := s.listHealthyMembers()
		if len(candidates) == 0 {
			return func() {}
		}
		m, h := pickRandom(s.r, candidates...), &memberFault{survivesRestart: survivesRestart}
		t.Logf("%s: %s", name, m.Name)
		s.withMutex(func() { inject(m); s.faults[m] = h })
		return func() {
			s.withMutex(func() {
				if s.faults[m] == h {
					delete(s.faults, m)
					heal(m)
				}
			})
		}
	}}
}

// newLossFault returns a fault that kills m permanently. The cluster must have at least three members.
func (s *environment) newLossFault(m *etcdtest.Member) soak.Fault {
	return soak.Fault{Name: "member lost", Inject: func(*testing.T) func() {
		s.withMutex(func() { m.Kill(); s.faults[m], s.supervised[m] = &memberFault{}, false })
		return nil
	}}
}

// killMember kills m, and clears a fault that a restart ends. The caller must hold mu.
func (s *environment) killMember(m *etcdtest.Member) {
	m.Kill()
	s.supervised[m] = false
	if h := s.faults[m]; h != nil && !h.survivesRestart {
		delete(s.faults, m)
	}
}

// startMember starts m and has it supervised. An active kill or pause fault delays the start. The caller must hold mu.
func (s *environment) startMember(m *etcdtest.Member) error {
	s.supervised[m] = true
	if h := s.faults[m]; h != nil && !h.survivesRestart {
		return nil
	}
	return m.Launch(s.t.Context())
}

// startSupervisor restarts members as an init system would. A joining member exits if a peer does not list it yet.
func (s *environment) startSupervisor() {
	s.runPeriodically(500*time.Millisecond, func(context.Context) {
		s.withMutex(func() {
			for m, isSupervised := range s.supervised {
				if isSupervised && !m.Running() {
					_ = s.startMember(m) // The final checks report a member that does not start.
				}
			}
		})
	})
}

// runPeriodically calls f at each interval, until stop is called or the test ends.
func (s *environment) runPeriodically(interval time.Duration, f func(context.Context)) (stop func()) {
	running, cancel := context.WithCancel(s.t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for {
			select {
			case <-running.Done():
				return
			case <-time.After(interval):
				f(s.t.Context())
			}
		}
	}()
	stop = func() { cancel(); <-done }
	s.t.Cleanup(stop)
	return stop
}
