package redact

import (
	"bytes"
	"io"
	"regexp"
)

// maxLineSize bounds the memory of a [LineWriter].
const maxLineSize = 64 << 10

var privateKeyBoundary = regexp.MustCompile(`-----(BEGIN|END) [A-Z ]*PRIVATE KEY-----`)

// LineWriter masks the credentials in a stream, one line at a time. A line over 64 KiB is truncated.
type LineWriter struct {
	// Output receives each line in one write, after Prefix. Its errors are ignored.
	Output io.Writer
	Prefix string

	line []byte
	// isInPrivateKey is true between the boundaries of a PEM private key, whose lines are dropped.
	isInPrivateKey bool
}

// Write buffers p, and writes each complete line to Output. It never fails.
func (w *LineWriter) Write(p []byte) (int, error) {
	for part := range bytes.Lines(p) {
		w.line = append(w.line, part[:min(len(part), maxLineSize-len(w.line))]...)
		if part[len(part)-1] == '\n' {
			w.Flush()
		}
	}
	return len(p), nil
}

// Flush writes the buffered line, even if it has no newline yet.
func (w *LineWriter) Flush() {
	if len(w.line) > 0 && !w.isInPrivateKey {
		_, _ = io.WriteString(w.Output, w.Prefix+String(string(bytes.TrimRight(w.line, "\r\n")))+"\n")
	}
	for _, boundary := range privateKeyBoundary.FindAllSubmatch(w.line, -1) {
		w.isInPrivateKey = string(boundary[1]) == "BEGIN"
	}
	w.line = w.line[:0]
}
