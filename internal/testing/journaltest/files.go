package journaltest

import (
	"errors"
	"io/fs"
	"path"
	"testing"

	"github.com/quorate-go/quorate/upgrade/host"
)

// ListFiles returns the paths of the files below directory, for [Scenario.Artifacts].
// A directory that does not exist has none.
func ListFiles(t *testing.T, machine host.Host, directory string) (paths []string) {
	t.Helper()
	entries, err := machine.ReadDir(t.Context(), directory)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		t.Fatal(err)
	}
	for _, entry := range entries {
		if entryPath := path.Join(directory, entry.Name); entry.Mode.IsDir() {
			paths = append(paths, ListFiles(t, machine, entryPath)...)
		} else {
			paths = append(paths, entryPath)
		}
	}
	return paths
}
