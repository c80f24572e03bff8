package credentials

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"strings"
	"sync/atomic"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

func parseVersion(t *testing.T) skew.Version {
	version, err := skew.ParseKubernetes(lab.New)
	testutil.NoError(t, err)
	return version
}

// newRecipe returns an upgrade to the version that the node already runs.
func newRecipe(t *testing.T, n *lab.Node, h host.Host) kubeadm.Node {
	return kubeadm.Node{Host: h, Options: kubeadm.Options{
		To: parseVersion(t), StateDir: "/var/lib/quorate", Kubeadm: lab.Binary(t, lab.New, "kubeadm"),
		Config: []byte(n.ReadFile(t, lab.UpgradeConfig)),
	}}
}

// The cluster's extra argument of the apiserver, alone and with a second one.
const (
	oneArgument  = "value: 2h"
	twoArguments = oneArgument + "\n  - {name: request-timeout, value: 2m}"
)

func editClusterConfiguration(t *testing.T, c *lab.Cluster, from, to string) {
	configMaps := c.Client().CoreV1().ConfigMaps(metav1.NamespaceSystem)
	config, err := configMaps.Get(t.Context(), "kubeadm-config", metav1.GetOptions{})
	testutil.NoError(t, err)
	config.Data["ClusterConfiguration"] = strings.Replace(config.Data["ClusterConfiguration"], from, to, 1)
	_, err = configMaps.Update(t.Context(), config, metav1.UpdateOptions{})
	testutil.NoError(t, err)
}

// listContainerIDs returns the running containers of the static pods, by name.
func listContainerIDs(t *testing.T, n *lab.Node) map[string]string {
	pods, err := manifests.ObservePods(t.Context(), manifests.Node{Host: n.Host()})
	testutil.NoError(t, err)
	ids := map[string]string{}
	for _, pod := range pods {
		for _, container := range pod.Containers {
			if container.Running {
				ids[container.Name] = container.ID
			}
		}
	}
	return ids
}

// waitForServedCertificate waits until port presents the node's certificate NAME.crt.
func waitForServedCertificate(t *testing.T, c *lab.Cluster, port, name string) {
	n := c.Node("cp1")
	expected := loadPair(t, n, name)
	lab.WaitUntil(t, "the renewed "+name, func(ctx context.Context) error {
		conn, err := c.Dial(ctx, "tcp", n.IP+":"+port)
		if err != nil {
			return err
		}
		defer conn.Close()
		client := tls.Client(conn, &tls.Config{InsecureSkipVerify: true}) // The certificate is compared below.
		if err := client.HandshakeContext(ctx); err != nil {
			return err
		}
		if !client.ConnectionState().PeerCertificates[0].Equal(expected.Leaf) {
			return errors.New("another certificate is served")
		}
		return nil
	})
}

// testEndedRun ends a run after its renewal, and then reverts the configuration change that caused the run.
func testEndedRun(t *testing.T, c *lab.Cluster) {
	n := c.Node("cp1")
	n.Run(t, "sh", "-c", "cd "+kubernetesDir+" && chown 12:34 admin.conf && chmod 640 admin.conf")
	listFiles := func() string {
		return n.Run(t, "sh", "-c", "find "+kubernetesDir+" -type f -printf '%p %U:%G %m\\n' | sort; "+
			"find "+pkiDir+" -name '*.key' | sort | xargs sha256sum")
	}
	files, containers, oldCertificate := listFiles(), listContainerIDs(t, n), loadPair(t, n, "apiserver").Leaf

	editClusterConfiguration(t, c, oneArgument, twoArguments)
	recipe := newRecipe(t, n, n.SSHHost(t, lab.SudoUser))
	testutil.NoError(t, upgrade.Pipeline{
		Steps:   []upgrade.Step{kubeadm.Render{Node: recipe}, kubeadm.RenewCertificates{Node: recipe}},
		OnEvent: func(e upgrade.Event) { t.Log(e.Time.Format("05.000"), e) },
	}.Run(t.Context()))
	editClusterConfiguration(t, c, twoArguments, oneArgument)
	if after := listFiles(); after != files || !loadPair(t, n, "apiserver").Leaf.NotAfter.After(oldCertificate.NotAfter) {
		t.Errorf("expected a later expiry, and the same files, owners and keys; before:\n%s\nafter:\n%s", files, after)
	}
	waitForServedCertificate(t, c, "6443", "apiserver")
	waitForServedCertificate(t, c, "2379", "etcd/server")
	waitForServedCertificate(t, c, "2380", "etcd/peer")
	waitForFindings(t, n, n.Host(), diagnose.Upgrade{}, "warning CertificateNotLoaded controller-manager.conf",
		"warning CertificateNotLoaded scheduler.conf")

	steptest.Forward(t, steptest.World{
		Steps: func() []upgrade.Step {
			return []upgrade.Step{kubeadm.Render{Node: recipe}, kubeadm.RenewCertificates{Node: recipe},
				kubeadm.Swap{Node: recipe, Pods: kubeadm.Servers}, kubeadm.Swap{Node: recipe, Pods: kubeadm.Controllers}}
		},
		Done: func(t *testing.T) { waitForFindings(t, n, n.Host(), diagnose.Upgrade{}) },
	})
	after := listContainerIDs(t, n)
	for name, restarts := range map[string]bool{"etcd": false, "kube-apiserver": false, "kube-controller-manager": true,
		"kube-scheduler": true} {
		if after[name] == "" || (after[name] != containers[name]) != restarts {
			t.Errorf("%s ran as %q and runs as %q; restart expected: %t", name, containers[name], after[name], restarts)
		}
	}
}

// interruptingHost calls interrupt before the third write below pkiDir.
type interruptingHost struct {
	host.Host
	writeCount atomic.Int32
	interrupt  func()
}

func (h *interruptingHost) WriteFile(ctx context.Context, name string, content io.Reader, options host.WriteOptions) error {
	if strings.HasPrefix(name, pkiDir) && h.writeCount.Add(1) == 3 {
		h.interrupt()
	}
	return h.Host.WriteFile(ctx, name, content, options)
}

// testPowerLoss adds one flag to the apiserver, and loses power during the renewal.
func testPowerLoss(t *testing.T, c *lab.Cluster) {
	n := c.Node("cp1")
	editClusterConfiguration(t, c, oneArgument, twoArguments)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	pipeline := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), OnEvent: func(e upgrade.Event) { t.Log(e.Time.Format("05.000"), e) }}
	pipeline.Steps = newRecipe(t, n, &interruptingHost{Host: n.SSHHost(t, "root"), interrupt: func() { n.PowerOff(t); cancel() }}).Steps()
	if err := pipeline.Run(ctx); n.IsOn() {
		t.Fatalf("Run = %v before the renewal", err)
	}
	n.PowerOn(t)
	lab.WaitUntil(t, "the control plane", func(ctx context.Context) error {
		if _, err := c.Client().CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{}); err != nil {
			return err
		}
		if len(listContainerIDs(t, n)) < 4 {
			return errors.New("a static pod is not running")
		}
		return nil
	})
	waitForFindings(t, n, n.Host(), diagnose.Upgrade{})

	pipeline.Steps = newRecipe(t, n, n.SSHHost(t, "root")).Steps()
	testutil.NoError(t, pipeline.Run(t.Context()))
	waitForFindings(t, n, n.Host(), diagnose.Upgrade{})
	if stagedFiles := n.Run(t, "find", kubernetesDir, "-type", "f", "-name", ".*", "!", "-name", ".kubelet-keep"); stagedFiles != "" {
		t.Errorf("staged files remain:\n%s", stagedFiles)
	}
	if out := n.Run(t, "kubeadm", "certs", "check-expiration"); strings.Count(out, " 364d ") != 11 {
		t.Errorf("expected 11 certificates that are valid for a year:\n%s", out)
	}
}
