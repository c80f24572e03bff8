package etcdutil_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"syscall"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

type fullDiskWriter struct{}

func (fullDiskWriter) Write([]byte) (int, error) { return 0, syscall.ENOSPC }

func TestWriteSnapshot_RestoresFromReader(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	c, m := newCluster(t, e), e.Member("m1")
	must(m.Client().Put(t.Context(), "key", "saved"))(t)
	_, err := etcdutil.WriteSnapshot(t.Context(), c, fullDiskWriter{})
	assertError(t, err, upgrade.Failed, etcdutil.ReasonSnapshotNotSaved)

	var compressed bytes.Buffer
	compressor := gzip.NewWriter(&compressed)
	must(etcdutil.WriteSnapshot(t.Context(), c, compressor))(t)
	testutil.NoError(t, compressor.Close())
	must(m.Client().Put(t.Context(), "key", "unsaved"))(t)
	m.Kill()
	restoreFrom := func(content []byte) error {
		restore := newRestore(t, e, "stream")
		restore.OpenSnapshot = func(context.Context) (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil }
		return runSteps(t, restore)
	}
	assertError(t, restoreFrom(compressed.Bytes()[:compressed.Len()/2]), upgrade.Invalid, etcdutil.ReasonBadSnapshot)
	testutil.NoError(t, restoreFrom(compressed.Bytes()))
	assertEqual(t, "keys", []string{"key=saved"}, m.ListKeys("key"))
}
