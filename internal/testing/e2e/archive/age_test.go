package archive_test

import (
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/e2e/s3server"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// runScript runs a shell script that can use Debian's age, age-keygen and zstd.
func runScript(tb testing.TB, script string, args ...string) string {
	tb.Helper()
	programs, err := s3server.Install(tb.Context())
	testutil.NoError(tb, err)
	cmd := exec.CommandContext(tb.Context(), "bash", append([]string{"-eo", "pipefail", "-c", script, "bash"}, args...)...)
	var errorOutput strings.Builder
	cmd.Env, cmd.Stderr = []string{"PATH=" + programs + ":" + os.Getenv("PATH")}, &errorOutput
	output, err := cmd.Output()
	if err != nil {
		tb.Fatalf("%s: %v\n%s", script, err, &errorOutput)
	}
	return string(output)
}

type keyPair struct{ identityPath, recipient string }

func generateKeys(tb testing.TB) keyPair {
	path := filepath.Join(tb.TempDir(), "key")
	return keyPair{path, strings.TrimSpace(runScript(tb, `age-keygen -o "$1" && age-keygen -y "$1"`, path))}
}

// The commands are those of docs/backup.md.
func TestArchive_IsReadableWithAgeAndZstd(t *testing.T) {
	t.Parallel()
	ctx, path, keys := t.Context(), t.TempDir(), [2]keyPair{generateKeys(t), generateKeys(t)}
	recipients := testutil.Must(archive.ParseRecipients([]byte(keys[0].recipient + "\n" + keys[1].recipient)))
	writer := testutil.Must(archive.OpenWriter(ctx, archive.Directory(path), archive.WriterOptions{Source: "test", Recipients: recipients}))
	content := strings.Repeat("base", 100_000)
	testutil.NoError(t, writer.Attach(ctx, "pki", []byte("keys")))
	base := testutil.Must(writer.WriteBase(ctx, func(output io.Writer) (archive.BaseInfo, error) {
		_, err := io.WriteString(output, content)
		return archive.BaseInfo{Revision: 1}, err
	}))
	testutil.NoError(t, writer.Append(ctx, []archive.Record{{Revision: 2, Time: time.Unix(0, 3), Data: []byte("data")}}, nil))

	for _, key := range keys {
		readEntry := func(name string) string {
			return runScript(t, `tail -n +3 "$2" | age -d -i "$1" | zstd -d`, key.identityPath, filepath.Join(path, "log/000000/000", name))
		}
		testutil.ExpectEqual(t, "base", content, runScript(t, `age -d -i "$1" "$2" | zstd -d`, key.identityPath, filepath.Join(path, base.Object)))
		testutil.ExpectEqual(t, "attachment", "keys", readEntry("000000000002"))
		testutil.ExpectEqual(t, "segment", "\x00\x00\x00\x00\x00\x00\x00\x02\x00\x00\x00\x00\x00\x00\x00\x03\x00\x00\x00\x04data",
			readEntry("000000000004"))
		identities := testutil.Must(archive.ParseIdentities(testutil.Must(os.ReadFile(key.identityPath))))
		testutil.ExpectEqual(t, "records", map[int64]string{2: "data"},
			readRecords(t, archive.Archive{Store: archive.Directory(path), Identities: identities}))
	}
}
