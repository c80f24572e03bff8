package atomicfile

import (
	"io"
	"os"
)

// writebackInterval is the number of written bytes after which their writeback is started.
const writebackInterval = 8 << 20

// NewWritebackWriter returns a writer to an empty file that the caller will sync. On Linux the disk then works while
// the content is produced, so that the sync has little left to write.
func NewWritebackWriter(file *os.File) io.Writer { return &writebackWriter{file: file} }

type writebackWriter struct {
	file *os.File
	// submittedSize is the size of the prefix whose writeback has been started.
	size, submittedSize int64
}

func (w *writebackWriter) Write(p []byte) (int, error) {
	n, err := w.file.Write(p)
	w.size += int64(n)
	// The range ends at a page boundary, because a write to a page under writeback can block.
	if end := w.size / writebackInterval * writebackInterval; end > w.submittedSize {
		startWriteback(w.file, w.submittedSize, end-w.submittedSize)
		w.submittedSize = end
	}
	return n, err
}
