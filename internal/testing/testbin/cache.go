package testbin

import (
	"errors"
	"os"
	"path/filepath"
)

// Cached returns the path of name in the cache. If it is not there, create is
// called, by one process at a time, to make the file or directory at staged.
func Cached(name string, create func(staged string) error) (string, error) {
	path, unlock, err := lockCacheEntry(name)
	if err != nil {
		return "", err
	}
	defer unlock()
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	staged := path + ".staged"
	if err := os.RemoveAll(staged); err != nil {
		return "", err
	}
	if err := create(staged); err != nil {
		return "", errors.Join(err, os.RemoveAll(staged))
	}
	return path, os.Rename(staged, path)
}

// lockCacheEntry locks name in the cache and returns its path.
func lockCacheEntry(name string) (path string, unlock func(), err error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", nil, err
	}
	path = filepath.Join(cache, "quorate", name)
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return "", nil, err
	}
	f, err := os.Create(path + ".lock")
	if err != nil {
		return "", nil, err
	}
	if err := lockFile(f); err != nil {
		return "", nil, errors.Join(err, f.Close())
	}
	return path, func() { _ = f.Close() }, nil
}
