package syncutil

import (
	"cmp"
	"io"
)

// minConcurrentWriteSize is the size below which a goroutine costs more time than it saves.
const minConcurrentWriteSize = 128 << 10

// ConcurrentWriter passes each write to two writers, such as a file and a hash, and waits for both. Unlike
// [io.MultiWriter], it calls them concurrently, and calls both even if one fails.
type ConcurrentWriter struct {
	// Foreground is called in the caller's goroutine. The error of Background takes precedence.
	Foreground, Background io.Writer
}

func (w ConcurrentWriter) Write(p []byte) (int, error) {
	backgroundErr := make(chan error, 1)
	writeBackground := func() {
		_, err := w.Background.Write(p)
		backgroundErr <- err
	}
	if len(p) < minConcurrentWriteSize {
		writeBackground()
	} else {
		go writeBackground()
	}
	size, err := w.Foreground.Write(p)
	return size, cmp.Or(<-backgroundErr, err)
}
