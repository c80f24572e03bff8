package pki_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
)

func TestPublishPair_KeepsModesAndLinks(t *testing.T) {
	directory := filepath.Join(t.TempDir(), `a "b" $c`)
	testutil.NoError(t, os.Mkdir(directory, 0o700))
	base := filepath.Join(directory, "server")
	testutil.NoError(t, os.WriteFile(base+".crt", []byte("old"), 0o400))
	testutil.NoError(t, os.WriteFile(base+"-1.key", []byte("old"), 0o600))
	testutil.NoError(t, os.Symlink("server-1.key", base+".key"))

	testutil.NoError(t, pki.PublishPair(t.Context(), host.Local(), base, []byte("certificate"), []byte("key")))
	var actual []string
	for _, file := range testutil.Must(host.Local().ReadDir(t.Context(), directory)) {
		content := testutil.Must(os.ReadFile(filepath.Join(directory, file.Name)))
		actual = append(actual, fmt.Sprintf("%s %o %t %s", file.Name, file.Mode.Perm(), file.Link, content))
	}
	expected := []string{"server-1.key 600 false key", "server.crt 400 false certificate", "server.key 600 true key"}
	if diff := cmp.Diff(expected, actual); diff != "" {
		t.Errorf("the files (-expected +actual):\n%s", diff)
	}
}
