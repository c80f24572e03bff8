package hosttest

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
	"testing/iotest"
	"time"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

func testWriteAndRead(f fixture) {
	for _, text := range []string{"first\r\n\x00", "2", ""} {
		f.writeFile(shellUnsafeName, text)
		f.assertEqual(text, f.readFile(shellUnsafeName))
	}
	f.assertEqual(fs.FileMode(0o600), f.statMode(shellUnsafeName))
	f.requireNoError(f.h.WriteFile(f.Context(), f.path(shellUnsafeName), strings.NewReader("12345"), host.WriteOptions{Mode: 0o755}))
	f.assertEqual(fs.FileMode(0o755), f.statMode(shellUnsafeName))
	f.assertEqual([]string{shellUnsafeName}, f.listNames())
	_, err := host.ReadFile(f.Context(), f.h, f.path(shellUnsafeName), 4)
	f.assertErrorIs("ReadFile past its limit", err, host.ReasonFileTooLarge)
	free, err := f.h.FreeSpace(f.Context(), f.dir)
	if err != nil || free < 1<<20 {
		f.Errorf("FreeSpace = %d, %v", free, err)
	}
}

func testLargeFile(f fixture) {
	for _, size := range []int{32 << 10, 2 << 20, 5<<20 + 1} {
		data := make([]byte, size)
		_, _ = rand.Read(data)
		f.requireNoError(f.h.WriteFile(f.Context(), f.path("large"), iotest.HalfReader(bytes.NewReader(data)), host.WriteOptions{}))
		f.assertEqual(sha256.Sum256(data), sha256.Sum256([]byte(f.readFile("large"))))
	}
}

func testMissingFile(f fixture) {
	ctx, missing := f.Context(), f.path("missing")
	_, err := f.h.Open(ctx, missing)
	f.assertErrorIs("Open", err, fs.ErrNotExist)
	_, err = f.h.Stat(ctx, missing)
	f.assertErrorIs("Stat", err, fs.ErrNotExist)
	_, err = f.h.ReadDir(ctx, missing)
	f.assertErrorIs("ReadDir", err, fs.ErrNotExist)
	_, err = f.h.FreeSpace(ctx, missing)
	f.assertErrorIs("FreeSpace", err, fs.ErrNotExist)
	_, err = f.h.Run(ctx, host.Command{Path: missing})
	f.assertErrorIs("Run", err, fs.ErrNotExist)
	_, err = f.h.Dial(ctx, "unix", missing)
	f.assertErrorIs("Dial", err, fs.ErrNotExist)
	f.assertErrorIs("Rename", f.h.Rename(ctx, missing, f.path("other")), fs.ErrNotExist)
	f.assertErrorIs("Rename onto a directory", f.h.Rename(ctx, missing, f.dir), fs.ErrNotExist)
	f.assertErrorIs("WriteFile", f.h.WriteFile(ctx, missing+"/file", strings.NewReader("x"), host.WriteOptions{}), fs.ErrNotExist)
	f.requireNoError(f.h.RemoveAll(ctx, missing))
}

// newReaderWithCallback returns a reader that yields 100 KiB, and then the error of callback.
func newReaderWithCallback(callback func() error) io.Reader {
	return io.MultiReader(bytes.NewReader(make([]byte, 100<<10)), readFunc(callback))
}

type readFunc func() error

func (r readFunc) Read([]byte) (int, error) { return 0, r() }

func testContentError(f fixture) {
	f.writeFile("file", "old")
	for _, contentErr := range []error{errors.New("read failed"), io.ErrUnexpectedEOF} {
		err := f.h.WriteFile(f.Context(), f.path("file"), newReaderWithCallback(func() error {
			// An anonymous temporary file (O_TMPFILE) has no directory entry.
			names := f.listNames()
			if len(names) != 1 && (len(names) != 2 || names[0][0] != '.' || f.statMode(names[0]) != 0o600) {
				f.Errorf("while writing, the directory holds %q; expected only the old file and at most one private dot file", names)
			}
			return contentErr
		}), host.WriteOptions{Mode: 0o644})
		f.assertErrorIs("WriteFile", err, contentErr)
		f.assertEqual("old", f.readFile("file"))
		f.assertEqual([]string{"file"}, f.listNames())
	}
}

func testCancelledWrite(f fixture) {
	f.writeFile("file", "old")
	ctx, cancel := context.WithCancel(f.Context())
	defer cancel()
	f.assertErrorIs("WriteFile", f.h.WriteFile(ctx, f.path("file"),
		newReaderWithCallback(func() error { cancel(); return io.EOF }), host.WriteOptions{}), context.Canceled)
	f.assertEqual("old", f.readFile("file"))
}

func testConditionalWrite(f fixture) {
	ifOld := host.WriteOptions{IfSHA256: fmt.Sprintf("%x", sha256.Sum256([]byte("old")))}
	f.assertErrorIs("write over a missing file",
		f.h.WriteFile(f.Context(), f.path(shellUnsafeName), strings.NewReader("new"), ifOld), host.ReasonFileChanged)
	f.writeFile(shellUnsafeName, "old")
	err := f.h.WriteFile(f.Context(), f.path(shellUnsafeName), newReaderWithCallback(func() error {
		if err := f.h.WriteFile(f.Context(), f.path(shellUnsafeName), strings.NewReader("concurrent"), host.WriteOptions{}); err != nil {
			return err
		}
		return io.EOF
	}), ifOld)
	f.assertErrorIs("write over a concurrent edit", err, host.ReasonFileChanged)
	f.assertEqual("concurrent", f.readFile(shellUnsafeName))
	f.assertEqual([]string{shellUnsafeName}, f.listNames())
	f.writeFile(shellUnsafeName, "old")
	f.requireNoError(f.h.WriteFile(f.Context(), f.path(shellUnsafeName), strings.NewReader("new"), ifOld))
	f.assertEqual("new", f.readFile(shellUnsafeName))
}

func testSymlinksAndReadDir(f fixture) {
	f.writeFile("b", "123")
	f.writeFile(".hidden", "")
	f.runShell(`ln -s "$PWD/b" a && ln -s nowhere broken && touch -d @1700000000 b .hidden`)
	modTime := time.Unix(1700000000, 0)
	link := host.File{Name: "a", Size: 3, Mode: 0o600, Link: true, ModTime: modTime}
	files, err := f.h.ReadDir(f.Context(), f.dir)
	f.requireNoError(err)
	f.assertEqual([]host.File{{Name: ".hidden", Mode: 0o600, ModTime: modTime}, link,
		{Name: "b", Size: 3, Mode: 0o600, ModTime: modTime}}, files)
	file, err := f.h.Stat(f.Context(), f.path("a"))
	f.requireNoError(err)
	f.assertEqual(link, file)
	f.assertEqual("123", f.readFile("a"))
	_, err = f.h.Stat(f.Context(), f.path("broken"))
	f.assertErrorIs("Stat of a dangling link", err, fs.ErrNotExist)
	if _, err := f.h.ReadDir(f.Context(), f.path("b")); err == nil || errors.Is(err, fs.ErrNotExist) {
		f.Errorf("ReadDir of a file = %v, expected an error other than a missing file", err)
	}
}

func testOpenIrregularFile(f fixture) {
	f.runShell("mkfifo fifo")
	for _, path := range []string{f.path("fifo"), f.dir} {
		_, err := f.h.Open(f.Context(), path)
		f.assertErrorIs("Open "+path, err, upgrade.ReasonBadInput)
	}
}

func testDirectories(f fixture) {
	ctx := f.Context()
	f.requireNoError(f.h.MkdirAll(ctx, f.path("a/b/")))
	f.requireNoError(f.h.MkdirAll(ctx, f.path("a/b")))
	f.assertEqual([]fs.FileMode{fs.ModeDir | 0o700, fs.ModeDir | 0o700}, []fs.FileMode{f.statMode("a"), f.statMode("a/b")})
	f.writeFile("a/b/file", "kept")
	f.writeFile("other", "replaced")
	f.requireNoError(f.h.MkdirAll(ctx, f.path("empty")))
	for operation, err := range map[string]error{
		"MkdirAll over a file":       f.h.MkdirAll(ctx, f.path("other")),
		"WriteFile over a directory": f.h.WriteFile(ctx, f.path("empty"), strings.NewReader("x"), host.WriteOptions{}),
		"Rename over a directory":    f.h.Rename(ctx, f.path("a"), f.path("empty")),
	} {
		if err == nil {
			f.Errorf("%s succeeded", operation)
		}
	}
	f.requireNoError(f.h.Rename(ctx, f.path("a"), f.path(shellUnsafeName)))
	f.runShell(`ln -s ./-a* link`)
	f.requireNoError(f.h.RemoveAll(ctx, f.path("link/")))
	f.requireNoError(f.h.Rename(ctx, f.path(shellUnsafeName+"/b/file"), f.path("other")))
	f.assertEqual("kept", f.readFile("other"))
	f.requireNoError(f.h.RemoveAll(ctx, f.path(shellUnsafeName)))
	f.assertEqual([]string{"empty", "other"}, f.listNames())
}

func testCancelledContext(f fixture) {
	f.writeFile("file", "old")
	ctx, cancel := context.WithCancel(f.Context())
	cancel()
	_, err := f.h.Open(ctx, f.path("file"))
	f.assertErrorIs("Open", err, context.Canceled)
	_, err = f.h.ReadDir(ctx, f.dir)
	f.assertErrorIs("ReadDir", err, context.Canceled)
	_, err = f.h.Run(ctx, f.newShellCommand("touch ran"))
	f.assertErrorIs("Run", err, context.Canceled)
	f.assertErrorIs("MkdirAll", f.h.MkdirAll(ctx, f.path("dir")), context.Canceled)
	f.assertErrorIs("Rename", f.h.Rename(ctx, f.path("file"), f.path("moved")), context.Canceled)
	f.assertErrorIs("RemoveAll", f.h.RemoveAll(ctx, f.path("file")), context.Canceled)
	f.assertEqual([]string{"file"}, f.listNames())
}
