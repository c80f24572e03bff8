package sqlservers

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// pgBouncerScript unpacks Debian's PgBouncer, and the libraries that a minimal system lacks, without installing them.
const pgBouncerScript = `set -eu
work=$1.work
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$1"
cd "$work"
apt="apt-get -qq -o Debug::NoLocking=1 -o APT::Sandbox::User=root -o Dir::State::Lists=$work/lists -o Dir::Cache=$work"
$apt update
$apt download pgbouncer libc-ares2 libevent-2.1-7
for deb in *.deb; do dpkg-deb -x "$deb" "$1"; done`

// InstallPgBouncer unpacks PgBouncer unless it is cached, and returns its root directory.
func InstallPgBouncer(ctx context.Context) (string, error) {
	return testbin.Cached(fmt.Sprintf("pgbouncer-%.6x", sha256.Sum256([]byte(pgBouncerScript))), func(outputPath string) error {
		if output, err := exec.CommandContext(ctx, "sh", "-c", pgBouncerScript, "sh", outputPath).CombinedOutput(); err != nil {
			return fmt.Errorf("unpacking PgBouncer, which needs apt-get: %w\n%s", err, output)
		}
		return nil
	})
}

const pgBouncerConfigFormat = `[databases]
* = host=%s port=%s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
admin_users = postgres
pool_mode = %s
`

// StartPgBouncer runs PgBouncer in front of a PostgreSQL server until the test ends. Only the administrator can log in.
// The result supports Endpoint and DB, and its database "pgbouncer" is the admin console.
func (s *Server) StartPgBouncer(tb testing.TB, poolMode string) *Server {
	tb.Helper()
	root, err := InstallPgBouncer(tb.Context())
	testutil.NoError(tb, err)
	directory, err := os.MkdirTemp("", "pgbouncer") // The user nobody cannot access tb.TempDir.
	testutil.NoError(tb, err)
	tb.Cleanup(func() { _ = os.RemoveAll(directory) })

	pooler := &Server{Kind: PostgreSQL, Address: testutil.ReserveAddress(tb)}
	_, port, _ := net.SplitHostPort(pooler.Address)
	serverHost, serverPort, _ := net.SplitHostPort(s.Address)
	testutil.NoError(tb, errors.Join(
		os.Chmod(directory, 0o755),
		os.WriteFile(directory+"/pgbouncer.ini", fmt.Appendf(nil, pgBouncerConfigFormat, serverHost, serverPort, port, poolMode), 0o644),
		os.WriteFile(directory+"/users", []byte(`"postgres" "`+Password+"\"\n"), 0o644),
	))

	cmd := exec.Command(root+"/usr/sbin/pgbouncer", "pgbouncer.ini")
	if os.Geteuid() == 0 {
		cmd.Args = append(cmd.Args, "--user=nobody")
	}
	libraries, _ := filepath.Glob(root + "/usr/lib/*-linux-*")
	var output strings.Builder
	cmd.Dir, cmd.Env, cmd.Stderr = directory, []string{"LD_LIBRARY_PATH=" + strings.Join(libraries, ":")}, &output
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	testutil.NoError(tb, cmd.Start())
	pooler.Stop = func() { _, _ = cmd.Process.Kill(), cmd.Wait() }
	tb.Cleanup(pooler.Stop)

	db := pooler.DB("")
	defer db.Close()
	if err := waitUntil(tb.Context(), "PgBouncer to accept connections", db.PingContext); err != nil {
		pooler.Stop()
		tb.Fatalf("%v\n%s", err, &output)
	}
	return pooler
}
