package etcdutil_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

func TestUpgrade_StaleRunnerStopsNoMember(t *testing.T) {
	for name, expectedReason := range map[string]upgrade.Reason{
		"same journal": upgrade.ReasonJournalBusy, "broken lock": upgrade.ReasonLockLost,
	} {
		t.Run(name, func(t *testing.T) {
			e := startEtcd(t, etcdtest.Options{Size: 3, Version: testbin.Etcd35Early})
			staleStep, secondStep := newUpgrade(t, e, testbin.Etcd35), newUpgrade(t, e, testbin.Etcd35)
			staleStep.Restart = func(_ context.Context, m etcdutil.Member, _ skew.Version) error {
				t.Errorf("the stale runner restarts %s", m.Name)
				return errors.New("stale")
			}
			stale, second := newPipeline(staleStep), newPipeline(secondStep)
			hasStalled, secondCtx := false, t.Context()
			stale.OnEvent = func(event upgrade.Event) {
				if hasStalled || event.Kind != upgrade.EventActing || !strings.HasPrefix(event.Message, "restart") {
					return
				}
				if hasStalled = true; name == "same journal" {
					// For the second runner, the stale runner's action has timed out.
					second.Journal = stale.Journal
					secondCtx = syncutil.WithWallClock(secondCtx, func() time.Time { return time.Now().Add(time.Hour) })
				} else {
					testutil.NoError(t, etcdutil.BreakLock(t.Context(), newCluster(t, e),
						must(upgrade.Inspect(t.Context(), stale.Journal))(t).RunID))
				}
				testutil.NoError(t, second.Run(secondCtx))
			}
			if err := stale.Run(t.Context()); !errors.Is(err, expectedReason) {
				t.Errorf("expected reason %s, got %v", expectedReason, err)
			}
			assertVersion(t, e, testbin.Etcd35)
		})
	}
}

func TestLock_BrokenLockIsNotTakenAgain(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	c := newCluster(t, e)
	for name, step := range map[string]upgrade.Step{
		"step without the lock": upgrade.Func("act", func(context.Context) error { return errors.New("the action has started") }),
		"step that locks": upgrade.Wrap(upgrade.Func("act", nil),
			func(ctx context.Context, s upgrade.State, _ upgrade.StepFunc) (upgrade.Decision, error) {
				return c.TakeLock(ctx, s)
			}),
	} {
		for _, isOutcomeLost := range []bool{false, true} {
			lock := upgrade.Wrap(etcdutil.Lock{Cluster: c},
				func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
					d, err := call(ctx, s)
					if run := d.Action.Run; run != nil && isOutcomeLost && s.Phase == upgrade.PhaseRunning {
						d.Action.Run = func(ctx context.Context) error { return errors.Join(run(ctx), errors.New("no response")) }
					}
					return d, err
				})
			p := newPipeline(lock, upgrade.Approval("gate"), step)
			tickUntil(t, p, upgrade.ReasonApprovalRequired)
			runID := must(upgrade.Inspect(t.Context(), p.Journal))(t).RunID
			assertContains(t, upgrade.AsError(etcdutil.CheckUnlocked(t.Context(), c)).Hint, "etcd unlock "+runID)
			testutil.NoError(t, errors.Join(etcdutil.BreakLock(t.Context(), c, runID),
				upgrade.Approve(t.Context(), p.Journal, "gate")))

			assertError(t, p.Run(t.Context()), upgrade.NeedsOperator, upgrade.ReasonLockLost)
			assertEqual(t, name+": the error of CheckUnlocked", nil, etcdutil.CheckUnlocked(t.Context(), c))
			testutil.NoError(t, p.Abandon(t.Context()))
			assertError(t, p.Run(t.Context()), upgrade.Failed, upgrade.ReasonAborted)
		}
	}
}

func TestLock_IsReleasedAfterPanic(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	c := newCluster(t, e)
	defer func() {
		assertEqual(t, "the recovered value", any("test"), recover())
		testutil.NoError(t, etcdutil.CheckUnlocked(t.Context(), c))
	}()
	t.Error(upgrade.Run(t.Context(), etcdutil.Lock{Cluster: c},
		upgrade.Func("panic", func(context.Context) error { panic("test") })))
}
