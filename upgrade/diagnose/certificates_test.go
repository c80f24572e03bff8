package diagnose_test

import (
	"encoding/base64"
	"net/http"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

const week = 7 * 24 * time.Hour

func formatKubeconfig(client keyPair) string {
	return "apiVersion: v1\r\nkind: Config\r\nusers:\r\n- name: u\r\n  user:\r\n    client-certificate-data: " +
		base64.StdEncoding.EncodeToString([]byte(client.pem())) + "\r\n"
}

func newMachineCluster(all ...diagnose.Machine) diagnose.Cluster {
	return diagnose.Cluster{Machines: all}
}

func TestObserve_ComparesCAsByKey(t *testing.T) {
	ca, other, signer := newCA(), newCA(), newCA()
	good := map[string]string{"etcd/ca.crt": ca.pem(), "etcd/peer.crt": ca.issue(year).pem(), "sa.pub": signer.publicPEM()}
	rebuilt := map[string]string{"etcd/ca.crt": other.pem(), "etcd/peer.crt": ca.issue(year).pem(), "sa.pub": other.publicPEM()}
	assertFindings(t, observeReport(t, newMachineCluster(newMachine("cp1", good), newMachine("cp2", good)), diagnose.Upgrade{}))
	assertFindings(t, observeReport(t,
		newMachineCluster(newMachine("cp1", rebuilt), newMachine("cp2", good), newMachine("cp3", good)), diagnose.Upgrade{}),
		"critical CADiffers etcd/ca.crt on cp1",
		"critical SigningKeyDiffers sa.pub on cp1",
		"critical CertificateUntrusted /etc/kubernetes/pki/etcd/peer.crt on cp1 <1")
}

func TestObserve_CARotationIsWarning(t *testing.T) {
	old, next := keyPair{}.issue(week), newCA()
	both := newMachine("cp2", map[string]string{"ca.crt": old.pem() + next.pem()})
	assertFindings(t, observeReport(t, newMachineCluster(newMachine("cp1", map[string]string{"ca.crt": next.pem()}), both),
		diagnose.Upgrade{}), "warning CADiffers ca.crt on cp2")
}

func TestObserve_DifferentCAsBehindLoadBalancer(t *testing.T) {
	ca, other := newCA(), newCA()
	first, second := startFakeAPIServer(t, ca.issue(year), nil), startFakeAPIServer(t, other.issue(year), nil)
	const k3s = "/var/lib/rancher/k3s/server/tls/server-ca.crt"
	c := diagnose.Cluster{
		Config:     &rest.Config{Host: "https://" + first, TLSClientConfig: rest.TLSClientConfig{CAData: []byte(ca.pem())}},
		APIServers: []string{first, second},
	}
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{}), "critical CertificateUntrusted kube-apiserver at "+second)
	c = newMachineCluster(newMachine("s1", map[string]string{k3s: ca.pem()}), newMachine("s2", map[string]string{k3s: other.pem()}))
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{}), "critical CADiffers server-ca.crt on s2")
}

func TestObserve_ExpiringCertificateInPatchUpgrade(t *testing.T) {
	ca := newCA()
	c := newFakeCluster("v1.33.4")
	c.Machines = []diagnose.Machine{newMachine("cp1", map[string]string{
		"ca.crt": ca.pem(), "etcd/server.crt": strings.ReplaceAll(ca.issue(week).pem(), "\n", "\r\n"),
		"apiserver.crt": ca.issue(year).pem(),
	})}
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{To: mustParseVersion("1.33.5")}),
		"warning CertificateExpiring /etc/kubernetes/pki/etcd/server.crt on cp1")
}

func TestObserve_ExpiryOfEmbeddedAndServedCertificates(t *testing.T) {
	ca := newCA()
	expired, expiring := startFakeAPIServer(t, ca.issue(-week), nil), startFakeAPIServer(t, ca.issue(week), nil)
	c := diagnose.Cluster{
		Config:     &rest.Config{Host: "https://" + expiring, TLSClientConfig: rest.TLSClientConfig{CAData: []byte(ca.pem())}},
		APIServers: []string{expired, expiring},
		Machines: []diagnose.Machine{newMachine("cp1", map[string]string{
			"ca.crt": ca.pem(), "apiserver.crt": ca.issue(year).pem(), "/etc/kubernetes/scheduler.conf": formatKubeconfig(ca.issue(-week)),
		})},
	}
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{}),
		"critical CertificateExpired the certificate in /etc/kubernetes/scheduler.conf on cp1",
		"critical CertificateExpired kube-apiserver at "+expired,
		"warning CertificateExpiring the certificate served by kube-apiserver at "+expiring)
}

func TestObserve_ExpiryIsWarningOnlyIfKubeadmRenews(t *testing.T) {
	ca := newCA()
	files := map[string]string{
		"ca.crt": ca.pem(), "ca.key": "", "front-proxy-client.crt": ca.issue(-week).pem(), "old.crt": ca.issue(-week).pem(),
		"sa.pub":                       "hunter2",
		"/etc/kubernetes/kubelet.conf": formatKubeconfig(ca.issue(-week)),
	}
	u := diagnose.Upgrade{To: mustParseVersion("1.34.3"), Kubeadm: mustParseVersion("1.34.3")}
	broken := []string{
		"critical CertificateUnreadable /etc/kubernetes/pki/sa.pub on cp1",
		"critical CertificateExpired the certificate in /etc/kubernetes/kubelet.conf on cp1",
	}
	const unseen, kubelets = "unknown VersionUnknown kube-apiserver unknown", "warning VersionUnknown kubelet unknown"
	const proxy = " CertificateExpired /etc/kubernetes/pki/front-proxy-client.crt on cp1"
	const unusedFile = "warning CertificateExpired /etc/kubernetes/pki/old.crt on cp1"
	r := observeReport(t, newMachineCluster(newMachine("cp1", files)), u)
	if assertFindings(t, r, broken[0], broken[1], unseen, "warning"+proxy, unusedFile, kubelets); strings.Contains(r.String(), "hunter2") {
		t.Error("the report quotes the content of a file")
	}
	delete(files, "ca.key") // With an external CA, kubeadm renews nothing.
	assertFindings(t, observeReport(t, newMachineCluster(newMachine("cp1", files)), u), "critical"+proxy, broken[0], broken[1],
		unseen, unusedFile, kubelets)
}

func TestObserve_SendsCredentialsOnlyToVerifiedAPIServer(t *testing.T) {
	ca := newCA()
	requestedHosts := make(chan string, 100)
	record := func(r *http.Request) { requestedHosts <- r.Host }
	apiServerAddress, kubelet := startFakeAPIServer(t, ca.issue(year, "kubernetes.default.svc"), record), startFakeAPIServer(t,
		ca.issue(year, "w1"), record)
	newAdvertiseFlags := func(node, address string) []string {
		ip, port, _ := strings.Cut(address, ":")
		return []string{"--advertise-address=" + ip, "--secure-port=" + port, "--node=" + node}
	}
	c := newFakeCluster("v1.33.4", newMirrorPod(skew.APIServer, "cp1", "v1.33.4", newAdvertiseFlags("cp1",
		apiServerAddress)...), newMirrorPod(skew.APIServer, "w1", "v1.33.4", newAdvertiseFlags("w1", kubelet)...))
	c.Config = &rest.Config{Host: "https://" + apiServerAddress, BearerToken: "secret",
		TLSClientConfig: rest.TLSClientConfig{CAData: []byte(ca.pem())}}
	assertFindings(t, observeReport(t, c, diagnose.Upgrade{}), "critical CertificateUntrusted kube-apiserver on w1 ("+kubelet+")")
	if len(requestedHosts) == 0 {
		t.Error("the apiserver received no request")
	}
	for len(requestedHosts) > 0 {
		if host := <-requestedHosts; host != apiServerAddress {
			t.Errorf("the unverified server %s received a request", host)
		}
	}
	c.Config.CAData, c.Config.Insecure = nil, true
	if observeReport(t, c, diagnose.Upgrade{}); len(requestedHosts) > 0 {
		t.Error("a discovered address received a request with Config.Insecure set")
	}
}
