// Package rollout_test tests examples/upgrade-cluster on lab clusters.
package rollout_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
)

// kubeadmPath is where each node has the target's kubeadm.
const kubeadmPath = "/opt/kubeadm"

// ecdsaKeysConfig saves the time of generating RSA keys.
const ecdsaKeysConfig = "encryptionAlgorithm: ECDSA-P256"

type object = map[string]any

// installer runs the example from outside the cluster, with an inventory of the cluster.
type installer struct {
	*lab.Cluster
	program   string
	dir       string
	inventory object
}

// newInstaller returns an installer whose inventory has hooks for the load balancer, and none for kubelets.
func newInstaller(tb testing.TB, c *lab.Cluster) *installer {
	tb.Helper()
	i := &installer{Cluster: c, program: testbin.Example(tb, "upgrade-cluster"), dir: tb.TempDir()}
	for _, n := range c.Nodes() {
		n.Run(tb, "ln", "-s", lab.Binary(tb, lab.New, "kubeadm"), kubeadmPath)
	}
	first := c.Node("cp1")
	i.writeFile(tb, "upgrade.yaml", first.ReadFile(tb, lab.UpgradeConfig))
	i.inventory = object{
		"version": lab.New, "kubeadm": kubeadmPath, "kubeadmConfig": "upgrade.yaml",
		"ssh": object{
			"config": "none", "user": lab.SudoUser, "key": first.SSH(tb).KeyFile, "knownHosts": first.SSH(tb).KnownHostsFile,
		},
		"controlPlanes": formatNodes(tb, c.ControlPlanes()),
		"here":          object{"takeOut": formatBalancerScript("drain"), "putBack": formatBalancerScript("ready")},
	}
	return i
}

func formatBalancerScript(state string) string {
	return `bash -c 'exec 3<>/dev/tcp/127.0.0.1/9999; echo "set server api/$NODE state ` + state + `" >&3; cat <&3'`
}

func formatNodes(tb testing.TB, nodes []*lab.Node) (list []object) {
	for _, n := range nodes {
		list = append(list, object{"name": n.Name, "address": n.SSH(tb).Address})
	}
	return list
}

func (i *installer) resolvePath(name string) string { return filepath.Join(i.dir, name) }

func (i *installer) writeFile(tb testing.TB, name, text string) {
	tb.Helper()
	testutil.NoError(tb, os.WriteFile(i.resolvePath(name), []byte(text), 0o600))
}

func (i *installer) newCommand(tb testing.TB, args ...string) *lab.Cmd {
	tb.Helper()
	text, err := yaml.Marshal(i.inventory)
	testutil.NoError(tb, err)
	i.writeFile(tb, "inventory.yaml", string(text))
	return i.Command(tb.Context(), i.program, append(args, i.resolvePath("inventory.yaml"))...)
}

// statusKilled is the exit status of a run that a trigger has killed.
const statusKilled = -1

// trigger calls callback at the first output line that contains text, after the previous trigger has fired.
type trigger struct {
	text     string
	callback func(process *os.Process)
}

// run runs the example, checks its exit status and that every trigger fires, and returns its output.
func (i *installer) run(tb testing.TB, expectedStatus int, triggers []trigger, args ...string) string {
	tb.Helper()
	cmd := i.newCommand(tb, args...)
	pipe, err := cmd.StdoutPipe()
	testutil.NoError(tb, err)
	cmd.Stderr = cmd.Stdout
	testutil.NoError(tb, cmd.Start())
	var out strings.Builder
	for lines := bufio.NewScanner(pipe); lines.Scan(); {
		fmt.Fprintln(&out, lines.Text())
		if _, benchmark := tb.(*testing.B); !benchmark || testing.Verbose() {
			tb.Log(lines.Text())
		}
		if len(triggers) > 0 && strings.Contains(lines.Text(), triggers[0].text) {
			triggers[0].callback(cmd.Process)
			triggers = triggers[1:]
		}
	}
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != expectedStatus {
		tb.Fatalf("upgrade-cluster ended with %v, expected status %d; the output ends with:\n%s",
			err, expectedStatus, out.String()[max(out.Len()-1500, 0):])
	}
	if len(triggers) > 0 {
		tb.Fatalf("upgrade-cluster never printed %q", triggers[0].text)
	}
	return out.String()
}

// newKillTrigger returns a trigger that sends the example SIGKILL.
func newKillTrigger(tb testing.TB, text string) []trigger {
	return []trigger{{text, func(process *os.Process) { testutil.NoError(tb, process.Kill()) }}}
}

// startLoop calls callback, with interval between calls, until stop is called or the test ends.
func startLoop(tb testing.TB, interval time.Duration, callback func()) (stop func()) {
	ctx, cancel := context.WithCancel(tb.Context())
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			callback()
			time.Sleep(interval)
		}
	})
	stop = func() { cancel(); running.Wait() }
	tb.Cleanup(stop)
	return stop
}

func expectEqual[T any](tb testing.TB, subject string, expected, actual T) {
	tb.Helper()
	if diff := cmp.Diff(expected, actual); diff != "" {
		tb.Errorf("%s (-expected +actual):\n%s", subject, diff)
	}
}

func expectContains(tb testing.TB, text string, expected ...string) {
	tb.Helper()
	for _, part := range expected {
		if !strings.Contains(text, part) {
			tb.Errorf("the output does not contain %q", part)
		}
	}
}

func observeEtcd(tb testing.TB, n *lab.Node) etcdutil.Health {
	tb.Helper()
	config, err := etcdutil.KubeadmConfig(tb.Context(), n.Host(), "")
	testutil.NoError(tb, err)
	c, err := etcdutil.New(config)
	testutil.NoError(tb, err)
	health, err := etcdutil.ObserveHealth(tb.Context(), c, etcdutil.HealthOptions{})
	testutil.NoError(tb, err)
	return health
}

// listContainers returns the IDs of the static pods' running containers.
func listContainers(tb testing.TB, c *lab.Cluster) map[string]string {
	tb.Helper()
	ids := map[string]string{}
	for _, n := range c.ControlPlanes() {
		pods, err := manifests.ObservePods(tb.Context(), manifests.Node{Host: n.Host()})
		testutil.NoError(tb, err)
		for _, pod := range pods {
			for _, container := range pod.Containers {
				if container.Running {
					ids[pod.Name] = container.ID
				}
			}
		}
	}
	return ids
}

// expectUpgraded checks every apiserver and etcd member, and that the lock is free.
func expectUpgraded(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	expectVersions(tb, c, lab.New, testbin.Etcd37)
}

func expectVersions(tb testing.TB, c *lab.Cluster, kubernetesVersion, etcdVersion string) {
	tb.Helper()
	health := observeEtcd(tb, c.Node("cp1"))
	expectEqual(tb, "the lock", nil, health.Lock)
	for _, n := range c.ControlPlanes() {
		info, err := kubernetes.NewForConfigOrDie(n.RESTConfig()).ServerVersion()
		testutil.NoError(tb, err)
		member, _ := health.Find(n.Name)
		expectEqual(tb, n.Name, []string{kubernetesVersion, etcdVersion}, []string{info.GitVersion, member.Version})
	}
}
