package k3s

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/k3s/standin"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/k3s"
)

func TestSoak(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	for _, m := range c.nodes {
		m.RestartDelay.Store(int64(time.Second))
	}
	setup := func(t *testing.T, r *rand.Rand) soak.Fixture {
		f := &soakFixture{cluster: c, t: t, initialVersions: [][]string{
			{lab.Old, lab.Old, lab.Old}, {lab.New, lab.Old, lab.Old}, {lab.New, lab.Old, lab.Old}, {lab.New, lab.New, newPatch},
		}[r.IntN(4)]}
		f.shouldFailRestart.Store(r.IntN(3) == 0)
		f.shouldCrashS1 = r.IntN(3) == 0
		t.Logf("initial versions: %v; a restart fails: %t; s1 crashes during the upgrade of s2: %t",
			f.initialVersions, f.shouldFailRestart.Load(), f.shouldCrashS1)
		f.prepare()
		return soak.Fixture{
			Steps: func() []upgrade.Step { return f.spec.Steps() }, Actions: 14, Faults: f.listFaults(r),
			MayFail: f.shouldFailRestart.Load(), Secrets: []string{tokenPassword, string(f.spec.Config.KeyData)},
			BeforeAction: f.checkAction, CheckResult: f.checkResult, PrepareNewRun: f.prepareNewRun, Operator: f.handleHalt,
			StepTimeout: 2 * time.Minute, Timeout: 10 * time.Minute,
		}
	}
	soak.Run(t, soak.Campaign{Name: "k3s", Schedules: 12, DefaultSchedules: 1, Setup: setup})
}

// TestSoak_EmbeddedEtcd upgrades to another build of the running release, so that a schedule needs no downgrade of etcd.
func TestSoak_EmbeddedEtcd(t *testing.T) {
	t.Parallel()
	var c *cluster
	buildNumber := 1
	setup := func(scheduleT *testing.T, r *rand.Rand) soak.Fixture {
		if c == nil {
			c = startEtcdCluster(t, "k3s", standin.Release{Version: oldBuild}, 1)
		}
		buildNumber++
		return c.newEtcdSoakFixture(scheduleT, r, fmt.Sprint(lab.Old, "+k3s", buildNumber))
	}
	soak.Run(t, soak.Campaign{Name: "k3s-etcd", Schedules: 6, DefaultSchedules: 0, Setup: setup})
}

func (c *cluster) newEtcdSoakFixture(t *testing.T, r *rand.Rand, version string) soak.Fixture {
	f := &soakFixture{cluster: c, t: t, spec: c.newUpgrade(t, version), startedVersions: map[string][]string{}}
	f.spec.Restart = func(_ context.Context, m k3s.Machine) error {
		f.startService(c.nodes[m.Name])
		return nil
	}
	for i := range f.spec.Servers {
		f.spec.Servers[i].Host = disconnectableHost{f.spec.Servers[i].Host, &f.isDisconnected}
	}
	f.stopWriting = f.startWriter()
	prepareNewRun := func(t *testing.T) {
		f.prepareNewRun(t)
		if holder := c.observeEtcd(t).Lock; holder != nil {
			testutil.NoError(t, f.spec.BreakLock(t.Context(), holder.RunID))
		}
	}
	return soak.Fixture{
		// The other faults are those of MySQL and of a disk on which etcd would exit.
		Steps: func() []upgrade.Step { return f.spec.Steps() }, Actions: 24, Faults: f.listFaults(r)[:3],
		Secrets: []string{tokenPassword}, BeforeAction: f.checkAction, PrepareNewRun: prepareNewRun, Operator: f.handleHalt,
		StepTimeout: 2 * time.Minute, Timeout: 10 * time.Minute,
		CheckResult: func(t *testing.T, err error) {
			if err != nil { // The servers that the aborted run has committed stay upgraded.
				f.spec.BackupPath += "-more"
				testutil.NoError(t, upgrade.Run(t.Context(), f.spec.Steps()...))
			}
			c.expectCleanState(t, version, version, version)
			c.expectEtcd(t, testbin.Etcd36)
			f.expectWrites(t)
		},
	}
}

// soakFixture is the state of one fault schedule on the shared cluster.
type soakFixture struct {
	*cluster
	t               *testing.T
	initialVersions []string
	spec            k3s.Upgrade

	// shouldFailRestart makes one call of the hook fail after the restart has taken effect.
	shouldFailRestart            atomic.Bool
	shouldCrashS1, isJournalLost bool
	// isS1Down is set while s1 is stopped by a crash that preceded the run's latest observation.
	isS1Down, isDisconnected atomic.Bool
	background               sync.WaitGroup
	stopWriting              func() (acknowledged []string)

	// serviceMutex guards the apiservers and startedVersions.
	serviceMutex    sync.Mutex
	startedVersions map[string][]string
}

func (f *soakFixture) prepare() {
	for i, name := range f.nodeNames {
		if readBinaryVersion(f.t, f.nodes[name].Path) != f.initialVersions[i] {
			f.forceVersion(f.t, name, f.initialVersions[i])
		}
	}
	f.spec, f.startedVersions = f.newUpgrade(f.t, lab.New), map[string][]string{}
	f.spec.BackupPath = filepath.Join(f.tmpfsDirectory, strings.ReplaceAll(f.t.Name(), "/", "-"))
	for _, machines := range [][]k3s.Machine{f.spec.Servers, f.spec.Agents} {
		for i := range machines {
			machines[i].Host = disconnectableHost{machines[i].Host, &f.isDisconnected}
		}
	}
	f.spec.Restart = func(_ context.Context, m k3s.Machine) error {
		if f.startService(f.nodes[m.Name]); f.shouldFailRestart.Swap(false) {
			return errors.New("the service manager timed out")
		}
		return nil
	}
	f.t.Cleanup(f.background.Wait)
	f.stopWriting = f.startWriter()
}

// startService restarts the machine with its installed binary, and detects a minor downgrade.
func (f *soakFixture) startService(n *standin.Machine) {
	f.serviceMutex.Lock()
	defer f.serviceMutex.Unlock()
	version := readBinaryVersion(f.t, n.Path)
	if version == lab.Old && slices.Contains(f.startedVersions[n.Name], lab.New) {
		f.t.Errorf("%s starts an older minor after a newer one", n.Name)
	}
	f.startedVersions[n.Name] = append(f.startedVersions[n.Name], version)
	_ = f.restartService(f.t, n) // A start fails on a full disk, and is then repeated.
}

func (f *soakFixture) crashServer(n *standin.Machine) {
	f.serviceMutex.Lock()
	defer f.serviceMutex.Unlock()
	n.PowerOff()
}

// disconnectableHost is a Host whose calls take effect but return an error while isDisconnected is set.
type disconnectableHost struct {
	host.Host
	isDisconnected *atomic.Bool
}

func (h disconnectableHost) overrideError(err error) error {
	if h.isDisconnected.Load() {
		return errors.New("connection lost")
	}
	return err
}

func (h disconnectableHost) Run(ctx context.Context, cmd host.Command) ([]byte, error) {
	out, err := h.Host.Run(ctx, cmd)
	return out, h.overrideError(err)
}

func (h disconnectableHost) Rename(ctx context.Context, from, to string) error {
	return h.overrideError(h.Host.Rename(ctx, from, to))
}

func (h disconnectableHost) Stat(ctx context.Context, path string) (host.File, error) {
	file, err := h.Host.Stat(ctx, path)
	return file, h.overrideError(err)
}

func (f *soakFixture) listFaults(r *rand.Rand) []soak.Fault {
	server, notReadyNode := f.nodes[f.nodeNames[r.IntN(2)]], f.nodes[f.nodeNames[r.IntN(3)]]
	resize := func(t *testing.T, size string) {
		testutil.NoError(t, syscall.Mount("", f.tmpfsDirectory, "", syscall.MS_REMOUNT, size))
	}
	return []soak.Fault{
		{Name: "server crash", Inject: func(*testing.T) func() {
			f.crashServer(server)
			return func() { f.startService(server) }
		}},
		{Name: "node not ready", Inject: func(*testing.T) func() {
			notReadyNode.IsNotReady.Store(true)
			return func() { notReadyNode.IsNotReady.Store(false) }
		}},
		{Name: "partition", Inject: func(*testing.T) func() {
			f.isDisconnected.Store(true)
			return func() { f.isDisconnected.Store(false) }
		}},
		{Name: "full disk", Inject: func(t *testing.T) func() {
			for { // The remount fails if the usage has grown since Statfs.
				var usage syscall.Statfs_t
				testutil.NoError(t, syscall.Statfs(f.tmpfsDirectory, &usage))
				if syscall.Mount("", f.tmpfsDirectory, "", syscall.MS_REMOUNT,
					fmt.Sprint("nr_blocks=", usage.Blocks-usage.Bfree)) == nil {
					return func() { resize(t, tmpfsOptions) }
				}
			}
		}},
		{Name: "datastore locked", Inject: func(t *testing.T) func() {
			db := f.database.DB("k3s")
			conn, err := db.Conn(t.Context())
			testutil.NoError(t, err)
			_, err = conn.ExecContext(t.Context(), "LOCK TABLES kine WRITE")
			testutil.NoError(t, err)
			return func() { testutil.NoError(t, errors.Join(conn.Close(), db.Close())) }
		}},
	}
}

func (f *soakFixture) checkAction(t *testing.T, _ string, a upgrade.Action) {
	switch {
	case a.Summary == "cordon node s2" && f.shouldCrashS1:
		f.shouldCrashS1 = false
		f.crashServer(f.nodes["s1"])
		f.isS1Down.Store(true)
		f.background.Go(func() {
			time.Sleep(3 * time.Second)
			f.isS1Down.Store(false)
			f.startService(f.nodes["s1"])
		})
	case strings.HasPrefix(a.Summary, "swap") && f.isS1Down.Load():
		t.Errorf("a binary is swapped while another server is down: %s", a.Summary)
	case strings.HasPrefix(a.Summary, "swap"):
		for _, file := range []string{f.spec.BackupPath, f.spec.BackupPath + ".token"} {
			if _, err := os.Stat(file); err != nil {
				t.Errorf("a binary is swapped without a backup: %v", err)
			}
		}
	}
}

func (f *soakFixture) handleHalt(t *testing.T, err error) bool {
	if !errors.Is(err, upgrade.ReasonUndoFailed) && !strings.Contains(err.Error(), "the backup is "+f.spec.BackupPath) {
		t.Errorf("a halt does not name the backup: %v", err)
	}
	return true
}

func (f *soakFixture) prepareNewRun(t *testing.T) {
	f.isJournalLost = true
	f.spec.BackupPath += "-again"
	f.background.Wait()
	lock, err := f.client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(t.Context(), lockName, metav1.GetOptions{})
	if !apierrors.IsNotFound(err) {
		testutil.NoError(t, err)
		testutil.NoError(t, k3s.BreakLock(t.Context(), f.client, lock.Data["runID"]))
	}
	staged, err := filepath.Glob(filepath.Join(f.tmpfsDirectory, "*/bin/.*"))
	testutil.NoError(t, err)
	for _, file := range staged {
		testutil.NoError(t, os.Remove(file))
	}
}

func (f *soakFixture) checkResult(t *testing.T, err error) {
	f.background.Wait()
	// A run that started after the journal was lost cannot undo its predecessor's changes. Another run completes the upgrade.
	if err != nil && f.isJournalLost {
		f.spec.BackupPath += "-more"
		f.shouldFailRestart.Store(false)
		err = upgrade.Run(t.Context(), f.spec.Steps()...)
		testutil.NoError(t, err)
	}
	expected := []string{lab.New, lab.New, lab.New}
	// A failed run must restore the initial versions, unless it has already committed the agent's patch upgrade.
	if err != nil && (f.initialVersions[2] != newPatch || readBinaryVersion(t, f.nodes["a1"].Path) != lab.New) {
		expected = f.initialVersions
	}
	f.expectCleanState(t, expected...)
	for i, name := range f.nodeNames {
		f.waitForKubeletVersion(t, name, expected[i])
	}
	f.expectWrites(t)
}

// expectWrites stops the writer, and checks that no acknowledged write is lost.
func (f *soakFixture) expectWrites(t *testing.T) {
	acknowledged := f.stopWriting()
	stored, err := f.client.CoreV1().ConfigMaps("default").List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	for _, name := range acknowledged {
		if !slices.ContainsFunc(stored.Items, func(c corev1.ConfigMap) bool { return c.Name == name }) {
			t.Errorf("the acknowledged write %s is lost", name)
		}
	}
}

// startWriter creates ConfigMaps through the servers alternately, until stop is called.
// At least one write is acknowledged when it returns.
func (f *soakFixture) startWriter() (stop func() []string) {
	var acknowledged []string
	create := func(ctx context.Context, server string) error {
		ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
		defer cancel()
		created, err := f.nodes[server].Client().CoreV1().ConfigMaps("default").
			Create(ctx, &corev1.ConfigMap{GenerateName: "written-"}, metav1.CreateOptions{})
		if err == nil {
			acknowledged = append(acknowledged, created.Name)
		}
		return err
	}
	lab.WaitUntil(f.t, "a write", func(ctx context.Context) error { return create(ctx, "s1") })
	ctx, cancel := context.WithCancel(f.t.Context())
	var writer sync.WaitGroup
	f.t.Cleanup(writer.Wait)
	writer.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			_ = create(ctx, f.nodeNames[i%2])
			time.Sleep(200 * time.Millisecond)
		}
	})
	return func() []string {
		cancel()
		writer.Wait()
		return acknowledged
	}
}
