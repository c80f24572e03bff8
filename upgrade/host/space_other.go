//go:build !linux && !darwin

package host

import (
	"errors"
	"io/fs"
)

func statFreeSpace(path string) (uint64, error) {
	return 0, &fs.PathError{Op: "statfs", Path: path, Err: errors.ErrUnsupported}
}
