package recovery_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// The example runs on the cluster's only node, without an inventory.
func TestRecover_RollsBackOneNode_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{ClusterConfiguration: ecdsaKeysConfig})
	o := newLocalOperator(t, c, "cp1")
	runStages(t,
		stage{"rejects an unsafe call", func(t *testing.T) { testRejections(t, o) }},
		stage{"restores a deleted namespace", func(t *testing.T) { testDeletedNamespace(t, o) }},
		stage{"starts the old control plane when aborted", func(t *testing.T) { testAbort(t, o) }},
		stage{"resumes after a kill at each action", func(t *testing.T) { testKills(t, o) }},
		stage{"returns to before an upgrade", func(t *testing.T) { testBeforeUpgrade(t, o) }},
	)
}

func testRejections(t *testing.T, o *operator) {
	snapshot := saveSnapshot(t, o.node)
	content, err := os.ReadFile(snapshot)
	testutil.NoError(t, err)
	content[len(content)/2] ^= 1
	testutil.NoError(t, os.WriteFile(o.resolvePath("corrupt.db"), content, 0o600))

	o.expectRejected(t, "--survivor", "EtcdHasQuorum", "--rejoin")
	o.expectRejected(t, "--snapshot "+snapshot, "EtcdHasQuorum", "--roll-back")
	o.expectRejected(t, "--roll-back --snapshot "+o.resolvePath("corrupt.db"), "does not match its digest")
	o.expectRejected(t, "--before-upgrade", "no node has the record of an upgrade")
	o.run(t, "--dry-run --roll-back --snapshot "+snapshot, "is lost", "stop the control plane on cp1", "restart the kubelets of cp1")
	testutil.ExpectEqual(t, "the kept data directories", 0, len(listKeptData(t, o.node)))
}

func testDeletedNamespace(t *testing.T, o *operator) {
	location := t.TempDir()
	writer := startArchiveWriter(t, o.node, archive.Directory(location), location)
	writer.waitUntilDurable(t, o.node)
	o.Kubectl(t, "create", "namespace", "shop")
	o.Kubectl(t, "-n=shop", "create", "secret", "generic", "key", "--from-literal=key=value")
	o.Kubectl(t, "-n=shop", "create", "deployment", "web", "--image", lab.PauseImage)
	o.Kubectl(t, "-n=shop", "rollout", "status", "deployment/web")
	writer.waitUntilDurable(t, o.node)
	time.Sleep(time.Second)
	deletionTime := time.Now()
	o.Kubectl(t, "delete", "namespace", "shop")
	createMarker(t, o.node, "after-deletion")
	lastRevision := writer.waitUntilDurable(t, o.node)

	o.run(t, writer.args+" --time "+deletionTime.Add(-time.Second).Format(time.RFC3339Nano), "every write in between is lost")

	expectMarkers(t, o.node, map[string]bool{"after-deletion": false})
	testutil.ExpectEqual(t, "the Secret", "dmFsdWU=", strings.TrimSpace(o.Kubectl(t, "-n=shop", "get", "secret/key", "-o=jsonpath={.data.key}")))
	lab.WaitUntil(t, "the restored pod's container", func(ctx context.Context) error {
		pods, err := newClient(o.node).CoreV1().Pods("shop").List(ctx, metav1.ListOptions{})
		if err != nil || len(pods.Items) != 1 || len(pods.Items[0].Status.ContainerStatuses) != 1 {
			return fmt.Errorf("got %v and error %w, expected one pod", pods, err)
		}
		if state := pods.Items[0].Status.ContainerStatuses[0].State; state.Running == nil || state.Running.StartedAt.Time.Before(deletionTime) {
			return fmt.Errorf("got state %v, expected a container that has started since the restore", state)
		}
		return nil
	})
	expectStaleWatchRejected(t, o.node, lastRevision)
	testutil.ExpectEqual(t, "the kept data directories", 1, len(listKeptData(t, o.node)))
	expectRecovered(t, o.node)
	if revision := writer.waitUntilDurable(t, o.node); revision <= lastRevision {
		t.Errorf("the revision is %d, expected more than %d", revision, lastRevision)
	}
}

// expectStaleWatchRejected checks that a client of the old cluster is told to list again.
func expectStaleWatchRejected(t *testing.T, n *lab.Node, oldRevision int64) {
	t.Helper()
	watch, err := newClient(n).CoreV1().ConfigMaps(corev1.NamespaceDefault).Watch(t.Context(), metav1.ListOptions{ResourceVersion: fmt.Sprint(oldRevision)})
	if err == nil {
		defer watch.Stop()
		err = apierrors.FromObject((<-watch.ResultChan()).Object)
	}
	if !apierrors.IsResourceExpired(err) {
		t.Errorf("a watch from revision %d returned %v, expected 410 Gone", oldRevision, err)
	}
}

func testAbort(t *testing.T, o *operator) {
	args := "--roll-back --snapshot " + saveSnapshot(t, o.node)
	createMarker(t, o.node, "before-abort")
	keptData := listKeptData(t, o.node)
	o.execute(t, func(line string) bool { return strings.Contains(line, "waiting") && strings.Contains(line, "approve") },
		append(strings.Fields(args), "--require-approval", "restore etcd")...)
	testutil.ExpectEqual(t, "the active manifests", "", strings.TrimSpace(o.node.Run(t, "ls", "/etc/kubernetes/manifests")))
	exitCode, _ := o.execute(t, nil, append(strings.Fields(args), "--require-approval", "restore etcd", "--abort")...)
	testutil.ExpectEqual(t, "the exit code", 0, exitCode)
	expectMarkers(t, o.node, map[string]bool{"before-abort": true})
	testutil.ExpectEqual(t, "the kept data directories", keptData, listKeptData(t, o.node))
}

func testKills(t *testing.T, o *operator) {
	createMarker(t, o.node, "before-snapshot")
	snapshot, keptCount := saveSnapshot(t, o.node), len(listKeptData(t, o.node))
	createMarker(t, o.node, "after-snapshot")
	o.runWithKills(t, "--roll-back --snapshot "+snapshot)
	expectMarkers(t, o.node, map[string]bool{"before-snapshot": true, "after-snapshot": false})
	testutil.ExpectEqual(t, "the kept data directories", keptCount+1, len(listKeptData(t, o.node)))
	expectRecovered(t, o.node)
}

func runUpgrade(t *testing.T, n *lab.Node, args ...string) string {
	t.Helper()
	return n.Run(t, testbin.Example(t, "upgrade-node"), append(args,
		"--to", lab.New, "--kubeadm", lab.Binary(t, lab.New, "kubeadm"), "--kubeadm-config", lab.UpgradeConfig, "--state-dir", stateDirectory)...)
}

// Two of three nodes are upgraded, each by its own run, so the snapshot of the first run must be selected.
func TestRecover_ReturnsFromPartialUpgrade_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{ControlPlanes: 3, ClusterConfiguration: ecdsaKeysConfig})
	o, nodes := newRemoteOperator(t, c), c.ControlPlanes()
	createMarker(t, nodes[0], "before-upgrade")
	c.WaitSystemPods(t)
	t.Log(runUpgrade(t, nodes[1]))
	createMarker(t, nodes[0], "between-runs")
	t.Log(runUpgrade(t, nodes[0]))

	o.run(t, "--before-upgrade", "the upgrade from "+lab.Old+" to "+lab.New, "etcd has 3 voters")

	expectRecovered(t, nodes...)
	for _, n := range nodes {
		expectMarkers(t, n, map[string]bool{"before-upgrade": true, "between-runs": false})
		version, err := newClient(n).Discovery().ServerVersion()
		testutil.NoError(t, err)
		testutil.ExpectEqual(t, "the apiserver on "+n.Name, lab.Old, version.GitVersion)
	}
	for _, member := range observeEtcd(t, nodes[0]).Members {
		testutil.ExpectEqual(t, "etcd on "+member.Name, testbin.Etcd36, member.Version)
	}
}

func testBeforeUpgrade(t *testing.T, o *operator) {
	readManifests := func() string { return o.node.Run(t, "sh", "-c", "cat /etc/kubernetes/manifests/*") }
	createMarker(t, o.node, "before-upgrade")
	o.WaitSystemPods(t)
	oldManifests := readManifests()
	t.Log(runUpgrade(t, o.node))
	createMarker(t, o.node, "after-upgrade")
	testutil.ExpectEqual(t, "etcd's version after the upgrade", testbin.Etcd37, observeEtcd(t, o.node).Members[0].Version)
	newSnapshot := saveSnapshot(t, o.node)

	o.run(t, "--before-upgrade", "the upgrade from "+lab.Old+" to "+lab.New)

	expectMarkers(t, o.node, map[string]bool{"before-upgrade": true, "after-upgrade": false})
	testutil.ExpectEqual(t, "the manifests", oldManifests, readManifests())
	version, err := newClient(o.node).Discovery().ServerVersion()
	testutil.NoError(t, err)
	testutil.ExpectEqual(t, "the versions", []string{lab.Old, testbin.Etcd36}, []string{version.GitVersion, observeEtcd(t, o.node).Members[0].Version})
	expectRecovered(t, o.node)
	o.expectRejected(t, "--before-upgrade", "already has its manifests")
	o.expectRejected(t, "--roll-back --snapshot "+newSnapshot, "the snapshot is from etcd 3.7")
	o.WaitSystemPods(t)
	expectContains(t, runUpgrade(t, o.node, "--dry-run"), "kubeadm upgrade apply")
}
