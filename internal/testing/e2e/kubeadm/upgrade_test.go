package kubeadm_test

import (
	"context"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/hostfault"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// ecdsaKeysConfig saves the time of generating RSA keys.
const ecdsaKeysConfig = "encryptionAlgorithm: ECDSA-P256"

const upgradeConfigHeader = "apiVersion: kubeadm.k8s.io/v1beta4\nkind: UpgradeConfiguration\n"

// customizedOptions has extra arguments, which the tests edit, and a patch.
var customizedOptions = lab.Options{
	ClusterConfiguration: `
apiServer: {extraArgs: [{name: event-ttl, value: 2h}]}
scheduler: {extraArgs: [{name: kube-api-qps, value: "60"}]}
etcd: {local: {extraArgs: [{name: heartbeat-interval, value: "90"}]}}`,
	Patches: map[string]string{"kube-apiserver+merge.yaml": "metadata: {annotations: {example.test/patched: yes-it-is}}"},
}

func TestNode_UnderLoadMatchesKubeadm(t *testing.T) {
	t.Parallel()
	options := customizedOptions
	options.Addons = true
	c := lab.Start(t, options)
	n := c.Node("cp1")
	c.Kubectl(t, "create", "deployment", "load", "--replicas=20", "--image="+lab.PauseImage)
	c.Kubectl(t, "rollout", "status", "deployment/load")
	workload := c.Kubectl(t, "get", "pods", "-o=jsonpath={..containerID}")
	startList, startWrite := prepareSlowList(t, c, 20*time.Second), prepareDelayedWrite(t, c, n, 15*time.Second)
	certificate := n.ReadFile(t, "/etc/kubernetes/pki/apiserver.crt")

	before := readManifests(t, n)
	expectContains(t, runUpgradeNode(t, n, 0, "--dry-run"), "the whole API is down", "POINT OF NO RETURN")
	expectEqual(t, "the manifests after a dry run", before, readManifests(t, n))
	if _, err := n.Host().Stat(t.Context(), stateDir); err == nil {
		t.Error("the dry run created the state directory")
	}

	stopWriting := startWriter(t, c)
	list, write := startList(), startWrite()
	expectContains(t, runUpgradeNode(t, n, 0), "only watches left")
	expectNodeVersions(t, n, lab.New, testbin.Etcd37)
	if listErr, writeErr := <-list, <-write; listErr != nil || writeErr != nil {
		t.Errorf("requests started before the swap: the LIST: %v; the write: %v", listErr, writeErr)
	}
	stopWriting()
	c.Kubectl(t, "get", "secret", "delayed")

	after, running := readManifests(t, n), listServerContainers(t, n)
	expectContains(t, after["kube-apiserver.yaml"], "--event-ttl=2h", "yes-it-is")
	expectContains(t, c.Kubectl(t, "-n=kube-system", "get", "cm/kubeadm-config", "ds/kube-proxy", "-o=yaml"),
		"kubernetesVersion: "+lab.New, "kube-proxy:"+lab.New)
	n.Run(t, "test", "-s", "/var/lib/kubelet/instance-config.yaml")
	expectEqual(t, "the workload's containers", workload, c.Kubectl(t, "get", "pods", "-o=jsonpath={..containerID}"))
	if certificate == n.ReadFile(t, "/etc/kubernetes/pki/apiserver.crt") {
		t.Error("the apiserver's certificate was not renewed")
	}
	snapshot := strings.TrimSpace(n.Run(t, "find", stateDir, "-name", "etcd.db", "-perm", "600"))
	if _, err := etcdutil.VerifySnapshot(t.Context(), n.Host(), snapshot); err != nil {
		t.Error(err)
	}

	n.WriteFile(t, "/etc/first.yaml",
		upgradeConfigHeader+"node: {imagePullPolicy: Never}\napply: {patches: {directory: "+lab.PatchesDir+"}}\n")
	output := runUpgradeNode(t, n, 0, "--kubeadm-config=/etc/first.yaml") // The first node uses the apply section again.
	if expectContains(t, output, "nothing to do"); strings.Contains(output, "acting") {
		t.Error("the second run took an action")
	}
	c.WaitSystemPods(t)
	n.Run(t, lab.Binary(t, lab.New, "kubeadm"), "upgrade", "apply", "--config", lab.UpgradeConfig)
	expectEqual(t, "the manifests after kubeadm's own upgrade", after, readManifests(t, n))
	expectEqual(t, "the containers after kubeadm's own upgrade", running, listServerContainers(t, n))
	c.AddNode(t, lab.NodeOptions{Version: lab.New}).Join(t)
}

func TestNode_FailuresLeaveControlPlaneHealthy(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, customizedOptions)
	n := c.Node("cp1")
	before, running := readManifests(t, n), listServerContainers(t, n)
	expectRejected := func(t *testing.T, args []string, expected ...string) {
		t.Helper()
		expectContains(t, runUpgradeNode(t, n, 1, args...), expected...)
		expectEqual(t, "the containers", running, listServerContainers(t, n))
		expectNodeVersions(t, n, lab.Old, testbin.Etcd36)
	}

	runStage(t, "the target's image is missing", func(t *testing.T) {
		defer n.RemoveImage(t, lab.NewEtcdImage)()
		n.WriteFile(t, "/etc/never.yaml", upgradeConfigHeader+"apply: {imagePullPolicy: Never, patches: {directory: "+lab.PatchesDir+"}}\n")
		expectRejected(t, []string{"--kubeadm-config=/etc/never.yaml"}, "ImageMissing", lab.NewEtcdImage)
		expectRejected(t, nil, "ImageMissing", lab.NewEtcdImage, "the pull failed")
	})
	runStage(t, "the image that a rollback needs is missing", func(t *testing.T) {
		defer n.RemoveImage(t, lab.OldEtcdImage)()
		expectRejected(t, nil, "ImageMissing", lab.OldEtcdImage)
	})
	runStage(t, "invalid arguments", func(t *testing.T) {
		expectRejected(t, []string{"--kubeadm", lab.Binary(t, lab.Old, "kubeadm")}, "KubeadmSkew")
		expectRejected(t, []string{"--state-dir=/etc/kubernetes/manifests"}, "must be outside")
		n.Run(t, "sh", "-c", "mkdir /var/small && mount -t tmpfs -o size=20m tmpfs /var/small")
		expectRejected(t, []string{"--state-dir=/var/small/state"}, "DiskLow")
	})
	runStage(t, "systemd-tmpfiles deletes only expired snapshots", func(t *testing.T) { testTmpfilesRule(t, n) })
	runStage(t, "a binary rejects a setting", func(t *testing.T) {
		addExtraArgument(t, c, "event-ttl", "etcd-compaction-interval", "often")
		addExtraArgument(t, c, "heartbeat-interval", "no-such-etcd-flag", "true")
		expectRejected(t, nil, "StartupRejected", "etcd-compaction-interval", "no-such-etcd-flag")
		expectRejected(t, []string{"--dry-run"}, "StartupRejected")
	})
	// A port on which the kubelet listens passes every check, and fails only when the pod starts.
	const portInUse = "address already in use"
	runStage(t, "etcd cannot start", func(t *testing.T) {
		addExtraArgument(t, c, "heartbeat-interval", "listen-client-http-urls", "https://127.0.0.1:10248")
		expectContains(t, runUpgradeNode(t, n, 1), "CrashLoop", portInUse, "etcd is rolled back to "+lab.OldEtcdImage)
		expectNodeVersions(t, n, lab.Old, testbin.Etcd36)
		expectEqual(t, "the manifests", before, readManifests(t, n))
	})
	runStage(t, "a failing apiserver does not revert the finished etcd", func(t *testing.T) {
		addExtraArgument(t, c, "event-ttl", "secure-port", "10250")
		expectContains(t, runUpgradeNode(t, n, 1), "CrashLoop", portInUse,
			"etcd stays on "+lab.NewEtcdImage, "kube-apiserver is rolled back to")
		expectNodeVersions(t, n, lab.Old, testbin.Etcd37)
		expectEqual(t, "the apiserver's manifest", before["kube-apiserver.yaml"], readManifests(t, n)["kube-apiserver.yaml"])
	})
	runStage(t, "a failing scheduler does not revert the apiserver that has been ready", func(t *testing.T) {
		addExtraArgument(t, c, "kube-api-qps", "secure-port", "10250")
		expectContains(t, runUpgradeNode(t, n, 1), portInUse, "kube-apiserver stays on", "kube-scheduler is rolled back to")
		expectNodeVersions(t, n, lab.New, testbin.Etcd37)
		expectEqual(t, "the scheduler's manifest", before["kube-scheduler.yaml"], readManifests(t, n)["kube-scheduler.yaml"])
	})
	runStage(t, "succeeds after the fix", func(t *testing.T) {
		runUpgradeNode(t, n, 0)
		expectNodeVersions(t, n, lab.New, testbin.Etcd37)
	})
	runStage(t, "a backup shadows a manifest", func(t *testing.T) {
		n.Run(t, "cp", "/etc/kubernetes/manifests/etcd.yaml", "/etc/kubernetes/manifests/etcd.yaml.bak")
		expectContains(t, runUpgradeNode(t, n, 1), "ManifestShadowed", "etcd.yaml.bak")
	})
}

var actingLine = regexp.MustCompile(`^ *[\d.]+s acting +(.*)`)

// matchNewActions returns a function that is true for the first output line of each action.
func matchNewActions(seen map[string]bool) func(string) bool {
	return func(line string) bool {
		match := actingLine.FindStringSubmatch(line)
		if match == nil || seen[match[1]] {
			return false
		}
		seen[match[1]] = true
		return true
	}
}

func TestNode_ResumeAfterKillAtEachAction(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{ClusterConfiguration: ecdsaKeysConfig})
	n := c.Node("cp1")
	stopWriting := startWriter(t, c)
	killed := map[string]bool{}
	for runAndKill(t, n, matchNewActions(killed)) {
		if len(killed) > 40 {
			t.Fatalf("the run does not finish; killed at: %v", killed)
		}
	}
	expectContains(t, fmt.Sprint(killed), "stop etcd", "start kube-apiserver", "stop kube-scheduler", "kubeadm upgrade apply", "release")
	expectNodeVersions(t, n, lab.New, testbin.Etcd37)
	stopWriting()
	c.Kubectl(t, "get", "--raw=/readyz")
	expectContains(t, c.Kubectl(t, "-n=kube-system", "get", "cm/kubeadm-config", "-o=yaml"), "kubernetesVersion: "+lab.New)
}

func TestCluster_RetriesConnectionLossAtEachCall(t *testing.T) {
	t.Parallel()
	c, connection := lab.Start(t, lab.Options{Workers: 1, ClusterConfiguration: ecdsaKeysConfig}), new(hostfault.FlakyConnection)
	n := c.Node("cp1")
	testutil.NoError(t, connection.Run(t, kubeadm.Cluster{
		Client: c.Client(), Options: newRecipeOptions(t, n), InstallKubelet: kubeadm.ShellOnNode(lab.SwitchKubeletScript(t, lab.New)),
		ControlPlanes: []kubeadm.Machine{{Name: n.Name, Host: connection.Wrap(n.Host())}},
		Workers:       []kubeadm.Machine{{Name: "w1", Host: connection.Wrap(c.Node("w1").Host())}},
	}.Steps()...))
	expectNodeVersions(t, n, lab.New, testbin.Etcd37)
	expectEqual(t, "the kubelets", lab.New+" "+lab.New, c.Kubectl(t, "get", "nodes", "-o=jsonpath={..kubeletVersion}"))
}

func TestNode_RecoversWithoutRunnerAfterKill(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{ClusterConfiguration: ecdsaKeysConfig})
	n := c.Node("cp1")
	// Each line is printed after the previous action has taken effect.
	for _, action := range []string{"stop etcd", "start etcd", "start kube-apiserver"} {
		// The two starts follow each other immediately, so on a loaded machine the previous SIGKILL can arrive after both.
		if action == "start kube-apiserver" && strings.Contains(readManifests(t, n)["kube-apiserver.yaml"], lab.New) {
			t.Log("the previous run was killed after it had started kube-apiserver, and the node has recovered from that")
			break
		}
		before := listContainers(t, n)["kube-apiserver"]
		if !runAndKill(t, n, func(line string) bool { return actingLine.MatchString(line) && strings.Contains(line, action) }) {
			t.Fatalf("the run did not reach %q", action)
		}
		lab.WaitUntil(t, "the recovery of the node", func(ctx context.Context) error {
			if running := listContainers(t, n); len(running) < len(components) || running["kube-apiserver"] == before {
				return fmt.Errorf("the running containers are %v", running)
			}
			return checkAPIServer(ctx, n, "")
		})
	}
	runUpgradeNode(t, n, 0)
	expectNodeVersions(t, n, lab.New, testbin.Etcd37)
}

func TestNode_PatchesAllEtcdMembersBeforeNextMinor(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{ControlPlanes: 2, EtcdVersion: testbin.Etcd36Early, Addons: true, ClusterConfiguration: ecdsaKeysConfig})
	first, second := c.Node("cp1"), c.Node("cp2")
	patch := "--etcd-patch-image=" + lab.PatchedEtcdImage
	getProxyImage := func() string {
		waitForLoadBalancer(t, c)
		return first.Run(t, "kubectl", "--server=https://"+first.IP+":6443", "-n=kube-system", "get", "ds/kube-proxy",
			"-o=jsonpath={..image}")
	}
	stopWriting := startWriter(t, c)

	expectContains(t, runUpgradeNode(t, first, 1, patch), "EtcdPatchTooOld", "cp2", "run this upgrade on each of those nodes")
	expectNodeVersions(t, first, lab.Old, testbin.Etcd36)
	runAndKill(t, second, func(line string) bool { return strings.Contains(line, "stop kube-apiserver") }, patch)
	expectContains(t, second.Run(t, "nft", "list", "table", "inet", "quorate"), "ip daddr "+second.IP, "reject with tcp reset")
	expectContains(t, runUpgradeNode(t, second, 0, patch), "kubeadm upgrade apply")
	if tables := second.Run(t, "nft", "list", "tables"); strings.Contains(tables, "quorate") {
		t.Errorf("the nftables table was not deleted:\n%s", tables)
	}
	expectNodeVersions(t, second, lab.New, testbin.Etcd37)
	expectContains(t, getProxyImage(), lab.Old)
	expectContains(t, runUpgradeNode(t, first, 0, patch), "kubeadm upgrade node")
	expectNodeVersions(t, first, lab.New, testbin.Etcd37)
	expectContains(t, getProxyImage(), lab.New)
	stopWriting()
}

func TestNode_ExternalEtcdIsUnchangedAcrossCrashes(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{ExternalEtcd: true, ClusterConfiguration: ecdsaKeysConfig})
	n := c.Node("cp1")
	getEtcdPID := func() string { return c.Node("etcd").Run(t, "pgrep", "-x", "etcd") }
	before := getEtcdPID()
	node := kubeadm.Node{Name: n.Name, Host: n.Host(), Options: newRecipeOptions(t, n)}
	steptest.Forward(t, steptest.World{
		Steps: node.Steps,
		Done: func(t *testing.T) {
			if err := checkAPIServer(t.Context(), n, lab.New); err != nil {
				t.Fatal(err)
			}
			expectEqual(t, "etcd's process", before, getEtcdPID())
			expectEqual(t, "the number of manifests", 3, len(readManifests(t, n)))
		},
	})

	t.Run("an interrupted kubeadm has removed the socket annotation", func(t *testing.T) {
		const annotation = "kubeadm.alpha.kubernetes.io/cri-socket"
		waitForLoadBalancer(t, c)
		n.Run(t, "rm", "/var/lib/kubelet/instance-config.yaml", stateDir+"/finished-"+lab.New)
		c.Kubectl(t, "annotate", "--overwrite", "node/cp1", annotation+"=unix://"+lab.CRISocket)
		isFinish := func(line string) bool { return strings.Contains(line, "kubeadm upgrade node") }
		runAndKill(t, n, isFinish, "--kubeadm="+installStallingKubeadm(t, n))
		c.Kubectl(t, "annotate", "node/cp1", annotation+"-")
		expectContains(t, runUpgradeNode(t, n, 0), "restore the Node's CRI socket annotation")
		n.Run(t, "test", "-s", "/var/lib/kubelet/instance-config.yaml")
	})
}

// installStallingKubeadm returns the path of a kubeadm whose upgrade command only sleeps.
func installStallingKubeadm(t *testing.T, n *lab.Node) string {
	t.Helper()
	const path = "/opt/stalling-kubeadm"
	n.WriteFile(t, path, "#!/bin/sh\n[ \"$1\" != upgrade ] || [ \"$3\" = --dry-run ] || exec sleep 60\n"+
		"exec '"+lab.Binary(t, lab.New, "kubeadm")+"' \"$@\"\n")
	n.Run(t, "chmod", "+x", path)
	return path
}
