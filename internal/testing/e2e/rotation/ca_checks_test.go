package rotation_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/rotate"
)

const pkiDirectory = "/etc/kubernetes/pki/"

var allCAs = []rotate.Credential{rotate.ClusterCA, rotate.EtcdCA, rotate.FrontProxyCA}

// pkiCopy is what somebody who copies cp1's files at one time holds.
type pkiCopy struct {
	// clients holds a client certificate of each CA, and roots the CAs.
	clients map[rotate.Credential]tls.Certificate
	roots   map[rotate.Credential]string
	// keys holds the content of the private key files, by path.
	keys map[string]string
}

func splitPEM(text string) []string { return strings.SplitAfter(text, "-----END CERTIFICATE-----\n") }

func copyPKI(tb testing.TB, c *lab.Cluster) pkiCopy {
	tb.Helper()
	read := func(name string) string { return c.Node("cp1").ReadFile(tb, pkiDirectory+name) }
	result := pkiCopy{map[rotate.Credential]tls.Certificate{}, map[rotate.Credential]string{}, map[string]string{}}
	for credential, names := range map[rotate.Credential]struct{ ca, client, server string }{
		rotate.ClusterCA:    {"ca", "apiserver-kubelet-client", "apiserver"},
		rotate.EtcdCA:       {"etcd/ca", "etcd/peer", "etcd/server"},
		rotate.FrontProxyCA: {"front-proxy-ca", "front-proxy-client", ""},
	} {
		client := testutil.Must(tls.X509KeyPair([]byte(read(names.client+".crt")), []byte(read(names.client+".key"))))
		if names.server != "" { // Anybody can obtain the cross certificate from a server, and add it to a client's chain.
			server := testutil.Must(tls.X509KeyPair([]byte(read(names.server+".crt")), []byte(read(names.server+".key"))))
			client.Certificate = append(client.Certificate, server.Certificate[1:]...)
			result.keys[names.server+".key"] = read(names.server + ".key")
		}
		if credential == rotate.FrontProxyCA {
			client.Certificate = client.Certificate[:1]
		}
		result.clients[credential] = client
		result.roots[credential] = splitPEM(read(names.ca + ".crt"))[0]
		result.keys[names.ca+".key"], result.keys[names.client+".key"] = read(names.ca+".key"), read(names.client+".key")
	}
	return result
}

// sendRequest returns the status of a request on a new connection from n, or the error's text.
// An empty rootsPEM disables the verification of the server.
func sendRequest(tb testing.TB, n *lab.Node, url string, client tls.Certificate, rootsPEM string, header http.Header) string {
	config := &tls.Config{
		RootCAs: x509.NewCertPool(), InsecureSkipVerify: rootsPEM == "",
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &client, nil },
	}
	config.RootCAs.AppendCertsFromPEM([]byte(rootsPEM))
	request := testutil.Must(http.NewRequestWithContext(tb.Context(), http.MethodGet, url, nil))
	request.Header = header
	transport := &http.Transport{DialContext: n.Host().Dial, TLSClientConfig: config, DisableKeepAlives: true}
	response, err := (&http.Client{Transport: transport, Timeout: time.Minute}).Do(request)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	return response.Status
}

// expectAccepted checks whether each server of c accepts the copy's client certificates. It also checks that the
// copy's CAs verify the servers, if verifiesServers is set.
func (p pkiCopy) expectAccepted(tb testing.TB, c *lab.Cluster, expected, verifiesServers bool) {
	tb.Helper()
	check := func(n *lab.Node, credential rotate.Credential, portAndPath, rootsPEM string, header http.Header) {
		tb.Helper()
		if !verifiesServers {
			rootsPEM = ""
		}
		status := sendRequest(tb, n, "https://"+n.IP+portAndPath, p.clients[credential], rootsPEM, header)
		isRejected := status == "401 Unauthorized" || credential == rotate.EtcdCA && strings.HasPrefix(status, "Get ")
		if expected && status != "200 OK" || !expected && !isRejected {
			tb.Errorf("%s%s responded to a certificate of %s with %q; expected accepted: %t", n.Name, portAndPath, credential, status, expected)
		}
	}
	for _, n := range c.Nodes() {
		check(n, rotate.ClusterCA, ":10250/healthz", "", nil)
	}
	for _, n := range c.ControlPlanes() {
		check(n, rotate.ClusterCA, ":6443/api", p.roots[rotate.ClusterCA], nil)
		check(n, rotate.FrontProxyCA, ":6443/api", p.roots[rotate.ClusterCA], http.Header{"X-Remote-User": {"somebody"}})
		check(n, rotate.EtcdCA, ":2379/version", p.roots[rotate.EtcdCA], nil)
		if n.Name == "cp1" { // The peer port also compares the certificate's addresses with the client's.
			check(n, rotate.EtcdCA, ":2380/version", p.roots[rotate.EtcdCA], nil)
		}
	}
}

// expectGone checks that no file of Kubernetes and no ConfigMap holds one of the copy's CAs or keys.
func (p pkiCopy) expectGone(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	texts := map[string]string{"the ConfigMaps": c.Kubectl(tb, "get", "configmaps", "--all-namespaces", "-o=json")}
	for _, n := range c.Nodes() {
		texts[n.Name] = n.Run(tb, "find", "/etc/kubernetes", "-type", "f", "-exec", "cat", "{}", "+")
	}
	for source, text := range texts {
		for _, word := range strings.FieldsFunc(text, func(r rune) bool { return strings.ContainsRune(" \n\\\"", r) }) {
			if decoded, _ := base64.StdEncoding.DecodeString(word); strings.HasPrefix(string(decoded), "-----BEGIN") {
				text += string(decoded)
			}
		}
		for credential, root := range p.roots {
			if lines := strings.Split(root, "\n"); strings.Contains(text, lines[len(lines)-4]) { // The line is part of the signature.
				tb.Errorf("%s still has the certificate of %s", source, credential)
			}
		}
		for name, key := range p.keys {
			if strings.Contains(text, strings.Split(key, "\n")[1]) {
				tb.Errorf("%s still has the key %s", source, name)
			}
		}
	}
}

// listWorkloadContainers returns the ID and the state of each container that belongs to no static pod.
func listWorkloadContainers(tb testing.TB, c *lab.Cluster) []string {
	tb.Helper()
	return strings.Fields(c.Kubectl(tb, "get", "pods", "--all-namespaces", "--selector=tier!=control-plane",
		"-o=jsonpath={.items[*].status.containerStatuses[*]['containerID', 'state']}"))
}

// readManifests returns the text of all static pod manifests.
func readManifests(tb testing.TB, c *lab.Cluster) (text string) {
	tb.Helper()
	for _, n := range c.ControlPlanes() {
		text += n.Run(tb, "sh", "-c", "cat /etc/kubernetes/manifests/*.yaml")
	}
	return text
}

// hashFiles returns the digest of each file in /etc/kubernetes.
func hashFiles(tb testing.TB, c *lab.Cluster) (text string) {
	tb.Helper()
	for _, n := range c.Nodes() {
		text += n.Run(tb, "sh", "-c", "find /etc/kubernetes -type f -exec sha256sum {} + | sort")
	}
	return text
}

// expectRotationCount checks how many rotations the diagnosis reports, and that it reports nothing critical.
func expectRotationCount(tb testing.TB, c *lab.Cluster, withMachines bool, expected int) {
	tb.Helper()
	count := 0
	for _, finding := range diagnoseCluster(tb, c, withMachines) {
		if finding.Reason == upgrade.ReasonRotationInProgress {
			count++
		} else if finding.Severity == upgrade.Critical || strings.HasPrefix(string(finding.Reason), "C") {
			tb.Errorf("unexpected finding: %v", finding)
		}
	}
	if count != expected {
		tb.Errorf("the diagnosis reports %d rotations, expected %d", count, expected)
	}
}

// expectServersVerified checks that a client which trusts only the copy's cluster CA can verify each apiserver.
func (p pkiCopy) expectServersVerified(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	for _, n := range c.ControlPlanes() {
		status := sendRequest(tb, n, "https://"+n.IP+":6443/livez", tls.Certificate{}, p.roots[rotate.ClusterCA], nil)
		testutil.ExpectEqual(tb, "the response of "+n.Name+" to a client with the old root", "200 OK", status)
	}
}

// expectDropped checks the cluster after a phase that has dropped the CAs of dropped.
func expectDropped(tb testing.TB, c *lab.Cluster, dropped pkiCopy) {
	tb.Helper()
	c.ReloadCredentials(tb)
	dropped.expectAccepted(tb, c, false, false)
	dropped.expectGone(tb, c)
	copyPKI(tb, c).expectAccepted(tb, c, true, true)
	expectRotationCount(tb, c, true, 0)
}

// expectEnded is [expectDropped], and also checks the manifests.
func expectEnded(tb testing.TB, c *lab.Cluster, dropped pkiCopy, expectedManifests string) {
	tb.Helper()
	expectDropped(tb, c, dropped)
	if diff := cmp.Diff(expectedManifests, readManifests(tb, c)); diff != "" {
		tb.Errorf("the manifests differ (-before +after):\n%s", diff)
	}
}

const aggregatedAPIPath = "/apis/lab.test/v1"

// startAggregatedAPI registers an API server that verifies the front proxy with the current CA, and never reloads it.
func startAggregatedAPI(tb testing.TB, c *lab.Cluster) {
	tb.Helper()
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(c.Node("cp1").ReadFile(tb, pkiDirectory+"front-proxy-ca.crt")))
	address, _, _ := strings.Cut(lab.Endpoint, ":")
	server := &httptest.Server{
		Listener: testutil.Must(c.Listen("tcp", address+":8443")),
		TLS:      &tls.Config{ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: roots},
		Config: &http.Server{ErrorLog: log.New(io.Discard, "", 0), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != aggregatedAPIPath {
				http.NotFound(w, r)
				return
			}
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, `{"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": "lab.test/v1", "resources": [], "issuer": %q}`,
				r.TLS.PeerCertificates[0].Issuer.CommonName)
		})},
	}
	server.StartTLS()
	tb.Cleanup(server.Close)
	c.Kubectl(tb, "create", "service", "externalname", "aggregated", "--external-name", address)
	c.Node("cp1").WriteFile(tb, "/run/apiservice.yaml", `{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {name: v1.lab.test},
spec: {group: lab.test, version: v1, groupPriorityMinimum: 1, versionPriority: 1, insecureSkipTLSVerify: true,
service: {namespace: default, name: aggregated, port: 8443}}}`)
	c.Node("cp1").Run(tb, "sh", "-c", "kubectl create -f - </run/apiservice.yaml")
	c.Kubectl(tb, "wait", "--for=condition=Available", "--timeout=2m", "apiservice/v1.lab.test")
}
