package rollout_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/testing/e2e/apiload"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// countEmulating returns the number of apiservers that run the new release and emulate the old one.
func countEmulating(tb testing.TB, c *lab.Cluster) (count int) {
	tb.Helper()
	for _, n := range c.ControlPlanes() {
		info := testutil.Must(kubernetes.NewForConfigOrDie(n.RESTConfig()).ServerVersion())
		if info.GitVersion == lab.New && info.EmulationMinor == strings.Split(lab.Old, ".")[1] {
			count++
		}
	}
	return count
}

func readAllManifests(tb testing.TB, c *lab.Cluster) (texts []string) {
	tb.Helper()
	for _, n := range c.ControlPlanes() {
		texts = append(texts, n.Run(tb, "sh", "-c", "cat /etc/kubernetes/manifests/*"))
	}
	return texts
}

func TestCluster_ReversibleUnderLoad_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{ControlPlanes: 3, ClusterConfiguration: ecdsaKeysConfig})
	i := newInstaller(t, c)
	i.inventory["onNode"] = object{"installKubelet": "false"} // No kubelet may be replaced.
	c.WaitSystemPods(t)
	original := readAllManifests(t, c)
	load := apiload.Start(t, c, apiload.Options{})

	i.run(t, statusKilled, newKillTrigger(t, "acting   control plane 2/3: swap controller-manager"), "--reversible")
	i.run(t, 0, nil, "--reversible")
	expectEqual(t, "the number of emulating apiservers", 3, countEmulating(t, c))
	expectVersions(t, c, lab.New, testbin.Etcd36)

	// Another machine has neither the journal nor the new kubeadm.
	testutil.NoError(t, os.Remove(i.resolvePath("inventory.yaml.journal")))
	i.inventory["kubeadm"], i.inventory["stateDir"] = "/opt/absent", "/var/lib/revert"
	expectContains(t, i.run(t, 0, nil, "--revert", "--dry-run"), "kube-apiserver:"+lab.Old)
	i.run(t, statusKilled, newKillTrigger(t, "start kube-apiserver"), "--revert")
	i.run(t, 0, nil, "--revert")
	expectVersions(t, c, lab.Old, testbin.Etcd36)
	expectEqual(t, "the manifests", original, readAllManifests(t, c))
	expectEqual(t, "a server is deregistered", false, hasDrainingServer(t, c))
	load.Stop(t).ExpectNoFailure(t)
}

func TestCluster_ReversibleChangesDirection_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{ControlPlanes: 2, Addons: true, ClusterConfiguration: ecdsaKeysConfig})
	i := newInstaller(t, c)
	c.WaitSystemPods(t)
	expectProxyVersion := func(expected string) {
		t.Helper()
		lab.WaitUntil(t, "kube-proxy "+expected, func(ctx context.Context) error {
			proxy, err := c.Client().AppsV1().DaemonSets("kube-system").Get(ctx, "kube-proxy", metav1.GetOptions{})
			if err == nil && !strings.HasSuffix(proxy.Spec.Template.Spec.Containers[0].Image, expected) {
				err = fmt.Errorf("the image is %s", proxy.Spec.Template.Spec.Containers[0].Image)
			}
			return err
		})
	}

	t.Log("revert while no apiserver works, and go forward again in the middle of that revert")
	i.run(t, 0, nil, "--reversible")
	var group sync.WaitGroup
	for _, n := range c.ControlPlanes() {
		group.Go(func() { n.BreakAPIServer(t) })
	}
	group.Wait()
	i.run(t, statusKilled, newKillTrigger(t, "start kube-scheduler"), "--revert")
	expectEqual(t, "the number of emulating apiservers", 0, countEmulating(t, c))
	expectContains(t, i.run(t, 0, nil, "--reversible"), "ending the unfinished run")
	expectEqual(t, "the number of emulating apiservers", 2, countEmulating(t, c))

	t.Log("a half-finished commit can only be finished")
	i.run(t, statusKilled, newKillTrigger(t, "control plane 2/2: check etcd"))
	expectProxyVersion(lab.Old)
	expectContains(t, i.run(t, 1, nil, "--revert"), "unfinished run")
	expectContains(t, i.run(t, 1, nil, "--revert", "--journal", i.resolvePath("other.journal")), "NotReversible")
	i.run(t, 0, nil)
	expectUpgraded(t, c)
	expectEqual(t, "the number of emulating apiservers", 0, countEmulating(t, c))
	expectProxyVersion(lab.New)
}

// BenchmarkReversibleRoundTrip takes three control-plane nodes to the new release and back, under load.
func BenchmarkReversibleRoundTrip(b *testing.B) {
	c := lab.Start(b, lab.Options{ControlPlanes: 3, ClusterConfiguration: ecdsaKeysConfig})
	i := newInstaller(b, c)
	c.WaitSystemPods(b)
	original, load := readAllManifests(b, c), apiload.Start(b, c, apiload.Options{})
	measurePhase := func(phase string) {
		started := time.Now()
		i.run(b, 0, nil, "--"+phase)
		b.ReportMetric(time.Since(started).Seconds(), "s-"+phase)
	}
	for b.Loop() {
		measurePhase("reversible")
		expectEqual(b, "the number of emulating apiservers", 3, countEmulating(b, c))
		measurePhase("revert")
	}
	expectVersions(b, c, lab.Old, testbin.Etcd36)
	expectEqual(b, "the manifests", original, readAllManifests(b, c))
	result := load.Stop(b)
	b.ReportMetric(float64(result.CountFailures()), "failed-requests")
	result.ExpectNoFailure(b)
}
