package lab

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	clientset "k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// APIServerOptions describe a bare apiserver.
type APIServerOptions struct {
	// Version is one of [Releases], by default [New].
	Version string
	// EtcdServers are the URLs of its datastore, such as kine. By default it gets an etcd of its own.
	EtcdServers []string
	// Peer is a server whose keys, administrator and, by default, datastore this one shares.
	Peer *APIServer
	// Args are added to its flags, and override the lab's.
	Args []string
}

// APIServer is a kube-apiserver on loopback, with RBAC and no controllers or
// kubelets. Pods need no service account, and Nodes get no taint. It needs no root.
type APIServer struct {
	// URL is its address, and Kubeconfig the path of its administrator's kubeconfig.
	URL, Kubeconfig string
	// EtcdServers are the URLs of its datastore.
	EtcdServers []string

	dir, keys, token string
	args             []string
	config           *rest.Config
	client           clientset.Interface
	server           *daemon
}

// StartAPIServer starts an apiserver that lasts as long as the test, and returns when it is ready.
func StartAPIServer(tb testing.TB, opts APIServerOptions) *APIServer {
	tb.Helper()
	space, err := newWorkspace(tb.Context())
	testutil.NoError(tb, err)
	tb.Cleanup(func() { testutil.NoError(tb, space.close()) })
	s := &APIServer{dir: space.dir, keys: space.dir, token: rand.Text(), EtcdServers: opts.EtcdServers,
		Kubeconfig: filepath.Join(space.dir, "admin.conf")}
	if peer := opts.Peer; peer != nil {
		s.keys, s.token = peer.keys, peer.token
		if len(s.EtcdServers) == 0 {
			s.EtcdServers = peer.EtcdServers
		}
	} else {
		testutil.NoError(tb, s.writeKeys())
	}
	if len(s.EtcdServers) == 0 {
		s.startEtcd(tb)
	}
	address := testutil.ReserveAddress(tb)
	_, port, _ := strings.Cut(address, ":")
	s.URL = "https://" + address
	key := func(name string) string { return filepath.Join(s.keys, name) }
	s.args = append([]string{
		"--etcd-servers=" + strings.Join(s.EtcdServers, ","),
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port=" + port, "--endpoint-reconciler-type=none",
		"--tls-cert-file=" + key("tls.crt"), "--tls-private-key-file=" + key("tls.key"),
		"--token-auth-file=" + key("tokens.csv"), "--authorization-mode=RBAC",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--service-account-key-file=" + key("sa.key"), "--service-account-signing-key-file=" + key("sa.key"),
		"--service-cluster-ip-range=10.96.0.0/16", "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
	}, opts.Args...)
	testutil.NoError(tb, s.connect())
	tb.Cleanup(s.Stop)
	s.Restart(tb, cmp.Or(opts.Version, New))
	return s
}

func (s *APIServer) writeKeys() error {
	cert, key, err := certutil.GenerateSelfSignedCertKey("127.0.0.1", nil, []string{"localhost"})
	if err != nil {
		return err
	}
	signer, err := keyutil.MakeEllipticPrivateKeyPEM()
	for name, data := range map[string][]byte{"tls.crt": cert, "tls.key": key, "sa.key": signer,
		"tokens.csv": []byte(s.token + ",admin,admin,system:masters\n")} {
		err = errors.Join(err, os.WriteFile(filepath.Join(s.keys, name), data, 0o600))
	}
	return err
}

func (s *APIServer) startEtcd(tb testing.TB) {
	tb.Helper()
	path := testbin.Etcd(testbin.Etcd36).Path(tb)
	url := "http://" + testutil.ReserveAddress(tb)
	etcd, err := startDaemon(filepath.Join(s.dir, "etcd.log"), path, "--data-dir", filepath.Join(s.dir, "etcd"), "--unsafe-no-fsync",
		"--listen-client-urls", url, "--advertise-client-urls", url, "--listen-peer-urls", "http://127.0.0.1:0")
	testutil.NoError(tb, err)
	tb.Cleanup(etcd.kill)
	s.EtcdServers = []string{url}
	testutil.NoError(tb, etcd.waitUntilReady(func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", strings.TrimPrefix(url, "http://"))
		if err != nil {
			return err
		}
		return conn.Close()
	}))
}

func (s *APIServer) connect() error {
	ca, err := os.ReadFile(filepath.Join(s.keys, "tls.crt"))
	if err != nil {
		return err
	}
	if err := clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{"lab": {Server: s.URL, CertificateAuthorityData: ca}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{"admin": {Token: s.token}},
		Contexts:       map[string]*clientcmdapi.Context{"lab": {Cluster: "lab", AuthInfo: "admin"}},
		CurrentContext: "lab",
	}, s.Kubeconfig); err != nil {
		return err
	}
	s.config = &rest.Config{Host: s.URL, BearerToken: s.token, TLSClientConfig: rest.TLSClientConfig{CAData: ca}, QPS: -1}
	s.client, err = clientset.NewForConfig(s.config)
	return err
}

// RESTConfig returns the administrator's configuration, with no rate limit.
func (s *APIServer) RESTConfig() *rest.Config { return rest.CopyConfig(s.config) }

// Client returns a client made from [APIServer.RESTConfig].
func (s *APIServer) Client() clientset.Interface { return s.client }

// Requests counts the requests that the server has served, including its own.
func (s *APIServer) Requests(b *testing.B) measure.Counter {
	client, err := rest.HTTPClientFor(s.config)
	if err != nil {
		b.Fatal(err)
	}
	return measure.NewMetricCounter(b, client, "apiserver_request_total", s.URL)
}

// Stop kills the apiserver. Its datastore keeps running.
func (s *APIServer) Stop() {
	if s.server != nil {
		s.server.kill()
	}
}

// Restart stops the apiserver, starts the given release instead, and waits until it is ready.
func (s *APIServer) Restart(tb testing.TB, version string) {
	tb.Helper()
	s.Stop()
	var err error
	s.server, err = startDaemon(filepath.Join(s.dir, "kube-apiserver.log"), Binary(tb, version, "kube-apiserver"), s.args...)
	testutil.NoError(tb, err)
	testutil.NoError(tb, s.server.waitUntilReady(func(ctx context.Context) error {
		if err := s.client.CoreV1().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error(); err != nil {
			return err
		}
		return s.client.CoreV1().RESTClient().Get().Resource("namespaces").Name("default").Do(ctx).Error()
	}))
}

// daemon is a server outside the namespaces, which is killed when this process exits.
type daemon struct {
	cmd    *exec.Cmd
	log    string
	exited context.Context
}

func startDaemon(log, path string, args ...string) (*daemon, error) {
	out, err := os.Create(log)
	if err != nil {
		return nil, err
	}
	defer out.Close()
	cmd := exec.Command(path, args...)
	cmd.Stdout, cmd.Stderr = out, out
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	exited, exit := context.WithCancel(context.Background())
	go func() {
		defer exit()
		_ = cmd.Wait()
	}()
	return &daemon{cmd, log, exited}, nil
}

// waitUntilReady waits for check to pass, and fails immediately if the server exits.
func (d *daemon) waitUntilReady(check func(context.Context) error) error {
	ctx, cancel := newOperationContext()
	defer cancel()
	defer context.AfterFunc(d.exited, cancel)()
	if err := pollUntil(ctx, filepath.Base(d.cmd.Path), check); err != nil {
		log, _ := os.ReadFile(d.log)
		return fmt.Errorf("%w\n%s", err, lastLines(string(log), 20))
	}
	return nil
}

func (d *daemon) kill() {
	_ = d.cmd.Process.Kill()
	<-d.exited.Done()
}
