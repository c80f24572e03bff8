package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"filippo.io/age"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/examples/internal/calltest"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// program runs the example in a directory that has the archive "archive" and the identity file "key".
type program struct {
	t               *testing.T
	path, directory string
	recipient       string
}

func newProgram(t *testing.T) program {
	identity := testutil.Must(age.GenerateHybridIdentity())
	p := program{t, testbin.Example(t, "backup"), t.TempDir(), identity.Recipient().String()}
	testutil.NoError(t, os.WriteFile(filepath.Join(p.directory, "key"), []byte(identity.String()+"\r\n"), 0o600))
	return p
}

func (p program) newCommand(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(p.t.Context(), p.path, append(args, "--archive", "archive")...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = p.directory, []string{}, testutil.NewParentDeathAttributes()
	return cmd
}

// expectOutput checks the exit code and matches the output against pattern. It returns the last submatch.
func (p program) expectOutput(code int, pattern string, args ...string) string {
	p.t.Helper()
	cmd := p.newCommand(args...)
	output, err := cmd.CombinedOutput()
	match := regexp.MustCompile("(?s)" + pattern).FindSubmatch(output)
	if cmd.ProcessState.ExitCode() != code || match == nil {
		p.t.Fatalf("%q: expected exit code %d and %q, got %v:\n%s", args, code, pattern, err, output)
	}
	return string(match[len(match)-1])
}

// startWriter returns the process, and a function that waits until it has printed text.
func (p program) startWriter(args ...string) (cmd *exec.Cmd, waitForOutput func(format string, args ...any)) {
	log := testutil.Must(os.CreateTemp(p.directory, "log"))
	defer log.Close()
	cmd = p.newCommand(slices.Concat([]string{"run", "--recipient", p.recipient, "--status-interval", "0s"}, args)...)
	cmd.Stdout, cmd.Stderr = log, log
	testutil.NoError(p.t, cmd.Start())
	p.t.Cleanup(func() { _ = cmd.Wait() })
	return cmd, func(format string, args ...any) {
		p.t.Helper()
		expected := fmt.Sprintf(format, args...)
		etcdtest.WaitUntil(p.t, "the output "+expected, func(context.Context) error {
			if output := testutil.Must(os.ReadFile(log.Name())); !strings.Contains(string(output), expected) {
				return fmt.Errorf("got:\n%s", output)
			}
			return nil
		})
	}
}

func TestBackup_Etcd(t *testing.T) {
	t.Parallel()
	cluster, p := etcdtest.Start(t, etcdtest.Options{Size: 1, TLS: true}), newProgram(t)
	cluster.WaitForStorageVersion() // A change of it would cause a second base.
	source := []string{
		"--endpoints", cluster.Endpoints()[0], "--cacert", cluster.PKI.CA, "--cert", cluster.PKI.Cert, "--key", cluster.PKI.Key,
		"--dial-timeout=30s",
	}
	client := cluster.Client()
	putKey := func() int64 { return testutil.Must(client.Put(t.Context(), "key", "value")).Header.Revision }
	expectSnapshot := func(name string, revision int64) {
		t.Helper()
		testutil.ExpectEqual(t, "revision of "+name, revision, etcdtest.ReadSnapshotRevision(t, filepath.Join(p.directory, name)))
	}
	p.expectOutput(0, "would create an archive in archive", append(source, "run", "--plaintext", "--dry-run")...)
	p.expectOutput(1, "holds no archive", "list")

	first := putKey()
	address := testutil.ReserveAddress(t)
	writer, waitForOutput := p.startWriter(append(source, "--metrics-address", address, "--max-lag", "1h")...)
	waitForOutput("stored a base at revision %d", first)
	second := putKey()
	waitForOutput("revision %d is durable; age", second)
	testutil.ExpectResponse(t, "http://"+address+"/healthz", http.StatusOK, "ok")
	testutil.ExpectResponse(t, "http://"+address+"/metrics", http.StatusOK,
		"\nquorate_backup_lag_seconds ", "\nquorate_backup_age_seconds ", "\nquorate_backup_base_age_seconds ", "\nquorate_backup_failing ")
	testutil.NoError(t, writer.Process.Kill())
	secondTime := p.expectOutput(0, fmt.Sprintf(`lineage 1: revisions %d to %d, \S+ to (\S+), encrypted`, first, second), "list")

	third := putKey()
	writer, waitForOutput = p.startWriter(append(source, "--json")...)
	waitForOutput(`{"status":{"revision":%d,`, third)
	testutil.NoError(t, writer.Process.Signal(syscall.SIGTERM))
	testutil.NoError(t, writer.Wait())

	p.expectOutput(0, "bases: 1, segments: 2, defects: 0\nchecked digests only", "verify")
	p.expectOutput(1, "no identity was given", "export", "latest.db")
	p.expectOutput(0, fmt.Sprint("would export revision ", third), "export", "--identity", "key", "--dry-run", "latest.db")
	p.expectOutput(0, fmt.Sprint("exported revision ", third), "export", "--identity", "key", "latest.db")
	expectSnapshot("latest.db", third)
	p.expectOutput(1, "already exists", "export", "--identity", "key", "latest.db")
	p.expectOutput(1, "contains no revision 999", "export", "--identity", "key", "--revision", "999", "absent.db")
	p.expectOutput(1, `has no attachment "kubeadm"`, "export", "--identity", "key", "--bundle", "bundle.tar", "absent.db")
	output := testutil.Must(p.newCommand("export", "--identity", "key", "--time", secondTime, "-").Output())
	testutil.NoError(t, os.WriteFile(filepath.Join(p.directory, "piped.db"), output, 0o600))
	expectSnapshot("piped.db", second)

	const lastSegment = "log/000000/000/000000000005"
	testutil.NoError(t, os.Remove(filepath.Join(p.directory, "archive", lastSegment)))
	p.expectOutput(1, fmt.Sprintf("%s is missing.*last good point: revision %d ", lastSegment, second), "verify", "--identity", "key")
	p.expectOutput(1, lastSegment+" is missing", "export", "--identity", "key", "good.db")
	p.expectOutput(0, "exported", "export", "--identity", "key", "--revision", fmt.Sprint(second), "good.db")
	expectSnapshot("good.db", second)

	p.expectOutput(0, "stored a base .* gap: ", append(source, "save", "--recipient", p.recipient)...)
	p.expectOutput(0, "deleted 0 bases", "prune")
	p.expectOutput(0, "would delete 1 bases", "prune", "--keep-bases", "1", "--dry-run")
	p.expectOutput(0, "deleted 1 bases", "prune", "--keep-bases", "1")
	var report archive.Report
	testutil.NoError(t, json.Unmarshal(testutil.Must(p.newCommand("verify", "--identity", "key", "--json").Output()), &report))
	testutil.ExpectEqual(t, "last good revision", third, report.LastGood.Revision)
}

func TestBackup_Kine(t *testing.T) {
	t.Parallel()
	p := newProgram(t)
	endpoint := kinetest.SQLite(filepath.Join(p.directory, "state.db"))
	kine := kinetest.Start(t, endpoint)
	_, waitForOutput := p.startWriter("--datastore-endpoint", endpoint)
	waitForOutput("stored a base")
	revision := kine.MustPut(t, "/registry/key", "value")
	waitForOutput("revision %d is durable", kine.MustDelete(t, "/registry/key"))
	p.expectOutput(0, "exported", "export", "--identity", "key", "--revision", fmt.Sprint(revision), "backup")
	info := testutil.Must(datastore.VerifyBackup(t.Context(), filepath.Join(p.directory, "backup")))
	testutil.ExpectEqual(t, "revision", revision, info.Revision)
}

func TestBackup_ExportsBundle(t *testing.T) {
	t.Parallel()
	cluster, p := etcdtest.Start(t, etcdtest.Options{Size: 1}), newProgram(t)
	store := archive.Directory(filepath.Join(p.directory, "archive"))
	writer := testutil.Must(archive.OpenWriter(t.Context(), store, archive.WriterOptions{Source: "etcd", Plaintext: true}))
	testutil.NoError(t, writer.Attach(t.Context(), "kubeadm", []byte("bundle")))
	testutil.NoError(t, writer.Close(t.Context()))
	p.expectOutput(0, "stored a base", "save", "--plaintext", "--endpoints", cluster.Endpoints()[0], "--dial-timeout=30s")
	p.expectOutput(0, "attachments: kubeadm\n.*plaintext", "list")
	p.expectOutput(1, "--bundle key: file already exists", "export", "--bundle", "key", "snapshot.db")
	p.expectOutput(0, "exported", "export", "--bundle", "bundle.tar", "snapshot.db")
	testutil.ExpectEqual(t, "bundle", "bundle", string(testutil.Must(os.ReadFile(filepath.Join(p.directory, "bundle.tar")))))
}

func TestBackup_RejectsWrongCalls(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "archive")
	privateKey := testutil.Must(age.GenerateHybridIdentity()).String()
	calls := []calltest.Call{{Args: "-h", ExpectedOutput: "export --identity FILE"}, {Args: "list", ExpectedCode: 2, ExpectedOutput: "--archive is required"}}
	for args, expectedOutput := range map[string]string{
		"":                                       "expected run, save",
		"export":                                 "expected run, save",
		"list FILE":                              "expected run, save",
		"run":                                    "either --recipient",
		"run --plaintext --recipient x":          "either --recipient",
		"run --recipient x":                      "is not an age public key",
		"run --recipient " + privateKey:          "the recipient is a private key",
		"run --plaintext":                        "either --endpoints or --datastore-endpoint",
		"verify --revision 3":                    "--revision is not valid with verify",
		"verify --identity " + privateKey:        "takes the path of a file",
		"prune --keep-bases 0":                   "must be positive",
		"export --revision 0 FILE":               "--revision must be positive",
		"export --time= FILE":                    "RFC 3339",
		"export --time 2027-01-31T14:05:00 FILE": "with a zone",
		"export --time 2027-01-31T14:05:00Z --revision 3 FILE": "mutually exclusive",
		"list --archive gs://bucket":                           `got the scheme "gs"`,
	} {
		calls = append(calls, calltest.Call{Args: "--archive " + path + " " + args, ExpectedCode: 2, ExpectedOutput: expectedOutput})
	}
	calltest.Run(t, "backup", calls)
	if _, err := os.Stat(path); err == nil {
		t.Errorf("a rejected call created %s", path)
	}
}
