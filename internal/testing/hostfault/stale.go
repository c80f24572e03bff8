package hostfault

import (
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
)

// CheckStaleTemporaryFiles tests that WriteFile removes the temporary file of an interrupted write, and no file with a
// similar name. The names are those of the library's own hosts. It creates directory on the machine.
func CheckStaleTemporaryFiles(t *testing.T, h host.Host, directory string) {
	t.Helper()
	testutil.NoError(t, h.MkdirAll(t.Context(), directory))
	kept := []string{".f*..tmp", ".f*.1.2.tmp", ".f*.mine.tmp", ".fg.1.tmp"}
	for _, name := range append(kept, ".f*.123.tmp", "f*") {
		testutil.NoError(t, h.WriteFile(t.Context(), directory+"/"+name, strings.NewReader("content"), host.WriteOptions{}))
	}
	var names []string
	for _, file := range testutil.Must(h.ReadDir(t.Context(), directory)) {
		names = append(names, file.Name)
	}
	testutil.ExpectEqual(t, "files", append(kept, "f*"), names)
}
