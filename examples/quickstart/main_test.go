package main

import (
	"os"
	"os/exec"
	"regexp"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testbin"
)

func TestQuickstart_ReplacesLeaderWithoutLosingWrites(t *testing.T) {
	tmp := t.TempDir()
	cmd := exec.CommandContext(t.Context(), testbin.Example(t, "quickstart"))
	cmd.Env = []string{"TMPDIR=" + tmp}
	out, err := cmd.CombinedOutput()
	expected := regexp.MustCompile(`(?s)- check.*saved and verified.*as a learner.*promote etcd4.*move the leadership` +
		`.*remove etcd\d.*- verify\n.*passed.*rejected: .*EtcdQuorumAtRisk` +
		`.*\n[1-9]\d* writes acknowledged, 0 lost .*longest stall [\d.]+m?s\n$`)
	if err != nil || !expected.Match(out) {
		t.Fatalf("%v\n%s", err, out)
	}
	if files, err := os.ReadDir(tmp); err != nil || len(files) > 0 {
		t.Fatalf("expected an empty temporary directory, got %v, %v", files, err)
	}
}
