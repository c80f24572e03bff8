// Package kubejournal_test tests the journal against a real apiserver.
package kubejournal_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
)

func expectReason(t *testing.T, err error, reason upgrade.Reason) {
	t.Helper()
	if !errors.Is(err, reason) {
		t.Errorf("expected reason %s, got %v", reason, err)
	}
}

// managementCluster has an admin client, and a client with only the permissions that a journal without segments needs.
type managementCluster struct{ admin, restricted kubernetes.Interface }

func startManagementCluster(t *testing.T, opts lab.APIServerOptions) (*lab.APIServer, managementCluster) {
	server := lab.StartAPIServer(t, opts)
	config := server.RESTConfig()
	config.Impersonate.UserName = "controller"
	m := managementCluster{server.Client(), kubernetes.NewForConfigOrDie(config)}
	name := metav1.ObjectMeta{Name: "journal"}
	_, err := m.admin.RbacV1().Roles("default").Create(t.Context(),
		&rbacv1.Role{ObjectMeta: name, Rules: []rbacv1.PolicyRule{
			{
				APIGroups: []string{""}, Resources: []string{"configmaps"}, Verbs: []string{
					"get", "create", "update", "patch",
				},
			},
		}}, metav1.CreateOptions{})
	testutil.NoError(t, err)
	_, err = m.admin.RbacV1().RoleBindings("default").Create(t.Context(), &rbacv1.RoleBinding{
		ObjectMeta: name, RoleRef: rbacv1.RoleRef{Kind: "Role", Name: "journal"}, Subjects: []rbacv1.Subject{
			{Kind: "User", Name: "controller"},
		},
	}, metav1.CreateOptions{})
	testutil.NoError(t, err)
	probe := m.newJournal(t, "probe")
	lab.WaitUntil(t, "the RoleBinding takes effect", func(ctx context.Context) error {
		_, _, err := probe.Load(ctx)
		return err
	})
	return server, m
}

// newJournal creates an owner, and returns its journal.
func (m managementCluster) newJournal(t *testing.T, name string) kubejournal.ConfigMap {
	t.Helper()
	owner, err := m.admin.CoreV1().Secrets("default").Create(t.Context(), &corev1.Secret{
		ObjectMeta: metav1.ObjectMeta{Name: name},
	}, metav1.CreateOptions{})
	testutil.NoError(t, err)
	return kubejournal.ConfigMap{
		Client: m.restricted, Namespace: "default", Name: name,
		Owner: *metav1.NewControllerRef(owner, corev1.SchemeGroupVersion.WithKind("Secret")),
	}
}

func (m managementCluster) configMaps() typedcorev1.ConfigMapInterface {
	return m.admin.CoreV1().ConfigMaps("default")
}

func (m managementCluster) getConfigMap(t *testing.T, name string) *corev1.ConfigMap {
	t.Helper()
	stored, err := m.configMaps().Get(t.Context(), name, metav1.GetOptions{})
	testutil.NoError(t, err)
	return stored
}

func (m managementCluster) updateConfigMap(t *testing.T, name string, change func(*corev1.ConfigMap)) {
	t.Helper()
	stored := m.getConfigMap(t, name)
	change(stored)
	_, err := m.configMaps().Update(t.Context(), stored, metav1.UpdateOptions{})
	testutil.NoError(t, err)
}

func mustSave(t *testing.T, j upgrade.Journal, data, revision string) string {
	t.Helper()
	revision, err := j.Save(t.Context(), []byte(data), revision)
	testutil.NoError(t, err)
	return revision
}

// lockStep acquires a lock and is never done.
type lockStep struct{ isHeld bool }

func (*lockStep) Name() string { return "hold" }

func (h *lockStep) proposeSet(id string, isHeld bool) upgrade.Decision {
	return upgrade.Do(upgrade.Action{ID: id, Run: func(context.Context) error { h.isHeld = isHeld; return nil }})
}

func (h *lockStep) Next(context.Context, upgrade.State) (upgrade.Decision, error) {
	return h.proposeSet("acquire", true), nil
}

func (h *lockStep) Cleanup(context.Context, upgrade.State) (upgrade.Decision, error) {
	if !h.isHeld {
		return upgrade.Done(""), nil
	}
	return h.proposeSet("release", false), nil
}

func TestConfigMap(t *testing.T) {
	server, m := startManagementCluster(t, lab.APIServerOptions{})

	t.Run("stores arbitrary bytes", func(t *testing.T) {
		j := m.newJournal(t, "bytes")
		_, revision, err := j.Load(t.Context())
		if err != nil || revision != "" {
			t.Fatalf("Load of a missing journal = %q, %v", revision, err)
		}
		for _, expected := range []string{
			"{}\n", "\xff\x00", "", strings.Repeat("x", 1<<20), strings.Repeat("\xff", 3<<20), "{}",
		} {
			revision = mustSave(t, j, expected, revision)
			got, loaded, err := j.Load(t.Context())
			if err != nil || string(got) != expected || loaded != revision || loaded == "" {
				t.Errorf("Load = %.20q, %q, %v; expected %.20q, %q", got, loaded, err, expected, revision)
			}
		}
	})

	t.Run("accepts one of several concurrent saves", func(t *testing.T) {
		j, revision := m.newJournal(t, "race"), ""
		for round := range 2 { // The first round creates the journal, and the second updates it.
			var successCount atomic.Int32
			var group errgroup.Group
			for i := range 8 {
				group.Go(func() error {
					_, err := j.Save(t.Context(), fmt.Append(nil, round, i), revision)
					if err == nil {
						successCount.Add(1)
					} else if !errors.Is(err, upgrade.ReasonJournalBusy) {
						return err
					}
					return nil
				})
			}
			if err := group.Wait(); err != nil || successCount.Load() != 1 {
				t.Fatalf("expected 1 successful save, got %d and error %v", successCount.Load(), err)
			}
			_, revision, _ = j.Load(t.Context())
		}
		testutil.NoError(t, m.configMaps().Delete(t.Context(), j.Name, metav1.DeleteOptions{}))
		_, err := j.Save(t.Context(), nil, revision)
		expectReason(t, err, upgrade.ReasonJournalBusy)
	})

	t.Run("keeps foreign metadata and adopts a restored copy", func(t *testing.T) {
		j := m.newJournal(t, "restored")
		revision := mustSave(t, j, "1", "")
		m.updateConfigMap(t, j.Name, func(c *corev1.ConfigMap) { c.Labels["theirs"], c.OwnerReferences = "kept", nil })
		mustSave(t, j, "2", revision)
		stored := m.getConfigMap(t, j.Name)
		if diff := cmp.Diff([]metav1.OwnerReference{j.Owner},
			stored.OwnerReferences); diff != "" || stored.Labels["theirs"] != "kept" {
			t.Errorf("labels %v, owners (-expected +got):\n%s", stored.Labels, diff)
		}
	})

	t.Run("rejects a foreign or corrupt ConfigMap", func(t *testing.T) {
		j := m.newJournal(t, "foreign")
		revision := mustSave(t, j, "1", "")
		expectRejected := func(j kubejournal.ConfigMap, reason upgrade.Reason) {
			t.Helper()
			_, _, err := j.Load(t.Context())
			expectReason(t, err, reason)
			_, err = j.Save(t.Context(), []byte("2"), revision)
			expectReason(t, err, reason)
		}
		recreatedOwner, other, otherNamespace := j, m.newJournal(t, "other"), j
		recreatedOwner.Owner.UID, other.Name, otherNamespace.Namespace = "new-uid", j.Name, "kube-system"
		expectRejected(recreatedOwner, upgrade.ReasonJournalMismatch)
		expectRejected(other, upgrade.ReasonJournalMismatch)
		expectRejected(otherNamespace, upgrade.ReasonJournalUnavailable)
		m.updateConfigMap(t, j.Name, func(c *corev1.ConfigMap) { c.Data = nil })
		expectRejected(j, upgrade.ReasonJournalDamaged)
		m.updateConfigMap(t, j.Name, func(c *corev1.ConfigMap) { c.Labels = nil })
		expectRejected(j, upgrade.ReasonBadInput)
	})

	t.Run("keeps its finalizer until WindDown ends the run", func(t *testing.T) {
		j, lock := m.newJournal(t, "deleted"), new(lockStep)
		j.Finalizer = "example.test/run"
		p := upgrade.Pipeline{Steps: []upgrade.Step{lock}}
		if status := j.WindDown(t.Context(), p); !status.Phase.Ended() || lock.isHeld {
			t.Fatalf("WindDown started a run: %+v", status)
		}
		if status := j.Tick(t.Context(), p); !lock.isHeld {
			t.Fatalf("expected a held lock after one tick, got status %+v", status)
		}
		testutil.NoError(t, m.configMaps().Delete(t.Context(), j.Name, metav1.DeleteOptions{}))
		j.WindDown(t.Context(), p)
		status := j.WindDown(t.Context(), p)
		if status.Phase != upgrade.PhaseFailed || status.Reason != upgrade.ReasonAborted || lock.isHeld {
			t.Errorf("expected an aborted run and a released lock, got status %+v and isHeld %t", status, lock.isHeld)
		}
		if _, err := m.configMaps().Get(t.Context(), j.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			t.Errorf("expected NotFound for the journal, got %v", err)
		}
	})

	t.Run("saves in one request", func(t *testing.T) {
		j, config, requests := m.newJournal(t, "requests"), server.RESTConfig(), new(measure.Transport)
		config.Wrap(requests.Wrap)
		j.Client = kubernetes.NewForConfigOrDie(config)
		revision := mustSave(t, j, "1", "")
		before := requests.Load()
		mustSave(t, j, "3", mustSave(t, j, "2", revision))
		if n := requests.Load() - before; n != 2 {
			t.Errorf("expected 2 requests for 2 saves, got %d", n)
		}
	})

	t.Run("resumes a run in another management cluster", func(t *testing.T) {
		var calls []string
		runTick := func(j upgrade.Journal) metav1.Condition {
			p := upgrade.Pipeline{Name: "move", Journal: j}
			for _, name := range []string{"first", "second", "third"} {
				p.Steps = append(p.Steps, upgrade.Func(name, func(context.Context) error {
					calls = append(calls, name)
					return nil
				}))
			}
			status := p.Tick(t.Context())
			testutil.NoError(t, status.Err)
			return kubejournal.Condition("Upgraded", 1, status)
		}
		source := m.newJournal(t, "move")
		if c := runTick(source); c.Status != metav1.ConditionFalse || len(calls) != 1 {
			t.Fatalf("expected condition False and 1 call after one tick, got %+v and %q", c, calls)
		}

		// As clusterctl does: create the owner, then a copy of what it owns, with the owner's new UID.
		_, targetCluster := startManagementCluster(t, lab.APIServerOptions{
			Peer: server, Version: lab.Old, Args: []string{"--etcd-prefix=/target"},
		})
		target, moved := targetCluster.newJournal(t, "move"), m.getConfigMap(t, "move")
		moved.ResourceVersion, moved.UID, moved.OwnerReferences[0].UID = "", "", target.Owner.UID
		_, err := targetCluster.configMaps().Create(t.Context(), moved, metav1.CreateOptions{})
		testutil.NoError(t, err)

		var c metav1.Condition
		for range 5 {
			c = runTick(target)
		}
		if diff := cmp.Diff([]string{"first", "second", "third"}, calls); diff != "" || c.Status != metav1.ConditionTrue {
			t.Errorf("condition %+v, steps (-expected +got):\n%s", c, diff)
		}
	})
}
