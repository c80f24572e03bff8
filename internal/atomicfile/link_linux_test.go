package atomicfile

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestTemporaryFile_CopiesIfLinkFails(t *testing.T) {
	// link(2) fails for a file that was opened without O_TMPFILE and has been removed.
	directory := t.TempDir()
	removed := testutil.Must(os.Create(filepath.Join(directory, "removed")))
	testutil.Must(removed.WriteString("content"))
	testutil.NoError(t, removed.Chmod(0o640))
	testutil.NoError(t, os.Remove(removed.Name()))

	file := &temporaryFile{File: removed, path: filepath.Join(directory, ".target.1.tmp"), isAnonymous: true}
	target := filepath.Join(directory, "target")
	testutil.NoError(t, file.renameTo(target))
	testutil.ExpectEqual(t, "content", "content", string(testutil.Must(os.ReadFile(target))))
	testutil.ExpectEqual(t, "mode", 0o640, testutil.Must(os.Stat(target)).Mode())
}
