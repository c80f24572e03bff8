//go:build unix

package etcdutil_test

import (
	"archive/zip"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// remoteHost is this machine as a Host that is not host.Local, and whose files cannot seek.
type remoteHost struct{ host.Host }

func (r remoteHost) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	file, err := r.Host.Open(ctx, path)
	return struct{ io.ReadCloser }{file}, err
}

func compressGzip(t *testing.T, content []byte) []byte {
	var output bytes.Buffer
	writer := gzip.NewWriter(&output)
	must(writer.Write(content))(t)
	testutil.NoError(t, writer.Close())
	return output.Bytes()
}

func compressZip(t *testing.T, content []byte, names ...string) []byte {
	var output bytes.Buffer
	writer := zip.NewWriter(&output)
	for _, name := range names {
		must(must(writer.Create(name))(t).Write(content))(t)
	}
	testutil.NoError(t, writer.Close())
	return output.Bytes()
}

func writeTemporaryFile(t *testing.T, content []byte) string {
	name := filepath.Join(t.TempDir(), "snapshot")
	testutil.NoError(t, os.WriteFile(name, content, 0o600))
	return name
}

func TestRestore_CompressedSnapshot(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	content := must(os.ReadFile(saveValue(t, e, "saved")))(t)
	gzipped, zipped := compressGzip(t, content), compressZip(t, content, "on-demand-server-1799415182")
	for _, input := range []struct {
		content []byte
		host    host.Host
	}{{gzipped, nil}, {zipped, nil}, {zipped, remoteHost{host.Local()}}} {
		putValue(t, e, "unsaved")
		e.Member("m1").Kill()
		restore := newRestore(t, e, writeTemporaryFile(t, input.content))
		restore.SnapshotHost = input.host
		mustRunSteps(t, restore)
		assertValue(t, e, "saved")
	}
	for expected, content := range map[string][]byte{
		"unexpected EOF":         gzipped[:len(gzipped)/2],
		"invalid checksum":       slices.Concat(gzipped[:len(gzipped)-8], make([]byte, 8)),
		"not a valid zip":        zipped[:len(zipped)/2],
		"expected 1 file, got 2": compressZip(t, content, "a", "b"),
		"not an etcd snapshot":   compressGzip(t, make([]byte, 1<<20)),
	} {
		_, err := etcdutil.VerifySnapshot(t.Context(), nil, writeTemporaryFile(t, content))
		assertError(t, err, upgrade.Invalid, etcdutil.ReasonBadSnapshot)
		assertContains(t, err.Error(), expected)
	}
}

// etcd computes a valid digest of a database whose pages are corrupt.
func TestRestore_CorruptDatabase(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	m, content := e.Member("m1"), must(os.ReadFile(saveValue(t, e, strings.Repeat("z", 20_000))))(t)
	m.Stop()
	database := content[:len(content)-sha256.Size]
	clear(database[2*os.Getpagesize():]) // All but the meta pages.
	digest := sha256.Sum256(database)
	err := runSteps(t, newRestore(t, e, writeTemporaryFile(t, slices.Concat(database, digest[:]))))
	assertContains(t, err.Error(), "database is corrupt")
	assertEqual(t, "reason", etcdutil.ReasonBadSnapshot, upgrade.AsError(err).Reason)
	assertEqual(t, "files", []string{"member"}, listFileNames(t, m.DataDir))
}

// stallingHost returns no data from the first file that is opened, until that file is closed.
type stallingHost struct {
	host.Host
	stalled *bool
}

func (s stallingHost) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	if *s.stalled {
		return s.Host.Open(ctx, path)
	}
	*s.stalled = true
	reader, _ := io.Pipe()
	return reader, nil
}

func TestRestore_VerificationExceedsObservation(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	restore := newRestore(t, e, saveValue(t, e, "saved"))
	restore.SnapshotHost = stallingHost{host.Local(), new(false)}
	e.Member("m1").Kill()
	p := newPipeline(restore)
	assertEqual(t, "reason of the first tick", upgrade.ReasonProgressing, p.Tick(t.Context()).Reason)
	testutil.NoError(t, p.Run(t.Context()))
	assertValue(t, e, "saved")
}

// Only root can change a file's user. Any other user tests a second group, if it has one.
func TestRestore_KeepsOwner(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	m, snapshot := e.Member("m1"), saveValue(t, e, "saved")
	expected := [2]int{4321, 8765}
	if os.Getuid() != 0 {
		expected = [2]int{os.Getuid(), slices.Max(append(must(os.Getgroups())(t), os.Getgid()))}
	}
	m.Kill()
	for _, machine := range []host.Host{host.Local(), remoteHost{host.Local()}} {
		for _, reference := range []string{"member", ".", ".."} { // The nearest directory that exists.
			restore := newRestore(t, e, snapshot)
			dataDir := filepath.Join(t.TempDir(), "data")
			testutil.NoError(t, os.MkdirAll(filepath.Join(dataDir, reference), 0o700))
			testutil.NoError(t, os.Chown(filepath.Join(dataDir, reference), expected[0], expected[1]))
			restore.Start, restore.Members[0].Host, restore.Members[0].DataDir = nil, machine, dataDir
			tickUntil(t, newPipeline(restore), etcdutil.ReasonUnreachable)
			testutil.NoError(t, filepath.Walk(filepath.Join(dataDir, "member"),
				func(name string, info fs.FileInfo, err error) error {
					testutil.NoError(t, err)
					owner := info.Sys().(*syscall.Stat_t)
					assertEqual(t, "owner of "+name, expected, [2]int{int(owner.Uid), int(owner.Gid)})
					return nil
				}))
		}
	}
}

func TestRestore_WALMatchesEtcdutl(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	snapshot := saveValue(t, e, "saved")
	e.Member("m1").Kill()
	m := []*etcdtest.Member{e.Member("m1"), e.NewMember(), e.NewMember()}
	restore := newRestore(t, e, snapshot)
	p := newPipeline(restore)
	staging := tickUntilStaged(t, p, m[1])
	const wal = "member/wal/0000000000000000-0000000000000000.wal"
	actual := must(os.ReadFile(filepath.Join(staging, "data", wal)))(t)
	for _, version := range []string{testbin.Etcd35, testbin.Etcd36} { // 3.7 omits the fields that are zero.
		outputDirectory := t.TempDir()
		must(exec.CommandContext(t.Context(), testbin.Etcdutl(version).Path(t), "snapshot", "restore", snapshot,
			"--data-dir="+outputDirectory, "--name=m2", "--initial-advertise-peer-urls="+m[1].PeerURL,
			"--initial-cluster=m1="+m[0].PeerURL+",m2="+m[1].PeerURL+",m3="+m[2].PeerURL,
			"--initial-cluster-token=quorate-"+strings.TrimPrefix(filepath.Base(staging), "restore-")).Output())(t)
		expected := must(os.ReadFile(filepath.Join(outputDirectory, wal)))(t) // It is preallocated with zeros.
		assertEqual(t, "WAL of etcdutl "+version, expected[:len(actual)+8], slices.Concat(actual, make([]byte, 8)))
	}
}
