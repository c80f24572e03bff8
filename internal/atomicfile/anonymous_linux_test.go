package atomicfile

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestWrite_ContentIsInvisibleUntilComplete(t *testing.T) {
	directory := t.TempDir()
	watcher := testutil.Must(syscall.InotifyInit1(syscall.IN_NONBLOCK | syscall.IN_CLOEXEC))
	defer syscall.Close(watcher)
	testutil.Must(syscall.InotifyAddWatch(watcher, directory, syscall.IN_MODIFY|syscall.IN_ATTRIB|syscall.IN_MOVED_TO))

	testutil.Must(0, Write(t.Context(), filepath.Join(directory, "pod.yaml"), 0o600, func(w io.Writer) error {
		if entries := testutil.Must(os.ReadDir(directory)); len(entries) > 0 {
			t.Errorf("expected an empty directory during the write, got %v", entries)
		}
		return writeString("content")(w)
	}))

	events := make([]byte, 4096)
	events = events[:testutil.Must(syscall.Read(watcher, events))]
	if len(events) > 2*syscall.SizeofInotifyEvent || !bytes.Contains(events, []byte("pod.yaml")) {
		t.Errorf("expected one inotify event, for pod.yaml, got %q", events)
	}
}
