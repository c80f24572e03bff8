//go:build unix

package etcdutil

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

func readLocalOwner(name string) (fileOwner, error) {
	var info syscall.Stat_t
	if err := syscall.Stat(name, &info); err != nil {
		return fileOwner{}, &fs.PathError{Op: "stat", Path: name, Err: err}
	}
	return fileOwner{int(info.Uid), int(info.Gid)}, nil
}

// changeLocalOwner recursively changes the owner of directory. It does not follow symbolic links.
func changeLocalOwner(directory string, owner fileOwner) error {
	root, err := os.OpenRoot(filepath.Dir(filepath.Clean(directory)))
	if err != nil {
		return err
	}
	defer root.Close()
	return fs.WalkDir(root.FS(), filepath.Base(directory), func(name string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		return root.Lchown(name, owner.user, owner.group)
	})
}
