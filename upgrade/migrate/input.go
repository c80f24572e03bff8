package migrate

import (
	"cmp"
	"context"
	"os"

	bolt "go.etcd.io/bbolt"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/etcddb"
	"github.com/quorate-go/quorate/upgrade"
)

// viewSnapshot verifies the snapshot at path, and calls view with a transaction on its database.
func viewSnapshot(ctx context.Context, path string, view func(*etcddb.ScratchFile, *bolt.Tx) error) error {
	if initialInfo, err := os.Stat(path); err == nil && initialInfo.Mode().IsRegular() {
		file, err := etcddb.BorrowFile(path)
		if err != nil {
			return classifyFileError(path, err)
		}
		defer file.Close()
		// A database starts with the ID of its first page, 0, and an archive with its magic number.
		var firstByte [1]byte
		if _, err := file.ReadAt(firstByte[:], 0); err == nil && firstByte[0] == 0 {
			if _, err := etcdutil.VerifySnapshot(ctx, nil, path); err != nil {
				return classifyFileError(path, err)
			}
			err := file.View(func(tx *bolt.Tx) error { return view(file, tx) })
			return cmp.Or(checkUnmodified(path, initialInfo), err)
		}
	}
	scratch, err := etcddb.CreateScratchFile("")
	if err != nil {
		return classifyFileError(path, err)
	}
	defer scratch.Close()
	if _, err := etcdutil.CopySnapshot(ctx, scratch, nil, path); err != nil {
		return classifyFileError(path, err)
	}
	return scratch.View(func(tx *bolt.Tx) error { return view(scratch, tx) })
}

// checkUnmodified returns an error if the bytes that were read may differ from those that were verified.
func checkUnmodified(path string, initialInfo os.FileInfo) error {
	info, err := os.Stat(path)
	if err != nil || (os.SameFile(info, initialInfo) && info.Size() == initialInfo.Size() && info.ModTime().Equal(initialInfo.ModTime())) {
		return classifyFileError(path, err)
	}
	return upgrade.Errorf(upgrade.Transient, datastore.ReasonSourceChanged, "the snapshot was modified while it was read").
		On(path).Unapplied().WithHint("use a path to which no other program writes")
}
