package backup_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/backup"
)

func expectReason(tb testing.TB, expected upgrade.Reason, err error) {
	tb.Helper()
	if !errors.Is(err, expected) {
		tb.Errorf("expected reason %s, got %v", string(expected), err)
	}
}

func TestWriter_DetectsRestoreWithSameClusterIDAndRevision(t *testing.T) {
	t.Parallel()
	f := newEtcdFixture(t, etcdtest.Options{})
	m := f.etcd.Member("m1")
	f.put("key", "saved")
	testutil.Must(f.newWriter().Save(t.Context()))
	snapshot, _ := f.exportFile(archive.Target{})
	// After each restore the histories differ only in the value of a write before the last one.
	var clusterIDs []uint64
	var revision int64
	for _, value := range []string{"first", "second"} {
		restoreWithEtcdutl(t, m, snapshot)
		f.put("key", value)
		revision = f.put("other", "same")
		clusterIDs = append(clusterIDs, testutil.Must(f.client.Get(t.Context(), "key")).Header.ClusterId)
		w := startWriter(t, f.newWriter())
		w.waitForStatus("a new lineage", func(s backup.Status) bool { return s.Lineage == len(clusterIDs)+1 })
		w.stop()
	}
	testutil.ExpectEqual(t, "cluster ID", clusterIDs[0], clusterIDs[1])
	for lineage, expected := range map[int]string{2: "first", 3: "second"} {
		keys := f.exportKeys(archive.Target{Revision: revision, Lineage: lineage})
		testutil.ExpectEqual(t, "value", expected, keys["key"].Value)
	}

	w := startWriter(t, f.newWriter())
	w.waitForRevision(f.put("key", "third"))
	restoreWithEtcdutl(t, m, snapshot)
	w.waitForStatus("a new lineage while the writer runs", func(s backup.Status) bool { return s.Lineage == 4 })
	testutil.ExpectEqual(t, "value", "saved", f.exportKeys(archive.Target{})["key"].Value)
}

func TestWriter_RecordsGapOnlyIfHistoryIsCompacted(t *testing.T) {
	t.Parallel()
	// With this limit, etcd splits a large watch response into fragments.
	f := newEtcdFixture(t, etcdtest.Options{Flags: []string{"--max-request-bytes=65536"}})
	w := startWriter(t, f.newWriter())
	lastStored := w.waitForRevision(f.put("key", "stored")).Revision
	w.stop()

	testutil.Must(f.client.Compact(t.Context(), lastStored))
	lease := testutil.Must(f.client.Grant(t.Context(), 500)).ID
	for i := range 40 {
		f.put(fmt.Sprint("/large/", i, strings.Repeat("k", 40_000)), "", clientv3.WithLease(lease))
	}
	lastStored = testutil.Must(f.client.Revoke(t.Context(), lease)).Header.Revision
	w = startWriter(t, f.newWriter())
	w.waitForRevision(lastStored)
	w.stop()
	testutil.ExpectEqual(t, "breaks", []archive.BreakKind{""}, f.listBreaks())
	testutil.ExpectEqual(t, "keys after a fragmented revision", readKeys(t, f.client, 0), f.exportKeys(archive.Target{}))
	path, _ := f.exportFile(archive.Target{Revision: lastStored - 1})
	testutil.ExpectEqual(t, "TTL of a lease that had ended", map[int64]int64{int64(lease): 60}, readSnapshot(t, path).leaseTTLs)

	lost := f.put("key", "lost")
	testutil.Must(f.client.Compact(t.Context(), f.put("key", "in the base")))
	w = startWriter(t, f.newWriter())
	w.waitForRevision(lost + 1)
	w.waitForRevision(f.put("key", "after the gap"))
	testutil.ExpectEqual(t, "breaks", []archive.BreakKind{"", archive.Gap}, f.listBreaks())
	testutil.ExpectEqual(t, "value", "after the gap", f.exportKeys(archive.Target{})["key"].Value)
	testutil.ExpectEqual(t, "value", "stored", f.exportKeys(archive.Target{Revision: lastStored})["key"].Value)
	_, err := backup.Export(t.Context(), f.archive, archive.Target{Revision: lost}, io.Discard)
	expectReason(t, archive.ReasonNoPoint, err)
}

func TestWriter_BoundsMemoryDuringStoreOutage(t *testing.T) {
	t.Parallel()
	const limit = 64 << 20
	f := newEtcdFixture(t, etcdtest.Options{})
	w := startWriter(t, f.newWriter())
	before := w.waitForRevision(f.put("key", "before")).Revision
	f.store.isDown.Store(true)
	outageStart := time.Now()
	var revision int64
	for i := range 70 {
		revision = f.put("key", fmt.Sprint(i, strings.Repeat("v", 1<<20)))
	}
	elapsed := time.Since(outageStart)
	w.waitForStatus("a full buffer and a growing lag", func(s backup.Status) bool {
		return s.BufferedBytes > limit-2<<20 && errors.Is(s.Err, errOutage) && s.Lag > elapsed && s.Age > elapsed
	})
	status := *w.status.Load()
	testutil.ExpectEqual(t, "the buffer is within its limit", true, status.BufferedBytes <= limit)
	testutil.ExpectEqual(t, "durable revision", before, status.Revision)
	f.store.isDown.Store(false)
	w.waitForStatus("recovery", func(s backup.Status) bool {
		return s.Revision == revision && s.Err == nil && s.BufferedBytes == 0
	})
	testutil.ExpectEqual(t, "breaks", []archive.BreakKind{""}, f.listBreaks())

	f.store.isDown.Store(true)
	f.put("key", "not stored")
	w.waitForStatus("a buffered change", func(s backup.Status) bool { return s.BufferedBytes > 0 })
	w.cancel()
	expectReason(t, archive.ReasonUnavailable, w.wait())
}

func TestWriter_VerifiesLargeValuesAfterSmallOnes(t *testing.T) {
	t.Parallel()
	f := newEtcdFixture(t, etcdtest.Options{})
	for i := range 16 {
		f.put(fmt.Sprint("/a/", i), "small")
	}
	for i := range 34 { // The second page would exceed the limit of a response.
		f.put(fmt.Sprint("/b/", i), strings.Repeat("v", 1<<20))
	}
	w := startWriter(t, f.newWriter())
	w.waitForRevision(f.readRevision())
	w.waitForRevision(f.put("key", "after the base"))
	testutil.ExpectEqual(t, "breaks", []archive.BreakKind{""}, f.listBreaks())
}

func TestWriter_IdleUploadsOnlyChangedAttachments(t *testing.T) {
	t.Parallel()
	f := newStableEtcdFixture(t, etcdtest.Options{TLS: true})
	var content atomic.Value
	var readCount atomic.Int64
	content.Store("old")
	writer := f.newWriter()
	writer.BaseInterval = time.Nanosecond
	writer.Attachments = map[string]func(context.Context) ([]byte, error){"pki": func(context.Context) ([]byte, error) {
		readCount.Add(1)
		if text := content.Load().(string); text != "" {
			return []byte(text), nil
		}
		return nil, errOutage
	}}
	revision := f.put("key", "value")
	w := startWriter(t, writer)
	w.waitForRevision(revision)
	waitForRefreshes := func() {
		expected := readCount.Load() + 3
		w.waitForStatus("refreshes", func(s backup.Status) bool { return readCount.Load() >= expected && s.Lag < s.Age })
	}
	createdCount := f.store.createdCount.Load()
	waitForRefreshes()
	testutil.ExpectEqual(t, "objects of an idle source", createdCount, f.store.createdCount.Load())

	content.Store("")
	w.waitForStatus("the attachment's error", func(s backup.Status) bool { return errors.Is(s.Err, errOutage) })
	content.Store("new")
	waitForRefreshes()
	testutil.ExpectEqual(t, "objects after a change", createdCount+1, f.store.createdCount.Load())
	_, point := f.exportFile(archive.Target{})
	testutil.ExpectEqual(t, "attachment", "new", string(testutil.Must(point.Attachment(t.Context(), "pki"))))

	startWriter(t, f.newWriter())
	expectReason(t, archive.ReasonOtherWriter, w.waitForExit())
}

func TestWriter_StoresPeriodicBasesAndPrunes(t *testing.T) {
	t.Parallel()
	f := newStableEtcdFixture(t, etcdtest.Options{})
	writer := f.newWriter()
	writer.BaseInterval, writer.Retention = time.Nanosecond, archive.Retention{BaseCount: 2}
	w := startWriter(t, writer)
	var revisions []int64
	for i := range 3 {
		revisions = append(revisions, f.put("key", fmt.Sprint(i)))
		w.waitForStatus("a base", func(s backup.Status) bool { return s.BaseRevision == revisions[i] })
	}
	etcdtest.WaitUntil(t, "the oldest base to be pruned", func(ctx context.Context) error {
		if _, err := f.archive.Select(ctx, archive.Target{Revision: revisions[0]}); !errors.Is(err, archive.ReasonNoPoint) {
			return fmt.Errorf("selecting its revision returned %w", err)
		}
		return nil
	})
	testutil.ExpectEqual(t, "value", "1", f.exportKeys(archive.Target{Revision: revisions[1]})["key"].Value)
	testutil.ExpectEqual(t, "breaks", []archive.BreakKind{""}, f.listBreaks())
}

func TestWriter_ReplacesOutdatedBase(t *testing.T) {
	t.Parallel()
	f := newStableEtcdFixture(t, etcdtest.Options{})
	f.etcd.EnableAuth("password")
	newSource := func(user, password string) backup.Source {
		return backup.Etcd(testutil.Must(etcdutil.New(etcdutil.Config{Endpoints: f.etcd.Endpoints(), User: user, Password: password})))
	}
	root := testutil.Must(clientv3.New(clientv3.Config{Endpoints: f.etcd.Endpoints(), Username: "root", Password: "password"}))
	defer root.Close()
	f.client = root
	writer, bases := f.newWriter(), make(chan archive.Base, 10)
	writer.Source, writer.OnBase = newSource("root", "password"), func(base archive.Base) { bases <- base }
	w := startWriter(t, writer)
	waitForBase := func() {
		w.waitForStatus("a base", func(backup.Status) bool { return len(bases) > 0 })
		<-bases
	}
	waitForBase()
	testutil.Must(root.UserAdd(t.Context(), "added-user", "password"))
	waitForBase()
	w.waitForRevision(f.put("key", "value"))
	path, _ := f.exportFile(archive.Target{})

	for user, password := range map[string]string{"root": "wrong", "added-user": "password"} {
		writer.Source = newSource(user, password)
		expectReason(t, etcdutil.ReasonDenied, startWriter(t, writer).waitForExit())
	}
	writer.Source = newSource("root", "password")
	writer.Attachments = map[string]func(context.Context) ([]byte, error){
		"pki": func(context.Context) ([]byte, error) { return nil, upgrade.BadInput("too large") },
	}
	expectReason(t, upgrade.ReasonBadInput, startWriter(t, writer).waitForExit())
	w.waitForRevision(f.put("key", "the rejected writers have not fenced this one"))
	testutil.ExpectEqual(t, "the export has the user", true, bytes.Contains(testutil.Must(os.ReadFile(path)), []byte("added-user")))
}

type failingWriter struct{}

func (failingWriter) Write([]byte) (int, error) { return 0, syscall.ENOSPC }

func TestExport_TimeAndErrors(t *testing.T) {
	t.Parallel()
	f := newStableEtcdFixture(t, etcdtest.Options{})
	w := startWriter(t, f.newWriter())
	w.waitForRevision(1)
	revision := w.waitForRevision(f.put("key", "value")).Revision
	beforeDeletion := time.Now()
	w.waitForRevision(testutil.Must(f.client.Delete(t.Context(), "key")).Header.Revision)
	w.stop()

	var output bytes.Buffer
	point := testutil.Must(backup.Export(t.Context(), f.archive, archive.Target{Time: beforeDeletion}, &output))
	testutil.ExpectEqual(t, "revision", revision, point.Revision)
	path := filepath.Join(t.TempDir(), "etcd.db")
	testutil.NoError(t, os.WriteFile(path, output.Bytes(), 0o600))
	testutil.Must(etcdutil.VerifySnapshot(t.Context(), nil, path))
	testutil.ExpectEqual(t, "value", "value", readSnapshot(t, path).keys["key"].Value)

	_, err := backup.ExportFile(t.Context(), f.archive, archive.Target{}, path)
	testutil.ExpectEqual(t, "an existing file is rejected", true, errors.Is(err, fs.ErrExist))
	_, err = backup.Export(t.Context(), f.archive, archive.Target{}, failingWriter{})
	expectReason(t, backup.ReasonExportFailed, err)

	testutil.NoError(t, os.Truncate(filepath.Join(string(f.store.Directory), point.Base.Object), point.Base.Size/2))
	directory := t.TempDir()
	_, err = backup.ExportFile(t.Context(), f.archive, archive.Target{}, filepath.Join(directory, "etcd.db"))
	expectReason(t, archive.ReasonCorrupt, err)
	testutil.ExpectEqual(t, "files after a failed export", 0, len(testutil.Must(os.ReadDir(directory))))
}

func TestWriter_RejectsInvalidInput(t *testing.T) {
	for field, change := range map[string]func(*backup.Writer){
		"Writer.Source":          func(w *backup.Writer) { w.Source = nil },
		"Writer.Store":           func(w *backup.Writer) { w.Store = nil },
		"Recipients":             func(w *backup.Writer) { w.Plaintext = false },
		"Writer.FlushInterval":   func(w *backup.Writer) { w.FlushInterval = -1 },
		"Writer.BaseInterval":    func(w *backup.Writer) { w.BaseInterval = -1 },
		"Writer.RefreshInterval": func(w *backup.Writer) { w.RefreshInterval = -1 },
		"Retention.MaxAge":       func(w *backup.Writer) { w.Retention.MaxAge = -1 },
		`Writer.Attachments["a"]`: func(w *backup.Writer) {
			w.Attachments = map[string]func(context.Context) ([]byte, error){"a": nil}
		},
		"Cluster is nil": func(*backup.Writer) {},
	} {
		directory := t.TempDir()
		w := backup.Writer{Source: backup.Etcd(nil), Store: archive.Directory(directory), Plaintext: true}
		change(&w)
		if err := w.Run(t.Context()); !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), field) {
			t.Errorf("expected a validation error about %s, got %v", field, err)
		}
		testutil.ExpectEqual(t, "files", 0, len(testutil.Must(os.ReadDir(directory))))
	}
}
