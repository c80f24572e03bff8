// Package maintenance_test tests examples/maintain and its recipes on lab clusters.
package maintenance_test

import (
	"bufio"
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const (
	// ecdsaKeysConfig saves the time of generating RSA keys.
	ecdsaKeysConfig = "encryptionAlgorithm: ECDSA-P256"
	pkiDirectory    = "/etc/kubernetes/pki/"
	kubeletPEMPath  = "/var/lib/kubelet/pki/kubelet-client-current.pem"
	logTimeFormat   = "15:04:05.0"
	// statusKilled is the exit status of a run that the test has killed.
	statusKilled = -1
	year         = 365 * 24 * time.Hour
)

type object = map[string]any

var buildExample = sync.OnceValues(func() (string, error) { return testbin.Command(context.Background(), "examples/maintain") })

// fixture is a lab cluster, and the means to maintain it.
type fixture struct {
	*lab.Cluster
	directory string
	// inventoryPath is empty if the example runs on cp1, without an inventory.
	inventoryPath string
	// whileOff, if set, is called in the middle of each reboot.
	whileOff func(*lab.Node)

	mu           sync.Mutex
	rebootCounts map[string]int
}

func newFixture(tb testing.TB, opts lab.Options) *fixture {
	tb.Helper()
	opts.ClusterConfiguration = ecdsaKeysConfig + "\n" + opts.ClusterConfiguration
	return &fixture{Cluster: lab.Start(tb, opts), directory: tb.TempDir(), rebootCounts: map[string]int{}}
}

func (f *fixture) writeFile(tb testing.TB, name, text string) (path string) {
	tb.Helper()
	path = filepath.Join(f.directory, name)
	testutil.NoError(tb, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// useInventory makes the example run outside the cluster, over SSH, on the control-plane nodes and workers.
func (f *fixture) useInventory(tb testing.TB, workers ...*lab.Node) {
	tb.Helper()
	formatNodes := func(nodes []*lab.Node) (list []object) {
		for _, n := range nodes {
			list = append(list, object{"name": n.Name, "address": n.SSH(tb).Address})
		}
		return list
	}
	formatScript := func(state string) string {
		return `bash -c 'exec 3<>/dev/tcp/127.0.0.1/9999; echo "set server api/$NODE state ` + state + `" >&3; cat <&3'`
	}
	login := f.Node("cp1").SSH(tb)
	f.inventoryPath = f.writeFile(tb, "inventory.yaml", string(testutil.Must(yaml.Marshal(object{
		"ssh":           object{"config": "none", "user": "root", "key": login.KeyFile, "knownHosts": login.KnownHostsFile},
		"controlPlanes": formatNodes(f.ControlPlanes()), "workers": formatNodes(workers),
		"here": object{"takeOut": formatScript("drain"), "putBack": formatScript("ready")},
	}))))
}

// newRolling returns the library's view of the cluster.
func (f *fixture) newRolling() kubeadm.Rolling {
	listMachines := func(nodes []*lab.Node) (machines []kubeadm.Machine) {
		for _, n := range nodes {
			machines = append(machines, kubeadm.Machine{Name: n.Name, Host: n.Host()})
		}
		return machines
	}
	return kubeadm.Rolling{
		Client: f.Client(), ControlPlanes: listMachines(f.ControlPlanes()), Workers: listMachines(f.Workers()), StateDir: "/var/lib/quorate",
		TakeOut: func(ctx context.Context, m kubeadm.Machine) error { return f.DrainServer(ctx, m.Name) },
		PutBack: func(ctx context.Context, m kubeadm.Machine) error {
			_, err := f.SendBalancerCommand(ctx, "set server api/"+m.Name+" state ready")
			return err
		},
	}
}

// run runs the example, checks its exit status, and returns its output.
func (f *fixture) run(tb testing.TB, expectedStatus int, args ...string) string {
	tb.Helper()
	return f.runUntil(tb, expectedStatus, "", args...)
}

// runUntil is like run, but sends SIGKILL at the first line that contains a non-empty killText.
func (f *fixture) runUntil(tb testing.TB, expectedStatus int, killText string, args ...string) string {
	tb.Helper()
	program, err := buildExample()
	testutil.NoError(tb, err)
	cmd := f.Node("cp1").Command(tb.Context(), program, args...)
	if f.inventoryPath != "" {
		cmd = f.Command(tb.Context(), program, append(args, "--inventory", f.inventoryPath)...)
	}
	pipe, err := cmd.StdoutPipe()
	testutil.NoError(tb, err)
	cmd.Stderr = cmd.Stdout
	testutil.NoError(tb, cmd.Start())
	var output strings.Builder
	for lines := bufio.NewScanner(pipe); lines.Scan(); {
		fmt.Fprintln(&output, lines.Text())
		if _, isBenchmark := tb.(*testing.B); !isBenchmark || testing.Verbose() {
			tb.Log(time.Now().Format(logTimeFormat), lines.Text())
		}
		if killText != "" && strings.Contains(lines.Text(), killText) {
			testutil.NoError(tb, cmd.Process.Kill())
			killText = ""
		}
	}
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != expectedStatus {
		tb.Fatalf("maintain %v ended with %v, expected status %d; the output ends with:\n%s",
			args, err, expectedStatus, output.String()[max(output.Len()-1500, 0):])
	}
	return output.String()
}

func expectContains(tb testing.TB, text string, expected ...string) {
	tb.Helper()
	for _, part := range expected {
		if !strings.Contains(text, part) {
			tb.Errorf("the text does not contain %q", part)
		}
	}
}

// listContainers returns the IDs of the static pods' running containers, for the pods whose names have a prefix.
func (f *fixture) listContainers(tb testing.TB, prefixes ...string) map[string]string {
	tb.Helper()
	ids := map[string]string{}
	for _, n := range f.ControlPlanes() {
		pods, err := manifests.ObservePods(tb.Context(), manifests.Node{Host: n.Host()})
		testutil.NoError(tb, err)
		for _, pod := range pods {
			for _, prefix := range prefixes {
				if container, _ := pod.Latest(prefix); container.Running {
					ids[pod.Name] = container.ID
				}
			}
		}
	}
	return ids
}

// readState returns the digests of the files under /etc/kubernetes on each node, and kubeadm-config.
func (f *fixture) readState(tb testing.TB) map[string]string {
	tb.Helper()
	state := map[string]string{"kubeadm-config": f.readClusterConfiguration(tb)}
	for _, n := range f.ControlPlanes() {
		state[n.Name] = n.Run(tb, "sh", "-c", "find /etc/kubernetes -type f | sort | xargs sha256sum")
	}
	return state
}

func (f *fixture) readClusterConfiguration(tb testing.TB) (text string) {
	tb.Helper()
	lab.WaitUntil(tb, "kubeadm-config", func(ctx context.Context) error {
		configMap, err := f.Client().CoreV1().ConfigMaps("kube-system").Get(ctx, "kubeadm-config", metav1.GetOptions{})
		if err == nil {
			text = configMap.Data["ClusterConfiguration"]
		}
		return err
	})
	return text
}

func (f *fixture) connectToEtcd(ctx context.Context) (*etcdutil.Cluster, error) {
	config, err := etcdutil.KubeadmConfig(ctx, f.Node("cp1").Host(), "")
	if err != nil {
		return nil, err
	}
	return etcdutil.New(config)
}

func (f *fixture) observeEtcd(tb testing.TB) (health etcdutil.Health) {
	tb.Helper()
	lab.WaitUntil(tb, "a healthy etcd", func(ctx context.Context) error {
		client, err := f.connectToEtcd(ctx)
		if err == nil {
			health, err = etcdutil.ObserveHealth(ctx, client, etcdutil.HealthOptions{})
		}
		return errors.Join(err, health.Findings().Err())
	})
	return health
}

// expectReleased checks that no lock, deregistration, cordon or mark remains.
func (f *fixture) expectReleased(tb testing.TB) {
	tb.Helper()
	testutil.ExpectEqual(tb, "the lock", nil, f.observeEtcd(tb).Lock)
	if servers := testutil.Must(f.SendBalancerCommand(tb.Context(), "show stat")); strings.Contains(servers, "DRAIN") {
		tb.Errorf("a server is still deregistered from the load balancer:\n%s", servers)
	}
	f.readClusterConfiguration(tb) // This waits for the load balancer.
	for _, node := range testutil.Must(f.Client().CoreV1().Nodes().List(tb.Context(), metav1.ListOptions{})).Items {
		if node.Spec.Unschedulable || strings.Contains(fmt.Sprint(node.Annotations), "quorate") {
			tb.Errorf("%s has unschedulable %t and the annotations %v", node.Name, node.Spec.Unschedulable, node.Annotations)
		}
	}
}

// expectControlPlaneRestored checks the result of an aborted reboot, which leaves its current node cordoned.
func (f *fixture) expectControlPlaneRestored(tb testing.TB) {
	tb.Helper()
	testutil.ExpectEqual(tb, "the lock", nil, f.observeEtcd(tb).Lock)
	for _, n := range f.ControlPlanes() {
		lab.WaitUntil(tb, "the apiserver of "+n.Name, func(ctx context.Context) error { return checkAPIServer(ctx, n) })
	}
}

func checkAPIServer(ctx context.Context, n *lab.Node) error {
	return kubeutil.CheckReadyz(ctx, testutil.Must(kubernetes.NewForConfig(n.RESTConfig())).CoreV1().RESTClient())
}

// listCredentials returns the certificates that kubeadm renews on a control-plane node.
func listCredentials(tb testing.TB, n *lab.Node) (credentials []*pki.Credential) {
	tb.Helper()
	for _, file := range pki.KubeadmFiles {
		path := pkiDirectory + file.Name
		if strings.HasSuffix(path, ".conf") {
			path = "/etc/kubernetes/" + file.Name
		}
		if c := testutil.Must(pki.LoadCredential(tb.Context(), n.Host(), path)); c != nil {
			c.CAPath, credentials = pkiDirectory+file.CA, append(credentials, c)
		}
	}
	return credentials
}

// listSerials returns the serial number of each certificate of [listCredentials], on all nodes.
func (f *fixture) listSerials(tb testing.TB) map[string]string {
	tb.Helper()
	serials := map[string]string{}
	for _, n := range f.ControlPlanes() {
		for _, c := range listCredentials(tb, n) {
			serials[n.Name+":"+c.Path] = c.Chain[0].SerialNumber.String()
		}
	}
	return serials
}

// expectRenewed checks that each certificate is new, and that kubeadm considers it valid for a year.
func (f *fixture) expectRenewed(tb testing.TB, oldSerials map[string]string) {
	tb.Helper()
	serials := f.listSerials(tb)
	for name, old := range oldSerials {
		if serials[name] == old || serials[name] == "" {
			tb.Errorf("%s has serial number %q, and had %s", name, serials[name], old)
		}
	}
	for _, n := range f.ControlPlanes() {
		report := n.Run(tb, "kubeadm", "certs", "check-expiration")
		testutil.ExpectEqual(tb, "the certificates with 364 days in\n"+report, len(listCredentials(tb, n)), strings.Count(report, " 364d "))
	}
}

// expireCertificates gives every node the certificates that it would have a day after their expiry, and reboots
// rebooted. Their kubelets and static pods then do not start. The other nodes keep their open connections.
func (f *fixture) expireCertificates(tb testing.TB, rebooted ...*lab.Node) {
	tb.Helper()
	ctx, issuedAt := tb.Context(), time.Now().Add(-year-24*time.Hour)
	for _, n := range f.Nodes() {
		kubelet := testutil.Must(pki.LoadCredential(ctx, n.Host(), kubeletPEMPath))
		kubelet.CAPath = pkiDirectory + pki.ClusterCA
		var files []pki.File
		for _, c := range append(listCredentials(tb, n), kubelet) {
			issuer := testutil.Must(pki.LoadIssuer(ctx, f.Node("cp1").Host(), c.CAPath))
			content := testutil.Must(issuer.Renew(c, issuedAt, year))
			if c == kubelet {
				_, key := pem.Decode(c.Content)
				content = append(content, key...)
			}
			files = append(files, pki.File{Path: c.Path, Previous: c.Content, Content: content})
		}
		testutil.NoError(tb, pki.PublishFiles(ctx, n.Host(), files))
	}
	for _, n := range rebooted {
		n.PowerOff(tb)
		n.PowerOn(tb)
	}
	lab.WaitUntil(tb, "the API to be down", func(ctx context.Context) error {
		if output, err := f.Command(ctx, lab.Binary(tb, lab.Old, "kubectl"), "get", "nodes", "--request-timeout=2s").CombinedOutput(); err == nil {
			return fmt.Errorf("kubectl printed %s", output)
		}
		return nil
	})
}

// expectWorking checks that a new pod is created, scheduled and started, and that the apiserver reaches each kubelet.
func (f *fixture) expectWorking(tb testing.TB, name string) {
	tb.Helper()
	f.expectReleased(tb)
	f.Kubectl(tb, "create", "deployment", name, "--image", lab.PauseImage)
	f.Kubectl(tb, "rollout", "status", "deployment", name, "--timeout=3m")
	for _, n := range f.Nodes() {
		n.WaitReady(tb)
		expectContains(tb, f.Kubectl(tb, "get", "--raw", "/api/v1/nodes/"+n.Name+"/proxy/healthz"), "ok")
	}
}

// enableReboots makes "systemctl reboot" on each node power-cycle that node.
func (f *fixture) enableReboots(tb testing.TB) {
	tb.Helper()
	ctx, cancel := context.WithCancel(tb.Context())
	var watchers sync.WaitGroup
	tb.Cleanup(func() { cancel(); watchers.Wait() })
	for _, n := range f.Nodes() {
		requestsPath := f.writeFile(tb, "reboots-"+n.Name, "")
		n.WriteFile(tb, "/usr/local/bin/systemctl",
			fmt.Sprintf("#!/bin/sh\n[ \"$1\" = reboot ] || exec /usr/bin/systemctl \"$@\"\necho >>'%s'\n", requestsPath))
		n.Run(tb, "chmod", "755", "/usr/local/bin/systemctl")
		watchers.Go(func() {
			for count := 0; syncutil.Sleep(ctx, 200*time.Millisecond) == nil; {
				if len(testutil.Must(os.ReadFile(requestsPath))) == count {
					continue
				}
				count++
				f.mu.Lock()
				f.rebootCounts[n.Name] = count
				whileOff := f.whileOff
				f.mu.Unlock()
				tb.Log(time.Now().Format(logTimeFormat), "power-cycle", n.Name)
				f.expectOthersOn(tb, n)
				if n.PowerOff(tb); whileOff != nil {
					whileOff(n)
				}
				n.PowerOn(tb)
			}
		})
	}
}

func (f *fixture) expectOthersOn(tb testing.TB, rebooting *lab.Node) {
	for _, n := range f.Nodes() {
		if !n.IsOn() {
			tb.Errorf("%s reboots while %s is off", rebooting.Name, n.Name)
		}
	}
}

func (f *fixture) expectRebootCounts(tb testing.TB, expected map[string]int) {
	tb.Helper()
	f.mu.Lock()
	defer f.mu.Unlock()
	testutil.ExpectEqual(tb, "the reboots", expected, f.rebootCounts)
}

// formatConfig returns a ClusterConfiguration with only the given YAML fields.
func formatConfig(fields string) string {
	return "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\n" + fields + "\n"
}

// readArguments returns the command line of a running component.
func readArguments(tb testing.TB, n *lab.Node, component string) string {
	tb.Helper()
	return n.Run(tb, "pgrep", "-af", "^"+component+" ")
}
