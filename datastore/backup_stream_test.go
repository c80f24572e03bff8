package datastore_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"testing"
	"testing/iotest"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestWriteBackupTo_RestoreBackupFrom(t *testing.T) {
	spoolDirectory := t.TempDir()
	t.Setenv("TMPDIR", spoolDirectory)
	source, target := newPopulatedStore(t), newSQLiteStore(t)
	source.insertRows(3000) // The backup exceeds the buffer that holds back the trailer.
	source.exec("UPDATE kine SET old_value = NULL")
	var backup, merged bytes.Buffer
	written := testutil.Must(datastore.WriteBackupTo(t.Context(), source.Store, &backup, datastore.BackupOptions{}))
	testutil.Must(datastore.MergeChanges(t.Context(), &merged, iotest.HalfReader(bytes.NewReader(backup.Bytes())), iterateChanges(nil), 0))

	truncated := backup.Bytes()[:backup.Len()-1]
	_, err := datastore.RestoreBackupFrom(t.Context(), target.Store, bytes.NewReader(truncated))
	assertReason(t, err, datastore.ReasonBackupDamaged)
	_, err = datastore.RestoreBackupFrom(t.Context(), target.Store, io.MultiReader(&backup, iotest.ErrReader(io.ErrUnexpectedEOF)))
	assertReason(t, err, datastore.ReasonBackupFile)
	_, err = datastore.RestoreBackupFrom(t.Context(), target.Store, nil)
	assertReason(t, err, upgrade.ReasonBadInput)
	if _, err := os.Stat(target.path); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("a rejected restore created the target: %v", err)
	}

	if restored := testutil.Must(datastore.RestoreBackupFrom(t.Context(), target.Store, &merged)); restored != written {
		t.Errorf("restored %+v, expected %+v", restored, written)
	}
	target.assertRestoredFrom(source)
	if entries := testutil.Must(os.ReadDir(spoolDirectory)); len(entries) > 0 {
		t.Errorf("temporary files remain: %v", entries)
	}
}

func TestWriteBackupTo_OutputFails(t *testing.T) {
	reader, writer := io.Pipe()
	_ = reader.CloseWithError(io.ErrUnexpectedEOF) // From a database driver, this error would mean an unreachable server.
	_, err := datastore.WriteBackupTo(t.Context(), newPopulatedStore(t).Store, writer, datastore.BackupOptions{})
	assertReason(t, err, datastore.ReasonBackupFile)
}
