package recovery_test

import (
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/history"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/e2e/s3server"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// Only the bucket survives. One machine comes back with an empty disk, and the other is replaced by a new one, which has
// another name and address. The encryption configuration and etcd's data directory are edits of the manifests.
func TestRecover_RebuildsWipedControlPlaneFromS3_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{ControlPlanes: 2, Addons: true, Releases: []string{lab.Old}, ClusterConfiguration: ecdsaKeysConfig})
	history.Apply(t, c)
	server := s3server.Start(t)
	listener, err := c.Listen("tcp", lab.RouterIP+":9000")
	testutil.NoError(t, err)
	o := newRemoteOperator(t, c)
	o.env = server.Serve(t, listener)
	first, lost := c.Node("cp1"), c.Node("cp2")
	writer := startArchiveWriter(t, lost, server.Open(t, "cluster"), s3server.FormatLocation("cluster"), o.env...)
	writer.waitUntilDurable(t, first)
	createMarker(t, first, "after-base")
	writer.waitUntilDurable(t, first)
	withoutBundle := saveSnapshot(t, first)
	writer.stop()

	lost.PowerOff(t)
	wipeNode(t, first)
	replacement := c.AddNode(t, lab.NodeOptions{ControlPlane: true})
	o.writeInventory(t, first, replacement)
	o.expectRejected(t, "--fenced cp2 --snapshot "+withoutBundle, "there is no bundle", "--bundle")
	o.expectRejected(t, writer.args, "neither listed nor fenced: cp2 at")

	output := o.run(t, writer.args+" --fenced cp2", "etcd has 2 voters", "Secrets are readable")

	testutil.ExpectEqual(t, "the output has the proxy password", false, strings.Contains(output, history.ProxyPassword))
	expectRecovered(t, first, replacement)
	for _, n := range []*lab.Node{first, replacement} {
		expectMarkers(t, n, map[string]bool{"after-base": true})
		secret, err := newClient(n).CoreV1().Secrets("default").Get(t.Context(), "encrypted", metav1.GetOptions{})
		testutil.NoError(t, err)
		testutil.ExpectEqual(t, "the encrypted Secret on "+n.Name, "value", string(secret.Data["key"]))
		node, err := newClient(n).CoreV1().Nodes().Get(t.Context(), n.Name, metav1.GetOptions{})
		testutil.NoError(t, err)
		testutil.ExpectEqual(t, n.Name+" has the control-plane label", true, kubeutil.IsControlPlane(node))
		expectContains(t, n.ReadFile(t, "/etc/kubernetes/manifests/etcd.yaml"), history.RestoredDataDirectory, "--name="+n.Name)
		n.Run(t, "kubectl", "--server=https://"+n.IP+":6443", "-n=kube-system", "logs", "etcd-"+n.Name, "--tail=1")
	}
	if first.ReadFile(t, "/etc/kubernetes/pki/apiserver.key") == replacement.ReadFile(t, "/etc/kubernetes/pki/apiserver.key") {
		t.Error("the two nodes have the same apiserver key")
	}

	// The bundle has the old cluster ID, so the lost machine is evicted if it starts after all.
	powerOn(t, lost)
	expectEvicted(t, lost)
}
