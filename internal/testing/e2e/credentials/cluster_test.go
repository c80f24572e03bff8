// Package credentials tests a control-plane node's certificates on the lab: their diagnosis,
// their renewal, and the kubelet access of a machine that replaces the node.
package credentials

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	certutil "k8s.io/client-go/util/cert"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	kubernetesDir = "/etc/kubernetes/"
	pkiDir        = kubernetesDir + "pki/"
)

// TestCluster_Credentials shares one cluster, so the order of its stages matters.
func TestCluster_Credentials(t *testing.T) {
	const fastProbe = "{initialDelaySeconds: 0, periodSeconds: 1, failureThreshold: 300}"
	patches := map[string]string{}
	for _, name := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		patches[name+".yaml"] = fmt.Sprintf("spec: {containers: [{name: %s, startupProbe: %s}]}", name, fastProbe)
	}
	c := lab.Start(t, lab.Options{
		Releases: []string{lab.New}, Patches: patches,
		ClusterConfiguration: `
apiServer: {extraArgs: [{name: event-ttl, value: 2h}]}
controllerManager: {extraArgs: [{name: leader-elect, value: "false"}]}
scheduler: {extraArgs: [{name: leader-elect, value: "false"}]}`,
	})
	c.WaitSystemPods(t)
	// Older releases of kubeadm put the kubelet client in the administrators' group.
	n := c.Node("cp1")
	n.WriteFile(t, pkiDir+"apiserver-kubelet-client.crt",
		reissueCertificate(t, n, "apiserver-kubelet-client", "ca", func(c *x509.Certificate) {
			c.Subject.Organization = []string{"kubeadm:cluster-admins"}
		}))
	for _, stage := range []struct {
		name string
		test func(*testing.T, *lab.Cluster)
	}{
		{"Observe checks each certificate against its use", testCertificateUses},
		{"Swap restarts controllers after a run that ended early", testEndedRun},
		{"RenewCertificates survives a power loss", testPowerLoss},
		{"Replacement ensures kubelet access", testKubeletAccess},
	} {
		if !t.Run(stage.name, func(t *testing.T) { stage.test(t, c) }) {
			break
		}
	}
}

// reissueCertificate returns a copy of the node's certificate NAME.crt, modified by edit and signed by its CA caName.
func reissueCertificate(t *testing.T, n *lab.Node, name, caName string, edit func(*x509.Certificate)) string {
	t.Helper()
	template, ca := loadPair(t, n, name).Leaf, loadPair(t, n, caName)
	template.RawSubject = nil
	edit(template)
	der, err := x509.CreateCertificate(rand.Reader, template, ca.Leaf, template.PublicKey, ca.PrivateKey)
	testutil.NoError(t, err)
	text, err := certutil.EncodeCertificates(&x509.Certificate{Raw: der})
	testutil.NoError(t, err)
	return string(text)
}

func loadPair(t *testing.T, n *lab.Node, name string) tls.Certificate {
	t.Helper()
	pair, err := tls.X509KeyPair([]byte(n.ReadFile(t, pkiDir+name+".crt")), []byte(n.ReadFile(t, pkiDir+name+".key")))
	testutil.NoError(t, err)
	return pair
}

// waitForFindings waits until the findings about certificates, as "severity Reason path", are the expected ones.
func waitForFindings(t *testing.T, n *lab.Node, h host.Host, planned diagnose.Upgrade, expected ...string) {
	t.Helper()
	cluster := diagnose.Cluster{Config: n.RESTConfig(), Machines: []diagnose.Machine{{Name: n.Name, Host: h}}}
	lab.WaitUntil(t, "the findings", func(ctx context.Context) error {
		observation, err := diagnose.Observe(ctx, cluster, diagnose.Options{Upgrade: planned})
		if err != nil {
			return err
		}
		var actual []string
		report := observation.Report()
		for _, f := range report.Findings {
			if f.Reason == diagnose.ReasonMachineUnreachable || f.Severity == upgrade.Unknown {
				return fmt.Errorf("incomplete observation:\n%v", report)
			}
			if f.Layer == diagnose.LayerCertificates && f.Severity != upgrade.Info {
				subject := strings.NewReplacer("the certificate in ", "", kubernetesDir, "", " on "+n.Name, "").Replace(f.Subject)
				actual = append(actual, fmt.Sprint(f.Severity, " ", f.Reason, " ", subject))
			}
		}
		if diff := cmp.Diff(expected, actual); diff != "" {
			t.Fatalf("findings (-expected +actual):\n%s\n%v", diff, report)
		}
		return nil
	})
}
