package credentials

import (
	"context"
	"errors"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
	"github.com/quorate-go/quorate/upgrade/workload"
)

const kubeletClientBinding = "kubeadm:apiserver-kubelet-client"

// createUser returns a configuration for cp1's apiserver, as a user that can observe a replacement and has extraRules.
func createUser(t *testing.T, c *lab.Cluster, name string, extraRules ...rbacv1.PolicyRule) *rest.Config {
	_, err := c.Client().RbacV1().ClusterRoles().Create(t.Context(),
		&rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: name}, Rules: append(extraRules,
			rbacv1.PolicyRule{Verbs: []string{"get", "list"}, APIGroups: []string{"", "policy"},
				Resources: []string{"nodes", "pods", "poddisruptionbudgets"}},
			rbacv1.PolicyRule{Verbs: []string{"create"}, APIGroups: []string{""}, Resources: []string{"pods/portforward"}},
		)}, metav1.CreateOptions{})
	testutil.NoError(t, err)
	c.Kubectl(t, "create", "clusterrolebinding", name, "--clusterrole", name, "--user", name)
	config := c.Node("cp1").RESTConfig()
	config.Impersonate.UserName = name
	return config
}

// testKubeletAccess joins cp2 to a cluster without the binding. Every client uses cp1's apiserver, which does not need it.
func testKubeletAccess(t *testing.T, c *lab.Cluster) {
	old, newNode := c.Node("cp1"), c.AddNode(t, lab.NodeOptions{ControlPlane: true})
	bindings := c.Client().RbacV1().ClusterRoleBindings()
	original, err := bindings.Get(t.Context(), kubeletClientBinding, metav1.GetOptions{})
	testutil.NoError(t, err)
	testutil.NoError(t, bindings.Delete(t.Context(), kubeletClientBinding, metav1.DeleteOptions{}))
	renameSubject := func(name string) {
		_, err := bindings.Patch(t.Context(), kubeletClientBinding, types.JSONPatchType,
			[]byte(`[{"op":"replace","path":"/subjects/0/name","value":"`+name+`"}]`), metav1.PatchOptions{})
		testutil.NoError(t, err)
	}

	config := createUser(t, c, "provider",
		rbacv1.PolicyRule{Verbs: []string{"get"}, APIGroups: []string{""}, Resources: []string{"pods/log"}},
		rbacv1.PolicyRule{Verbs: []string{"get", "create"}, APIGroups: []string{rbacv1.GroupName},
			Resources: []string{"clusterrolebindings"}},
		rbacv1.PolicyRule{Verbs: []string{"bind"}, APIGroups: []string{rbacv1.GroupName}, Resources: []string{"clusterroles"},
			ResourceNames: []string{"system:kubelet-api-admin"}})
	direct, unprivileged := kubernetes.NewForConfigOrDie(config), kubernetes.NewForConfigOrDie(createUser(t, c, "unprivileged"))
	etcdConfig, err := etcdutil.KubeadmConfig(t.Context(), old.Host(), "")
	testutil.NoError(t, err)
	etcd, err := etcdutil.New(etcdConfig)
	testutil.NoError(t, err)

	// This client can dial cp1 only, so it needs the port-forward.
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		if address != old.IP+":6443" {
			return nil, errors.New("no route to " + address)
		}
		return c.Dial(ctx, network, address)
	}
	var tunnelled *workload.Cluster
	lab.WaitUntil(t, "the workload connection", func(ctx context.Context) (err error) {
		tunnelled, err = workload.Connect(ctx, workload.Config{REST: config, EtcdTLS: etcdConfig.TLS})
		return err
	})
	defer tunnelled.Close()

	var joining sync.WaitGroup
	defer joining.Wait()
	startJoin := func(ctx context.Context, _ etcdutil.Join) error {
		created, err := bindings.Get(ctx, kubeletClientBinding, metav1.GetOptions{})
		if err != nil || created.RoleRef != original.RoleRef || created.Subjects[0] != original.Subjects[0] {
			t.Fatalf("the binding before the join is %v (%v), expected %v", created, err, original)
		}
		renameSubject("nobody")
		joining.Go(func() { t.Run("kubeadm join", func(t *testing.T) { newNode.Join(t) }) })
		return nil
	}
	// tickUntil runs the steps up to the wait for the new control plane, until an event or status has text.
	tickUntil := func(journal upgrade.Journal, client kubernetes.Interface, text string) {
		t.Helper()
		var messages string
		pipeline := upgrade.Pipeline{Journal: journal, OnEvent: func(e upgrade.Event) { messages += e.Message + "\n" },
			Steps: replace.Replacement{
				Client: client, Etcd: etcd, Old: old.Name, New: newNode.Name,
				Join: etcdutil.Newcomer{Name: newNode.Name, PeerURL: "https://" + newNode.IP + ":2380", SelfJoin: true,
					Start: startJoin, Stop: func(context.Context) error { return nil }},
				Delete: func(context.Context) error { return nil }, Gone: func(context.Context) (bool, error) { return false, nil },
			}.Steps()[:4]}
		for status := (upgrade.Status{}); !strings.Contains(messages, text); time.Sleep(min(status.RequeueAfter, 200*time.Millisecond)) {
			if status.Phase.Ended() {
				t.Fatalf("the run ended without %q:\n%s", text, messages)
			}
			status = pipeline.Tick(t.Context())
			messages += string(status.Phase) + ": " + status.Message + "\n"
		}
	}

	journal := new(upgrade.MemoryJournal)
	tickUntil(journal, direct, "user=kube-apiserver-kubelet-client")
	tickUntil(journal, tunnelled.Client, "user=kube-apiserver-kubelet-client")
	tickUntil(journal, unprivileged, "NOT verified")
	tickUntil(journal, direct, string(upgrade.PhaseSucceeded))
	renameSubject(original.Subjects[0].Name)
	tickUntil(new(upgrade.MemoryJournal), tunnelled.Client, "its apiserver can call the kubelet")
}
