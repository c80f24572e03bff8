package replace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/etcdserver/api/membership"
	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/workload"
)

// loadTest is one controller with a Replacement for each cluster of a fleet. In each healthy
// cluster it acquires the lock, cordons the Node, evicts a pod, calls two hooks,
// deletes the Node and its last pod, and releases the lock.
type loadTest struct {
	*fleet
	*infrastructure
	healthyNames, unresponsiveNames []string
	clusterNames                    []string
	expectedReasons                 map[string]int
	metricsAddress                  string
}

// startLoadTest creates the clusters, with the unresponsive ones spread evenly, and starts the controller.
func startLoadTest(t testing.TB, healthyCount, unresponsiveCount, workerCount int, handleRequest requestHandler) *loadTest {
	m := startManagementCluster(t)
	c := &loadTest{
		fleet: startFleet(t, m), expectedReasons: map[string]int{string(upgrade.ReasonSucceeded): healthyCount},
		metricsAddress: testutil.ReserveAddress(t),
	}
	failures := map[string]failureMode{}
	for i := range healthyCount + unresponsiveCount {
		name := fmt.Sprint("c", i)
		if c.clusterNames = append(c.clusterNames, name); i*unresponsiveCount%(healthyCount+unresponsiveCount) >= unresponsiveCount {
			c.healthyNames = append(c.healthyNames, name)
			continue
		}
		failures[name] = []failureMode{unresponsiveAPI, unresponsiveKubelet, unresponsiveAPI, unresponsiveEtcd}[len(c.unresponsiveNames)%4]
		c.unresponsiveNames = append(c.unresponsiveNames, name)
		if failures[name] == unresponsiveAPI {
			c.expectedReasons[string(workload.ReasonUnreachable)]++
		} else {
			c.expectedReasons[string(etcdutil.ReasonUnreachable)]++
		}
	}
	forEachConcurrently(t, c.clusterNames, func(name string) error { return c.addWorkloadCluster(t.Context(), name, failures[name]) })
	c.waitForEtcd()
	c.infrastructure = m.startInfrastructure(t, handleRequest)
	c.startReconciler(c.metricsAddress, workerCount)
	// A Replacement without a cluster shows when the controller has started to reconcile.
	testutil.NoError(t, m.createReplacement(t.Context(), "first", "a", "b", peerURL))
	lab.WaitUntil(t, "the first reconcile", func(ctx context.Context) error {
		if fetchMetric(ctx, c.metricsAddress, reconcileCountMetric) == 0 {
			return errors.New("no reconcile yet")
		}
		return nil
	})
	testutil.NoError(t, m.replacements.Delete(t.Context(), "first", metav1.DeleteOptions{}))
	return c
}

func (c *loadTest) startReconciler(metrics string, workerCount int) {
	c.startController(c.t, func(line string) bool {
		if strings.HasPrefix(line, "error") || strings.Contains(line, "leader election lost") {
			c.t.Error(line)
		}
		return false
	}, "--metrics-address", metrics, "--workers", strconv.Itoa(workerCount))
}

// runReplacements creates the Replacements, and returns the time until those of all healthy clusters had succeeded.
func (c *loadTest) runReplacements() (duration time.Duration) {
	start := time.Now()
	forEachConcurrently(c.t, c.clusterNames, func(name string) error {
		return c.createReplacement(c.t.Context(), name, name+"-b", name+"-a", peerURL)
	})
	for actual := c.countReasons(); ; actual = c.countReasons() {
		if duration == 0 && actual["Succeeded"] == c.expectedReasons["Succeeded"] {
			duration = time.Since(start)
		}
		if cmp.Equal(c.expectedReasons, actual) {
			return duration
		}
		if time.Since(start) > 2*replacementTimeout || c.t.Failed() {
			c.t.Fatalf("reasons (-expected +actual):\n%s", cmp.Diff(c.expectedReasons, actual))
		}
		time.Sleep(200 * time.Millisecond)
	}
}

// verifyClusters checks the result of each healthy cluster's pipeline directly in etcd and the apiserver.
func (c *loadTest) verifyClusters() {
	t := c.t
	for _, name := range c.healthyNames {
		testutil.ExpectEqual(t, "the requests of "+name, []string{"TakeOut", "Delete"}, c.listRequests(name))
		testutil.ExpectEqual(t, "the etcd of "+name, etcdState{Members: 1, Writes: 2}, c.readEtcdState(name))
	}
	nodes, err := c.Client().CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	pods, err := c.Client().CoreV1().Pods("").List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	remaining := map[string][]string{}
	for _, node := range nodes.Items {
		remaining[node.Labels["cluster"]] = append(remaining[node.Labels["cluster"]], node.Name)
	}
	for _, pod := range pods.Items {
		remaining[pod.Labels["cluster"]] = append(remaining[pod.Labels["cluster"]], pod.Name)
	}
	for _, name := range c.healthyNames {
		testutil.ExpectEqual(t, "the Nodes and pods of "+name, []string{name + "-a", "etcd-" + name + "-a"}, remaining[name])
	}
}

// etcdState has two writes and no key after the lock has been acquired and released.
type etcdState struct{ Members, Keys, Writes int }

func (f *fleet) readEtcdState(name string) etcdState {
	server := f.getCluster(name).etcd.Server
	all, err := server.Range(f.t.Context(), &pb.RangeRequest{Key: []byte{0}, RangeEnd: []byte{0}})
	testutil.NoError(f.t, err)
	return etcdState{len(server.Cluster().Members()), len(all.Kvs), int(all.Header.Revision - 1)}
}

// resourceUsage counts the goroutines and open files of the controller's process.
type resourceUsage struct{ Goroutines, Files float64 }

func (c *loadTest) fetchUsage(ctx context.Context) resourceUsage {
	return resourceUsage{fetchMetric(ctx, c.metricsAddress, "go_goroutines"), fetchMetric(ctx, c.metricsAddress, "process_open_fds")}
}

// waitForUsageToDrop pauses the unresponsive clusters' Replacements, and waits until the usage returns to before.
func (c *loadTest) waitForUsageToDrop(before resourceUsage) (after resourceUsage) {
	forEachConcurrently(c.t, c.unresponsiveNames, func(name string) error {
		_, err := c.replacements.Patch(c.t.Context(), name, types.MergePatchType, []byte(`{"spec":{"paused":true}}`), metav1.PatchOptions{})
		return err
	})
	lab.WaitUntil(c.t, "goroutines and connections to end", func(ctx context.Context) error {
		// The margins allow for the metrics request and the renewal of the leader's Lease.
		after = c.fetchUsage(ctx)
		if after.Files == 0 || after.Goroutines > before.Goroutines+5 || after.Files > before.Files+1 || c.openConnectionCount.Load() > 0 {
			return fmt.Errorf("from %+v to %+v, with %d connections to clusters", before, after, c.openConnectionCount.Load())
		}
		return nil
	})
	return after
}

// testManyPipelines has more unresponsive clusters than workers. One healthy cluster is the lab, whose cp1 is really replaced.
func testManyPipelines(t *testing.T, cluster *lab.Cluster) {
	provider := labProvider{t, cluster}
	c, standbyAddress := startLoadTest(t, 179, 20, 16, provider.handleRequest), testutil.ReserveAddress(t)
	c.startReconciler(standbyAddress, 16)
	before := c.fetchUsage(t.Context())
	provider.register(c.managementCluster, cluster.Node("cp1"))
	c.expectedReasons["Succeeded"]++
	t.Logf("the healthy clusters' pipelines took %s", c.runReplacements())
	c.verifyClusters()
	testutil.ExpectEqual(t, "the lab's requests", []string{"Join", "TakeOut", "Delete"}, c.listRequests("lab"))
	t.Logf("from %+v to %+v", before, c.waitForUsageToDrop(before))
	testutil.ExpectEqual(t, "the standby runs", true, fetchMetric(t.Context(), standbyAddress, "go_goroutines") > 0)
	testutil.ExpectEqual(t, "reconciles of the standby", 0, fetchMetric(t.Context(), standbyAddress, reconcileCountMetric))
}

func BenchmarkThousandPipelines(b *testing.B) {
	for _, dead := range []int{100, 0} {
		b.Run(fmt.Sprintf("live=900/dead=%d", dead), func(b *testing.B) {
			c := startLoadTest(b, 900, dead, 64, func(_, _, _ string) error { return nil })
			before := c.fetchUsage(b.Context())
			b.ReportMetric(c.runReplacements().Seconds(), "s")
			b.ReportMetric(fetchMetric(b.Context(), c.metricsAddress, "process_resident_memory_bytes")/(1<<20), "MiB")
			b.ReportMetric(fetchMetric(b.Context(), c.metricsAddress, "process_cpu_seconds_total"), "cpu-s")
			b.ReportMetric(fetchMetric(b.Context(), c.metricsAddress, reconcileCountMetric), "reconciles")
			b.ReportMetric(float64(c.requestCount.Load()), "workload-requests")
			c.verifyClusters()
			after := c.waitForUsageToDrop(before)
			b.ReportMetric(0, "ns/op")
			b.Logf("from %+v to %+v", before, after)
		})
	}
}

func TestReconciler_DeletionLeavesNoLockOrLearner(t *testing.T) {
	t.Parallel()
	m := startManagementCluster(t)
	f := startFleet(t, m)
	// The join adds its learner immediately, or only when it is asked to stop. The provisioned machine is never discovered.
	addLearnerAt := map[string]string{"early": "Join", "late": "StopJoin", "provisioned": "Provision"}
	firstRequests := map[string]string{"early": "Join", "late": "Join", "provisioned": "Provision"}
	infra := m.startInfrastructure(t, func(cluster, request, _ string) (err error) {
		if request == addLearnerAt[cluster] {
			learner := membership.Member{ID: 7, PeerURLs: []string{"http://" + f.blackholeAddress}, IsLearner: true}
			_, err = f.getCluster(cluster).etcd.Server.AddMember(t.Context(), learner)
		}
		return err
	})
	for name := range addLearnerAt {
		testutil.NoError(t, f.addWorkloadCluster(t.Context(), name, noFailure))
	}
	f.waitForEtcd()
	for name := range addLearnerAt {
		newNode := map[string]string{"Join": name + "-c"}[firstRequests[name]]
		testutil.NoError(t, m.createReplacement(t.Context(), name, name+"-a", newNode, "http://"+f.blackholeAddress))
	}
	address := testutil.ReserveAddress(t)
	m.startController(t, func(string) bool { return false }, "--leader-elect=false", "--metrics-address", address)
	lab.WaitUntil(t, "all joins", func(context.Context) error {
		if infra.listRequests("late") == nil || f.readEtcdState("early").Members == 1 || f.readEtcdState("provisioned").Members == 1 {
			return fmt.Errorf("the reasons are %v", infra.countReasons())
		}
		return nil
	})
	testutil.ExpectResponse(t, "http://"+address+"/healthz", http.StatusOK, "ok")
	testutil.ExpectResponse(t, "http://"+address+"/metrics", http.StatusOK,
		`quorate_run_stuck{quorate_pipeline="default/late",quorate_run_id=`,
		`quorate_run_progress_age_seconds{k8s_node_name="late-c"`, `quorate_action_duration_seconds_count{quorate_phase="Running"}`)
	journals := m.Client().CoreV1().ConfigMaps("default")
	for name := range addLearnerAt {
		testutil.ExpectEqual(t, "the locks of "+name, 1, f.readEtcdState(name).Keys)
		// With foreground deletion, the garbage collector deletes the journal first.
		testutil.NoError(t, journals.Delete(t.Context(), name+"-journal", metav1.DeleteOptions{}))
		testutil.NoError(t, m.replacements.Delete(t.Context(), name, metav1.DeleteOptions{}))
	}
	for name := range addLearnerAt {
		lab.WaitUntil(t, "the deletion of "+name, func(ctx context.Context) error {
			if _, err := m.replacements.Get(ctx, name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
				return fmt.Errorf("the reasons are %v", infra.countReasons())
			}
			return nil
		})
		testutil.ExpectEqual(t, "the requests of "+name, []string{firstRequests[name], "StopJoin"}, infra.listRequests(name))
		testutil.ExpectEqual(t, "the etcd of "+name, etcdState{Members: 1, Writes: 2}, f.readEtcdState(name))
		if _, err := journals.Get(t.Context(), name+"-journal", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			t.Errorf("the journal of %s: %v, expected NotFound", name, err)
		}
	}
}

const reconcileCountMetric = "controller_runtime_reconcile_time_seconds_count"

// fetchMetric returns the value of a metric, or 0 if it is unavailable.
func fetchMetric(ctx context.Context, address, name string) (value float64) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/metrics", nil)
	if err != nil {
		return 0
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return 0
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body)
	if match := regexp.MustCompile(`\n` + name + `\S* (\S+)\n`).FindSubmatch(text); match != nil {
		value, _ = strconv.ParseFloat(string(match[1]), 64)
	}
	return value
}

func forEachConcurrently(t testing.TB, names []string, f func(name string) error) {
	var group errgroup.Group
	group.SetLimit(16)
	for _, name := range names {
		group.Go(func() error { return f(name) })
	}
	testutil.NoError(t, group.Wait())
}
