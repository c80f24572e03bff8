package kubeadm

import (
	"context"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// tmpfilesHost is the local machine, with a temporary directory in place of tmpfilesDirectory and a systemd-tmpfiles
// that prints versionOutput. It is not installed if versionOutput is empty.
type tmpfilesHost struct {
	host.Host
	ruleDirectory, versionOutput string
}

func (h tmpfilesHost) Run(context.Context, host.Command) ([]byte, error) {
	if h.versionOutput == "" {
		return nil, exec.ErrNotFound
	}
	return []byte(h.versionOutput), nil
}

func (h tmpfilesHost) WriteFile(ctx context.Context, name string, content io.Reader, options host.WriteOptions) error {
	return h.Host.WriteFile(ctx, strings.Replace(name, tmpfilesDirectory, h.ruleDirectory, 1), content, options)
}

func (h tmpfilesHost) RemoveAll(ctx context.Context, name string) error {
	return h.Host.RemoveAll(ctx, strings.Replace(name, tmpfilesDirectory, h.ruleDirectory, 1))
}

func expectFiles(t *testing.T, directory, pattern string, expected ...string) {
	t.Helper()
	actual, err := fs.Glob(os.DirFS(directory), pattern)
	if diff := cmp.Diff(expected, actual); err != nil || diff != "" {
		t.Errorf("the files that match %s (-expected +actual), error %v:\n%s", pattern, err, diff)
	}
}

func TestNode_DeleteExpiredSnapshots(t *testing.T) {
	ruleDirectory := t.TempDir()
	n := Node{Host: tmpfilesHost{host.Local(), ruleDirectory, "systemd 252"}, Options: Options{StateDir: t.TempDir()}}
	now := time.Now()
	old := now.Add(-snapshotRetention - time.Minute)
	for runID, started := range map[string]time.Time{"current": old, "expired": old, "kept": old, "recent": old.Add(time.Hour)} {
		s := upgrade.State{RunID: runID, Now: started}
		testutil.NoError(t, n.scheduleExpiry(t.Context(), s))
		for _, directory := range []string{"", "v1.36.8", "restored"} {
			testutil.NoError(t, n.writeFiles(t.Context(), filepath.Join(n.runDir(s), directory), map[string][]byte{snapshotFile: nil}))
		}
	}
	testutil.NoError(t, os.Remove(filepath.Join(n.StateDir, "kept", expiryFile)))
	testutil.NoError(t, os.WriteFile(filepath.Join(n.StateDir, "expired", "v1.36.8", ".etcd.db.1.tmp"), nil, 0o600))

	s := upgrade.State{RunID: "current", Now: now}
	failed := s
	failed.Attempts = []upgrade.Attempt{{ID: "delete expired expired", Err: upgrade.Errorf(upgrade.Transient, "", "read-only file system")}}
	decision, err := n.deleteExpiredSnapshots(t.Context(), failed, upgrade.Done(""))
	if err != nil || !strings.Contains(decision.Message, "warning: could not") {
		t.Errorf("after a failure, the decision is %+v with the error %v, expected a warning", decision, err)
	}
	for _, expected := range []upgrade.Verdict{upgrade.VerdictDo, upgrade.VerdictDone} {
		decision, err := n.deleteExpiredSnapshots(t.Context(), s, upgrade.Done(""))
		if err == nil && decision.Action.Run != nil {
			err = decision.Action.Run(t.Context())
		}
		if err != nil || decision.Verdict != expected {
			t.Fatalf("the verdict is %v with the error %v, expected %v", decision.Verdict, err, expected)
		}
	}
	expectFiles(t, n.StateDir, "*/etcd.db", "current/etcd.db", "kept/etcd.db", "recent/etcd.db")
	expectFiles(t, n.StateDir, "expired/*/*etcd.db*", "expired/restored/etcd.db")
	expectFiles(t, ruleDirectory, "*", "quorate-current.conf", "quorate-kept.conf", "quorate-recent.conf")
}

func TestNode_WriteTmpfilesRuleIsBestEffort(t *testing.T) {
	for name, test := range map[string]struct{ subdirectory, versionOutput, runDirectory, expectedLine string }{
		"current systemd":        {"", "systemd 252 (252.38-1)\n+PAM", "/state/A", `e "/state/A" - - - m:30d`},
		"systemd without age-by": {"", "systemd 239 (239-82.el8)", "/state/A", `e "/state/A" - - - 30d`},
		"no systemd":             {"", "", "/state/A", ""},
		"no rule directory":      {"absent", "systemd 252", "/state/A", ""},
		"newline in the path":    {"", "systemd 252", "/state\n/A", ""},
	} {
		ruleDirectory := filepath.Join(t.TempDir(), test.subdirectory)
		err := Node{Host: tmpfilesHost{host.Local(), ruleDirectory, test.versionOutput}}.writeTmpfilesRule(t.Context(), test.runDirectory)
		rule, readErr := os.ReadFile(filepath.Join(ruleDirectory, "quorate-A.conf"))
		if err != nil || (readErr == nil) != (test.expectedLine != "") || !strings.Contains(string(rule), test.expectedLine) {
			t.Errorf("%s: expected line %q, got error %v and the rule:\n%s", name, test.expectedLine, err, rule)
		}
	}
}
