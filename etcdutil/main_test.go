package etcdutil_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdsoak"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestMain(m *testing.M) {
	etcdsoak.ExecRunner()
	// The tests mostly wait for etcd's timers, so the parallelism can exceed the number of cores.
	if err := flag.Set("test.parallel", "6"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

var minorVersions = []string{testbin.Etcd35, testbin.Etcd36, testbin.Etcd37}

// runOnEachMinor runs test in parallel on a cluster of each minor version.
func runOnEachMinor(t *testing.T, opts etcdtest.Options, test func(*testing.T, *etcdtest.Cluster)) {
	t.Parallel()
	for _, version := range minorVersions {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			opts := opts
			opts.Version = version
			test(t, etcdtest.Start(t, opts))
		})
	}
}

// startEtcd marks the test as parallel, and starts a cluster.
func startEtcd(t *testing.T, opts etcdtest.Options) *etcdtest.Cluster {
	t.Parallel()
	return etcdtest.Start(t, opts)
}

// newCluster returns a Cluster with the endpoints of the given members, or of all members.
// Its timeout exceeds the default, so that a member that is delayed on a loaded machine does not count as unreachable.
func newCluster(tb testing.TB, e *etcdtest.Cluster, members ...*etcdtest.Member) *etcdutil.Cluster {
	config := etcdutil.Config{Endpoints: e.Endpoints(members...), TLS: e.TLS(), Timeout: 10 * time.Second}
	return must(etcdutil.New(config))(tb)
}

// newDefaultCluster is newCluster with the default timeout, for observations that are expected to time out.
func newDefaultCluster(tb testing.TB, e *etcdtest.Cluster, members ...*etcdtest.Member) *etcdutil.Cluster {
	return must(etcdutil.New(etcdutil.Config{Endpoints: e.Endpoints(members...), TLS: e.TLS()}))(tb)
}

// must is like testutil.Must, but fails the test instead of panicking, so that the other parallel tests continue.
func must[T any](value T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		tb.Helper()
		testutil.NoError(tb, err)
		return value
	}
}

func assertContains(tb testing.TB, text string, substrings ...string) {
	tb.Helper()
	for _, substring := range substrings {
		if !strings.Contains(text, substring) {
			tb.Fatalf("expected %q in:\n%s", substring, text)
		}
	}
}

func assertEqual[T any](tb testing.TB, description string, expected, actual T) {
	tb.Helper()
	if diff := cmp.Diff(expected, actual); diff != "" {
		tb.Fatalf("%s (-expected +actual):\n%s", description, diff)
	}
}

func assertError(tb testing.TB, err error, class upgrade.Class, reason upgrade.Reason) {
	tb.Helper()
	if upgrade.ClassOf(err) != class || !errors.Is(err, reason) {
		tb.Fatalf("expected a %s error with reason %s, got %s: %v", class, string(reason), upgrade.ClassOf(err), err)
	}
}

func runSteps(tb testing.TB, steps ...upgrade.Step) error {
	ctx, cancel := context.WithTimeout(tb.Context(), etcdtest.Timeout)
	defer cancel()
	return upgrade.Run(ctx, steps...)
}

func mustRunSteps(tb testing.TB, steps ...upgrade.Step) {
	tb.Helper()
	testutil.NoError(tb, runSteps(tb, steps...))
}

func newPipeline(steps ...upgrade.Step) upgrade.Pipeline {
	return upgrade.Pipeline{Name: "test", Steps: steps, Journal: new(upgrade.MemoryJournal)}
}

// tickUntil ticks the pipeline until its status has the given reason.
func tickUntil(tb testing.TB, p upgrade.Pipeline, reason upgrade.Reason) upgrade.Status {
	tb.Helper()
	for deadline := time.Now().Add(etcdtest.Timeout); ; {
		status := p.Tick(tb.Context())
		if status.Reason == reason {
			return status
		}
		if status.Phase.Ended() || time.Now().After(deadline) {
			tb.Fatalf("expected reason %s, got %+v", string(reason), status)
		}
		time.Sleep(min(status.RequeueAfter, 200*time.Millisecond))
	}
}

// waitForStates waits for an observation in which the members have the expected states by name, such as
// "m1": "serving" or "": "unstarted learner".
func waitForStates(tb testing.TB, c *etcdutil.Cluster, expected map[string]string) (h etcdutil.Health) {
	tb.Helper()
	etcdtest.WaitUntil(tb, "the members' states", func(context.Context) (err error) {
		if h, err = etcdutil.ObserveHealth(tb.Context(), c, etcdutil.HealthOptions{}); err != nil {
			return err
		}
		actual := map[string]string{}
		for _, m := range h.Members {
			if actual[m.Name] = string(m.State); m.Learner {
				actual[m.Name] += " learner"
			}
		}
		if diff := cmp.Diff(expected, actual); diff != "" {
			return fmt.Errorf("(-expected +actual):\n%s\n%s", diff, h.Findings())
		}
		return nil
	})
	return h
}

func buildServingStates(members ...*etcdtest.Member) map[string]string {
	states := map[string]string{}
	for _, m := range members {
		states[m.Name] = "serving"
	}
	return states
}

// assertSteadyState checks that the cluster consists of exactly the given members, all serving, and is unlocked.
func assertSteadyState(tb testing.TB, c *etcdutil.Cluster, members ...*etcdtest.Member) etcdutil.Health {
	tb.Helper()
	h := waitForStates(tb, c, buildServingStates(members...))
	assertEqual(tb, "the lock", nil, h.Lock)
	return h
}
