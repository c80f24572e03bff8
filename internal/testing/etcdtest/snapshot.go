package etcdtest

import (
	"encoding/json"
	"os/exec"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// ReadSnapshotRevision returns the revision that etcdutl reports for the snapshot at path.
func ReadSnapshotRevision(tb testing.TB, path string) int64 {
	tb.Helper()
	etcdutl := testbin.Etcdutl(testbin.Etcd36).Path(tb)
	output, err := exec.CommandContext(tb.Context(), etcdutl, "snapshot", "status", "--write-out=json", path).Output()
	testutil.NoError(tb, err)
	var status struct{ Revision int64 }
	testutil.NoError(tb, json.Unmarshal(output, &status))
	return status.Revision
}
