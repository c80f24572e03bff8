package backup_test

import (
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/backup"
)

// The fixture is an archive of format 1, which every later release must export. Never edit it.
func TestExport_StoredEtcdArchive(t *testing.T) {
	path := filepath.Join(t.TempDir(), "etcd.db")
	stored := archive.Archive{Store: archive.Directory(filepath.Join("testdata", "etcd-archive-1"))}
	point := testutil.Must(backup.ExportFile(t.Context(), stored, archive.Target{}, path))
	testutil.ExpectEqual(t, "revisions of the base and the point", []int64{3, 5}, []int64{point.Base.Revision, point.Revision})
	content := readSnapshot(t, path)
	testutil.ExpectEqual(t, "keys", map[string]keyState{
		"base":  {Value: "1", CreateRevision: 2, ModRevision: 2, Version: 1, Lease: 7},
		"later": {Value: "2", CreateRevision: 4, ModRevision: 5, Version: 2, Lease: 8},
	}, content.keys)
	testutil.ExpectEqual(t, "TTLs", map[int64]int64{7: 700, 8: 800}, content.leaseTTLs)
}
