package datastore_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

var schemaByKind sync.Map

// loadKineSchema returns the schema that kine creates, cached by kind.
func loadKineSchema(t *testing.T, kind sqlservers.Kind) []string {
	schema, ok := schemaByKind.Load(kind)
	if !ok {
		schema = newDatabase(t, kind).initialize().querySchema()
		schemaByKind.Store(kind, schema)
	}
	return schema.([]string)
}

type backupSummary struct{ Rows, Revision int64 }

// readSummary verifies the backup's checksum independently of package datastore. It returns nil if the file does not
// exist.
func (env *soakEnvironment) readSummary() (s *backupSummary) {
	data, err := os.ReadFile(env.backupPath)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	checksumStart := max(len(data)-sha256.Size, 0)
	if sum := sha256.Sum256(data[:checksumStart]); err != nil || !bytes.Equal(sum[:], data[checksumStart:]) {
		env.t.Fatalf("the backup is incomplete: %d bytes, %v", len(data), err)
	}
	end := checksumStart - 4
	testutil.Must(0, json.Unmarshal(data[end-int(binary.BigEndian.Uint32(data[end:])):end], &s))
	return s
}

// checkBackup asserts that the backup is complete or absent, and reports whether it exists.
func (env *soakEnvironment) checkBackup() bool {
	for _, entry := range testutil.Must(os.ReadDir(string(env.backupDisk))) {
		if name := entry.Name(); name != fillerFileName && name != "cluster.kine" {
			env.t.Errorf("%s remains in the backup directory", name)
		}
	}
	return env.readSummary() != nil
}

// checkTarget asserts that the target contains either the complete backup or none of it, and reports whether it was
// restored.
func (env *soakEnvironment) checkTarget() (restored bool) {
	t := env.t
	if env.existingTargetRows != nil {
		if !env.target.hasTable() || !slices.Equal(env.existingTargetRows, env.target.selectAllRows()) {
			t.Fatal("the target's existing rows were modified")
		}
		return false
	}
	if !env.target.hasTable() {
		return false
	}
	actual := env.target.selectAllRows()
	if len(actual) == 2 { // Kine writes these when it starts.
		return false
	}
	backup := env.readSummary()
	if backup == nil {
		t.Fatalf("the restore was not atomic: %d rows, and no backup", len(actual))
	}
	// No key of the source is updated or deleted, so only kine's compaction record and its fill rows are dropped.
	actual = env.target.selectLiveRows()
	fillRowCount := env.source.queryInt(`SELECT COUNT(*) FROM kine WHERE deleted = 1`)
	if missing := backup.Rows - 1 - int64(len(actual)); missing < 0 || missing > fillRowCount {
		t.Fatalf("the restore was not atomic: %d rows, from a backup of %+v", len(actual), backup)
	}
	revision := env.target.queryInt(`SELECT MAX(id) FROM kine`)
	compactRevision := env.target.queryInt(`SELECT COALESCE(MAX(prev_revision), 0) FROM kine WHERE name = 'compact_rev_key'`)
	if seenRevision := env.source.queryInt(`SELECT MAX(id) FROM kine`); revision <= seenRevision || compactRevision != revision {
		t.Fatalf("the revision was not bumped: %d, compacted to %d, after %d", revision, compactRevision, seenRevision)
	}
	if diff := cmp.Diff(loadKineSchema(t, env.target.kind), env.target.querySchema()); diff != "" {
		t.Fatalf("the restore was not atomic; its schema (-kine +restore):\n%s", diff)
	}
	// A live backup may lack a row below its revision that was committed later.
	source := env.source.selectLiveRows()
	for _, row := range actual {
		if !slices.Contains(source, row) {
			t.Fatalf("the source has no row %s", row)
		}
	}
	acked := env.listAckedWrites()
	if !env.usesMove {
		acked = acked[:env.requiredWriteCount]
	} else if len(actual) != len(source) {
		t.Errorf("%d rows of %d were moved", len(actual), len(source))
	}
	targetRows := env.target.queryFormattedRows(`SELECT id, name FROM kine`)
	for _, write := range acked {
		if !slices.Contains(targetRows, formatValues(fmt.Sprint(write.revision), write.key)) {
			t.Fatalf("an acknowledged write is lost: %+v", write)
		}
	}
	return true
}

// waitForDisconnection fails if the steps have left a connection open.
func (env *soakEnvironment) waitForDisconnection() {
	for _, s := range env.selectDatabases(false) {
		lab.WaitUntil(env.t, "the steps' connections to close", func(context.Context) error {
			if n := s.proxy.openConnectionCount.Load(); n > 0 {
				return fmt.Errorf("%d connections are open", n)
			}
			return nil
		})
	}
}
