package etcdsoak

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// restoreFixture is a cluster, and the step that restores it from a snapshot that contains a lock.
type restoreFixture struct {
	*environment
	step  etcdutil.Restore
	hosts []*flakyHost
	// seenRevision is that of the key "unsaved", the last write before the restore.
	seenRevision int64
	// wrongDataDirs means that the step's data directories differ from those that the members use.
	wrongDataDirs bool
}

func newRestoreFixture(t *testing.T, r *rand.Rand, disk DiskFactory) *restoreFixture {
	f := &restoreFixture{environment: newEnvironment(t, r, etcdtest.Options{Size: pickRandom(r, 1, 3, 3)}, disk)}
	f.step = etcdutil.Restore{Snapshot: filepath.Join(t.TempDir(), "etcd.db"), NoAPIServers: true}
	f.startLoad()
	f.putKey(lockKey)
	time.Sleep(400 * time.Millisecond) // Let the load write some keys for the snapshot.
	f.stopLoad()
	f.saveSnapshot(f.step.Snapshot)
	f.callAnyMember("the lock's deletion", func(ctx context.Context, client *clientv3.Client) error {
		_, err := client.Delete(ctx, lockKey)
		return err
	})
	f.seenRevision = f.putKey("unsaved")
	for _, m := range f.initialMembers {
		memberHost := &flakyHost{Host: host.Local(), member: m}
		f.hosts = append(f.hosts, memberHost)
		f.step.Members = append(f.step.Members,
			etcdutil.RestoreMember{Name: m.Name, PeerURL: m.PeerURL, DataDir: m.DataDir, Host: memberHost})
	}
	f.step.Start = func(_ context.Context, m etcdutil.RestoreMember) error {
		f.mu.Lock()
		defer f.mu.Unlock()
		return f.startMember(f.Member(m.Name))
	}
	return f
}

// NewRestoreSetup returns a setup that restores one or three members from a snapshot that contains a lock. One old
// member stops late, and hosts become unreachable. If disk is not nil, the members' disks can fill up.
func NewRestoreSetup(disk DiskFactory) func(*testing.T, *rand.Rand) soak.Fixture {
	return func(t *testing.T, r *rand.Rand) soak.Fixture {
		var reasons []upgrade.Reason
		if disk != nil {
			reasons = append(reasons, etcdutil.ReasonHookFailed)
		}
		return newRestoreFixture(t, r, disk).buildFixture(reasons...)
	}
}

// NewSecondRestoreFixture is like [NewRestoreSetup], for a cluster that etcdutl or the library has already restored
// from a newer snapshot. The step may be given the wrong data directories, and its staged data may be deleted.
func NewSecondRestoreFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	byEtcdutl, wrongDataDirs := r.IntN(2) == 0, r.IntN(3) == 0
	t.Logf("restored before by etcdutl: %t; wrong data directories: %t", byEtcdutl, wrongDataDirs)
	f := newRestoreFixture(t, r, nil)
	f.restoreNewerSnapshot(byEtcdutl)
	if f.wrongDataDirs = wrongDataDirs; wrongDataDirs {
		for i := range f.step.Members {
			f.step.Members[i].DataDir = t.TempDir()
		}
	}
	fixture := f.buildFixture(etcdutil.ReasonHookFailed) // Staging fails if its directory is deleted concurrently.
	deletion := soak.Fault{Name: "staged data deleted", Inject: func(t *testing.T) func() {
		directories, _ := filepath.Glob(filepath.Join(pickRandom(r, f.step.Members...).DataDir, "restore-*"))
		for _, directory := range directories {
			_ = os.Rename(directory, filepath.Join(t.TempDir(), "deleted")) // The run may have just removed it.
		}
		return func() {}
	}}
	fixture.Faults = append(fixture.Faults, deletion, deletion, deletion)
	corrected := !wrongDataDirs
	fixture.Operator = func(t *testing.T, err error) bool {
		if !corrected && strings.Contains(err.Error(), "the restored cluster is") {
			corrected = true
			f.stopMembers(f.initialMembers)
			f.withMutex(func() {
				for i, m := range f.initialMembers {
					m.DataDir = f.step.Members[i].DataDir
					testutil.NoError(t, f.startMember(m))
				}
			})
		}
		return errors.Is(err, etcdutil.ReasonRestoreIncomplete) || errors.Is(err, etcdutil.ReasonHookFailed)
	}
	return fixture
}

func (f *restoreFixture) stopMembers(members []*etcdtest.Member) {
	f.withMutex(func() {
		for _, m := range members {
			f.killMember(m)
		}
	})
}

// restoreNewerSnapshot restores a snapshot of the current data, without faults, onto empty disks.
func (f *restoreFixture) restoreNewerSnapshot(byEtcdutl bool) {
	step := f.step
	step.Cluster, step.Snapshot = f.newCluster(), filepath.Join(f.t.TempDir(), "newer.db")
	for range 20 { // More than a restore writes.
		f.putKey("unsaved")
	}
	f.saveSnapshot(step.Snapshot)
	f.stopMembers(f.initialMembers)
	var initialCluster []string
	for _, m := range f.initialMembers {
		initialCluster = append(initialCluster, m.Name+"="+m.PeerURL)
		testutil.NoError(f.t, os.RemoveAll(m.DataDir))
	}
	if byEtcdutl {
		for i, m := range f.initialMembers {
			f.runProgram(testbin.Etcdutl(m.Version), "snapshot", "restore", step.Snapshot, "--data-dir="+m.DataDir,
				"--name="+m.Name, "--initial-advertise-peer-urls="+m.PeerURL, "--initial-cluster="+strings.Join(initialCluster, ","),
				"--bump-revision=1000000000", "--mark-compacted")
			testutil.NoError(f.t, step.Start(f.t.Context(), step.Members[i]))
		}
	} else {
		testutil.NoError(f.t, upgrade.Run(f.t.Context(), step))
	}
	for _, m := range f.initialMembers {
		m.WaitUntilReady()
	}
	f.seenRevision = f.putKey("unsaved")
}

func (f *restoreFixture) buildFixture(reasons ...upgrade.Reason) soak.Fixture {
	f.stopMembers(f.initialMembers[1:])
	stopLast := sync.OnceFunc(func() { f.stopMembers(f.initialMembers[:1]) })
	time.AfterFunc(time.Duration(f.r.IntN(1500))*time.Millisecond, stopLast)
	f.t.Cleanup(stopLast)
	fixture := f.newFixture(6, func(c *etcdutil.Cluster) []upgrade.Step {
		step := f.step
		step.Cluster = c
		return []upgrade.Step{step}
	}, func(err error) {
		if stopLast(); err != nil {
			f.startStoppedMembers(f.initialMembers[0].Version)
		}
		f.checkVoters(err, f.initialMembers)
		f.checkRestoredOrUntouched(err == nil)
	}, reasons...)
	unreachable := soak.Fault{Name: "machine unreachable", Inject: func(*testing.T) func() {
		m := pickRandom(f.r, f.hosts...)
		m.activeFaults.Add(1)
		return func() { m.activeFaults.Add(-1) }
	}}
	fixture.Faults, fixture.PrepareNewRun = append(fixture.Faults, unreachable, unreachable), nil
	fixture.BeforeAction = func(t *testing.T, _ string, a upgrade.Action) {
		if a.ID != "stage" && a.ID != "swap" {
			return
		}
		if slices.ContainsFunc(f.initialMembers, (*etcdtest.Member).Running) {
			t.Fatalf("an old member still runs: %s", a.Summary)
		}
		stopLast() // A fault may have killed the member first. The timer must not stop the restored member.
	}
	return fixture
}

// checkRestoredOrUntouched checks that all members have the snapshot's data, or all have their own.
func (f *restoreFixture) checkRestoredOrUntouched(restored bool) {
	for _, m := range f.initialMembers {
		var response *clientv3.GetResponse
		etcdtest.WaitUntil(f.t, "a read", func(ctx context.Context) (err error) {
			response, err = m.Client().Get(ctx, "unsaved")
			return err
		})
		if revision := response.Header.Revision; revision < f.seenRevision || restored && revision == f.seenRevision {
			f.t.Errorf("the revision went back: %s is at %d, and a client has seen %d", m.Name, revision, f.seenRevision)
		}
		if restored && response.Count > 0 {
			f.t.Errorf("success with nothing restored: %s has a key that the snapshot lacks", m.Name)
		}
		kept, _ := filepath.Glob(filepath.Join(m.DataDir, "member.before-*", "snap", "db"))
		actual := map[string]bool{
			"lacks the later write": response.Count == 0, "keeps the old data": len(kept) == 1,
			"has no staged files": len(listFileNames(f.t, m.DataDir)) == 1+len(kept),
		}
		expected := map[string]bool{
			"lacks the later write": restored, "keeps the old data": restored && !f.wrongDataDirs, "has no staged files": true,
		}
		if diff := cmp.Diff(expected, actual); diff != "" {
			f.t.Errorf("%s is neither restored nor untouched (-expected +actual):\n%s", m.Name, diff)
		}
	}
}

// flakyHost is the local host. Its calls fail with errLinkDown while activeFaults is positive.
type flakyHost struct {
	host.Host
	member       *etcdtest.Member
	activeFaults atomic.Int32
}

var errLinkDown = upgrade.Errorf(upgrade.Transient, "LinkDown", "host is unreachable")

func (m *flakyHost) Stat(ctx context.Context, path string) (host.File, error) {
	if m.activeFaults.Load() > 0 {
		return host.File{}, errLinkDown
	}
	return m.Host.Stat(ctx, path)
}

func (m *flakyHost) ReadDir(ctx context.Context, path string) ([]host.File, error) {
	if m.activeFaults.Load() > 0 {
		return nil, errLinkDown
	}
	return m.Host.ReadDir(ctx, path)
}

func (m *flakyHost) Run(ctx context.Context, cmd host.Command) ([]byte, error) {
	if m.activeFaults.Load() > 0 {
		return nil, errLinkDown
	}
	return m.Host.Run(ctx, cmd)
}

// Rename always takes effect. During a fault only its response is lost.
func (m *flakyHost) Rename(ctx context.Context, from, to string) error {
	if err := m.Host.Rename(ctx, from, to); err != nil || m.activeFaults.Load() == 0 {
		return err
	}
	return errLinkDown
}

// Dial bypasses the peer proxy, so that the connection is refused while the member's process is stopped.
func (m *flakyHost) Dial(ctx context.Context, network, _ string) (net.Conn, error) {
	if m.activeFaults.Load() > 0 {
		return nil, errLinkDown
	}
	return m.Host.Dial(ctx, network, m.member.PeerAddress)
}
