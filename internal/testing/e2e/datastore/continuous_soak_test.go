package datastore_test

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

var buildBackupExample = sync.OnceValues(func() (string, error) { return testbin.Command(context.Background(), "examples/backup") })

// startWriterProcess runs examples/backup with its defaults. kill sends SIGKILL.
func (a *kineArchive) startWriterProcess(endpoint string) (kill func()) {
	cmd := exec.Command(testutil.Must(buildBackupExample()), "run", "--datastore-endpoint", endpoint,
		"--archive", a.directory, "--recipient", a.identity.Recipient().String())
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = &output, &output, testutil.NewParentDeathAttributes()
	testutil.NoError(a.tb, cmd.Start())
	kill = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		if cmd.ProcessState.Exited() || bytes.Contains(output.Bytes(), []byte(sqlservers.Password)) {
			a.tb.Errorf("the writer exited by itself, or printed the password: %s", cmd.ProcessState)
		}
		a.tb.Logf("the writer's output:\n%.4000s", &output)
	})
	a.tb.Cleanup(kill)
	return kill
}

// Each engine runs one schedule at a time, because the faults affect its entire server.
func TestSoak_ContinuousBackup(t *testing.T) {
	testutil.Must(buildBackupExample())
	var engines sync.WaitGroup
	for _, kind := range allKinds {
		engines.Go(func() {
			run := func(t *testing.T, r *rand.Rand) soak.Report { return newContinuousSchedule(t, r, kind).run() }
			campaign := soak.Campaign{Name: "archive-" + string(kind), Schedules: 10, RunSchedule: run}
			if kind == sqliteKind {
				campaign.DefaultSchedules = 1
			}
			soak.Run(t, campaign)
		})
	}
	engines.Wait()
}

// continuousSchedule injects every fault, in a random order, into a kine under load and its writer. After each fault it
// records what kine serves, and at the end it compares each record with an export.
type continuousSchedule struct {
	t       *testing.T
	random  *rand.Rand
	source  *database
	disk    tmpfs
	archive *kineArchive

	kine                   *kinetest.Kine
	stopWrites, killWriter func()
	checkpoints            []checkpoint
	// expectedBreak is the kind of break that the current fault must cause, if any.
	expectedBreak archive.BreakKind
	// isGapAllowed is true if the current fault compacts an unused id, which is a gap during the id's first minute.
	isGapAllowed bool
}

type checkpoint struct {
	fault  string
	target archive.Target
	keys   map[string]string
}

func newContinuousSchedule(t *testing.T, r *rand.Rand, kind sqlservers.Kind) *continuousSchedule {
	s := &continuousSchedule{t: t, random: r, source: newDatabase(t, kind), disk: mountTmpfs(t)}
	s.archive = newKineArchive(t, filepath.Join(string(s.disk), "archive"))
	s.startKine()
	s.startWriter()
	return s
}

func (s *continuousSchedule) startKine() {
	s.kine = s.source.startKine("--compact-interval", "0", "--compact-min-retain", "5")
	s.stopWrites = s.kine.StartRandomWrites(s.t, s.random.Uint64())
}

func (s *continuousSchedule) stopKine() {
	s.kine.Stop()
	s.stopWrites()
}

func (s *continuousSchedule) startWriter() {
	s.killWriter = s.archive.startWriterProcess(s.source.endpoint)
}

// waitForWrites returns the source's revision once it has increased by 20.
func (s *continuousSchedule) waitForWrites() (revision int64) {
	startRevision := s.source.queryInt(`SELECT MAX(id) FROM kine`)
	lab.WaitUntil(s.t, "20 writes", func(context.Context) error {
		if revision = s.source.queryInt(`SELECT MAX(id) FROM kine`); revision < startRevision+20 {
			return fmt.Errorf("got %d", revision-startRevision)
		}
		return nil
	})
	return revision
}

func (s *continuousSchedule) queryCompactRevision() int64 {
	return s.source.queryInt(`SELECT MAX(prev_revision) FROM kine WHERE name = 'compact_rev_key'`)
}

func (s *continuousSchedule) compactTo(revision int64) {
	lab.WaitUntil(s.t, "compaction", func(ctx context.Context) error {
		_, err := s.kine.Client.Compact(ctx, revision)
		if actual := s.queryCompactRevision(); actual < revision {
			return fmt.Errorf("the compact revision is %d, expected %d: %w", actual, revision, err)
		}
		return nil
	})
}

// dropTable stops kine and removes its data. The writer keeps running.
func (s *continuousSchedule) dropTable() {
	s.stopKine()
	if s.source.kind != sqliteKind {
		s.source.exec("DROP TABLE kine")
		return
	}
	for _, suffix := range []string{"", "-wal", "-shm"} {
		_ = os.Remove(s.source.name + suffix)
	}
}

func (s *continuousSchedule) listFaults() map[string]func() {
	faults := map[string]func(){
		"writer killed": func() { s.killWriter(); s.waitForWrites(); s.startWriter() },
		"kine killed":   func() { s.stopKine(); s.startKine() },
		"archive full": func() {
			defer s.disk.fillUp(s.t, 0)()
			s.waitForWrites()
			time.Sleep(time.Second) // The writer attempts two uploads.
		},
		"compaction behind the writer": func() {
			revision := s.waitForWrites()
			s.archive.waitForRevision(revision + 20)
			from := s.queryCompactRevision()
			rowCount := s.source.queryInt(fmt.Sprintf(`SELECT COUNT(*) FROM kine WHERE id > %d AND id <= %d`, from, revision))
			s.isGapAllowed = rowCount < revision-from
			s.compactTo(revision)
		},
		"compaction ahead of the writer": func() {
			s.killWriter()
			s.compactTo(s.waitForWrites())
			s.startWriter()
			s.expectedBreak = archive.Gap
		},
		"source restored": func() {
			s.killWriter() // A restore counts it as a client.
			s.dropTable()
			s.archive.restore(s.checkpoints[s.random.IntN(len(s.checkpoints))].target, s.source)
			s.startKine()
			s.startWriter()
			s.expectedBreak = archive.NewLineage
		},
		"source replaced": func() { s.dropTable(); s.startKine(); s.expectedBreak = archive.NewLineage },
	}
	if server := s.source.server; server != nil {
		faults["server killed"] = func() {
			testutil.NoError(s.t, server.Kill(context.WithoutCancel(s.t.Context())))
			testutil.NoError(s.t, server.Restart(context.WithoutCancel(s.t.Context())))
		}
	}
	return faults
}

func (s *continuousSchedule) run() (report soak.Report) {
	s.recordCheckpoint("no fault", archive.Chain{})
	faults := s.listFaults()
	names := slices.Sorted(maps.Keys(faults))
	for _, index := range s.random.Perm(len(names)) {
		name, chain := names[index], s.archive.waitForRevision(1)
		s.t.Logf("fault: %s", name)
		s.expectedBreak, s.isGapAllowed = "", false
		faults[name]()
		s.recordCheckpoint(name, chain)
		report.Faults = append(report.Faults, name)
	}
	s.stopKine()
	s.killWriter()
	testutil.Must(s.archive.Verify(s.t.Context()))
	for _, c := range s.checkpoints {
		testutil.ExpectEqual(s.t, "exported keys after: "+c.fault, c.keys, s.archive.listKeys(c.target, newDatabase(s.t, sqliteKind)))
	}
	return report
}

// recordCheckpoint waits until the archive has a revision, under load, and checks whether it continues previousChain.
func (s *continuousSchedule) recordCheckpoint(fault string, previousChain archive.Chain) {
	isNewChain := func(c archive.Chain) bool {
		return len(previousChain.Bases) == 0 || c.Bases[0].Object != previousChain.Bases[0].Object
	}
	s.archive.waitForChain("the chain after: "+fault, func(c archive.Chain) bool { return s.expectedBreak == "" || isNewChain(c) })
	revision := s.waitForWrites()
	chain := s.archive.waitForRevision(revision + 20)
	var actualBreak archive.BreakKind
	if cause := chain.Bases[0].Break; cause != nil && isNewChain(chain) {
		actualBreak = cause.Kind
	}
	if actualBreak != s.expectedBreak && (!s.isGapAllowed || actualBreak != archive.Gap) {
		s.t.Errorf("%s: expected the break %q, got %+v", fault, s.expectedBreak, chain.Bases[0].Break)
	}
	revision = max(revision, chain.Bases[0].Revision)
	s.checkpoints = append(s.checkpoints,
		checkpoint{fault, archive.Target{Revision: revision, Lineage: chain.Lineage}, s.kine.List(s.t, revision)})
}
