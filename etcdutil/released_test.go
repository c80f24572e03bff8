package etcdutil_test

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/journaltest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// runOnNewClusters runs test for each outcome, on a new cluster whose last member is the leader.
func runOnNewClusters(t *testing.T, options etcdtest.Options, test func(*testing.T, *etcdtest.Cluster, journaltest.Outcome)) {
	t.Parallel()
	journaltest.RunOutcomes(t, func(t *testing.T, outcome journaltest.Outcome) {
		e := etcdtest.Start(t, options)
		mustRunSteps(t, etcdutil.MoveLeader{Cluster: newCluster(t, e), To: e.Members()[len(e.Members())-1].Name})
		test(t, e, outcome)
	})
}

// newScenario returns a scenario whose artifacts are the library's keys, read through the member.
func newScenario(
	name string, member *etcdtest.Member, checkpoint journaltest.Checkpoint, steps func() []upgrade.Step,
) journaltest.Scenario {
	return journaltest.Scenario{
		Fixture: "27a4e7f/" + name, Steps: steps, Checkpoint: checkpoint,
		Artifacts: func() []string {
			if !member.Running() {
				return nil
			}
			return member.ListKeys("/quorate/")
		},
	}
}

func TestSnapshot_ResumeReleasedJournal(t *testing.T) {
	runOnNewClusters(t, etcdtest.Options{}, func(t *testing.T, e *etcdtest.Cluster, outcome journaltest.Outcome) {
		path := filepath.Join(t.TempDir(), "etcd.db")
		checkpoint := journaltest.Checkpoint{Action: "snapshot", OutcomeLost: true}
		journaltest.Interrupt(t, newScenario("snapshot", e.Member("m1"), checkpoint, func() []upgrade.Step {
			return []upgrade.Step{
				etcdutil.Lock{Cluster: newCluster(t, e)}, etcdutil.Snapshot{Cluster: newCluster(t, e), Path: path},
			}
		})).End(outcome)
		must(etcdutil.VerifySnapshot(t.Context(), host.Local(), path))(t)
		assertSteadyState(t, newCluster(t, e), e.Members()...)
	})
}

func TestMoveLeader_ResumeReleasedJournal(t *testing.T) {
	options := etcdtest.Options{Size: 2, StableLeader: true}
	runOnNewClusters(t, options, func(t *testing.T, e *etcdtest.Cluster, outcome journaltest.Outcome) {
		checkpoint := journaltest.Checkpoint{Action: "move", OutcomeLost: true}
		journaltest.Interrupt(t, newScenario("move-leader", e.Member("m1"), checkpoint, func() []upgrade.Step {
			return []upgrade.Step{etcdutil.MoveLeader{Cluster: newCluster(t, e)}}
		})).End(outcome)
		// Without the memo, the step would move the leadership back to m2.
		assertEqual(t, "leader", "m1", e.Leader().Name)
	})
}

func TestAdd_ResumeReleasedJournal(t *testing.T) {
	runOnNewClusters(t, etcdtest.Options{}, func(t *testing.T, e *etcdtest.Cluster, outcome journaltest.Outcome) {
		m1, m2, startCount := e.Member("m1"), e.NewMember(), 0
		member := describeNewMember(m2)
		launch := member.Start
		member.Start = func(ctx context.Context, join etcdutil.Join) error { startCount++; return launch(ctx, join) }
		member.Stop = func(context.Context) error { m2.Kill(); return nil }
		checkpoint := journaltest.Checkpoint{Action: "start"}
		journaltest.Interrupt(t, newScenario("add", m1, checkpoint, func() []upgrade.Step {
			return []upgrade.Step{etcdutil.Add{Cluster: newCluster(t, e, m1), New: member}}
		})).End(outcome)
		assertSteadyState(t, newCluster(t, e, m1), journaltest.Select(outcome, []*etcdtest.Member{m1}, e.Members())...)
		assertEqual(t, "calls of Start", 1, startCount)
		assertEqual(t, "m2 is running", outcome == journaltest.Resumed, m2.Running())
	})
}

func TestRemove_ResumeReleasedJournal(t *testing.T) {
	runOnNewClusters(t, etcdtest.Options{Size: 2}, func(t *testing.T, e *etcdtest.Cluster, outcome journaltest.Outcome) {
		m2 := e.Member("m2")
		checkpoint := journaltest.Checkpoint{Action: "remove", OutcomeLost: true}
		interrupted := journaltest.Interrupt(t, newScenario("remove", m2, checkpoint, func() []upgrade.Step {
			return []upgrade.Step{etcdutil.Remove{Cluster: newCluster(t, e, m2), Member: "m1"}}
		}))
		interrupted.End(outcome)
		assertSteadyState(t, newCluster(t, e, m2), m2)
		if outcome == journaltest.RolledBack {
			assertContains(t, interrupted.Left.NoReturn, "remove m1")
		}
	})
}

func TestReplace_ResumeReleasedJournal(t *testing.T) {
	runOnNewClusters(t, etcdtest.Options{Size: 3}, func(t *testing.T, e *etcdtest.Cluster, outcome journaltest.Outcome) {
		m2, m3, m4 := e.Member("m2"), e.Member("m3"), e.NewMember()
		e.Member("m1").Kill()
		checkpoint := journaltest.Checkpoint{Action: "add"}
		journaltest.Interrupt(t, newScenario("replace", m3, checkpoint, func() []upgrade.Step {
			return []upgrade.Step{etcdutil.Replace{Cluster: newCluster(t, e, m2, m3), Old: "m1", New: describeNewMember(m4)}}
		})).End(outcome)
		assertSteadyState(t, newCluster(t, e, m2, m3),
			journaltest.Select(outcome, []*etcdtest.Member{m2, m3}, []*etcdtest.Member{m2, m3, m4})...)
	})
}

func TestUpgrade_ResumeReleasedJournal(t *testing.T) {
	testbin.Etcd(testbin.Etcd37).Path(t) // A first build can exceed the timeout of Available.
	options := etcdtest.Options{Size: 3, StableLeader: true, Version: testbin.Etcd36}
	runOnNewClusters(t, options, func(t *testing.T, e *etcdtest.Cluster, outcome journaltest.Outcome) {
		checkpoint := journaltest.Checkpoint{Action: "restart "}
		journaltest.Interrupt(t, newScenario("upgrade", e.Member("m3"), checkpoint, func() []upgrade.Step {
			return []upgrade.Step{newUpgrade(t, e, testbin.Etcd37)}
		})).End(outcome)
		assertVersion(t, e, journaltest.Select(outcome, testbin.Etcd36, testbin.Etcd37))
	})
}

// The only member is stopped at the checkpoint, so the step can identify it only from the memo.
func TestUpgrade_ResumeReleasedJournalDuringOutage(t *testing.T) {
	testbin.Etcd(testbin.Etcd36).Path(t) // A first build can exceed the timeout of Available.
	options := etcdtest.Options{Version: testbin.Etcd36Early}
	runOnNewClusters(t, options, func(t *testing.T, e *etcdtest.Cluster, outcome journaltest.Outcome) {
		m1 := e.Member("m1")
		checkpoint := journaltest.Checkpoint{Action: "restart ", OutcomeLost: true}
		journaltest.Interrupt(t, newScenario("upgrade-outage", m1, checkpoint, func() []upgrade.Step {
			step := newUpgrade(t, e, testbin.Etcd36)
			if m1.Running() {
				step.Restart = func(context.Context, etcdutil.Member, skew.Version) error { m1.Stop(); return nil }
			}
			return []upgrade.Step{step}
		})).End(outcome)
		assertVersion(t, e, journaltest.Select(outcome, testbin.Etcd36Early, testbin.Etcd36))
	})
}

func TestDefragment_ResumeReleasedJournal(t *testing.T) {
	options := etcdtest.Options{Size: 2, StableLeader: true}
	runOnNewClusters(t, options, func(t *testing.T, e *etcdtest.Cluster, outcome journaltest.Outcome) {
		e.FragmentDatabases(3)
		checkpoint := journaltest.Checkpoint{Action: "defragment "}
		journaltest.Interrupt(t, newScenario("defragment", e.Member("m1"), checkpoint, func() []upgrade.Step {
			return []upgrade.Step{etcdutil.Defragment{Cluster: newCluster(t, e), MinReclaim: 1 << 20}}
		})).End(outcome)
		defragmented := map[string]bool{}
		for _, m := range assertSteadyState(t, newCluster(t, e), e.Members()...).Members {
			defragmented[m.Name] = m.DBSize < 1<<20
		}
		assertEqual(t, "defragmented members", map[string]bool{"m1": true, "m2": outcome == journaltest.Resumed}, defragmented)
	})
}

func TestRecoverSpace_ResumeReleasedJournal(t *testing.T) {
	options := etcdtest.Options{Flags: []string{"--quota-backend-bytes=2097152", "--backend-batch-limit=4"}}
	runOnNewClusters(t, options, func(t *testing.T, e *etcdtest.Cluster, outcome journaltest.Outcome) {
		e.FillQuota(func(int) string { return "key" })
		checkpoint := journaltest.Checkpoint{Action: "defragment "}
		journaltest.Interrupt(t, newScenario("recover-space", e.Member("m1"), checkpoint, func() []upgrade.Step {
			return []upgrade.Step{etcdutil.RecoverSpace{Cluster: newCluster(t, e)}}
		})).End(outcome)
		assertEqual(t, "alarm count", journaltest.Select(outcome, 1, 0),
			len(assertSteadyState(t, newCluster(t, e), e.Members()...).Alarms))
	})
}

// interruptRestore interrupts a restore after action. "key" is "saved" in the snapshot and "unsaved" in the live data.
func interruptRestore(t *testing.T, e *etcdtest.Cluster, action string) *journaltest.Run {
	m1, snapshot := e.Member("m1"), filepath.Join(t.TempDir(), "etcd.db")
	must(m1.Client().Put(t.Context(), "key", "saved"))(t)
	mustRunSteps(t, etcdutil.Snapshot{Cluster: newCluster(t, e), Path: snapshot})
	must(m1.Client().Put(t.Context(), "key", "unsaved"))(t)
	m1.Stop()
	return journaltest.Interrupt(t, journaltest.Scenario{
		Fixture: "27a4e7f/restore-" + action, Checkpoint: journaltest.Checkpoint{Action: action},
		Steps: func() []upgrade.Step { return []upgrade.Step{newRestore(t, e, snapshot)} },
		Artifacts: func() (paths []string) {
			for _, path := range journaltest.ListFiles(t, host.Local(), m1.DataDir) {
				if filepath.Base(path) == "db" { // etcd's other files vary.
					paths = append(paths, path)
				}
			}
			return paths
		},
	})
}

func TestRestore_ResumeReleasedJournal(t *testing.T) {
	runOnNewClusters(t, etcdtest.Options{}, func(t *testing.T, e *etcdtest.Cluster, outcome journaltest.Outcome) {
		m1 := e.Member("m1")
		interruptRestore(t, e, "stage").End(outcome)
		assertEqual(t, "entries of the data directory", journaltest.Select(outcome, 1, 2), len(must(os.ReadDir(m1.DataDir))(t)))
		m1.Start()
		assertEqual(t, "keys", []string{journaltest.Select(outcome, "key=unsaved", "key=saved")}, m1.ListKeys("key"))
	})
}

func TestRestore_ResumeReleasedJournalForwardOnly(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	interrupted := interruptRestore(t, e, "swap")
	assertError(t, interrupted.Pipeline.Abort(t.Context()), upgrade.Invalid, upgrade.ReasonTooLate)
	interrupted.End(journaltest.Resumed)
	assertEqual(t, "keys", []string{"key=saved"}, e.Member("m1").ListKeys("key"))
}
