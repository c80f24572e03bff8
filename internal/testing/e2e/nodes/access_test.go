package nodes

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// newRestrictedClient returns a client with the permissions of the drain example, except removedVerb on removedResource.
func (a api) newRestrictedClient(tb testing.TB, name, removedVerb, removedResource string) kubernetes.Interface {
	tb.Helper()
	role := rbacv1.ClusterRole{ObjectMeta: metav1.ObjectMeta{Name: name}, Rules: readRoles(tb, "drain")[0].Rules}
	for i, rule := range role.Rules {
		if slices.Contains(rule.Resources, removedResource) {
			role.Rules[i].Verbs = append(slices.DeleteFunc(rule.Verbs, func(verb string) bool { return verb == removedVerb }), "none")
		}
	}
	create(tb, a.RbacV1().ClusterRoles().Create, &role)
	create(tb, a.RbacV1().ClusterRoleBindings().Create, &rbacv1.ClusterRoleBinding{
		ObjectMeta: role.ObjectMeta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: name},
		Subjects: []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: name}},
	})
	config := rest.CopyConfig(a.config)
	config.Impersonate.UserName = name
	client := kubernetes.NewForConfigOrDie(config)
	lab.WaitUntil(tb, "the role to take effect", func(ctx context.Context) error {
		_, err := client.CoreV1().Pods("").List(ctx, metav1.ListOptions{Limit: 1})
		return err
	})
	return client
}

func testMissingPermissions(t *testing.T, a api) {
	for node, c := range map[string]struct{ verb, resource string }{
		"no-get": {"get", "nodes"}, "no-patch": {"patch", "nodes"}, "no-evict": {"create", "pods/eviction"},
		"no-list": {"list", "volumeattachments"},
	} {
		t.Run(node, func(t *testing.T) {
			t.Parallel()
			a.addNode(t, node, corev1.ConditionTrue)
			a.addPod(t, node, node, "ReplicaSet")
			err := upgrade.Run(t.Context(), eviction.Drain{
				Client: a.newRestrictedClient(t, node, c.verb, c.resource), Node: node, TimeLimit: 2 * time.Minute,
			})
			if upgrade.AsError(err) == nil || upgrade.AsError(err).Reason != nodehealth.ReasonAccessDenied {
				t.Fatalf("got %v", err)
			}
			expectContains(t, err.Error(), "cannot "+c.verb+` resource "`+c.resource+`"`)
			a.expectCordoned(t, node, false)
		})
	}
	t.Run("no-lease", func(t *testing.T) {
		t.Parallel()
		err := upgrade.Run(t.Context(), nodehealth.WaitReady{
			Client: a.newRestrictedClient(t, "no-lease", "", ""), Node: "any", TimeLimit: 2 * time.Minute,
		})
		if !errors.Is(err, nodehealth.ReasonAccessDenied) || errors.Is(err, upgrade.ReasonDeadlineExceeded) {
			t.Errorf("got %v", err)
		}
	})
}
