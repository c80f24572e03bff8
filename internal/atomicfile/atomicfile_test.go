package atomicfile

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func writeString(content string) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := io.WriteString(w, content)
		return err
	}
}

func TestRemoveTemporaryFiles_MatchesOnlyItsPath(t *testing.T) {
	directory := t.TempDir()
	path := filepath.Join(directory, "a+b")
	unrelatedNames := []string{"a+b", ".a+b.notes.tmp", ".a+b.1.2.tmp", ".aab.1.tmp"}
	for _, name := range unrelatedNames {
		testutil.Must(0, os.WriteFile(filepath.Join(directory, name), nil, 0o600))
	}
	err := Write(t.Context(), path, 0o600, writeString(""), func() error { RemoveTemporaryFiles(path); return nil })
	if entries := testutil.Must(os.ReadDir(directory)); !errors.Is(err, fs.ErrNotExist) || len(entries) != len(unrelatedNames) {
		t.Errorf("Write = %v, entries = %v; expected ErrNotExist and %v", err, entries, unrelatedNames)
	}
}

func TestCreate_ChecksOnlyBeforeReplacing(t *testing.T) {
	directory := t.TempDir()
	path := filepath.Join(directory, "file")
	for _, test := range []struct {
		content, expectedContent string
		checkErr, expectedErr    error
	}{
		{"first", "first", fs.ErrExist, nil},
		{"second", "first", fs.ErrExist, fs.ErrExist},
		{"third", "third", nil, nil},
	} {
		err := Create(t.Context(), path, 0o600, writeString(test.content), func() error { return test.checkErr })
		content, entries := string(testutil.Must(os.ReadFile(path))), testutil.Must(os.ReadDir(directory))
		if !errors.Is(err, test.expectedErr) || content != test.expectedContent || len(entries) != 1 {
			t.Errorf("%+v: Create = %v, content = %q, entries = %v", test, err, content, entries)
		}
	}
}

func TestWrite_KeepsContentAcrossWritebacks(t *testing.T) {
	path := filepath.Join(t.TempDir(), "file")
	content := bytes.Repeat([]byte("0123456789"), 2<<20)
	err := Write(t.Context(), path, 0o600, func(output io.Writer) error {
		_, err := io.Copy(output, struct{ io.Reader }{bytes.NewReader(content)})
		return err
	})
	if actual, readErr := os.ReadFile(path); err != nil || readErr != nil || !bytes.Equal(content, actual) {
		t.Errorf("got %d bytes and errors %v and %v, expected the %d written bytes", len(actual), err, readErr, len(content))
	}
}
