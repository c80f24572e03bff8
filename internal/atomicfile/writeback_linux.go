//go:build !arm

package atomicfile

import (
	"os"
	"syscall"
)

// syncFileRangeWrite is SYNC_FILE_RANGE_WRITE, which does not wait. It leaves any I/O error for fsync to report.
const syncFileRangeWrite = 2

func startWriteback(file *os.File, offset, size int64) {
	_ = syscall.SyncFileRange(int(file.Fd()), offset, size, syncFileRangeWrite)
}
