// Package recovery_test tests kubeadm.Restore and examples/recover on lab clusters.
package recovery_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"filippo.io/age"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// ecdsaKeysConfig saves the time of generating RSA keys.
	ecdsaKeysConfig = "encryptionAlgorithm: ECDSA-P256"
	stateDirectory  = "/var/lib/quorate"
	// runTimeout ends a run that hangs, long before its steps would time out.
	runTimeout = 4 * time.Minute
)

// operator runs the example, on a node or outside the cluster with an inventory.
type operator struct {
	*lab.Cluster
	program, directory string
	// node is nil if the program uses the inventory.
	node *lab.Node
	env  []string
}

func newLocalOperator(tb testing.TB, c *lab.Cluster, node string) *operator {
	tb.Helper()
	return &operator{Cluster: c, program: testbin.Example(tb, "recover"), directory: tb.TempDir(), node: c.Node(node)}
}

func newRemoteOperator(tb testing.TB, c *lab.Cluster) *operator {
	tb.Helper()
	o := &operator{Cluster: c, program: testbin.Example(tb, "recover"), directory: tb.TempDir()}
	o.writeInventory(tb, c.ControlPlanes()...)
	return o
}

func (o *operator) resolvePath(name string) string { return filepath.Join(o.directory, name) }

func (o *operator) writeInventory(tb testing.TB, controlPlanes ...*lab.Node) {
	tb.Helper()
	type object = map[string]any
	formatNodes := func(nodes []*lab.Node) (list []object) {
		for _, n := range nodes {
			list = append(list, object{"name": n.Name, "address": n.SSH(tb).Address})
		}
		return list
	}
	login := controlPlanes[0].SSH(tb)
	text, err := yaml.Marshal(object{
		"ssh":           object{"config": "none", "user": lab.SudoUser, "key": login.KeyFile, "knownHosts": login.KnownHostsFile},
		"controlPlanes": formatNodes(controlPlanes), "workers": formatNodes(o.Workers()),
	})
	testutil.NoError(tb, err)
	testutil.NoError(tb, os.WriteFile(o.resolvePath("inventory.yaml"), text, 0o600))
}

// execute runs the example, and sends it SIGKILL at the first line for which shouldKill returns true.
// It returns the exit code, which is -1 after a kill.
func (o *operator) execute(tb testing.TB, shouldKill func(line string) bool, args ...string) (exitCode int, output string) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), runTimeout)
	defer cancel()
	cmd := o.Command(ctx, o.program, append(args, "--inventory", o.resolvePath("inventory.yaml"))...)
	if o.node != nil {
		cmd = o.node.Command(ctx, o.program, args...)
	}
	cmd.Env = append(cmd.Env, o.env...)
	pipe, err := cmd.StdoutPipe()
	testutil.NoError(tb, err)
	cmd.Stderr = cmd.Stdout
	testutil.NoError(tb, cmd.Start())
	_, isBenchmark := tb.(*testing.B)
	var text strings.Builder
	isKilled := false
	for lines := bufio.NewScanner(pipe); lines.Scan(); {
		fmt.Fprintln(&text, lines.Text())
		if !isBenchmark || testing.Verbose() {
			tb.Log(lines.Text())
		}
		if !isKilled && shouldKill != nil && shouldKill(lines.Text()) {
			isKilled = cmd.Process.Kill() == nil
		}
	}
	_ = cmd.Wait()
	if ctx.Err() != nil {
		tb.Fatalf("recover %s did not end within %s", args, runTimeout)
	}
	return cmd.ProcessState.ExitCode(), text.String()
}

// run runs the example to its end, and checks that it succeeds and prints each expected text.
func (o *operator) run(tb testing.TB, args string, expected ...string) string {
	tb.Helper()
	exitCode, output := o.execute(tb, nil, strings.Fields(args)...)
	if exitCode != 0 {
		tb.Fatalf("recover %s exited with code %d; the output ends with:\n%s", args, exitCode, output[max(0, len(output)-1500):])
	}
	expectContains(tb, output, expected...)
	return output
}

// expectRejected checks that the example fails with each expected text, and that it has stopped no pod.
func (o *operator) expectRejected(tb testing.TB, args string, expected ...string) {
	tb.Helper()
	exitCode, output := o.execute(tb, nil, strings.Fields(args)...)
	testutil.ExpectEqual(tb, "the exit code of "+args, 1, exitCode)
	expectContains(tb, output, expected...)
	testutil.ExpectEqual(tb, "the run of "+args+" has stopped pods", false, strings.Contains(output, "stop the control plane on"))
}

var actionPattern = regexp.MustCompile(`s acting +(.*)`)

// runWithKills kills the example once at each action, until a run ends. Every other kill is delayed, so that the action
// is in progress. It returns the output of all runs.
func (o *operator) runWithKills(tb testing.TB, args string) (output string) {
	tb.Helper()
	isKilled := map[string]bool{}
	for {
		exitCode, text := o.execute(tb, func(line string) bool {
			match := actionPattern.FindStringSubmatch(line)
			if match == nil || isKilled[match[1]] {
				return false
			}
			isKilled[match[1]] = true
			time.Sleep(time.Duration(len(isKilled)%2) * 10 * time.Millisecond) // A longer delay skips the next action.
			return true
		}, strings.Fields(args)...)
		output += text
		// A run can end before its kill arrives, and the next one would start a new restore.
		if _, status := o.execute(tb, nil, "--status"); strings.Contains(status, string(upgrade.PhaseSucceeded)) {
			break
		} else if exitCode != -1 {
			tb.Fatalf("recover %s exited with code %d after %d kills", args, exitCode, len(isKilled))
		}
	}
	if len(isKilled) < 10 {
		tb.Errorf("the run was killed at %d actions, expected at least 10", len(isKilled))
	}
	return output
}

// archiveWriter is "backup run --kubeadm" on a node.
type archiveWriter struct {
	cmd *lab.Cmd
	// args select the archive in another program.
	args    string
	archive archive.Archive
}

func startArchiveWriter(t *testing.T, n *lab.Node, store archive.Store, location string, env ...string) *archiveWriter {
	t.Helper()
	identity, err := age.GenerateX25519Identity()
	testutil.NoError(t, err)
	identityPath := filepath.Join(t.TempDir(), "identity")
	testutil.NoError(t, os.WriteFile(identityPath, []byte(identity.String()+"\n"), 0o600))
	const pki = "/etc/kubernetes/pki/etcd/"
	w := &archiveWriter{
		cmd: n.Command(t.Context(), testbin.Example(t, "backup"), "run", "--kubeadm", "--endpoints=https://127.0.0.1:2379",
			"--cacert="+pki+"ca.crt", "--cert="+pki+"healthcheck-client.crt", "--key="+pki+"healthcheck-client.key",
			"--archive="+location, "--recipient="+identity.Recipient().String()),
		args:    "--archive " + location + " --identity " + identityPath,
		archive: archive.Archive{Store: store, Identities: []age.Identity{identity}},
	}
	w.cmd.Env, w.cmd.Stdout, w.cmd.Stderr = append(w.cmd.Env, env...), t.Output(), t.Output()
	testutil.NoError(t, w.cmd.Start())
	t.Cleanup(w.stop)
	return w
}

func (w *archiveWriter) stop() {
	if w.cmd.ProcessState == nil {
		_ = w.cmd.Process.Signal(syscall.SIGTERM)
		_ = w.cmd.Wait()
	}
}

// waitUntilDurable waits until the archive has the current revision of n's member, and returns that revision.
func (w *archiveWriter) waitUntilDurable(t *testing.T, n *lab.Node) int64 {
	t.Helper()
	revision := observeEtcd(t, n).Members[0].Revision
	lab.WaitUntil(t, "the archive", func(ctx context.Context) error {
		point, err := w.archive.Select(ctx, archive.Target{})
		if err == nil && point.Revision < revision {
			return fmt.Errorf("the archive is at revision %d, expected %d", point.Revision, revision)
		}
		return err
	})
	return revision
}

func connectToEtcd(tb testing.TB, n *lab.Node) *etcdutil.Cluster {
	tb.Helper()
	config, err := etcdutil.KubeadmConfig(tb.Context(), n.Host(), "")
	testutil.NoError(tb, err)
	config.Timeout = 5 * time.Second
	c, err := etcdutil.New(config)
	testutil.NoError(tb, err)
	return c
}

func observeEtcd(tb testing.TB, n *lab.Node) etcdutil.Health {
	tb.Helper()
	health, err := etcdutil.ObserveHealth(tb.Context(), connectToEtcd(tb, n), etcdutil.HealthOptions{})
	testutil.NoError(tb, err)
	return health
}

// saveSnapshot returns the path of a new snapshot, which the nodes can read too.
func saveSnapshot(tb testing.TB, n *lab.Node) string {
	tb.Helper()
	path := filepath.Join(tb.TempDir(), "etcd.db")
	testutil.NoError(tb, upgrade.Run(tb.Context(), etcdutil.Snapshot{Cluster: connectToEtcd(tb, n), Path: path}))
	return path
}

// newClient returns a client of n's own apiserver, with new connections.
func newClient(n *lab.Node) kubernetes.Interface {
	config := n.RESTConfig()
	config.Timeout = 20 * time.Second
	return kubernetes.NewForConfigOrDie(config)
}

// createMarker creates a ConfigMap, whose presence shows which state a cluster has.
func createMarker(tb testing.TB, n *lab.Node, name string) {
	tb.Helper()
	lab.WaitUntil(tb, "ConfigMap "+name, func(ctx context.Context) error {
		marker := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}
		if _, err := newClient(n).CoreV1().ConfigMaps("default").Create(ctx, marker, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
			return err
		}
		return nil
	})
}

func expectMarkers(tb testing.TB, n *lab.Node, expected map[string]bool) {
	tb.Helper()
	actual := map[string]bool{}
	lab.WaitUntil(tb, "the apiserver of "+n.Name, func(ctx context.Context) error {
		for name := range expected {
			_, err := newClient(n).CoreV1().ConfigMaps("default").Get(ctx, name, metav1.GetOptions{})
			if actual[name] = err == nil; err != nil && !apierrors.IsNotFound(err) {
				return err
			}
		}
		return nil
	})
	testutil.ExpectEqual(tb, "the ConfigMaps on "+n.Name, expected, actual)
}

// expectRecovered checks that nodes are etcd's only members, that no temporary file or lock remains, and that the
// controllers and a kubelet start a new pod.
func expectRecovered(tb testing.TB, nodes ...*lab.Node) {
	tb.Helper()
	health := observeEtcd(tb, nodes[0])
	testutil.NoError(tb, health.Findings().Err())
	testutil.ExpectEqual(tb, "the number of voters", len(nodes), len(health.Voters()))
	testutil.ExpectEqual(tb, "the lock", nil, health.Lock)
	for _, n := range nodes {
		testutil.ExpectEqual(tb, n.Name+": the manifest directory", "etcd.yaml kube-apiserver.yaml kube-controller-manager.yaml kube-scheduler.yaml",
			strings.Join(strings.Fields(n.Run(tb, "ls", "-A", "-I", ".kubelet-keep", "/etc/kubernetes/manifests")), " "))
		testutil.ExpectEqual(tb, n.Name+": temporary files", "",
			strings.TrimSpace(n.Run(tb, "sh", "-c", "ls -d "+stateDirectory+"/*/restore /var/lib/etcd*/restore-* 2>/dev/null; true")))
	}
	name := fmt.Sprint("probe-", time.Now().UnixMilli())
	kubectl := func(args ...string) {
		nodes[0].Run(tb, "kubectl", append([]string{"--server=https://" + nodes[0].IP + ":6443"}, args...)...)
	}
	kubectl("create", "deployment", name, "--image", lab.PauseImage)
	kubectl("rollout", "status", "deployment/"+name, "--timeout=2m")
	kubectl("delete", "deployment", name, "--wait=false")
}

// listKeptData returns the old data directories of n.
func listKeptData(tb testing.TB, n *lab.Node) []string {
	tb.Helper()
	return strings.Fields(n.Run(tb, "sh", "-c", "ls -d /var/lib/etcd*/member.before-* 2>/dev/null; true"))
}

// wipeNode deletes everything that kubeadm, the kubelet and etcd have stored on n, and reboots it.
func wipeNode(tb testing.TB, n *lab.Node) {
	tb.Helper()
	n.Run(tb, "rm", "-rf", "/var/lib/kubelet/config.yaml") // The kubelet then starts no pod after the reboot.
	n.PowerOff(tb)
	n.PowerOn(tb)
	n.Run(tb, "sh", "-c", "find /etc/kubernetes/ -mindepth 1 -delete; rm -rf /var/lib/kubelet /var/lib/etcd* /etc/policies /var/log/audit "+stateDirectory)
	lab.WaitUntil(tb, "containerd on "+n.Name, func(ctx context.Context) error {
		_, err := manifests.ObservePods(ctx, manifests.Node{Host: n.Host()})
		return err
	})
}

func expectContains(tb testing.TB, text string, expected ...string) {
	tb.Helper()
	for _, part := range expected {
		if !strings.Contains(text, part) {
			tb.Errorf("the output does not contain %q", part)
		}
	}
}

// stage is one of several scenarios that share a cluster, because booting one takes most of a test's time.
type stage struct {
	name string
	run  func(t *testing.T)
}

func runStages(t *testing.T, stages ...stage) {
	for _, s := range stages {
		t.Run(s.name, s.run)
	}
}

// runUntil kills the example at the first line that contains text, and returns its output.
func (o *operator) runUntil(tb testing.TB, args, text string) string {
	tb.Helper()
	exitCode, output := o.execute(tb, func(line string) bool { return strings.Contains(line, text) }, strings.Fields(args)...)
	if exitCode != -1 {
		tb.Fatalf("recover %s exited with code %d before it printed %q", args, exitCode, text)
	}
	return output
}
