package lab_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// childProcessVariable makes the test program boot a lab, print its kubeconfig's path, and wait to be killed.
const childProcessVariable = "QUORATE_LAB_CHILD"

const ecdsaConfiguration = "encryptionAlgorithm: ECDSA-P256\n"

func TestMain(m *testing.M) {
	if os.Getenv(childProcessVariable) == "" {
		m.Run()
		return
	}
	c, err := lab.Boot(context.Background(), lab.Options{ExternalEtcd: true, Version: lab.New, ClusterConfiguration: ecdsaConfiguration})
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	fmt.Println(c.Kubeconfig())
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func assertContains(t *testing.T, text, expected string) {
	t.Helper()
	if !strings.Contains(text, expected) {
		t.Errorf("no %q in:\n%s", expected, text)
	}
}

// listResidualResources lists the directory, control groups and processes of the lab that has a kubeconfig.
func listResidualResources(kubeconfig string) (found []string) {
	dir := filepath.Dir(kubeconfig)
	group := "quorate-lab-" + filepath.Base(dir)
	if _, err := os.Stat(dir); err == nil {
		found = append(found, dir)
	}
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, _ fs.DirEntry, _ error) error {
		if filepath.Base(path) == group {
			found = append(found, path)
		}
		return nil
	})
	files, _ := filepath.Glob("/proc/[0-9]*/cgroup")
	for _, file := range append(files, "/proc/self/mountinfo") {
		if data, _ := os.ReadFile(file); strings.Contains(string(data), group) || strings.Contains(string(data), dir) {
			found = append(found, file)
		}
	}
	return found
}

func TestBoot_CleansUpAfterSIGKILL(t *testing.T) {
	t.Parallel()
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env, cmd.Stderr = append(os.Environ(), childProcessVariable+"=1"), os.Stderr
	_, err := cmd.StdinPipe()
	testutil.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	testutil.NoError(t, err)
	testutil.NoError(t, cmd.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	testutil.NoError(t, err)
	kubeconfig := strings.TrimSpace(line)
	if found := listResidualResources(kubeconfig); len(found) < 10 {
		t.Fatalf("a running lab shows only %q", found)
	}
	testutil.NoError(t, cmd.Process.Kill())
	_ = cmd.Wait()
	lab.WaitUntil(t, "the removal of the lab", func(context.Context) error {
		if found := listResidualResources(kubeconfig); found != nil {
			return fmt.Errorf("not removed: %q", found)
		}
		return nil
	})
}

func TestCluster(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{
		Workers:              1,
		Addons:               true,
		EtcdVersion:          testbin.Etcd36Early,
		ClusterConfiguration: ecdsaConfiguration + `scheduler: {extraArgs: [{name: v, value: "1"}]}`,
		KubeletConfiguration: "maxPods: 123",
		Patches:              map[string]string{"etcd.yaml": "metadata: {labels: {patched: here}}"},
	})
	cp1, w1 := c.Node("cp1"), c.Node("w1")

	t.Run("options take effect", func(t *testing.T) {
		assertContains(t, cp1.ReadFile(t, "/etc/kubernetes/manifests/kube-scheduler.yaml"), "--v=1")
		assertContains(t, cp1.ReadFile(t, "/etc/kubernetes/manifests/etcd.yaml"), "patched: here")
		assertContains(t, w1.ReadFile(t, "/var/lib/kubelet/config.yaml"), "maxPods: 123")
		assertContains(t, cp1.Run(t, "sh", "-c", "/proc/$(pgrep -x etcd)/exe --version"), testbin.Etcd36Early)
	})

	t.Run("the load balancer drains and enables", func(t *testing.T) {
		getVersionOnNewConnection := func(config *rest.Config) error {
			config.Proxy = http.ProxyURL(nil) // With this the client shares no connection.
			return kubernetes.NewForConfigOrDie(config).CoreV1().RESTClient().Get().AbsPath("/version").MaxRetries(0).Do(t.Context()).Error()
		}
		testutil.NoError(t, c.DrainServer(t.Context(), "cp1"))
		if getVersionOnNewConnection(c.RESTConfig()) == nil {
			t.Error("a drained server got a new connection")
		}
		testutil.NoError(t, getVersionOnNewConnection(cp1.RESTConfig()))
		testutil.NoError(t, c.EnableServer(t.Context(), "cp1"))
		testutil.NoError(t, getVersionOnNewConnection(c.RESTConfig()))
	})

	t.Run("a control-plane node joins later", func(t *testing.T) {
		c.AddNode(t, lab.NodeOptions{ControlPlane: true}).Join(t)
		assertContains(t, c.Kubectl(t, "get", "nodes", "-l", "node-role.kubernetes.io/control-plane"), "cp2")
	})

	t.Run("power-off and partition drop packets", func(t *testing.T) {
		assertNoResponse := func() {
			t.Helper()
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			defer cancel()
			if _, err := c.Dial(ctx, "tcp", "w1:10250"); err == nil || errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("Dial = %v, expected no response", err)
			}
		}
		w1.WriteFile(t, "/etc/kept", "kept")
		w1.Partition(t)
		assertNoResponse()
		w1.EndPartition(t)
		conn, err := c.Dial(t.Context(), "tcp", "w1:10250")
		testutil.NoError(t, err)
		testutil.NoError(t, conn.Close())

		sleeper := w1.Command(t.Context(), "sleep", "600")
		testutil.NoError(t, sleeper.Start())
		w1.PowerOff(t)
		assertNoResponse()
		if _, err := w1.Host().Stat(t.Context(), "/"); !errors.Is(err, lab.ErrPoweredOff) || sleeper.Wait() == nil {
			t.Errorf("Stat = %v and sleep ended with %v; expected the node off and sleep killed", err, sleeper.ProcessState)
		}
		w1.PowerOn(t)
		w1.WaitReady(t)
		assertContains(t, w1.ReadFile(t, "/etc/kept"), "kept")
	})

	t.Run("kubeadm accepts the upgrade configuration", func(t *testing.T) {
		cp1.Run(t, lab.Binary(t, lab.New, "kubeadm"), "upgrade", "apply", "phase", "preflight", "--config", lab.UpgradeConfig)
	})

	t.Run("a paused kubelet can be switched", func(t *testing.T) {
		w1.Pause(t, "kubelet")
		w1.SwitchKubelet(t, lab.New)
		c.Kubectl(t, "wait", "node/w1", "--timeout=4m", "--for=jsonpath={.status.nodeInfo.kubeletVersion}="+lab.New)
	})

	t.Run("a node reaches services, and pods on other nodes", func(t *testing.T) {
		c.WaitSystemPods(t)
		assertContains(t, c.Kubectl(t, "get", "pods", "-n", "kube-system"), "etcd-cp2")
		c.Kubectl(t, "expose", "deployment/coredns", "-n", "kube-system", "--name=probe", "--port=8080", "--cluster-ip=10.96.0.99")
		pod := c.Kubectl(t, "get", "pods", "-n", "kube-system", "-l", "k8s-app=kube-dns", "-o", "jsonpath={.items[0].status.podIP}")
		for _, ip := range []string{pod, "10.96.0.99"} {
			lab.WaitUntil(t, ip, func(ctx context.Context) error {
				ctx, cancel := context.WithTimeout(ctx, time.Second)
				defer cancel()
				conn, err := c.Node("cp2").Host().Dial(ctx, "tcp", ip+":8080")
				if err != nil {
					return err
				}
				return conn.Close()
			})
		}
	})
}

func TestNode_FilesImagesAndServices(t *testing.T) {
	t.Parallel()
	c, err := lab.Boot(t.Context(), lab.Options{Bare: true})
	testutil.NoError(t, err)
	defer func() {
		testutil.NoError(t, c.Close())
		if found := listResidualResources(c.Kubeconfig()); found != nil {
			t.Errorf("not removed: %q", found)
		}
	}()
	n := c.Node("cp1")

	n.WriteFile(t, "/etc/only-on-the-node", "x")
	if _, err := os.Stat("/etc/only-on-the-node"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a node's file shows outside it: %v", err)
	}
	if out, err := c.Command(t.Context(), "ip", "route", "show", "default").Output(); err != nil || len(out) > 0 {
		t.Errorf("the router's default route: %q, %v; expected none", out, err)
	}

	images := func() string { return n.Run(t, "ctr", "--namespace", "k8s.io", "images", "ls", "-q") }
	n.ImportImage(t, lab.Image{Names: []string{"lab.test/echo:1"}, Programs: []string{"/bin/echo"}})
	assertContains(t, images(), "lab.test/echo:1")
	restore := n.RemoveImage(t, lab.NewEtcdImage)
	if strings.Contains(images(), lab.NewEtcdImage) {
		t.Error("the removed image is still there")
	}
	restore()
	assertContains(t, images(), lab.NewEtcdImage)

	var states []string
	for _, change := range []func(testing.TB, string){n.Stop, n.Start, n.Pause, n.Resume, n.Restart} {
		change(t, "containerd")
		out, _ := n.Command(t.Context(), "systemctl", "is-active", "containerd").Output()
		states = append(states, strings.TrimSpace(string(out)))
	}
	if diff := cmp.Diff([]string{"inactive", "active", "active", "active", "active"}, states); diff != "" {
		t.Errorf("containerd's states (-expected +actual):\n%s", diff)
	}
}
