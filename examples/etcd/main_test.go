package main

import (
	"bufio"
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// program runs the example's binary, and appends flags to the arguments.
type program struct {
	t     *testing.T
	path  string
	flags []string
}

func newProgram(t *testing.T, e *etcdtest.Cluster) program {
	p := program{t, testbin.Example(t, "etcd"), []string{"--endpoints", e.Member("m1").ClientURL}}
	if e.PKI != nil {
		p.flags = append(p.flags, "--cacert", e.PKI.CA, "--cert", e.PKI.Cert, "--key", e.PKI.Key)
	}
	p.flags = append(p.flags, "--dial-timeout=30s") // A command fails if its first observation times out.
	return p
}

func (p program) newCommand(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(p.t.Context(), p.path, append(args, p.flags...)...)
	cmd.Env = []string{}
	return cmd
}

// expectOutput checks the exit code and matches the output against pattern. It returns the last submatch.
func (p program) expectOutput(code int, pattern string, args ...string) string {
	p.t.Helper()
	cmd := p.newCommand(args...)
	out, err := cmd.CombinedOutput()
	match := regexp.MustCompile("(?s)" + pattern).FindSubmatch(out)
	if cmd.ProcessState.ExitCode() != code || match == nil {
		p.t.Fatalf("%q: expected exit code %d and %q, got %v:\n%s", args, code, pattern, err, out)
	}
	return string(match[len(match)-1])
}

// startAdd starts the add command, and returns when it has printed the new member's flags.
func (p program) startAdd(args ...string) (*exec.Cmd, []string) {
	p.t.Helper()
	cmd := p.newCommand(args...)
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		p.t.Fatal(err)
	}
	for lines := bufio.NewScanner(out); lines.Scan(); {
		if i := strings.Index(lines.Text(), "--name="); i >= 0 {
			return cmd, strings.Fields(lines.Text()[i:])
		}
	}
	p.t.Fatalf("%q printed no flags: %v", args, cmd.Wait())
	return nil, nil
}

func TestEtcd_CommandsOverMutualTLS(t *testing.T) {
	t.Parallel()
	e := etcdtest.Start(t, etcdtest.Options{Size: 3, StableLeader: true, TLS: true})
	p := newProgram(t, e)
	p.expectOutput(0, `m1 .* serving +3\.6\..*3 of 3 voters serve; 1 more can fail`, "health", "--compare-hashes")
	var report struct {
		Healthy bool
		Cluster etcdutil.Health
	}
	if err := json.Unmarshal([]byte(p.expectOutput(0, `.*`, "--json", "health")), &report); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff([]any{true, 3, "3.6"},
		[]any{report.Healthy, len(report.Cluster.Members), report.Cluster.ClusterVersion}); diff != "" {
		t.Fatal(diff)
	}
	snapshot := filepath.Join(t.TempDir(), "etcd.db")
	p.expectOutput(0, `saved and verified`, "snapshot", snapshot)
	p.expectOutput(1, `snapshot already exists`, "snapshot", snapshot)
	p.expectOutput(0, `saved and verified`, "snapshot", snapshot, "--replace")
	p.expectOutput(0, `no member needs defragmentation`, "defrag")
	p.expectOutput(0, `writes succeed`, "recover-space")
	p.expectOutput(0, `move the leadership from.* is the leader`, "move-leader")
	p.expectOutput(0, `m1 \S+ is the leader`, "move-leader", "m1")
	p.expectOutput(0, `move the leadership.*remove m1.*POINT OF NO RETURN`, "remove", "m1", "--dry-run")

	e.Member("m3").Kill()
	p.expectOutput(1, `m3 .* unreachable.*connection refused`, "health", "--timeout=10s")
	p.expectOutput(1, `would leave 1 of 2 voters.*hint: first fix or remove m3`, "remove", "m2")
	p.expectOutput(0, `remove m3`, "remove", e.Member("m3").PeerURL)
	p.expectOutput(1, `m3 is not a member; the members are m1 .*, m2 `, "remove", "m3")

	journal := "--journal=" + filepath.Join(t.TempDir(), "journal")
	p.expectOutput(0, `no member needs defragmentation`, "defrag", journal)
	p.expectOutput(0, `write through each voter`, "recover-space", journal, "--dry-run")
	p.expectOutput(0, `writes succeed`, "recover-space", journal)

	// Simulate the lock of a run that was killed just after its removal.
	etcdtest.WaitUntil(t, "the lock", func(ctx context.Context) error {
		_, err := e.Member("m1").Client().Put(ctx, "/quorate/lock", `{"runID":"KILLED"}`)
		return err
	})
	p.expectOutput(1, `m3 is not a member.*etcd unlock KILLED`, "remove", "m3")
	p.expectOutput(1, `no member needs defragmentation.*etcd unlock KILLED`, "defrag")
	p.expectOutput(0, `saved and verified`, "snapshot", snapshot, "--replace")

	p.flags[3] = etcdtest.NewPKI(t).CA
	p.expectOutput(1, `unknown authority`, "health")
	p.expectOutput(1, `"healthy": false`, "health", "--json")
	p.expectOutput(1, `unknown authority`, "defrag")
}

func TestEtcd_InterruptedAdd(t *testing.T) {
	t.Parallel()
	e := etcdtest.Start(t, etcdtest.Options{})
	p, m2 := newProgram(t, e), e.NewMember()
	add := []string{"add", m2.PeerURL, "--name=m2"}

	cmd, _ := p.startAdd(add...)
	_, _ = cmd.Process.Signal(os.Interrupt), cmd.Wait()
	if out := p.expectOutput(0, `.*`, "health"); strings.Contains(out, "learner") || strings.Contains(out, "lock") {
		t.Fatalf("expected no learner or lock after an interrupted add:\n%s", out)
	}

	cmd, _ = p.startAdd(add...)
	_, _ = cmd.Process.Kill(), cmd.Wait()
	runID := p.expectOutput(1, `pipeline "etcd add".*etcd unlock (\w+)`, add...)
	p.expectOutput(1, `EtcdLocked`, "unlock", "another")
	p.expectOutput(0, `has held`, "unlock", runID, "--dry-run")
	p.expectOutput(0, `the lock is broken`, "unlock", runID)

	add = append(add, "--journal", filepath.Join(t.TempDir(), "journal"))
	cmd, _ = p.startAdd(add...)
	_, _ = cmd.Process.Signal(os.Interrupt), cmd.Wait()
	p.expectOutput(0, `remove the learner.*lock is released`, append(add, "--abort")...)
	p.expectOutput(0, `1 of 1 voters serve`, "health")

	cmd, flags := p.startAdd(add...)
	_, _ = cmd.Process.Kill(), cmd.Wait()
	m2.Flags = flags
	m2.Start()
	p.expectOutput(0, `promote m2.*lock is released`, add...)
	p.expectOutput(0, `2 of 2 voters serve`, "health")
}

func TestEtcd_UsageErrors(t *testing.T) {
	t.Parallel()
	p := program{t: t, path: testbin.Example(t, "etcd")}
	closedEndpoint := "--endpoints=" + testutil.ReserveAddress(t)
	p.expectOutput(0, `Usage: etcd`, "-h")
	p.expectOutput(2, `no command`)
	p.expectOutput(2, `unknown command "frob"`, "frob", closedEndpoint)
	p.expectOutput(2, `wrong number of arguments`, "remove", closedEndpoint)
	p.expectOutput(2, `is empty`, "move-leader", "", closedEndpoint)
	p.expectOutput(2, `--endpoints is required`, "health")
	p.expectOutput(2, `in brackets`, "health", "--endpoints=https://fd00::2:2379")
	p.expectOutput(2, `missing.crt`, "health", closedEndpoint, "--cacert=missing.crt")
	p.expectOutput(2, `--abort needs`, "defrag", closedEndpoint, "--abort")
	p.expectOutput(1, `connection refused.*connection refused`, "health", closedEndpoint, "--endpoints", testutil.ReserveAddress(t))
}
