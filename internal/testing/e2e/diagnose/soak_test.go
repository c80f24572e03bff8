package diagnose

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// TestSoak runs a gate before a change. Most schedules add an object that blocks the upgrade. Under
// every injected fault, that object must prevent the change, and the run must not fail for another reason.
func TestSoak(t *testing.T) {
	t.Parallel()
	etcd := etcdtest.Start(t, etcdtest.Options{})
	s := soakEnvironment{etcd: etcd,
		server: lab.StartAPIServer(t, lab.APIServerOptions{Version: lab.Old, EtcdServers: etcd.Endpoints()}), owner: t}
	accounts := s.server.Client().CoreV1().ServiceAccounts("default")
	testutil.Must(accounts.Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "gate"}}, metav1.CreateOptions{}))
	s.token = testutil.Must(accounts.CreateToken(t.Context(), "gate", &authenticationv1.TokenRequest{},
		metav1.CreateOptions{})).Status.Token
	s.setPermissions(t, true)
	soak.Run(t, soak.Campaign{Name: "gates", Schedules: 60, DefaultSchedules: 2, Setup: s.newFixture})
}

// soakEnvironment is the cluster that all schedules share, and the token of the gate's service account.
type soakEnvironment struct {
	etcd   *etcdtest.Cluster
	server *lab.APIServer
	token  string
	// owner is the test whose cleanup stops a restarted server.
	owner *testing.T
}

// setPermissions grants or revokes the service account's permissions, and waits until the change is effective.
func (s soakEnvironment) setPermissions(t *testing.T, allowed bool) {
	bindings, config := s.server.Client().RbacV1().ClusterRoleBindings(), s.server.RESTConfig()
	config.BearerToken = s.token
	if allowed {
		testutil.Must(bindings.Create(t.Context(), &rbacv1.ClusterRoleBinding{
			ObjectMeta: metav1.ObjectMeta{Name: "gate"}, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
			Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: "default", Name: "gate"}},
		}, metav1.CreateOptions{}))
	} else if err := bindings.Delete(t.Context(), "gate", metav1.DeleteOptions{}); err != nil {
		t.Fatal(err)
	}
	lab.WaitUntil(t, "the service account's permissions", func(ctx context.Context) error {
		if _, err := kubernetes.NewForConfigOrDie(config).CoreV1().Nodes().List(ctx, metav1.ListOptions{}); (err == nil) != allowed {
			return errors.Join(errors.New("the permissions are unchanged"), err)
		}
		return nil
	})
}

// upgradeBlocker describes the objects of a schedule. resource is the URL path that reveals
// the problem, and reason is the expected rejection, or empty if there is no problem.
type upgradeBlocker struct {
	kubelet, extraArgs, resource string
	reason                       upgrade.Reason
}

func (s soakEnvironment) createBlocker(t *testing.T, o upgradeBlocker) {
	core := s.server.Client().CoreV1()
	testutil.Must(core.Nodes().Create(t.Context(), newReadyNode("w1", o.kubelet), metav1.CreateOptions{}))
	testutil.Must(core.ConfigMaps(metav1.NamespaceSystem).Create(t.Context(), &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{Name: "kubeadm-config"},
		Data:       map[string]string{"ClusterConfiguration": "scheduler: {extraArgs: [" + o.extraArgs + "]}"},
	}, metav1.CreateOptions{}))
	t.Cleanup(func() {
		ctx := context.WithoutCancel(t.Context())
		if err := errors.Join(core.Nodes().Delete(ctx, "w1", metav1.DeleteOptions{}),
			core.ConfigMaps(metav1.NamespaceSystem).Delete(ctx, "kubeadm-config", metav1.DeleteOptions{})); err != nil {
			t.Error(err)
		}
	})
}

func newReadyNode(name, kubelet string) *corev1.Node {
	return &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Status: corev1.NodeStatus{
		NodeInfo:   corev1.NodeSystemInfo{KubeletVersion: kubelet},
		Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
	}}
}

func (s soakEnvironment) newFixture(t *testing.T, r *rand.Rand) soak.Fixture {
	o := []upgradeBlocker{
		{kubelet: "v1.33.3", resource: "/nodes", reason: skew.ReasonComponentTooOld},
		{kubelet: lab.Old, extraArgs: "{name: feature-gates, value: NodeSwap=false}", resource: "/configmaps",
			reason: skew.ReasonGateRejected},
		{kubelet: lab.Old, resource: "/nodes"},
	}[r.IntN(3)]
	s.createBlocker(t, o)

	var partitioned, dropsResponses atomic.Bool
	config := s.server.RESTConfig()
	config.BearerToken = s.token
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		if partitioned.Load() {
			<-ctx.Done()
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			if r.Method != http.MethodGet {
				t.Errorf("expected only GET requests, got %s %s", r.Method, r.URL)
			}
			if dropsResponses.Load() && strings.Contains(r.URL.Path, o.resource) {
				return nil, errors.New("the response was lost")
			}
			return next.RoundTrip(r)
		})
	})
	cluster := diagnose.Cluster{Config: config, Etcd: testutil.Must(etcdutil.New(etcdutil.Config{Endpoints: s.etcd.Endpoints()}))}
	var gate upgrade.Step = diagnose.Preflight{Cluster: cluster, Upgrade: diagnose.Upgrade{To: mustParseVersion(lab.New)},
		CheckTimeout: shortTimeoutOptions.Timeout}
	if o.extraArgs == "" && r.IntN(3) == 0 {
		gate = upgrade.Gate("skew", func(ctx context.Context) (upgrade.Findings, error) {
			observation, err := diagnose.Observe(ctx, cluster, shortTimeoutOptions)
			return skew.Policy{}.CheckUpgrade(observation.Inventory().Of(skew.APIServer, skew.Kubelet),
				mustParseVersion(lab.New), skew.Version{}), err
		})
	}

	var changed atomic.Bool
	allowedReasons := []upgrade.Reason{upgrade.ReasonAborted, o.reason}
	newFlagInjector := func(flag *atomic.Bool) func(*testing.T) func() {
		return func(*testing.T) func() { flag.Store(true); return func() { flag.Store(false) } }
	}
	member := s.etcd.Member("m1")
	return soak.Fixture{
		Steps: func() []upgrade.Step {
			// Faults are injected at the first step's action, so they are active while the gate runs.
			return []upgrade.Step{
				upgrade.Func("prepare", func(context.Context) error { return nil }), gate,
				upgrade.Func("change", func(context.Context) error { changed.Store(true); return nil }),
			}
		},
		Actions: 1, Secrets: []string{s.token}, MayFail: o.reason != "",
		Faults: []soak.Fault{
			{Name: "partition", Inject: newFlagInjector(&partitioned)},
			{Name: "lost responses", Inject: newFlagInjector(&dropsResponses)},
			{Name: "member paused", Inject: func(*testing.T) func() { member.Pause(); return member.Resume }},
			{Name: "apiserver killed", Inject: func(*testing.T) func() {
				s.server.Stop()
				return func() { s.server.Restart(s.owner, lab.Old) }
			}},
			{Name: "permissions revoked", Inject: func(t *testing.T) func() {
				allowedReasons = append(allowedReasons, diagnose.ReasonNotChecked)
				s.setPermissions(t, false)
				return func() { s.setPermissions(t, true) }
			}},
		},
		Invariant: func(t *testing.T) {
			if changed.Load() && o.reason != "" {
				t.Fatalf("the gate passed despite %s", o.reason)
			}
		},
		CheckResult: func(t *testing.T, err error) {
			if err == nil && !changed.Load() || err != nil &&
				!slices.ContainsFunc(allowedReasons, func(r upgrade.Reason) bool { return errors.Is(err, r) }) {
				t.Errorf("the run ended with %v, changed = %t", err, changed.Load())
			}
		},
		Timeout: 2 * time.Minute,
	}
}
