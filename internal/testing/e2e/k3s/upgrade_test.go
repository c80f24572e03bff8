package k3s

import (
	"context"
	"debug/elf"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/e2e/k3s/standin"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/hostfault"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/internal/testing/transcript"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/k3s"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

const oldPatch, newPatch = "v1.36.9", "v1.37.2"

// TestUpgrade_Scenarios runs the scenarios in order on one cluster. Each depends on the versions that the previous one leaves.
func TestUpgrade_Scenarios(t *testing.T) {
	t.Parallel()
	runScenarios(t, startCluster(t, 1), []scenario{
		{"invalid input is rejected before any change", testRejections},
		{"a patch version that does not start is rolled back", testPatchRollback},
		{"the retry of a restart repeats the guard", testRestartRetry},
		{"a NotReady server halts a minor upgrade", testNotReadyServer},
		{"the run resumes after a crash at every point", testCrashes},
		{"connection errors are retried", testFlakyConnection},
		{"the preflight checks each drain with its options", testDrainOptions},
	}...)
}

func newPipeline(u k3s.Upgrade, journal upgrade.Journal) upgrade.Pipeline {
	return upgrade.Pipeline{Name: "k3s " + u.To.String(), Steps: u.Steps(), Journal: journal}
}

// newRecorder replaces the backup's row count, and the lab's versions, so that the transcripts do not change with them.
func newRecorder() *transcript.Recorder {
	recorder := transcript.New()
	recorder.Replace(regexp.QuoteMeta(lab.Old)+`\b`, "<old>")
	recorder.Replace(regexp.QuoteMeta(lab.New)+`\b`, "<new>")
	recorder.Replace(`\d+ rows`, "<n> rows")
	return recorder
}

// tickUntil ticks p until it ends or waits with reason, and checks that the status message contains expectedTexts.
func tickUntil(t *testing.T, p upgrade.Pipeline, reason upgrade.Reason, expectedTexts ...string) {
	t.Helper()
	for deadline := time.Now().Add(3 * time.Minute); ; {
		status := p.Tick(t.Context())
		// A rollback in progress reports the reason of the failure too, so it counts only if it is blocked.
		isStable := status.Phase.Ended() || status.Phase == upgrade.PhaseRunning || upgrade.ClassOf(status.Err) == upgrade.Blocked
		if status.Reason == reason && isStable {
			for _, expected := range expectedTexts {
				if !strings.Contains(status.Message, expected) {
					t.Errorf("expected %q in the message: %s", expected, status.Message)
				}
			}
			return
		}
		if status.Phase.Ended() || upgrade.ClassOf(status.Err) == upgrade.NeedsOperator || time.Now().After(deadline) {
			t.Fatalf("expected %s, got %+v", reason, status)
		}
		time.Sleep(min(status.RequeueAfter, 100*time.Millisecond))
	}
}

// withFileContent calls f while the file at path has content, as if it had been edited long after the cluster's creation.
func withFileContent(t *testing.T, path string, content []byte, f func()) {
	testutil.NoError(t, os.Rename(path, path+".original"))
	writeFile(t, path, content)
	testutil.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(time.Minute)))
	f()
	testutil.NoError(t, os.Rename(path+".original", path))
}

// withDropIn calls f while the machine's configuration has a last drop-in with content.
func withDropIn(t *testing.T, m *standin.Machine, content string, f func()) {
	const path = "/etc/rancher/k3s/config.yaml.d/99-test.yaml"
	m.WriteFile(path, content)
	f()
	testutil.NoError(t, os.Remove(m.ResolvePath(path)))
}

func testRejections(t *testing.T, c *cluster) {
	expectRejection := func(reason upgrade.Reason, expectedText string, modify func(*k3s.Upgrade)) {
		t.Helper()
		u := c.newUpgrade(t, lab.New)
		modify(&u)
		tickUntil(t, newPipeline(u, new(upgrade.MemoryJournal)), reason, expectedText)
		testutil.ExpectEqual(t, "restarts", nil, c.restarts)
		c.expectCleanState(t, lab.Old, lab.Old, lab.Old)
	}
	useBinary := func(content []byte) func(*k3s.Upgrade) {
		return func(u *k3s.Upgrade) { u.Binaries[0] = writeBinary(t, content) }
	}
	armBinary := slices.Clone(c.buildBinary(lab.New))
	armBinary[elf.EI_CLASS], armBinary[18] = byte(elf.ELFCLASS32), byte(elf.EM_ARM) // 18 is the offset of e_machine.
	expectRejection(k3s.ReasonWrongBinary, "SHA-256", func(u *k3s.Upgrade) { writeFile(t, u.Binaries[0].Path, []byte("truncated")) })
	expectRejection(k3s.ReasonWrongBinary, "architecture", useBinary(armBinary))
	expectRejection(k3s.ReasonWrongBinary, "not an ELF executable", useBinary([]byte("Not Found")))
	expectRejection(k3s.ReasonWrongBinary, newPatch, useBinary(c.buildBinary(newPatch)))
	expectRejection(k3s.ReasonServerUnlisted, "s2", func(u *k3s.Upgrade) { u.Servers = u.Servers[:1] })
	expectRejection(upgrade.ReasonBadInput, `"a2", but the cluster has no such Node`, func(u *k3s.Upgrade) { u.Agents[0].Name = "a2" })
	expectRejection(skew.ReasonMinorSkipped, "1.38", func(u *k3s.Upgrade) {
		*u = c.newUpgrade(t, "v1.38.0")
		u.Policy.AllowUnknownVersion = true // Otherwise NewerThanTables is the first finding.
	})
	expectRejection(datastore.ReasonBackupExists, "different content", func(u *k3s.Upgrade) {
		writeFile(t, u.BackupPath+".token", []byte("other token"))
	})
	expectRejection(datastore.ReasonSlow, "not healthy", func(u *k3s.Upgrade) { u.DatastoreOptions.RenewDeadline = time.Microsecond })
	// The token in a drop-in overrides that of config.yaml, and server/token is not read.
	s2, noChange := c.nodes["s2"], func(*k3s.Upgrade) {}
	withDropIn(t, s2, "token: another", func() { expectRejection(datastore.ReasonTokenMismatch, "token", noChange) })
	otherCA, _ := standin.GenerateCA("other")
	withFileContent(t, s2.ServerPath("tls/server-ca.crt"), otherCA, func() {
		expectRejection(k3s.ReasonBootstrapConflict, "server-ca.crt", noChange)
	})

	u := c.newUpgrade(t, lab.New)
	u.Binaries = append([]k3s.Binary{writeBinary(t, armBinary)}, u.Binaries...)
	plan, err := newPipeline(u, nil).Plan(t.Context())
	testutil.NoError(t, err)
	i := slices.IndexFunc(plan.Steps, func(s upgrade.PlannedStep) bool { return s.Name == "install "+lab.New+" on s1" })
	testutil.ExpectEqual(t, "the swap is a point of no return", true, plan.Steps[i].Actions[0].PointOfNoReturn)
	c.expectCleanState(t, lab.Old, lab.Old, lab.Old)
}

func testPatchRollback(t *testing.T, c *cluster) {
	pipeline, recorder := newPipeline(c.newUpgrade(t, oldPatch), nil), newRecorder()
	pipeline.OnEvent = recorder.RecordEvent
	err := pipeline.Run(t.Context())
	if !errors.Is(err, k3s.ReasonHookFailed) || upgrade.ClassOf(err) != upgrade.Failed {
		t.Errorf("Run() = %v, expected class Failed with reason %s", err, k3s.ReasonHookFailed)
	}
	testutil.ExpectEqual(t, "restarts", []string{"s1 " + oldPatch, "s1 " + lab.Old}, c.restarts)
	c.expectCleanState(t, lab.Old, lab.Old, lab.Old)
	c.expectLinks(t, c.nodes["s1"])
	recorder.RecordResult(err)
	recorder.Compare(t, "rollback")
}

// expectLinks checks that the links in the machine's data directory point at the programs of its installed binary.
func (c *cluster) expectLinks(t *testing.T, m *standin.Machine) {
	t.Helper()
	directory, err := m.UnpackedDirectory()
	testutil.NoError(t, err)
	for link, expected := range map[string]string{"current": directory, "cni/flannel": directory + "/bin/cni"} {
		actual, _ := os.Readlink(filepath.Join(m.DataDir, "data", link))
		testutil.ExpectEqual(t, "target of "+link+" on "+m.Name, expected, actual)
	}
}

func testRestartRetry(t *testing.T, c *cluster) {
	const reasonConnectionDown upgrade.Reason = "ConnectionDown"
	u := c.newUpgrade(t, oldPatch)
	u.Config = c.nodes["s1"].RESTConfig()
	restart, callCount := u.Restart, 0
	u.Restart = func(ctx context.Context, m k3s.Machine) error {
		if callCount++; callCount == 1 {
			return upgrade.Errorf(upgrade.Transient, reasonConnectionDown, "connection refused")
		}
		return restart(ctx, m)
	}
	p := newPipeline(u, new(upgrade.MemoryJournal))
	tickUntil(t, p, reasonConnectionDown)
	c.nodes["s2"].PowerOff()
	time.Sleep(time.Second) // This exceeds the backoff, so the next tick would retry the hook.
	tickUntil(t, p, k3s.ReasonServerNotServing, "s2")
	testutil.NoError(t, p.Abort(t.Context()))
	tickUntil(t, p, k3s.ReasonServerNotServing, "s2")
	testutil.ExpectEqual(t, "restored binary", lab.Old, readBinaryVersion(t, c.nodes["s1"].Path))
	testutil.ExpectEqual(t, "restarts while s2 is down", nil, c.restarts)

	testutil.NoError(t, c.nodes["s2"].Restart())
	if err := p.Run(t.Context()); !errors.Is(err, upgrade.ReasonAborted) {
		t.Errorf("Run() = %v, expected reason Aborted", err)
	}
	c.expectCleanState(t, lab.Old, lab.Old, lab.Old)
}

func testNotReadyServer(t *testing.T, c *cluster) {
	s1, u := c.nodes["s1"], c.newUpgrade(t, lab.New)
	journal := upgrade.FileJournal(filepath.Join(t.TempDir(), "journal"))
	restart := u.Restart
	u.Restart = func(ctx context.Context, m k3s.Machine) error {
		_, err := datastore.VerifyBackup(ctx, u.BackupPath)
		testutil.NoError(t, err)
		testutil.ExpectEqual(t, "saved token", tokenPassword+"\n", string(readFile(t, u.BackupPath+".token")))
		s1.IsNotReady.Store(m.Name == s1.Name)
		return restart(ctx, m)
	}
	expectHalt := func(p upgrade.Pipeline, reason upgrade.Reason) {
		t.Helper()
		err := p.Run(t.Context())
		if !errors.Is(err, reason) || upgrade.ClassOf(err) != upgrade.NeedsOperator ||
			!strings.Contains(err.Error(), "the backup is "+u.BackupPath) {
			t.Fatalf("Run() = %v, expected a halt with %s that names the backup", err, reason)
		}
		testutil.ExpectEqual(t, "machines", []string{lab.New + " cordoned", lab.Old, lab.Old}, c.listInstalledVersions(t))
	}

	// A patch upgrade passes its first preflight, and is then not ticked until the minor upgrade has finished.
	delayed := newPipeline(c.newUpgrade(t, oldPatch), new(upgrade.MemoryJournal))
	for {
		status := delayed.Tick(t.Context())
		if strings.Contains(status.Message, "save the server token") {
			break
		}
		testutil.ExpectEqual(t, "phase of the delayed run", upgrade.PhaseRunning, status.Phase)
		time.Sleep(status.RequeueAfter)
	}

	// The upgraded server is ready, but its Node stays NotReady.
	tickUntil(t, newPipeline(u, journal), nodehealth.ReasonNodeNotReady, "s1")
	expired := newPipeline(u, journal)
	expired.StepTimeout = time.Millisecond
	expectHalt(expired, nodehealth.ReasonNodeNotReady)
	if err := expired.Abort(t.Context()); !errors.Is(err, upgrade.ReasonTooLate) {
		t.Errorf("Abort() = %v, expected reason TooLate", err)
	}
	testutil.ExpectEqual(t, "previous binary", lab.Old, readBinaryVersion(t, s1.Path+".previous"))
	s1.IsNotReady.Store(false)

	// Another run waits for the lock.
	other := u
	other.BackupPath += "-other"
	competing := newPipeline(other, new(upgrade.MemoryJournal))
	tickUntil(t, competing, k3s.ReasonLocked, "k3s "+lab.New)
	if err := k3s.BreakLock(t.Context(), c.client, "other-run"); !errors.Is(err, k3s.ReasonLocked) {
		t.Errorf("BreakLock() with another run's ID = %v, expected reason %s", err, k3s.ReasonLocked)
	}
	testutil.NoError(t, competing.Abort(t.Context()))
	tickUntil(t, competing, upgrade.ReasonAborted)

	// A rotation during the run makes s1 restart with different CAs and another signing key.
	original := map[string][]byte{}
	for _, name := range []string{"tls/client-ca.crt", "tls/service.key"} {
		original[name] = readFile(t, s1.ServerPath(name))
	}
	addedCA, _ := standin.GenerateCA("added")
	s1.RotateFiles(map[string][]byte{
		"tls/client-ca.crt": slices.Concat(original["tls/client-ca.crt"], addedCA), "tls/service.key": standin.GenerateKey(),
	})
	testutil.NoError(t, c.restartService(t, s1))
	expectHalt(newPipeline(u, journal), k3s.ReasonTrustChanged)
	tickUntil(t, newPipeline(u, journal), k3s.ReasonTrustChanged, "client-ca.crt, service-account keys")

	s1.RotateFiles(original) // This is what the error's hint advises.
	testutil.NoError(t, c.restartService(t, s1))
	testutil.NoError(t, newPipeline(u, journal).Run(t.Context()))
	tickUntil(t, delayed, skew.ReasonVersionDowngrade)
	expectedRestarts := []string{"s1 " + lab.New, "s1 " + lab.New, "s1 " + lab.New, "s2 " + lab.New, "a1 " + lab.New}
	testutil.ExpectEqual(t, "restarts", expectedRestarts, c.restarts)
	c.expectCleanState(t, lab.New, lab.New, lab.New)
	if strings.Contains(string(readFile(t, string(journal))), tokenPassword) {
		t.Error("the journal contains the token")
	}
	info, err := os.Stat(u.BackupPath + ".token")
	testutil.NoError(t, err)
	testutil.ExpectEqual(t, "mode of the token backup", 0o600, info.Mode())

	testutil.NoError(t, newPipeline(c.newUpgrade(t, lab.New), nil).Run(t.Context()))
	testutil.ExpectEqual(t, "restarts of a second run", nil, c.restarts)
}

func testFlakyConnection(t *testing.T, c *cluster) {
	c.forceVersion(t, "a1", lab.Old)
	c.forceVersion(t, "s1", lab.Old)
	u, connection := c.newUpgrade(t, lab.New), new(hostfault.FlakyConnection)
	u.Servers[0].Host, u.Agents[0].Host = connection.Wrap(u.Servers[0].Host), connection.Wrap(u.Agents[0].Host)
	testutil.NoError(t, connection.Run(t, u.Steps()...))
	testutil.ExpectEqual(t, "previous binary", lab.Old, readBinaryVersion(t, c.nodes["s1"].Path+".previous"))
	c.expectCleanState(t, lab.New, lab.New, lab.New)
}

func testCrashes(t *testing.T, c *cluster) {
	// Without its last step, the run fails before it commits the agent's patch upgrade.
	c.forceVersion(t, "a1", newPatch)
	u := c.newUpgrade(t, lab.New)
	steptest.Rollback(t, steptest.World{
		Steps: func() []upgrade.Step {
			steps := u.Steps()
			return steps[:len(steps)-1]
		},
		Done: func(t *testing.T) { t.Error("the run succeeded") },
		Undone: func(t *testing.T, left *upgrade.Left) {
			testutil.ExpectEqual(t, "point of no return", "", left.NoReturn)
			testutil.ExpectEqual(t, "last restart", "a1 "+newPatch, c.restarts[len(c.restarts)-1])
			c.expectCleanState(t, lab.New, lab.New, newPatch)
		},
	})

	c.forceVersion(t, "a1", lab.Old)
	c.forceVersion(t, "s1", lab.Old)
	u = c.newUpgrade(t, lab.New)
	steptest.Forward(t, steptest.World{
		Steps: u.Steps,
		Done: func(t *testing.T) {
			testutil.ExpectEqual(t, "restarts", []string{"s1 " + lab.New, "a1 " + lab.New}, slices.Compact(c.restarts))
			testutil.ExpectEqual(t, "previous binary", lab.Old, readBinaryVersion(t, c.nodes["s1"].Path+".previous"))
			c.expectCleanState(t, lab.New, lab.New, lab.New)
			c.expectLinks(t, c.nodes["a1"]) // The release was already unpacked, and the last rollback has redirected the links.
		},
	})
}
