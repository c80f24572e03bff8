package etcdutil_test

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/upgrade/host"
)

// killingHost sends SIGKILL to this process after it has written the first MiB of a file.
type killingHost struct{ host.Host }

func (k killingHost) WriteFile(ctx context.Context, path string, content io.Reader, options host.WriteOptions) error {
	return k.Host.WriteFile(ctx, path, io.MultiReader(io.LimitReader(content, 1<<20), killingReader{}), options)
}

type killingReader struct{}

func (killingReader) Read([]byte) (int, error) { return 0, syscall.Kill(os.Getpid(), syscall.SIGKILL) }

// The test runs itself as a child process, which takes the snapshot.
func TestSnapshot_SIGKILLLeavesNoFile(t *testing.T) {
	const endpointVariable, pathVariable = "QUORATE_TEST_ENDPOINT", "QUORATE_TEST_SNAPSHOT_PATH"
	if path := os.Getenv(pathVariable); path != "" {
		c := must(etcdutil.New(etcdutil.Config{Endpoints: []string{os.Getenv(endpointVariable)}}))(t)
		mustRunSteps(t, etcdutil.Snapshot{Cluster: c, Path: path, Host: killingHost{host.Local()}})
		return
	}
	e, outputDirectory := startEtcd(t, etcdtest.Options{}), t.TempDir()
	e.FragmentDatabases(3)
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(child.Environ(), endpointVariable+"="+e.Endpoints()[0],
		pathVariable+"="+filepath.Join(outputDirectory, "etcd.db"))
	output, err := child.CombinedOutput()
	if child.ProcessState == nil || child.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
		t.Fatalf("expected the child to be killed by SIGKILL, got %v:\n%s", err, output)
	}
	assertEqual(t, "files in the output directory", nil, listFileNames(t, outputDirectory))
}
