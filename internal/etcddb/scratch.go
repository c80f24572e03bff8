package etcddb

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"time"

	bolt "go.etcd.io/bbolt"

	"github.com/quorate-go/quorate/internal/atomicfile"
)

// ScratchFile is a local temporary file. It contains the cluster's Secrets, so [CreateScratchFile] unlinks it before it
// is written, and a killed process leaves no copy.
type ScratchFile struct {
	*os.File
	// handles are additional descriptors of the file, for bbolt, which closes the one that it is given.
	handles []*os.File
	// usedHandleCount is the number of handles that have been given to bbolt.
	usedHandleCount int
	// isBorrowed is true for a file of [BorrowFile], which is never deleted.
	isBorrowed bool
}

// scratchHandleCount is one handle to read a database and one to rewrite it.
const scratchHandleCount = 2

// CreateScratchFile creates a file in directory. The default is $TMPDIR or else /var/tmp, as /tmp is often in memory.
func CreateScratchFile(directory string) (*ScratchFile, error) {
	const diskDirectory = "/var/tmp"
	preferDisk := directory == "" && os.Getenv("TMPDIR") == ""
	if preferDisk {
		directory = diskDirectory
	}
	scratch, err := CreateNamedScratchFile(directory)
	if err != nil && preferDisk {
		scratch, err = CreateNamedScratchFile("")
	}
	if err != nil {
		return nil, err
	}
	_ = os.Remove(scratch.Name()) // Windows rejects this while the file is open; Close repeats it.
	return scratch, nil
}

// CreateNamedScratchFile creates a file with a unique name in directory, which [ScratchFile.MoveTo] can keep.
// The caller must delete the file that a killed process leaves.
func CreateNamedScratchFile(directory string) (*ScratchFile, error) {
	file, err := os.CreateTemp(directory, ".quorate-*")
	if err != nil {
		return nil, err
	}
	return (&ScratchFile{File: file}).openHandles(os.O_RDWR)
}

// BorrowFile opens an existing database read-only, for a caller that needs no copy. Close does not delete it.
func BorrowFile(path string) (*ScratchFile, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	return (&ScratchFile{File: file, isBorrowed: true}).openHandles(os.O_RDONLY)
}

// openHandles returns s, or closes it after an error.
func (s *ScratchFile) openHandles(flag int) (*ScratchFile, error) {
	for range scratchHandleCount {
		handle, err := os.OpenFile(s.Name(), flag, 0)
		if err != nil {
			_ = s.Close()
			return nil, err
		}
		s.handles = append(s.handles, handle)
	}
	return s, nil
}

// Close closes and deletes the file.
func (s *ScratchFile) Close() error {
	err := s.closeHandles()
	if !s.isBorrowed {
		_ = os.Remove(s.Name())
	}
	return err
}

// MoveTo syncs and closes a file from [CreateNamedScratchFile], and renames it durably to path.
func (s *ScratchFile) MoveTo(path string) error {
	if err := errors.Join(s.Sync(), s.closeHandles()); err != nil {
		return err
	}
	return atomicfile.Rename(s.Name(), path)
}

func (s *ScratchFile) closeHandles() error {
	for _, handle := range s.handles {
		_ = handle.Close()
	}
	return s.File.Close()
}

// UseDatabase opens the file as a bbolt database, calls use, and closes the database. It can be called twice.
// bbolt reports a corrupt page by a panic or a memory fault, which becomes an error.
func (s *ScratchFile) UseDatabase(writable bool, use func(*bolt.DB) error) (err error) {
	if s.usedHandleCount == len(s.handles) {
		return errors.New("scratch file has no unused handle")
	}
	handle := s.handles[s.usedHandleCount]
	s.usedHandleCount++
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("database is corrupt: %v", cause)
		}
	}()
	db, err := bolt.Open(s.Name(), 0, &bolt.Options{
		ReadOnly: !writable, NoSync: true, NoGrowSync: true, NoFreelistSync: true, FreelistType: bolt.FreelistMapType,
		Timeout:  time.Second, // Another process may have locked a borrowed file.
		OpenFile: func(string, int, os.FileMode) (*os.File, error) { return handle, nil },
	})
	if err != nil {
		return err
	}
	defer db.Close()
	return use(db)
}

// View runs one read-only transaction with [ScratchFile.UseDatabase].
func (s *ScratchFile) View(use func(*bolt.Tx) error) error {
	return s.UseDatabase(false, func(db *bolt.DB) error { return db.View(use) })
}

// Update runs one writable transaction with [ScratchFile.UseDatabase].
func (s *ScratchFile) Update(use func(*bolt.Tx) error) error {
	return s.UseDatabase(true, func(db *bolt.DB) error { return db.Update(use) })
}
