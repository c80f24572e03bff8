package maintenance_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/apiload"
	"github.com/quorate-go/quorate/internal/testing/e2e/history"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const (
	// changedFields changes every component.
	changedFields = `apiServer:
  extraArgs: [{name: event-ttl, value: 2h}]
  extraEnvs: [{name: LAB_SETTING, value: ` + hiddenValue + `}]
  extraVolumes: [{name: extra, hostPath: /var/lib/extra, mountPath: /extra, pathType: DirectoryOrCreate}]
scheduler: {extraArgs: [{name: v, value: "1"}]}
etcd: {local: {extraArgs: [{name: log-level, value: warn}]}}`
	hiddenValue = "h1dden-value"
	// failingFields gives the apiserver the kubelet's port. It accepts the flag, and then cannot start.
	failingFields = `apiServer: {extraArgs: [{name: secure-port, value: "10250"}]}`
)

func TestMaintain_OneNodeWithHistory_Long(t *testing.T) {
	f := newFixture(t, lab.Options{Addons: true})
	history.Apply(t, f.Cluster)
	n := f.Node("cp1")
	t.Run("an absent key or an invalid file changes nothing", func(t *testing.T) {
		before := f.readState(t)
		n.Run(t, "mv", pkiDirectory+"etcd/ca.key", "/var/tmp")
		expectContains(t, f.run(t, 1, "renew-certs"), "CannotSignCertificate", "etcd/ca.key")
		n.Run(t, "mv", "/var/tmp/ca.key", pkiDirectory+"etcd")
		for fields, expected := range map[string]string{
			"scheduler: {extraArgs: [{name: no-such-flag, value: x}]}":                               "unknown flag: --no-such-flag",
			"apiServer: {extraVolumes: [{name: v, hostPath: /etc, mountPath: /v, readonly: true}]}":  "readonly",
			"apiServer: {extraArgs: [{name: service-account-issuer, value: 'https://new.example'}]}": "the issuer of the existing tokens",
			"networking: {serviceSubnet: 10.1.0.0/16}":                                               "networking.serviceSubnet",
			"etcd: {local: {extraArgs: [{name: data-dir, value: /var/tmp}]}}":                        "EtcdDataChanged",
		} {
			expectContains(t, f.run(t, 1, "reconfigure", f.writeFile(t, "invalid.yaml", formatConfig(fields))), expected)
		}
		expectContains(t, f.run(t, 0, "renew-certs", "--dry-run"), "renew the certificates", "stop kube-scheduler")
		testutil.ExpectEqual(t, "the state", before, f.readState(t))
	})
	t.Run("renewal", func(t *testing.T) { f.testRenewal(t, n) })
	t.Run("reconfiguration", func(t *testing.T) {
		f.testFailedReconfiguration(t)
		f.testReconfiguration(t)
		f.run(t, 0, "reconfigure", f.writeFile(t, "removal.yaml", formatConfig("scheduler: {}")))
		if arguments := readArguments(t, n, "kube-scheduler"); strings.Contains(arguments, "--v=1") {
			t.Errorf("the removed flag remains: %s", arguments)
		}
	})
	t.Run("rescue", func(t *testing.T) { f.testRescue(t, n) })
	history.Verify(t, f.Cluster)
}

func TestMaintain_ThreeNodes_Long(t *testing.T) {
	f := newFixture(t, lab.Options{ControlPlanes: 3, Workers: 1})
	worker := f.Node("w1")
	f.useInventory(t, worker)
	t.Run("an unreachable node changes nothing", func(t *testing.T) {
		before := f.readState(t)
		worker.Stop(t, "sshd")
		for _, args := range [][]string{{"renew-certs"}, {"reboot"}, {"reconfigure", f.writeFile(t, "new.yaml", formatConfig(changedFields))}} {
			expectContains(t, f.run(t, 1, args...), "a machine is unreachable: w1")
		}
		worker.Start(t, "sshd")
		testutil.ExpectEqual(t, "the state", before, f.readState(t))
	})
	t.Run("reconfiguration", func(t *testing.T) {
		load := apiload.Start(t, f.Cluster, apiload.Options{Node: worker})
		f.testFailedReconfiguration(t)
		f.testReconfiguration(t)
		load.Stop(t).ExpectOnlyRestartFailures(t, 4, 1) // The failed change stops one apiserver too.
	})
	t.Run("aborted reboot", f.testAbortedReboot)
	t.Run("reboot", func(t *testing.T) { f.testControlPlaneReboot(t, worker) })
	f.useInventory(t, worker)
	t.Run("rescue", func(t *testing.T) { f.testRescue(t, f.Node("cp1"), f.Node("cp2"), worker) })
	t.Run("renewal", func(t *testing.T) { f.testRenewal(t, worker) })
}

func (f *fixture) testRenewal(t *testing.T, loadNode *lab.Node) {
	serials, servers := f.listSerials(t), f.listContainers(t, "etcd", "kube-apiserver")
	controllers := f.listContainers(t, "kube-controller-manager", "kube-scheduler")
	load := apiload.Start(t, f.Cluster, apiload.Options{Node: loadNode})
	expectContains(t, f.run(t, 0, "renew-certs"), "the controllers are active")
	load.Stop(t).ExpectNoFailure(t)
	f.expectRenewed(t, serials)
	testutil.ExpectEqual(t, "the containers of etcd and the apiserver", servers, f.listContainers(t, "etcd", "kube-apiserver"))
	restarted := f.listContainers(t, "kube-controller-manager", "kube-scheduler")
	for pod, id := range controllers {
		if restarted[pod] == id || restarted[pod] == "" {
			t.Errorf("%s has container %q, and had %s", pod, restarted[pod], id)
		}
	}
	f.expectWorking(t, "after-renewal")
}

func (f *fixture) testRescue(t *testing.T, rebooted ...*lab.Node) {
	f.expireCertificates(t, rebooted...)
	serials := f.listSerials(t)
	expectContains(t, f.run(t, 0, "renew-certs"), "expired certificate(s) on cp1")
	f.expectRenewed(t, serials)
	f.expectWorking(t, "after-rescue")
}

func (f *fixture) testFailedReconfiguration(t *testing.T) {
	before := f.readState(t)
	output := f.run(t, 1, "reconfigure", f.writeFile(t, "failing.yaml", formatConfig(failingFields)))
	expectContains(t, output, "CrashLoop", "is rolled back")
	if strings.Contains(output, "control plane 2/") {
		t.Error("the run continued after the first node")
	}
	testutil.ExpectEqual(t, "the state", before, f.readState(t))
	f.expectReleased(t)
}

func (f *fixture) testReconfiguration(t *testing.T) {
	file := f.writeFile(t, "new.yaml", "\ufeff"+strings.ReplaceAll(formatConfig(changedFields), "\n", "\r\n"))
	before := f.readState(t)
	plan := f.run(t, 0, "reconfigure", file, "--dry-run")
	expectContains(t, plan, "kubeadm-config (new)", "name: event-ttl", "--event-ttl=2h", "--log-level=warn", "mountPath: /extra")
	testutil.ExpectEqual(t, "the state after a dry run", before, f.readState(t))

	output := f.runUntil(t, statusKilled, "start etcd from", "reconfigure", file)
	expectContains(t, output, "kubeadm-config (new)")
	if output += f.run(t, 0, "reconfigure", file); strings.Contains(plan+output, hiddenValue) {
		t.Error("the output contains the value of an environment variable")
	}
	expectContains(t, f.readClusterConfiguration(t), "name: event-ttl", hiddenValue, "mountPath: /extra", "name: log-level")
	for _, n := range f.ControlPlanes() {
		expectContains(t, readArguments(t, n, "kube-apiserver"), "--event-ttl=2h")
		expectContains(t, readArguments(t, n, "etcd"), "--log-level=warn")
		expectContains(t, readArguments(t, n, "kube-scheduler"), "--v=1")
		expectContains(t, n.ReadFile(t, "/etc/kubernetes/manifests/kube-apiserver.yaml"), hiddenValue, "path: /var/lib/extra")
	}
	if strings.Contains(output, "stop kube-controller-manager") {
		t.Error("a pod without a change was restarted")
	}
	after := f.readState(t)
	expectContains(t, f.run(t, 0, "reconfigure", file), "not needed")
	testutil.ExpectEqual(t, "the state after a repeated run", after, f.readState(t))
	f.expectReleased(t)
}

// testAbortedReboot checks that an abort restores a control-plane node that was stopped, and did not reboot.
func (f *fixture) testAbortedReboot(t *testing.T) {
	args := []string{"reboot", "--reboot-command", "exit 1", "--reboot-timeout=3s"}
	expectContains(t, f.run(t, 1, args...), "stop the kubelet and kube-apiserver", "NodeNotReturned")
	testutil.ExpectEqual(t, "the running apiservers", 2, len(f.listContainers(t, "kube-apiserver")))
	expectContains(t, f.run(t, 1, append(args, "--abort")...), "Aborted", "start the kubelet", "remove the reboot mark")
	f.expectControlPlaneRestored(t)
}

const daemonSetManifest = `apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec: {selector: {matchLabels: {app: agent}},
  template: {metadata: {labels: {app: agent}}, spec: {tolerations: [{operator: Exists}], containers: [{name: agent, image: "%s"}]}}}`

// singleReplicaManifest has a budget that only a surge can satisfy.
const singleReplicaManifest = `apiVersion: apps/v1
kind: Deployment
metadata: {name: single}
spec: {selector: {matchLabels: {app: single}}, template: {metadata: {labels: {app: single}}, spec: {nodeSelector: {%s},
  tolerations: [{key: node-role.kubernetes.io/control-plane, operator: Exists}], containers: [{name: main, image: "%s"}]}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: single}
spec: {maxUnavailable: 0, selector: {matchLabels: {app: single}}}`

// startSingleReplica creates a Deployment and polls its pods. The returned function checks that the pod has moved,
// and that each poll has found a Ready one.
func (f *fixture) startSingleReplica(t *testing.T, nodeSelector string) (expectAlwaysReady func()) {
	f.Kubectl(t, "apply", "-f", f.writeFile(t, "single.yaml", fmt.Sprintf(singleReplicaManifest, nodeSelector, lab.PauseImage)))
	f.Kubectl(t, "wait", "poddisruptionbudget/single", "--for=jsonpath={.status.currentHealthy}=1", "--timeout=3m")
	ctx, cancel := context.WithCancel(t.Context())
	client, servingNodes, outageCount := f.Client(), map[string]bool{}, 0
	var poller sync.WaitGroup
	poller.Go(func() {
		for syncutil.Sleep(ctx, 200*time.Millisecond) == nil {
			pods, err := client.CoreV1().Pods("default").List(ctx, metav1.ListOptions{LabelSelector: "app=single"})
			if err != nil {
				continue
			}
			isServing := func(pod corev1.Pod) bool { return kubeutil.IsPodReady(&pod) && pod.DeletionTimestamp == nil }
			if index := slices.IndexFunc(pods.Items, isServing); index >= 0 {
				servingNodes[pods.Items[index].Spec.NodeName] = true
			} else {
				outageCount++
			}
		}
	})
	return func() {
		cancel()
		if poller.Wait(); outageCount > 0 || len(servingNodes) < 2 {
			t.Errorf("%d polls found no Ready pod; the pod has served on %v, expected at least two nodes", outageCount, servingNodes)
		}
	}
}

func (f *fixture) testControlPlaneReboot(t *testing.T, loadNode *lab.Node) {
	f.Kubectl(t, "apply", "-f", f.writeFile(t, "agent.yaml", fmt.Sprintf(daemonSetManifest, lab.PauseImage)))
	f.Kubectl(t, "rollout", "status", "daemonset/agent", "--timeout=3m")
	f.useInventory(t) // The worker is not listed, and runs the load.
	f.enableReboots(t)
	expectAlwaysReady := f.startSingleReplica(t, `node-role.kubernetes.io/control-plane: ""`)
	load := apiload.Start(t, f.Cluster, apiload.Options{Node: loadNode})
	health := f.observeEtcd(t)
	leader, _ := health.Member(health.Leader)

	expectContains(t, f.run(t, 1, "reboot"), "BudgetNeverAllows")
	args := []string{"reboot", "--surge", "--patch", "echo >>/var/lib/patched"}
	output := f.runUntil(t, statusKilled, "control plane health check failed", args...)
	output += f.run(t, 0, args...)
	load.Stop(t).ExpectOnlyRestartFailures(t, 3, 1)
	expectAlwaysReady()
	expectContains(t, output, "control plane 3/3: "+leader.Name+": move the leadership")
	testutil.ExpectEqual(t, "the leadership transfers", 1, strings.Count(output, "move the leadership"))
	f.expectRebootCounts(t, map[string]int{"cp1": 1, "cp2": 1, "cp3": 1})
	for _, n := range f.ControlPlanes() {
		testutil.ExpectEqual(t, "the patches of "+n.Name, "\n", n.ReadFile(t, "/var/lib/patched"))
	}
	f.expectWorking(t, "after-reboot")
}

func TestMaintain_RebootHaltsAndIsNotFenced_Long(t *testing.T) {
	f := newFixture(t, lab.Options{Workers: 1})
	f.useInventory(t, f.Workers()...)
	f.Kubectl(t, "create", "deployment", "web", "--image", lab.PauseImage)
	mayBoot := make(chan struct{})
	f.whileOff = func(n *lab.Node) {
		if n.Name == "w1" {
			select {
			case <-mayBoot:
			case <-t.Context().Done():
			}
		}
	}
	f.enableReboots(t)

	closedWindow := time.Now().UTC().Add(2*time.Hour).Format("15:04") + "-" + time.Now().UTC().Add(3*time.Hour).Format("15:04")
	f.runUntil(t, statusKilled, "is closed", "reboot", "--window", closedWindow, "--journal", f.directory+"/window.journal")
	f.expectReleased(t)
	f.expectRebootCounts(t, map[string]int{})

	f.runUntil(t, statusKilled, "mark w1 as rebooting", "reboot")
	expectContains(t, f.run(t, 1, "reboot", "--reboot-timeout=3s"), "NodeNotReturned")
	if f.observeEtcd(t).Lock == nil {
		t.Error("the halted run has released the lock")
	}
	expectFenceWithheld(t, f, "w1")
	close(mayBoot)
	f.run(t, 0, "reboot")
	f.expectRebootCounts(t, map[string]int{"cp1": 1, "w1": 1})
	f.expectWorking(t, "after-reboot")
}

// expectFenceWithheld checks that only the mark keeps a failover from fencing a node that a fencer reports as off.
func expectFenceWithheld(t *testing.T, f *fixture, node string) {
	policy := eviction.Policy{Fencing: eviction.Fencing{IsOff: eviction.ConfirmDestroyed}}
	failover := &eviction.Failover{Client: f.Client(), Policy: policy}
	lab.WaitUntil(t, "the missed heartbeat of "+node, func(ctx context.Context) error {
		observation, err := failover.Observe(ctx)
		if err != nil {
			return err
		}
		plan := testutil.Must(eviction.JudgeFailover(observation, policy))
		testutil.ExpectEqual(t, "the remediations", nil, plan.Remediations)
		if !plan.Holds.Has(eviction.ReasonRebooting) {
			return fmt.Errorf("the holds are %v", plan.Holds)
		}
		delete(observation.UnhealthyNodes[node].Node.Annotations, eviction.RebootAnnotation)
		if plan = testutil.Must(eviction.JudgeFailover(observation, policy)); len(plan.Remediations) == 0 {
			return errors.New("the node would not be fenced without its mark either")
		}
		return nil
	})
}
