package backup_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// TestSoakEtcdWriter injects faults into a writer process, its store and three members under a write load.
// After each fault it samples etcd's own history, and at the end the archive must reproduce every sample.
func TestSoakEtcdWriter(t *testing.T) {
	t.Parallel()
	soak.Run(t, soak.Campaign{Name: "etcd-writer", Schedules: 60, DefaultSchedules: 1, Parallel: 3, RunSchedule: runWriterSchedule})
}

type writerSchedule struct {
	*etcdFixture
	random *rand.Rand
	config processConfig
	writer *writerProcess
	// samples are states of the source that the writer has reported as durable.
	samples map[archive.Target]map[string]keyState
}

type writerFault struct {
	name   string
	inject func(*writerSchedule)
	// losesHistory is true if the fault must start a new chain. No other fault may.
	losesHistory bool
}

var writerFaults = []writerFault{
	{"SIGKILL of the writer", (*writerSchedule).killWriters, false},
	{"SIGKILL of the writer and all members", (*writerSchedule).killEverything, false},
	{"second writer", (*writerSchedule).replaceSuspendedWriter, false},
	{"leader killed", func(s *writerSchedule) { m := s.etcd.Leader(); s.disrupt(m.Kill, m.Start) }, false},
	{"member paused", func(s *writerSchedule) { m := s.chooseMember(); s.disrupt(m.Pause, m.Resume) }, false},
	{"store outage", func(s *writerSchedule) { s.failStore(storeLosesRequests) }, false},
	{"lost responses of the store", func(s *writerSchedule) { s.failStore(storeLosesResponses) }, false},
	{"compaction while the writer is down", (*writerSchedule).compactWithoutWriter, true},
	{"disks rolled back", (*writerSchedule).rollBackDisks, true},
}

func runWriterSchedule(t *testing.T, random *rand.Rand) soak.Report {
	options := etcdtest.Options{Size: 3, Links: random.IntN(2) == 0, Version: etcdVersions[random.IntN(len(etcdVersions))]}
	// A partition needs proxies at the peer URLs, which a restore would mistake for running members.
	faults := append(slices.Clone(writerFaults), writerFault{"restore", (*writerSchedule).restoreSource, true})
	if options.Links {
		faults[len(faults)-1] = writerFault{"member partitioned", (*writerSchedule).partitionMember, false}
	}
	s := &writerSchedule{etcdFixture: newEtcdFixture(t, options), random: random, samples: map[archive.Target]map[string]keyState{}}
	s.config = s.newProcessConfig()
	s.config.FaultPath = filepath.Join(t.TempDir(), "fault")
	s.config.FlushInterval, s.config.RefreshInterval, s.config.TakeoverDelay = 50*time.Millisecond, 300*time.Millisecond, -1
	s.config.BaseInterval = []time.Duration{time.Second, time.Hour}[random.IntN(2)]
	stopLoad := s.startLoad(random.Uint64())
	s.writer = startWriterProcess(t, s.config)
	s.writer.waitForSync()

	report := soak.Report{Result: upgrade.ReasonSucceeded}
	for range 2 + random.IntN(3) {
		fault := faults[random.IntN(len(faults))]
		t.Logf("%s: %s", time.Now().Format(time.StampMilli), fault.name)
		report.Faults = append(report.Faults, fault.name)
		s.injectAndSample(fault)
	}
	stopLoad()
	revision := s.readRevision()
	status := s.writer.waitForSync()
	s.writer.kill()
	if status.Revision < revision {
		t.Errorf("the writer reports no lag at revision %d, but the source is at revision %d", status.Revision, revision)
	}
	expected := readKeys(t, s.client, status.Revision)
	s.samples[archive.Target{Lineage: status.Lineage, Revision: status.Revision}] = expected
	for target, expected := range s.samples {
		testutil.ExpectEqual(t, fmt.Sprintf("exported keys at %+v", target), expected, s.exportKeys(target))
	}
	_, err := s.archive.Verify(t.Context())
	testutil.NoError(t, err)
	return report
}

// startLoad writes about 50 transactions a second, and ignores their errors.
func (s *writerSchedule) startLoad(seed uint64) (stop func()) {
	ctx, cancel := context.WithCancel(s.Context())
	var load sync.WaitGroup
	load.Go(func() {
		for random := rand.New(rand.NewPCG(seed, 0)); ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			callCtx, cancel := context.WithTimeout(ctx, time.Second)
			_, _ = s.client.Txn(callCtx).Then(
				clientv3.OpPut(fmt.Sprint("/a/", random.IntN(200)), fmt.Sprint(random.Uint64())),
				clientv3.OpPut(fmt.Sprint("/b/", random.IntN(20)), ""),
				clientv3.OpDelete(fmt.Sprint("/b/", 20+random.IntN(2)), clientv3.WithRange("/b/3")),
			).Commit()
			cancel()
		}
	})
	s.Cleanup(load.Wait)
	return func() {
		cancel()
		load.Wait()
	}
}

func (s *writerSchedule) injectAndSample(fault writerFault) {
	chainCount, first := len(s.listBreaks()), s.writer.status.Load().Revision
	fault.inject(s)
	for _, m := range s.etcd.Members() {
		m.WaitUntilReady()
	}
	s.waitForWrites(3)
	status := s.writer.waitForSync()
	chains := testutil.Must(s.archive.List(s.Context())).Chains
	if hasNewChain := len(chains) > chainCount; hasNewChain != fault.losesHistory {
		s.Fatalf("new chain after %q: expected %t, got %+v", fault.name, fault.losesHistory, chains)
	}
	if fault.losesHistory {
		first = chains[len(chains)-1].Bases[0].Revision
	}
	for range 3 {
		revision := first + s.random.Int64N(status.Revision-first+1)
		s.samples[archive.Target{Lineage: status.Lineage, Revision: revision}] = readKeys(s, s.client, revision)
	}
}

// waitForWrites waits until the revision has grown by count.
func (s *writerSchedule) waitForWrites(count int64) {
	s.waitForSourceRevision(s.readRevision() + count)
}

func (s *writerSchedule) waitForSourceRevision(expected int64) {
	etcdtest.WaitUntil(s, "writes", func(context.Context) error {
		if revision := s.readRevision(); revision < expected {
			return fmt.Errorf("revision is %d, expected %d", revision, expected)
		}
		return nil
	})
}

func (s *writerSchedule) chooseMember() *etcdtest.Member { return s.etcd.Members()[s.random.IntN(3)] }

func (s *writerSchedule) sleepUpTo(limit time.Duration) {
	time.Sleep(time.Duration(s.random.Int64N(int64(limit))))
}

func (s *writerSchedule) disrupt(begin, end func()) {
	begin()
	s.sleepUpTo(4 * time.Second)
	end()
}

func (s *writerSchedule) partitionMember() {
	m := s.chooseMember()
	s.disrupt(m.Isolate, m.Rejoin)
}

func (s *writerSchedule) startWriter() { s.writer = startWriterProcess(s, s.config) }

// killWriter checks that the revision that the writer has last reported survives SIGKILL.
func (s *writerSchedule) killWriter() {
	s.writer.kill()
	if status := s.writer.status.Load(); status.Revision != 0 {
		_, err := s.archive.Select(s.Context(), archive.Target{Lineage: status.Lineage, Revision: status.Revision})
		testutil.NoError(s, err)
	}
}

// killWriters also kills some successors while they start.
func (s *writerSchedule) killWriters() {
	for range 1 + s.random.IntN(4) {
		s.sleepUpTo(600 * time.Millisecond)
		s.killWriter()
		s.startWriter()
	}
}

func (s *writerSchedule) forEachMember(visit func(*etcdtest.Member)) {
	for _, m := range s.etcd.Members() {
		visit(m)
	}
}

func (s *writerSchedule) killEverything() {
	s.forEachMember((*etcdtest.Member).Kill)
	s.killWriter()
	s.startWriter()
	s.forEachMember((*etcdtest.Member).Start)
}

func (s *writerSchedule) replaceSuspendedWriter() {
	old := s.writer
	testutil.NoError(s, old.process.Signal(syscall.SIGSTOP))
	s.startWriter()
	s.writer.waitForSync()
	testutil.NoError(s, old.process.Signal(syscall.SIGCONT))
	etcdtest.WaitUntil(s, "the replaced writer to exit", old.checkExited)
	if !strings.Contains(old.otherOutput, string(archive.ReasonOtherWriter)) {
		s.Errorf("expected the replaced writer to fail with %s, got:\n%s", string(archive.ReasonOtherWriter), old.otherOutput)
	}
}

func (s *writerSchedule) failStore(fault string) {
	testutil.NoError(s, os.WriteFile(s.config.FaultPath, []byte(fault), 0o600))
	if s.sleepUpTo(2 * time.Second); s.random.IntN(2) == 0 {
		s.killWriters()
	}
	testutil.NoError(s, os.Remove(s.config.FaultPath))
}

func (s *writerSchedule) compactWithoutWriter() {
	s.killWriter()
	s.waitForWrites(3)
	revision := s.readRevision()
	etcdtest.WaitUntil(s, "the compaction", func(ctx context.Context) error {
		_, err := s.client.Compact(ctx, revision)
		if errors.Is(err, rpctypes.ErrCompacted) {
			return nil
		}
		return err
	})
	s.startWriter()
	s.killWriters()
}

// restoreSource restores the cluster from the archive while the writer runs.
func (s *writerSchedule) restoreSource() {
	path, _ := s.exportFile(archive.Target{})
	restoreCluster(s, s.etcd, path)
}

// rollBackDisks returns all members to a copy of their disks. The cluster keeps its ID, and passes the archive's revision
// with other writes before the writer starts again.
func (s *writerSchedule) rollBackDisks() {
	directory := s.TempDir()
	s.forEachMember((*etcdtest.Member).Kill)
	s.forEachMember(func(m *etcdtest.Member) {
		// cp keeps the preallocated WAL files sparse.
		testutil.NoError(s, exec.Command("cp", "-a", "--sparse=always", m.DataDir, filepath.Join(directory, m.Name)).Run())
	})
	s.forEachMember((*etcdtest.Member).Start)
	s.waitForWrites(10)
	s.writer.waitForSync()
	s.killWriter()
	revision := s.readRevision()
	s.forEachMember((*etcdtest.Member).Kill)
	s.forEachMember(func(m *etcdtest.Member) {
		m.DataDir = filepath.Join(directory, m.Name)
		m.Start()
	})
	s.waitForSourceRevision(revision + 1)
	s.startWriter()
}
