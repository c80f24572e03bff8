package process

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"sync"
)

// tailSize is the number of bytes that a [Tail] keeps.
const tailSize = 2048

// NewDelimiter returns a string that marks the end of a program's output. It is short enough for an
// atomic write to a pipe, and its first byte occurs nowhere else in it.
func NewDelimiter() string { return "\x1e" + rand.Text() }

// CopyUntil copies source to destination up to a result of [NewDelimiter], or to EOF. It delays only bytes
// that may begin the delimiter. Write errors are ignored, so that the program never blocks on its pipe.
func CopyUntil(destination io.Writer, source io.Reader, delimiter string) error {
	buffer, end := make([]byte, 0, 32<<10), []byte(delimiter)
	for {
		count, err := source.Read(buffer[len(buffer):cap(buffer)])
		output, _, found := bytes.Cut(buffer[:len(buffer)+count], end)
		var pending []byte
		if index := bytes.LastIndexByte(output, end[0]); !found && err == nil && index >= 0 && bytes.HasPrefix(end, output[index:]) {
			output, pending = output[:index], output[index:]
		}
		if len(output) > 0 {
			_, _ = destination.Write(output)
		}
		if found || errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		buffer = append(buffer[:0], pending...)
	}
}

// Tail is a writer that keeps the last 2 KiB. It is safe for concurrent use.
type Tail struct {
	mu        sync.Mutex
	data      []byte
	truncated bool
}

func (t *Tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.data = append(t.data, p...)
	if excess := len(t.data) - tailSize; excess > 0 {
		t.data, t.truncated = t.data[excess:], true
	}
	return len(p), nil
}

// String returns the buffered output without a truncated first line. That line may contain a secret whose key, such as
// "token=", was cut off, so that redaction would miss it. If it is the only line, its first two words are omitted instead.
func (t *Tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.truncated {
		return string(t.data)
	}
	if _, rest, _ := bytes.Cut(t.data, []byte("\n")); len(rest) > 0 {
		return string(rest)
	}
	words := bytes.Fields(t.data)
	return string(bytes.Join(words[min(2, len(words)):], []byte(" ")))
}

// SyncWriter serialises the writes of a program's two output streams.
type SyncWriter struct {
	mu          sync.Mutex
	destination io.Writer
}

// SetDestination redirects later writes. They are discarded while destination is nil.
func (w *SyncWriter) SetDestination(destination io.Writer) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.destination = destination
}

func (w *SyncWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.destination == nil {
		return len(p), nil
	}
	return w.destination.Write(p)
}
