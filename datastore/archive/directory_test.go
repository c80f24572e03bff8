package archive_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/archivetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestDirectory_ImplementsStore(t *testing.T) {
	t.Parallel()
	archivetest.RunStoreTests(t, archive.Directory(filepath.Join(t.TempDir(), "new", "archive")), 0, 100_000)
}

func TestDirectory_IsPrivateAndIgnoresOtherFiles(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "archive")
	store := archive.Directory(path)
	writeSample(t, store, newOptions())
	testutil.NoError(t, filepath.Walk(path, func(name string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().Perm()&0o077 != 0 && runtime.GOOS != "windows" {
			t.Errorf("%s has mode %v", name, info.Mode())
		}
		return err
	}))
	others := []string{"notes", "log/.DS_Store", "log/000000/000/000000000099.bak", "index/notes", "bases/1.old"}
	abandonedUpload := "bases/.000000000003.ID.123.tmp"
	for _, name := range append(others, abandonedUpload) {
		testutil.NoError(t, os.WriteFile(filepath.Join(path, name), nil, 0o600))
	}
	testutil.Must(openArchive(store).Prune(t.Context(), archive.Retention{BaseCount: 1}))
	expectIntact(t, openArchive(store))
	expectState(t, openArchive(store), archive.Target{}, formatState(20))
	for _, name := range others {
		archivetest.ReadObject(t, store, name)
	}
	_, err := store.Open(t.Context(), abandonedUpload)
	archivetest.ExpectError(t, "the abandoned upload", fs.ErrNotExist, err)
}

func TestDirectory_ReadingCreatesNothing(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "absent")
	_, err := openArchive(archive.Directory(path)).Verify(t.Context())
	archivetest.ExpectError(t, "Verify", archive.ReasonNoPoint, err)
	_, err = os.Stat(path)
	archivetest.ExpectError(t, "Stat", fs.ErrNotExist, err)
	_, err = openArchive(archive.Directory("")).List(t.Context())
	archivetest.ExpectError(t, "List with an empty path", upgrade.ReasonBadInput, err)
}

func TestDirectory_RegularFileIsPermanentError(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "file")
	testutil.NoError(t, os.WriteFile(path, nil, 0o600))
	_, err := archive.OpenWriter(t.Context(), archive.Directory(path), newOptions())
	testutil.ExpectEqual(t, "class", upgrade.Failed, upgrade.ClassOf(err))
}
