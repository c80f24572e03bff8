package kubeadm_test

import (
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/history"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// runStage ends the test if a stage fails, because the later ones share its cluster.
func runStage(t *testing.T, name string, stage func(*testing.T)) {
	t.Helper()
	if !t.Run(name, stage) {
		t.FailNow()
	}
}

// replaceFile replaces the content of a node's file until the test ends.
func replaceFile(t *testing.T, n *lab.Node, path, text string) {
	t.Helper()
	original := n.ReadFile(t, path)
	n.WriteFile(t, path, text)
	t.Cleanup(func() { n.WriteFile(t, path, original) })
}

func expectAbsent(tb testing.TB, text string, unexpected ...string) {
	tb.Helper()
	for _, part := range unexpected {
		if strings.Contains(text, part) {
			tb.Errorf("the output has %q", part)
		}
	}
}

func runDoctor(t *testing.T, n *lab.Node, expectedStatus int, args ...string) string {
	t.Helper()
	cmd := n.Command(t.Context(), testbin.Example(t, "doctor"), args...)
	out, err := cmd.CombinedOutput()
	if t.Logf("doctor:\n%s", out); cmd.ProcessState == nil || cmd.ProcessState.ExitCode() != expectedStatus {
		t.Fatalf("doctor ended with %v, expected status %d", err, expectedStatus)
	}
	return string(out)
}

func TestNode_ClusterWithHistory(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{Addons: true, ClusterConfiguration: ecdsaKeysConfig})
	n := c.Node("cp1")
	c.Kubectl(t, "-n=kube-system", "rollout", "restart", "deployment/coredns")
	c.Kubectl(t, "-n=kube-system", "scale", "deployment/coredns", "--replicas=1")
	c.WaitSystemPods(t)
	expectAbsent(t, runDoctor(t, n, 0, "--to", lab.New), "LocalEdit", "not checked")
	c.Kubectl(t, "-n=kube-system", "set", "env", "daemonset/kube-proxy", "FTP_PROXY=own.test")
	history.Apply(t, c)

	manifestsBefore, serversBefore := readManifests(t, n), listServerContainers(t, n)
	listFiles := func(t *testing.T) string {
		return n.Run(t, "find", "/etc/kubernetes", "-type", "f", "-printf", `%p %T@\n`)
	}
	expectRejected := func(t *testing.T, args []string, expected ...string) {
		t.Helper()
		filesBefore := listFiles(t)
		out := runUpgradeNode(t, n, 1, args...)
		expectContains(t, out, expected...)
		expectAbsent(t, out, history.ProxyPassword, "stack trace")
		expectEqual(t, "the files", filesBefore, listFiles(t))
		expectEqual(t, "the containers", serversBefore, listServerContainers(t, n))
	}
	keep := []string{"--keep-edits"}

	runStage(t, "doctor reports each edit", func(t *testing.T) {
		expectContains(t, runDoctor(t, n, 0), history.Edits...)
		expectContains(t, runDoctor(t, n, 1, "--to", lab.New), history.Edits...)
	})
	runStage(t, "each edit is rejected by name", func(t *testing.T) {
		expectRejected(t, nil, append(slices.Clone(history.Edits), history.RestoredDataDirectory, "LocalEdit")...)
		expectRejected(t, []string{"--dry-run"}, history.Edits...)
	})
	runStage(t, "the data directory cannot be discarded", func(t *testing.T) {
		expectRejected(t, []string{"--discard-edit", strings.Join(history.Edits, ",")}, "EtcdDataChanged", history.RestoredDataDirectory)
	})
	runStage(t, "a kept flag needs its volume", func(t *testing.T) {
		expectRejected(t, []string{"--keep-edits", "--discard-edit=kube-apiserver:volume/policies"}, "/etc/policies/")
	})
	runStage(t, "the administrator's certificate in kubelet.conf", func(t *testing.T) {
		replaceFile(t, n, "/etc/kubernetes/kubelet.conf", n.ReadFile(t, "/etc/kubernetes/admin.conf"))
		expectRejected(t, keep, "kubelet.conf")
	})
	runStage(t, "a broken patch for an add-on", func(t *testing.T) {
		n.WriteFile(t, "/etc/broken/corednsdeployment+json.json", `[{"op": "remove", "path": "/spec/absent"}]`)
		n.WriteFile(t, "/etc/broken.yaml", upgradeConfigHeader+"apply: {patches: {directory: /etc/broken}}\n")
		expectRejected(t, []string{"--keep-edits", "--kubeadm-config=/etc/broken.yaml"}, "KubeadmFailed", "CoreDNS Deployment")
	})
	runStage(t, "a kept sidecar needs its volume", func(t *testing.T) {
		c.Kubectl(t, "-n=kube-system", "rollout", "pause", "deployment/coredns")
		c.Kubectl(t, "-n=kube-system", "patch", "deployment/coredns", "-p", `{"spec": {"template": {"spec": {
			"volumes": [{"name": "x", "emptyDir": {}}],
			"containers": [{"name": "sidecar", "image": "sidecar", "volumeMounts": [{"name": "x", "mountPath": "/x"}]}]}}}}`)
		expectRejected(t, []string{"--keep-edits", "--discard-edit=coredns:volume/x"}, "with its kept edits", "volumeMounts")
		c.Kubectl(t, "-n=kube-system", "patch", "deployment/coredns", "-p", `{"spec": {"template": {"spec": {
			"volumes": [{"name": "x", "$patch": "delete"}],
			"containers": [{"name": "sidecar", "$patch": "delete"}]}}}}`)
		c.Kubectl(t, "-n=kube-system", "rollout", "resume", "deployment/coredns")
	})
	runStage(t, "an edit of the DNS Service cannot be kept", func(t *testing.T) {
		c.Kubectl(t, "-n=kube-system", "patch", "service/kube-dns", "-p", `{"spec": {"internalTrafficPolicy": "Local"}}`)
		expectRejected(t, keep, "coredns:service/internalTrafficPolicy", "addon/coredns")
		c.Kubectl(t, "-n=kube-system", "patch", "service/kube-dns", "-p", `{"spec": {"internalTrafficPolicy": "Cluster"}}`)
	})
	runStage(t, "CoreDNS is newer than kubeadm's", func(t *testing.T) {
		image := c.Kubectl(t, "-n=kube-system", "get", "deployment/coredns", "-o=jsonpath={..image}")
		c.Kubectl(t, "-n=kube-system", "rollout", "pause", "deployment/coredns")
		c.Kubectl(t, "-n=kube-system", "set", "image", "deployment/coredns", "coredns=registry.k8s.io/coredns/coredns:v1.99.0")
		expectRejected(t, keep, "CoreDNSMigration", "1.99.0", "addon/coredns")
		c.Kubectl(t, "-n=kube-system", "set", "image", "deployment/coredns", "coredns="+image)
		c.Kubectl(t, "-n=kube-system", "rollout", "resume", "deployment/coredns")
	})
	runStage(t, "the Corefile has an unknown plugin", func(t *testing.T) {
		c.Kubectl(t, "-n=kube-system", "patch", "configmap/coredns", "-p", `{"data": {"Corefile": ".:53 {\n    ready\n    redisc\n}\n"}}`)
		expectRejected(t, keep, "CoreDNSUnsupportedPlugins", "redisc")
		config := n.ReadFile(t, lab.UpgradeConfig)
		replaceFile(t, n, lab.UpgradeConfig, strings.ReplaceAll(config, "SystemVerification", "CoreDNSUnsupportedPlugins"))
		runUpgradeNode(t, n, 0, "--keep-edits", "--dry-run")
		c.Kubectl(t, "-n=kube-system", "patch", "configmap/coredns", "-p", `{"data": {"Corefile": ".:53 {\n    ready\n}\n"}}`)
	})
	runStage(t, "a rootless control plane", func(t *testing.T) {
		editClusterConfiguration(t, c, "clusterName:", "featureGates: {RootlessControlPlane: true}\nclusterName:")
		expectRejected(t, keep, "RootlessControlPlane")
	})
	runStage(t, "the plan shows each diff and no step without actions", func(t *testing.T) {
		out := runUpgradeNode(t, n, 0, "--keep-edits", "--dry-run")
		expectContains(t, out, "-    image: "+lab.OldEtcdImage, "+    image: "+lab.NewEtcdImage,
			"+    image: registry.k8s.io/kube-scheduler:"+lab.New, "keep kube-apiserver:--audit-log-path")
		expectAbsent(t, out, "not needed", "minimum patch", history.ProxyPassword)
		expectEqual(t, "the manifests", manifestsBefore, readManifests(t, n))
	})
	runStage(t, "the edits are kept, whatever the caller's environment", func(t *testing.T) {
		// kubeadm-config gets a removed feature gate, and the target version, as some installers record it in advance.
		config := c.Kubectl(t, "-n=kube-system", "get", "configmap/kubeadm-config", "-o=jsonpath={.data.ClusterConfiguration}")
		config = "featureGates: {PublicKeysECDSA: true}\n" + strings.NewReplacer(lab.Old, lab.New, "ECDSA-P256", "RSA-2048").Replace(config)
		c.Kubectl(t, "-n=kube-system", "patch", "configmap/kubeadm-config", "-p",
			`{"data": {"ClusterConfiguration": `+strconv.Quote(config)+`}}`)
		c.Kubectl(t, "delete", "clusterrolebinding", "kubeadm:apiserver-kubelet-client")
		const kubeconfig = "/etc/kubernetes/kubelet.conf"
		replaceFile(t, n, kubeconfig, strings.ReplaceAll(n.ReadFile(t, kubeconfig), n.IP+":6443", lab.Endpoint))
		expectContains(t, runUpgradeNode(t, n, 0, "--keep-edits", "--dry-run"), "restarts the kubelet")

		cmd := newUpgradeCommand(t, n, "--keep-edits")
		cmd.Env = append(cmd.Env, "HTTPS_PROXY=http://127.0.0.1:9", "no_proxy=caller.test")
		out, err := cmd.CombinedOutput()
		t.Logf("upgrade-node:\n%s", out)
		testutil.NoError(t, err)
		expectContains(t, string(out), "kubeadm upgrade apply")
		expectNodeVersions(t, n, lab.New, testbin.Etcd37)
		history.Verify(t, c)
		addons := c.Kubectl(t, "-n=kube-system", "get", "daemonset/kube-proxy", "deployment/coredns",
			"clusterrolebinding/kubeadm:apiserver-kubelet-client", "-o=yaml")
		expectContains(t, addons, "own.test", "kube-proxy:"+lab.New)
		for _, text := range readManifests(t, n) {
			expectAbsent(t, text+addons, "HTTPS_PROXY", "caller.test")
		}
		expectContains(t, n.ReadFile(t, "/etc/kubernetes/pki/apiserver.key"), "EC PRIVATE KEY")
		expectAbsent(t, n.ReadFile(t, stateDir+"/journal.json"), history.ProxyPassword)
	})
	runStage(t, "later runs keep them without the option", func(t *testing.T) {
		expectAbsent(t, runUpgradeNode(t, n, 0), "acting")
		plan := runUpgradeNode(t, n, 0, "--dry-run", "--discard-edit=kube-apiserver:--tls-min-version")
		expectContains(t, plan, "-    - --tls-min-version=VersionTLS13")
		editClusterConfiguration(t, c, "apiServer: {}", "apiServer: {extraArgs: [{name: tls-min-version, value: VersionTLS12}]}")
		expectContains(t, runUpgradeNode(t, n, 1), "kube-apiserver:--tls-min-version", "VersionTLS12")
	})
}

// After Render, the operator edits CoreDNS, and replaces kube-proxy with another product.
func TestFinish_AddonsChangedDuringRun(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{Addons: true, ClusterConfiguration: ecdsaKeysConfig})
	n := c.Node("cp1")
	c.WaitSystemPods(t)
	recipe := kubeadm.Node{Host: n.Host(), Options: newRecipeOptions(t, n)}
	pipeline := upgrade.Pipeline{Name: "upgrade", Steps: recipe.Steps(), Journal: upgrade.FileJournal(t.TempDir() + "/journal")}
	changeAddons := sync.OnceFunc(func() {
		c.Kubectl(t, "-n=kube-system", "set", "resources", "deployment/coredns", "--limits=memory=321Mi")
		c.Kubectl(t, "-n=kube-system", "delete", "daemonset,configmap", "kube-proxy")
	})
	pipeline.OnEvent = func(e upgrade.Event) {
		if e.Step == (kubeadm.Snapshot{}).Name() {
			changeAddons()
		}
	}
	err := pipeline.Run(t.Context())
	if upgrade.ClassOf(err) != upgrade.NeedsOperator || !strings.Contains(err.Error(), "coredns:resources") {
		t.Fatalf("the run ended with %v, expected a stop that names coredns:resources", err)
	}
	recipe.KeepEdits = true
	pipeline.Steps = recipe.Steps()
	testutil.NoError(t, pipeline.Run(t.Context()))
	addons := c.Kubectl(t, "-n=kube-system", "get", "daemonset,deployment", "-o=yaml")
	expectContains(t, addons, "321Mi")
	expectAbsent(t, addons, "kube-proxy")
}

// The manifest stays as it is, but the directory behind its hostPath is replaced with an older copy.
func TestSwap_EtcdStartsOnStaleData(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{
		Version: lab.New, ClusterConfiguration: ecdsaKeysConfig + "\netcd: {local: {extraArgs: [{name: heartbeat-interval, value: '90'}]}}",
	})
	n := c.Node("cp1")
	c.WaitSystemPods(t)
	addExtraArgument(t, c, "heartbeat-interval", "max-wals", "6")
	n.Run(t, "sh", "-ec", "pkill -STOP -x etcd; cp -a /var/lib/etcd /var/lib/etcd-stale; pkill -CONT -x etcd")
	// The load balancer may have marked the apiserver as down while etcd was paused.
	c.Kubectl(t, "--server=https://"+n.IP+":6443", "create", "configmap", "newer")
	n.Run(t, "sh", "-ec", "mv /var/lib/etcd /var/lib/etcd-live; mv /var/lib/etcd-stale /var/lib/etcd")
	expectContains(t, runUpgradeNode(t, n, 1), "EtcdDataChanged", "the member's revision is")
}

// This run also provides the transcript of a successful upgrade of one node.
func TestRender_ExternalCAWithoutSuperAdmin(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{ClusterConfiguration: ecdsaKeysConfig})
	n := c.Node("cp1")
	c.WaitSystemPods(t)
	n.Run(t, "rm", "/etc/kubernetes/pki/ca.key", "/etc/kubernetes/super-admin.conf")
	recipe := kubeadm.Node{Host: n.Host(), Options: newRecipeOptions(t, n)}
	recipe.DiscardEdits = []string{
		"kube-controller-manager:--cluster-signing-cert-file", "kube-controller-manager:--cluster-signing-key-file",
	}
	runAndCompareTranscript(t, "node-success", recipe.Steps())
	expectNodeVersions(t, n, lab.New, testbin.Etcd37)

	// kubeadm skips each pod whose manifest it would not change.
	rendered := readManifests(t, n)
	expectContains(t, rendered["kube-controller-manager.yaml"], "--cluster-signing-key-file=\n")
	c.WaitSystemPods(t)
	n.Run(t, lab.Binary(t, lab.New, "kubeadm"), "upgrade", "apply", "phase", "control-plane", "--config", lab.UpgradeConfig)
	expectEqual(t, "the manifests after kubeadm's own upgrade", rendered, readManifests(t, n))
}
