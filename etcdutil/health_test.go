package etcdutil_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

func TestObserveHealth_QuorumLossAndRecovery(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Size: 3, TLS: true}, func(t *testing.T, e *etcdtest.Cluster) {
		m := e.Members()
		c := newDefaultCluster(t, e, m[0])
		etcdtest.WaitUntil(t, "a healthy cluster", func(context.Context) error {
			h, err := etcdutil.ObserveHealth(t.Context(), c, etcdutil.HealthOptions{CompareHashes: true})
			findings := h.Findings()
			if err != nil || len(findings) != 1 || h.FaultTolerance() != 1 || h.ClusterVersion != m[0].Version[:3] {
				return fmt.Errorf("%w: cluster version %q: %s", err, h.ClusterVersion, findings)
			}
			for _, member := range h.Members {
				assertEqual(t, "version", m[0].Version, member.Version)
				assertEqual(t, "hash", h.Members[0].Hash.Sum, member.Hash.Sum)
			}
			return nil
		})

		m[2].Pause()
		h := waitForStates(t, c, map[string]string{"m1": "serving", "m2": "serving", "m3": "unreachable"})
		assertError(t, h.Findings().Err(), upgrade.Blocked, etcdutil.ReasonUnreachable)
		_, err := etcdutil.JudgeStop(h, h.Members[0].ID)
		assertError(t, err, upgrade.Blocked, etcdutil.ReasonQuorumAtRisk)

		m[1].Kill()
		h = waitForStates(t, newDefaultCluster(t, e, m[0]),
			map[string]string{"m1": "stalled", "m2": "unreachable", "m3": "unreachable"})
		assertError(t, h.Findings().Err(), upgrade.Blocked, etcdutil.ReasonNoQuorum)
		assertContains(t, h.Findings().String(), "connection refused", "no response within 2s")

		m[2].Resume()
		m[1].Start()
		assertSteadyState(t, c, m...)
	})
}

// countingDialer counts all dials, and the connections that are still open.
type countingDialer struct{ opened, open atomic.Int64 }

type countedConn struct {
	net.Conn
	closed func()
}

func (c countedConn) Close() error {
	c.closed()
	return c.Conn.Close()
}

func (d *countingDialer) dial(ctx context.Context, network, address string) (net.Conn, error) {
	d.opened.Add(1)
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	d.open.Add(1)
	return countedConn{conn, sync.OnceFunc(func() { d.open.Add(-1) })}, nil
}

// This test is not parallel, so that it owns every goroutine.
func TestCluster_LeaksNoConnectionOrGoroutine(t *testing.T) {
	e := etcdtest.Start(t, etcdtest.Options{Size: 3, TLS: true})
	unresponsive := must(net.Listen("tcp", testutil.ReserveAddress(t)))(t)
	defer unresponsive.Close()
	var dialer countingDialer
	before := runtime.NumGoroutine()
	c := must(etcdutil.New(etcdutil.Config{
		Endpoints: append(e.Endpoints(), unresponsive.Addr().String()), TLS: e.TLS(), Dial: dialer.dial,
	}))(t)
	assertEqual(t, "connections that New opened", 0, dialer.opened.Load())
	for range 10 {
		assertSteadyState(t, c, e.Members()...)
	}
	mustRunSteps(t, etcdutil.Lock{Cluster: c}, etcdutil.MoveLeader{Cluster: c},
		etcdutil.Snapshot{Cluster: c, Path: filepath.Join(t.TempDir(), "db")})
	etcdtest.WaitUntil(t, "all connections and goroutines to end", func(context.Context) error {
		if open, extra := dialer.open.Load(), runtime.NumGoroutine()-before; open != 0 || extra > 0 {
			return fmt.Errorf("%d connections and %d goroutines remain", open, extra)
		}
		return nil
	})
}

func TestObserveHealth_ReachesRestartedMemberImmediately(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{})
	c, m := newCluster(t, e), e.Member("m1")
	assertSteadyState(t, c, m)
	m.Kill()
	for range 5 {
		_, err := etcdutil.ObserveHealth(t.Context(), c, etcdutil.HealthOptions{})
		assertError(t, err, upgrade.Transient, etcdutil.ReasonUnreachable)
	}
	m.Start()
	m.WaitUntilReady()
	h := must(etcdutil.ObserveHealth(t.Context(), c, etcdutil.HealthOptions{}))(t)
	verdict := must(etcdutil.JudgeStop(h, h.Leader))(t)
	assertEqual(t, "verdict", etcdutil.StopOutage, verdict)
}

func TestObserveHealth_ProbesUnresponsiveMembersConcurrently(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 5})
	m := e.Members()
	m[0].Pause()
	m[1].Pause()
	// Each unresponsive member must be dialled while the connection to the other is still open.
	var mu sync.Mutex
	openCounts, wereConcurrent := map[string]int{}, false
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		addConnections := func(change int) {
			mu.Lock()
			defer mu.Unlock()
			openCounts["http://"+address] += change
			wereConcurrent = wereConcurrent || openCounts[m[0].ClientURL] > 0 && openCounts[m[1].ClientURL] > 0
		}
		addConnections(1)
		return countedConn{conn, sync.OnceFunc(func() { addConnections(-1) })}, err
	}
	m[2].WaitUntilReady()
	c := must(etcdutil.New(etcdutil.Config{Endpoints: e.Endpoints(m[0], m[2]), Dial: dial}))(t)
	h := waitForStates(t, c, map[string]string{
		"m1": "unreachable", "m2": "unreachable", "m3": "serving", "m4": "serving", "m5": "serving",
	})
	assertEqual(t, "fault tolerance", 0, h.FaultTolerance())
	mu.Lock()
	defer mu.Unlock()
	assertEqual(t, "the unresponsive members were probed concurrently", true, wereConcurrent)
}

func TestObserveHealth_ReportsTLSErrors(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{TLS: true}, func(t *testing.T, e *etcdtest.Cluster) {
		trusted, untrusted := e.TLS(), etcdtest.NewPKI(t).Client()
		for expected, config := range map[string]*tls.Config{
			"signed by unknown authority":   {RootCAs: untrusted.RootCAs, Certificates: trusted.Certificates},
			"unknown certificate authority": {RootCAs: trusted.RootCAs, Certificates: untrusted.Certificates},
			"certificate required":          {RootCAs: trusted.RootCAs},
			"not other.example.test": {
				RootCAs: trusted.RootCAs, Certificates: trusted.Certificates, ServerName: "other.example.test",
			},
		} {
			c := must(etcdutil.New(etcdutil.Config{Endpoints: e.Endpoints(), TLS: config, Timeout: time.Minute}))(t)
			_, err := etcdutil.ObserveHealth(t.Context(), c, etcdutil.HealthOptions{})
			assertError(t, err, upgrade.Blocked, etcdutil.ReasonTLS)
			assertContains(t, err.Error(), expected)
		}
		plain := must(etcdutil.New(etcdutil.Config{
			Endpoints: []string{strings.TrimPrefix(e.Endpoints()[0], "https://")}, Timeout: time.Minute,
		}))(t)
		_, err := etcdutil.ObserveHealth(t.Context(), plain, etcdutil.HealthOptions{})
		assertContains(t, upgrade.AsError(err).Hint, "use https")
	})
}

// forwardingHost forwards the address loopback to a test's member, and refuses every other address.
type forwardingHost struct {
	host.Host
	loopback, member string
}

func (m forwardingHost) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if address != m.loopback {
		return nil, syscall.ECONNREFUSED
	}
	return m.Host.Dial(ctx, network, m.member)
}

func TestKubeadmConfigAndK3sConfig_ReadNodeCertificates(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{TLS: true})
	for i, layout := range []struct {
		load               func(context.Context, host.Host, string) (etcdutil.Config, error)
		dir, ca, cert, key string
	}{
		{etcdutil.KubeadmConfig, "etcd", "ca.crt", "healthcheck-client.crt", "healthcheck-client.key"},
		{etcdutil.K3sConfig, "server/tls/etcd", "server-ca.crt", "client.crt", "client.key"},
	} {
		h := forwardingHost{
			host.Local(), []string{"127.0.0.1:2379", "[::1]:2379"}[i], strings.TrimPrefix(e.Endpoints()[0], "https://"),
		}
		root := t.TempDir()
		_, err := layout.load(t.Context(), h, root)
		assertError(t, err, upgrade.Invalid, upgrade.ReasonBadInput)
		assertContains(t, err.Error(), layout.ca)

		testutil.NoError(t, os.MkdirAll(filepath.Join(root, layout.dir), 0o700))
		for name, from := range map[string]string{layout.ca: e.PKI.CA, layout.cert: e.PKI.Cert, layout.key: e.PKI.Key} {
			edited := "\ufeff" + strings.ReplaceAll(string(must(os.ReadFile(from))(t)), "\n", "\r\n")
			testutil.NoError(t, os.WriteFile(filepath.Join(root, layout.dir, name), []byte(edited), 0o600))
		}
		assertSteadyState(t, must(etcdutil.New(must(layout.load(t.Context(), h, `"`+root+"/\"\r\n"))(t)))(t), e.Members()...)
	}
}

func TestLock_RejectsEndpointsOfTwoClusters(t *testing.T) {
	a, b := startEtcd(t, etcdtest.Options{}), etcdtest.Start(t, etcdtest.Options{})
	c := must(etcdutil.New(etcdutil.Config{Endpoints: append(a.Endpoints(), b.Endpoints()...), Timeout: time.Minute}))(t)
	assertError(t, runSteps(t, etcdutil.Lock{Cluster: c}), upgrade.Invalid, etcdutil.ReasonClusterMismatch)
}

func TestCluster_PasswordAuthentication(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Flags: []string{"--bcrypt-cost=4"}}, func(t *testing.T, e *etcdtest.Cluster) {
		const password = "correct-horse"
		connectAs := func(user, password string) *etcdutil.Cluster {
			return must(etcdutil.New(etcdutil.Config{
				Endpoints: e.Endpoints(), User: user, Password: password, Timeout: 20 * time.Second,
			}))(t)
		}
		c, m := connectAs("root", password), e.Member("m1")
		assertSteadyState(t, c, m) // Authentication is not enabled yet.
		must(m.Client().UserAdd(t.Context(), "guest", password))(t)
		e.EnableAuth(password)
		mustRunSteps(t, etcdutil.Lock{Cluster: c}, etcdutil.Snapshot{Cluster: c, Path: filepath.Join(t.TempDir(), "db")})
		m.Stop()
		m.Start()
		assertSteadyState(t, c, m)

		_, err := etcdutil.ObserveHealth(t.Context(), connectAs("root", "wrong-horse"), etcdutil.HealthOptions{})
		assertError(t, err, upgrade.Blocked, etcdutil.ReasonDenied)
		if text := fmt.Sprintf("%v %+v", err, c); strings.Contains(text, "horse") {
			t.Fatalf("expected no password in %s", text)
		}
		_, err = etcdutil.ObserveLock(t.Context(), connectAs("guest", password))
		assertError(t, err, upgrade.Blocked, etcdutil.ReasonDenied)
	})
}

func TestObserveHealth_DetectsKine(t *testing.T) {
	t.Parallel()
	address := testutil.ReserveAddress(t)
	kine := exec.CommandContext(t.Context(), testbin.Kine().Path(t), "--listen-address="+address, "--metrics-bind-address=0")
	kine.Dir = t.TempDir()
	testutil.NoError(t, kine.Start())
	t.Cleanup(func() { _ = kine.Wait() })
	c := must(etcdutil.New(etcdutil.Config{Endpoints: []string{address}}))(t)
	findings := waitForStates(t, c, map[string]string{"kine": "serving"}).Findings()
	assertEqual(t, "kine is detected and healthy", true, findings.Has(etcdutil.ReasonKine) && findings.Healthy())
	assertError(t, runSteps(t, etcdutil.Lock{Cluster: c}), upgrade.Invalid, etcdutil.ReasonKine)
}
