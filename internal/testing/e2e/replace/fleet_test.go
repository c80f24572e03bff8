package replace

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/storage/wal"
	"go.uber.org/zap"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/keyutil"
	"k8s.io/streaming/pkg/httpstream"
	"k8s.io/streaming/pkg/httpstream/spdy"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func init() { wal.SegmentSizeBytes = 64 << 10 } // By default each etcd preallocates 128 MB of disk.

// fleet simulates many workload clusters on one machine. Each has its own real etcd, embedded in
// this process, with mutual TLS. Their Nodes and pods are stored in the management cluster's
// apiserver. A proxy filters them by cluster, and implements the kubelet's side of port-forwards.
type fleet struct {
	*managementCluster
	t         testing.TB
	directory string
	cert, key []byte
	proxyURL  string
	// blackholeAddress accepts connections and never responds.
	blackholeAddress string
	// openConnectionCount counts the connections to the proxy and to blackholeAddress that clients have not closed.
	openConnectionCount atomic.Int64
	requestCount        atomic.Int64
	clusters            sync.Map
}

// failureMode selects the component of a workload cluster that does not respond.
type failureMode int

const (
	noFailure failureMode = iota
	unresponsiveAPI
	unresponsiveKubelet
	unresponsiveEtcd
)

type workloadCluster struct {
	name    string
	failure failureMode
	etcd    *embed.Etcd
}

// Every member advertises these URLs. They are reachable only through a port-forward.
const clientURL, peerURL = "https://127.0.0.1:2379", "http://127.0.0.1:2380"

func startFleet(t testing.TB, m *managementCluster) *fleet {
	f := &fleet{managementCluster: m, t: t, directory: t.TempDir()}
	f.generateCA()
	blackhole := f.listen()
	f.blackholeAddress = blackhole.Addr().String()
	go func() {
		for conn, err := blackhole.Accept(); err == nil; conn, err = blackhole.Accept() {
			go func() {
				defer conn.Close()
				_, _ = io.Copy(io.Discard, conn)
			}()
		}
	}()

	target, err := url.Parse(m.URL)
	testutil.NoError(t, err)
	api, discardLogger := httputil.NewSingleHostReverseProxy(target), log.New(io.Discard, "", 0)
	api.Transport, err = rest.TransportFor(m.RESTConfig())
	testutil.NoError(t, err)
	pair, err := tls.X509KeyPair(f.cert, f.key)
	testutil.NoError(t, err)
	api.ErrorLog = discardLogger
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { f.routeRequest(w, r, api) })
	proxy := &httptest.Server{
		Listener: f.listen(), EnableHTTP2: true,
		TLS:    &tls.Config{Certificates: []tls.Certificate{pair}, NextProtos: []string{"h2", "http/1.1"}},
		Config: &http.Server{ErrorLog: discardLogger, Handler: handler},
	}
	proxy.StartTLS()
	f.proxyURL = proxy.URL
	t.Cleanup(func() {
		proxy.CloseClientConnections()
		proxy.Close()
		var stopping sync.WaitGroup
		for _, c := range f.clusters.Range {
			if etcd := c.(*workloadCluster).etcd; etcd != nil {
				stopping.Go(etcd.Close)
			}
		}
		stopping.Wait()
	})
	return f
}

// generateCA creates one certificate that serves as the CA and as every server's certificate.
func (f *fleet) generateCA() {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	testutil.NoError(f.t, err)
	ca := &x509.Certificate{
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	ca.Subject.CommonName = "fleet"
	der, err := x509.CreateCertificate(rand.Reader, ca, ca, key.Public(), key)
	testutil.NoError(f.t, err)
	f.cert = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})
	f.key, err = keyutil.MarshalPrivateKeyToPEM(key)
	testutil.NoError(f.t, err)
	testutil.NoError(f.t, os.WriteFile(filepath.Join(f.directory, "cert"), f.cert, 0o600))
	testutil.NoError(f.t, os.WriteFile(filepath.Join(f.directory, "key"), f.key, 0o600))
}

func (f *fleet) listen() net.Listener {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testutil.NoError(f.t, err)
	f.t.Cleanup(func() { _ = listener.Close() })
	return countingListener{listener, &f.openConnectionCount}
}

type countingListener struct {
	net.Listener
	openCount *atomic.Int64
}

func (l countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.openCount.Add(1)
	return countedConn{conn, sync.OnceFunc(func() { l.openCount.Add(-1) })}, nil
}

type countedConn struct {
	net.Conn
	onClose func()
}

func (c countedConn) Close() error {
	c.onClose()
	return c.Conn.Close()
}

func (f *fleet) getCluster(name string) *workloadCluster {
	c, _ := f.clusters.Load(name)
	return c.(*workloadCluster)
}

// routeRequest serves /CLUSTER/api/... for the workload cluster CLUSTER.
func (f *fleet) routeRequest(w http.ResponseWriter, r *http.Request, api http.Handler) {
	f.requestCount.Add(1)
	name, path, _ := strings.Cut(r.URL.Path[1:], "/")
	r.URL.Path = "/" + path
	r.Header.Del("Authorization")
	switch c := f.getCluster(name); {
	case strings.HasSuffix(path, "/portforward") && c.failure == unresponsiveKubelet:
		<-r.Context().Done()
	case strings.HasSuffix(path, "/portforward") && c.failure == unresponsiveEtcd:
		servePortForward(w, r, f.blackholeAddress)
	case strings.HasSuffix(path, "/portforward"):
		servePortForward(w, r, c.etcd.Clients[0].Addr().String())
	default:
		if query := r.URL.Query(); query.Has("labelSelector") {
			query.Set("labelSelector", query.Get("labelSelector")+",cluster="+name)
			r.URL.RawQuery = query.Encode()
		}
		api.ServeHTTP(w, r)
	}
}

// servePortForward copies between the request's data stream and address, until the client disconnects.
func servePortForward(w http.ResponseWriter, r *http.Request, address string) {
	target, err := net.Dial("tcp", address)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	}
	defer target.Close()
	session := spdy.NewResponseUpgrader().UpgradeResponse(w, r, func(stream httpstream.Stream, replied <-chan struct{}) error {
		if stream.Headers().Get(corev1.StreamType) == corev1.StreamTypeData {
			go func() { _, _ = io.Copy(target, stream) }()
			go func() { <-replied; _, _ = io.Copy(stream, target) }()
		}
		return nil
	})
	if session != nil {
		<-session.CloseChan()
		_ = session.Close()
	}
}

// addWorkloadCluster creates a cluster whose only etcd member belongs to the Node NAME-a.
// The Node NAME-b is a control-plane machine with two pods and no etcd member.
func (f *fleet) addWorkloadCluster(ctx context.Context, name string, failure failureMode) error {
	c := &workloadCluster{name: name, failure: failure}
	config := &rest.Config{Host: f.proxyURL + "/" + name, BearerToken: "token-of-" + name, CAData: f.cert}
	var err error
	switch failure {
	case unresponsiveAPI:
		config.Host = "https://" + f.blackholeAddress
	case noFailure:
		c.etcd, err = f.startEtcd(ctx, name+"-a")
	}
	f.clusters.Store(name, c)
	err = errors.Join(err, f.createClusterSecrets(ctx, name, encodeKubeconfig(f.t, config), f.cert, f.key))
	if err != nil || failure == unresponsiveAPI {
		return err
	}
	etcd := newMirrorPod("etcd", name+"-a")
	etcd.Annotations["kubeadm.kubernetes.io/etcd.advertise-client-urls"] = clientURL
	return createNodesAndPods(ctx, f.Client(), name, []string{name + "-a", name + "-b"},
		etcd, newMirrorPod("kube-vip", name+"-b"), newWorkloadPod(name+"-b"))
}

func (f *fleet) startEtcd(ctx context.Context, name string) (*embed.Etcd, error) {
	parseURLs := func(text string) []url.URL {
		u, _ := url.Parse(text)
		return []url.URL{*u}
	}
	config := embed.NewConfig()
	config.Name, config.Dir = name, filepath.Join(f.directory, name)
	config.InitialCluster, config.InitialClusterToken = name+"="+peerURL, name
	config.ListenClientUrls, config.AdvertiseClientUrls = parseURLs("https://127.0.0.1:0"), parseURLs(clientURL)
	config.ListenPeerUrls, config.AdvertisePeerUrls = parseURLs("http://127.0.0.1:0"), parseURLs(peerURL)
	tlsInfo := &config.ClientTLSInfo
	tlsInfo.CertFile, tlsInfo.KeyFile, tlsInfo.ClientCertAuth = filepath.Join(f.directory, "cert"), filepath.Join(f.directory, "key"), true
	tlsInfo.TrustedCAFile = tlsInfo.CertFile
	// These settings minimise the cost of an idle member.
	config.TickMs, config.ElectionMs, config.BackendBatchInterval, config.QuotaBackendBytes = 1000, 5000, 10*time.Second, 8<<20
	config.UnsafeNoFsync, config.EnableGRPCGateway, config.ZapLoggerBuilder = true, false, embed.NewZapLoggerBuilder(zap.NewNop())
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	return embed.StartEtcd(config)
}

// waitForEtcd waits until the etcd of every healthy cluster is ready.
func (f *fleet) waitForEtcd() {
	for _, c := range f.clusters.Range {
		if etcd := c.(*workloadCluster).etcd; etcd != nil {
			select {
			case <-etcd.Server.ReadyNotify():
			case <-time.After(replacementTimeout):
				f.t.Fatalf("the etcd of %s did not become ready", c.(*workloadCluster).name)
			}
		}
	}
}

// newMirrorPod returns the mirror pod of a control-plane component.
func newMirrorPod(component, node string) *corev1.Pod {
	pod := newWorkloadPod(node)
	pod.ObjectMeta = metav1.ObjectMeta{
		Namespace: metav1.NamespaceSystem, Name: component + "-" + node,
		Labels:      map[string]string{"tier": "control-plane", "component": component},
		Annotations: map[string]string{corev1.MirrorPodAnnotationKey: "static"},
	}
	return pod
}

// newWorkloadPod returns a pod that has a controller, and that is deleted without a kubelet.
func newWorkloadPod(node string) *corev1.Pod {
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "default", Name: "web-" + node, Labels: map[string]string{},
			OwnerReferences: []metav1.OwnerReference{
				{APIVersion: "example.test/v1", Kind: "Web", Name: "web", UID: "web", Controller: new(true)},
			},
		},
		Spec: corev1.PodSpec{
			NodeName: node, TerminationGracePeriodSeconds: new(int64(0)), Containers: []corev1.Container{{Name: "main", Image: "none"}},
		},
	}
}

// createNodesAndPods replaces the kubelets: it creates Ready control-plane Nodes and pods, labelled with cluster.
func createNodesAndPods(ctx context.Context, client kubernetes.Interface, cluster string, nodes []string, pods ...*corev1.Pod) error {
	for _, name := range nodes {
		if _, err := client.CoreV1().Nodes().Create(ctx, &corev1.Node{
			Name: name, Labels: map[string]string{"node-role.kubernetes.io/control-plane": "", "cluster": cluster},
			Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
		}, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
	}
	for _, pod := range pods {
		pod.Labels["cluster"] = cluster
		api := client.CoreV1().Pods(pod.Namespace)
		if _, err := api.Create(ctx, pod, metav1.CreateOptions{}); err != nil && !apierrors.IsAlreadyExists(err) {
			return err
		}
		if component := pod.Labels["component"]; component == "etcd" || component == "kube-apiserver" {
			ready := []byte(`{"status":{"phase":"Running","conditions":[{"type":"Ready","status":"True"}]}}`)
			if _, err := api.Patch(ctx, pod.Name, types.MergePatchType, ready, metav1.PatchOptions{}, "status"); err != nil {
				return err
			}
		}
	}
	return nil
}
