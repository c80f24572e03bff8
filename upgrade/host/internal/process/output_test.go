package process_test

import (
	"bytes"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/quorate-go/quorate/upgrade/host/internal/process"
)

func FuzzCopyUntil(f *testing.F) {
	for _, seed := range []string{"", "text\n", "\x1e", "a\x1e\x1eb\x1e", strings.Repeat("x", 32<<10-3)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, output string) {
		delimiter := process.NewDelimiter()
		output += delimiter[:5]
		for _, input := range []string{output, output + delimiter + "from a background child"} {
			for _, source := range []io.Reader{strings.NewReader(input), iotest.OneByteReader(strings.NewReader(input))} {
				var copied bytes.Buffer
				if err := process.CopyUntil(&copied, source, delimiter); err != nil || copied.String() != output {
					t.Errorf("copied %q with error %v, expected %q", copied.String(), err, output)
				}
			}
		}
	})
}

func TestTail_OmitsTruncatedLine(t *testing.T) {
	var tail process.Tail
	_, _ = io.WriteString(&tail, "--token "+strings.Repeat("s", 4096)+"\nlast line\n")
	if got := tail.String(); got != "last line\n" {
		t.Errorf("got %q, expected only the last line", got)
	}
}

func TestTail_OmitsStartOfOnlyLine(t *testing.T) {
	var tail process.Tail
	_, _ = io.WriteString(&tail, "--token "+strings.Repeat("s", 4096)+" was rejected by the server\n")
	if got := tail.String(); got != "rejected by the server" {
		t.Errorf("got %q, expected the line without its first two words", got)
	}
}
