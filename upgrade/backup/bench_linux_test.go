package backup_test

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"filippo.io/age"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdload"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/backup"
)

const (
	// peerVariable holds the path of etcd-backup-restore's etcdbrctl. Without it the benchmarks measure only the library.
	peerVariable = "QUORATE_ETCDBRCTL"
	// archivesVariable holds a directory in which BenchmarkEtcdExport keeps its input between runs.
	archivesVariable = "QUORATE_BENCH_ARCHIVES"
)

// peer runs etcdbrctl with its default settings and a local store.
type peer struct {
	*testing.B
	path, home string
}

func newPeer(b *testing.B) (p peer, isAvailable bool) {
	p = peer{B: b, path: os.Getenv(peerVariable), home: b.TempDir()}
	if p.path == "" {
		b.Logf("%s is not set, so the peer is not measured", peerVariable)
	}
	return p, p.path != ""
}

func (p peer) newCommand(arguments ...string) *exec.Cmd {
	cmd := exec.Command(p.path, append(arguments, "--storage-provider=Local", "--store-container=store",
		"--snapstore-temp-directory="+filepath.Join(p.home, "tmp"))...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = p.home, []string{"HOME=" + p.home}, testutil.NewParentDeathAttributes()
	return cmd
}

// startBackup returns when the peer has stored its first full snapshot.
func (p peer) startBackup(f *etcdFixture) (kill func()) {
	cmd := p.newCommand("snapshot", "--endpoints="+f.etcd.Endpoints()[0])
	testutil.NoError(p, cmd.Start())
	kill = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	p.Cleanup(kill)
	p.waitForRevision(f.readRevision())
	return kill
}

// readRevision returns the highest revision in the names of the peer's files.
func (p peer) readRevision() (revision int64) {
	for _, path := range testutil.Must(filepath.Glob(filepath.Join(p.home, "store", "*", "*"))) {
		var kind string
		var first, last int64
		if _, err := fmt.Sscanf(filepath.Base(path), "%4s-%d-%d", &kind, &first, &last); err == nil {
			revision = max(revision, last)
		}
	}
	return revision
}

func (p peer) waitForRevision(expected int64) {
	etcdtest.WaitUntil(p, "the peer's backup", func(context.Context) error {
		if revision := p.readRevision(); revision < expected {
			return fmt.Errorf("it is at revision %d, expected %d", revision, expected)
		}
		return nil
	})
}

// BenchmarkEtcdLostWrites kills etcd and the writers at 500 writes a second. The trials are spread over the peer's period.
func BenchmarkEtcdLostWrites(b *testing.B) {
	const trialCount = 6
	var lostCounts, peerLostCounts []int64
	var longestWindow time.Duration
	var rate float64
	for trial := range trialCount {
		f := newEtcdFixture(b, etcdtest.Options{Version: testbin.Etcd35, ProductionSettings: true})
		first := f.put("key", "value")
		writer := startWriterProcess(b, f.newProcessConfig())
		writer.waitForSync()
		p, hasPeer := newPeer(b)
		killPeer := func() {}
		if hasPeer {
			killPeer = p.startBackup(f)
		}
		duration := time.Duration(1700+3380*trial) * time.Millisecond
		stopLoad := etcdload.Start(b.Context(), f.client, 2*time.Millisecond)
		time.Sleep(duration)
		writer.kill()
		killPeer()
		f.etcd.Member("m1").Kill()
		acknowledged := stopLoad().Times
		// Each write adds one key and one revision.
		lostCount := max(0, len(acknowledged)-(len(f.exportKeys(archive.Target{}))-1))
		if lostCounts = append(lostCounts, int64(lostCount)); lostCount > 0 {
			longestWindow = max(longestWindow, acknowledged[len(acknowledged)-1].Sub(acknowledged[len(acknowledged)-lostCount]))
		}
		if hasPeer {
			peerLostCounts = append(peerLostCounts, first+int64(len(acknowledged))-p.readRevision())
		}
		rate += float64(len(acknowledged)) / duration.Seconds() / trialCount
	}
	b.Logf("lost writes in each trial: %v; the peer's: %v", lostCounts, peerLostCounts)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(rate, "writes/s")
	b.ReportMetric(longestWindow.Seconds()*1000, "max-lost-ms")
	b.ReportMetric(float64(slices.Max(lostCounts)), "max-lost-writes")
	if len(peerLostCounts) > 0 {
		b.ReportMetric(float64(slices.Max(peerLostCounts)), "peer-max-lost-writes")
	}
}

// generateValue returns a value of which a quarter is random, so that it compresses about as a Kubernetes object does.
func generateValue(random *rand.ChaCha8, size int) []byte {
	value := make([]byte, size)
	_, _ = random.Read(value[:size/4])
	return value
}

// putKeys writes count new keys, each in its own revision.
func (f *etcdFixture) putKeys(prefix string, count, valueSize int) {
	random := rand.NewChaCha8([32]byte{byte(valueSize)})
	var writes errgroup.Group
	writes.SetLimit(128)
	for i := range count {
		value := string(generateValue(random, valueSize))
		writes.Go(func() error {
			_, err := f.client.Put(f.Context(), fmt.Sprint(prefix, i), value)
			return err
		})
	}
	testutil.NoError(f, writes.Wait())
}

// BenchmarkEtcdRestore restores a base of 256 MiB and 130,000 later writes, until etcd serves a linearizable read.
func BenchmarkEtcdRestore(b *testing.B) {
	baseKeyCount, laterKeyCount := 65_536, 130_000
	if testing.Short() {
		baseKeyCount, laterKeyCount = 600, 1000
	}
	f := newEtcdFixture(b, etcdtest.Options{Version: testbin.Etcd35, ProductionSettings: true})
	m := f.etcd.Member("m1")
	f.putKeys("/base/", baseKeyCount, 3700)
	writer := startWriterProcess(b, f.newProcessConfig())
	writer.waitForSync()
	p, hasPeer := newPeer(b)
	killPeer := func() {}
	if hasPeer {
		killPeer = p.startBackup(f)
	}
	b.Logf("the base has %d MiB", testutil.Must(f.client.Status(b.Context(), m.ClientURL)).DbSize>>20)
	f.putKeys("/later/", laterKeyCount, 1024)
	writer.waitForSync()
	if hasPeer {
		p.waitForRevision(f.readRevision())
	}
	b.Logf("the writer's peak memory is %d MiB", measure.ReadPeakRSS(writer.process.Pid)>>20)
	writer.kill()

	measureRestore := func(restore func()) time.Duration {
		m.Kill()
		m.DataDir = filepath.Join(b.TempDir(), "data")
		syscall.Sync() // Earlier writes must not slow this restore's fsync.
		start := time.Now()
		restore()
		m.WaitUntilReady()
		elapsed := time.Since(start)
		b.Logf("etcd serves after %s", elapsed)
		keys := testutil.Must(f.client.Get(b.Context(), "/", clientv3.WithPrefix(), clientv3.WithCountOnly()))
		testutil.ExpectEqual(b, "restored keys", int64(baseKeyCount+laterKeyCount), keys.Count)
		return elapsed
	}
	elapsed := measureRestore(func() {
		start := time.Now()
		path, _ := f.exportFile(archive.Target{})
		b.Logf("the export took %s", time.Since(start))
		restoreCluster(b, f.etcd, path)
	})
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(elapsed.Seconds(), "s")
	if killPeer(); hasPeer {
		peerElapsed := measureRestore(func() {
			output, err := p.newCommand("restore", "--data-dir="+m.DataDir, "--name="+m.Name,
				"--initial-cluster="+m.Name+"="+m.PeerURL, "--initial-advertise-peer-urls="+m.PeerURL).CombinedOutput()
			if err != nil {
				b.Fatalf("the peer's restore: %v\n%s", err, output)
			}
			m.Start()
		})
		b.ReportMetric(peerElapsed.Seconds(), "peer-s")
		b.ReportMetric(peerElapsed.Seconds()/elapsed.Seconds(), "ratio")
	}
}

// BenchmarkEtcdExport exports revisions with values of 1 KiB to a file, in a child process.
func BenchmarkEtcdExport(b *testing.B) {
	for _, size := range []struct{ revisionCount, keyCount int64 }{{1e4, 1e3}, {1e6, 1e5}, {1e6, 1e6}, {1e7, 1e5}} {
		b.Run(fmt.Sprintf("revisions=%d,keys=%d", size.revisionCount, size.keyCount), func(b *testing.B) {
			directory := filepath.Join(cmp.Or(os.Getenv(archivesVariable), b.TempDir()), filepath.Base(b.Name()))
			identityPath := filepath.Join(directory, "identity")
			config := processConfig{Directory: filepath.Join(directory, "archive"), ExportPath: filepath.Join(b.TempDir(), "etcd.db")}
			if _, err := os.Stat(identityPath); err != nil {
				testutil.NoError(b, os.RemoveAll(directory))
				identity := generateArchive(b, unsyncedStore{archive.Directory(config.Directory)}, size.revisionCount, size.keyCount)
				testutil.NoError(b, os.WriteFile(identityPath, []byte(identity.String()), 0o600))
			}
			config.Identity = string(testutil.Must(os.ReadFile(identityPath)))
			syscall.Sync()
			measure.Command(b, nil, config.newCommand(b))
			content := readSnapshot(b, config.ExportPath)
			testutil.ExpectEqual(b, "revision and number of keys",
				[]int64{size.revisionCount + 1, size.keyCount}, []int64{content.revision, int64(len(content.keys))})
		})
	}
}

// unsyncedStore omits the fsync calls, which would dominate the generation of an archive.
type unsyncedStore struct{ archive.Directory }

func (s unsyncedStore) Create(_ context.Context, name string, content io.Reader) error {
	path := filepath.Join(string(s.Directory), name)
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(file, content)
	return cmp.Or(err, file.Close())
}

// generateArchive stores the base of an empty etcd, and generated puts in the segments that 500 writes a second produce.
func generateArchive(b *testing.B, store archive.Store, revisionCount, keyCount int64) *age.X25519Identity {
	const recordsPerSegment = 250
	f := newEtcdFixture(b, etcdtest.Options{})
	log := testutil.Must(archive.OpenWriter(b.Context(), store,
		archive.WriterOptions{Source: "etcd", Recipients: []age.Recipient{f.identity.Recipient()}}))
	testutil.Must(log.WriteBase(b.Context(), func(output io.Writer) (archive.BaseInfo, error) {
		_, err := etcdutil.WriteSnapshot(b.Context(), newEtcdCluster(f.etcd), output)
		return archive.BaseInfo{Revision: 1}, err
	}))
	f.etcd.Member("m1").Kill()
	random := rand.NewChaCha8([32]byte{})
	var records []archive.Record
	for i := range revisionCount {
		kv := &mvccpb.KeyValue{
			Key: fmt.Append(nil, "/registry/pods/default/pod-", i%keyCount), Value: generateValue(random, 1024),
			CreateRevision: 2 + i%keyCount, ModRevision: 2 + i, Version: 1 + i/keyCount,
		}
		records = append(records, archive.Record{Revision: kv.ModRevision, Time: time.Now(), Data: backup.EncodeEtcdPut(kv)})
		if len(records) == recordsPerSegment {
			testutil.NoError(b, log.Append(b.Context(), records, nil))
			records = records[:0]
		}
	}
	testutil.NoError(b, log.Append(b.Context(), records, nil))
	return f.identity
}
