package main

import (
	"encoding/json"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/upgrade"
)

func TestDatastore_CheckBackupAndRestore(t *testing.T) {
	program, dir := testbin.Example(t, "datastore"), t.TempDir()
	source, target := kinetest.SQLite(filepath.Join(dir, "source.db")), kinetest.SQLite(filepath.Join(dir, "new", "target.db"))
	assertRun := func(code int, text string, args ...string) []byte {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), program, args...)
		cmd.Dir = dir
		output, _ := cmd.CombinedOutput()
		if cmd.ProcessState.ExitCode() != code || !strings.Contains(string(output), text) || strings.Contains(string(output), "hunter2") {
			t.Errorf("%q: %s, expected %d and %q:\n%s", args, cmd.ProcessState, code, text, output)
		}
		return output
	}
	writeFile := func(name, text string) {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	unresponsiveListener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer unresponsiveListener.Close()

	for _, blank := range []string{"", "\r", `""`} {
		t.Setenv("K3S_DATASTORE_ENDPOINT", blank)
		assertRun(2, "--endpoint or K3S_DATASTORE_ENDPOINT is required", "check")
	}
	t.Setenv("K3S_DATASTORE_ENDPOINT", "postgres://u:hunter2@"+unresponsiveListener.Addr().String())
	assertRun(0, "Usage", "-h")
	assertRun(2, "expected check", "backup")
	assertRun(2, "percent-encode", "check", "--endpoint", "postgres://u:hunter2/x@db.test")
	assertRun(2, "before the first", "check", "--json", "--endpoint",
		"postgres://u@"+unresponsiveListener.Addr().String()+"/db&password=hunter2")
	assertRun(1, "is etcd", "check", "--endpoint", "https://etcd.test:2379")
	assertRun(1, "DatastoreUnreachable", "check", "--timeout", "200ms")
	assertRun(1, "DatastoreUnreachable", "backup", "backup.kine", "--timeout", "200ms")

	t.Setenv("K3S_DATASTORE_ENDPOINT", source)
	assertRun(1, "DatastoreMissing", "check")
	kine := kinetest.Start(t, source)
	kine.PutBootstrap(t, "hunter2")
	kine.MustPut(t, "/registry/pods/a/b", "1")
	writeFile("token", "hunter2\r\n")
	assertRun(0, "revision 4", "--token-file", "token", "check", "--write-probe")
	writeFile("token", "")
	assertRun(1, "no password", "check", "--token-file", "token")
	writeFile("token", "other\n")
	var report struct{ Findings upgrade.Findings }
	err = json.Unmarshal(assertRun(1, "", "check", "--json", "--token-file", "token"), &report)
	if err != nil || !report.Findings.Has(datastore.ReasonTokenMismatch) {
		t.Errorf("got %v, %v", report, err)
	}

	assertRun(0, "back up", "backup", "backup.kine", "--dry-run")
	assertRun(0, "revision 4", "backup", "backup.kine")
	assertRun(1, "DatastoreBackupExists", "backup", "backup.kine")
	assertRun(0, "revision 4", "backup", "backup.kine", "--replace")
	assertRun(1, "DatastoreNotEmpty", "restore", "backup.kine")
	assertRun(1, "DatastoreBackupDamaged", "restore", "token", "--endpoint", target)
	assertRun(0, "stop the servers", "restore", "backup.kine", "--endpoint", target, "--dry-run")
	assertRun(1, "DatastoreMissing", "check", "--endpoint", target)
	assertRun(0, "bumped to revision 9000000000000000", "--endpoint", target, "restore",
		"backup.kine", "--min-revision", "9000000000000000")
	kinetest.Start(t, target).AssertBumped(t, kine.MustPut(t, "/lost", "1"), kine.List(t, 0))

	assertRun(2, "--reclaim is not valid with check", "check", "--reclaim")
	assertRun(0, "needs no schema repair", "repair")
	assertRun(0, "from revision 0 to 4", "compact", "--min-retain", "1", "--dry-run")
	assertRun(0, "compacted to revision 4", "compact", "--min-retain", "1", "--min-age", "1ms", "--reclaim")
	assertRun(1, "DatastoreInUse", "to-etcd", "etcd.db")
	assertRun(0, "converted 3 keys", "to-etcd", "etcd.db", "--online")
	assertRun(1, "DatastoreBackupExists", "to-etcd", "etcd.db", "--online")
	migrated := kinetest.SQLite(filepath.Join(dir, "migrated.db"))
	assertRun(1, "not an etcd snapshot", "from-etcd", "backup.kine", "--endpoint", migrated)
	assertRun(1, "not an etcd snapshot", "from-etcd", "backup.kine", "--endpoint", migrated, "--dry-run")
	assertRun(0, "stop the servers", "from-etcd", "etcd.db", "--endpoint", migrated, "--dry-run")
	assertRun(0, "contains the keys of the etcd snapshot", "from-etcd", "etcd.db", "--endpoint", migrated)
	writeFile("token", "hunter2")
	assertRun(0, "", "check", "--token-file", "token", "--endpoint", migrated)

	inUse := kinetest.SQLite(filepath.Join(dir, "used.db"))
	kinetest.Start(t, inUse)
	assertRun(1, "DatastoreInUse", "restore", "backup.kine", "--endpoint", inUse)
}
