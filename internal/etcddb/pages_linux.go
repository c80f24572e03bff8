package etcddb

import (
	"syscall"

	bolt "go.etcd.io/bbolt"
)

// ReleasePages removes the pages that tx has read from the resident set. They remain readable. tx must come from
// [ScratchFile.View], whose read-only mapping covers the entire file.
func (s *ScratchFile) ReleasePages(tx *bolt.Tx) {
	if info, err := s.Stat(); err == nil && tx.DB().IsReadOnly() {
		_, _, _ = syscall.Syscall(syscall.SYS_MADVISE, tx.DB().Info().Data, uintptr(min(info.Size(), tx.Size())), syscall.MADV_DONTNEED)
	}
}
