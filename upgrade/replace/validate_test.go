package replace_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
)

// expectRejection runs a copy of the fixture's Replacement, changed by modify, and expects an Invalid error.
func (f *fixture) expectRejection(reason upgrade.Reason, message string, modify func(*replace.Replacement)) {
	f.t.Helper()
	replacement, journal := f.Replacement, new(upgrade.MemoryJournal)
	modify(&replacement)
	ctx, cancel := context.WithTimeout(f.t.Context(), time.Minute)
	defer cancel()
	err := upgrade.Pipeline{Steps: replacement.Steps(), Journal: journal}.Run(ctx)
	if data, _, _ := journal.Load(ctx); reason == upgrade.ReasonBadInput && len(data) > 0 {
		f.t.Errorf("the run that failed with %q was saved in the journal", err)
	}
	if !errors.Is(err, reason) || upgrade.ClassOf(err) != upgrade.Invalid || !strings.Contains(err.Error(), message) {
		f.t.Errorf("Run() = %v, expected an Invalid error with reason %s and %q", err, reason, message)
	}
}

func TestReplacement_RejectionsAndPlansChangeNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 3)
	nodes, pods := f.Client.CoreV1().Nodes(), f.Client.CoreV1().Pods("default")
	for message, modify := range map[string]func(*replace.Replacement){
		"Replacement.Client":              func(r *replace.Replacement) { *r = replace.Replacement{} },
		"Replacement.Etcd":                func(r *replace.Replacement) { r.Etcd = nil },
		"Replacement.PutBack is required": func(r *replace.Replacement) { r.PutBack = nil },
		"Replacement.TakeOut is required": func(r *replace.Replacement) { r.TakeOut = nil },
		"Replacement.Join.Stop":           func(r *replace.Replacement) { r.Join.SelfJoin = true },
		"Replacement.Old:":                func(r *replace.Replacement) { r.Old = "M 1" },
		"Replacement.New:":                func(r *replace.Replacement) { r.New = "M 4" },
		`got "m1" for both`:               func(r *replace.Replacement) { r.New = r.Old },
		"Replacement.Drain:":              func(r *replace.Replacement) { r.Drain.PodSelector = "==" },
		"Replacement.Delete":              func(r *replace.Replacement) { r.Delete = nil },
		"Replacement.Gone":                func(r *replace.Replacement) { r.Gone = nil },
		"Replacement.Join:":               func(r *replace.Replacement) { r.Join.PeerURL = "" },
	} {
		f.expectRejection(upgrade.ReasonBadInput, message, modify)
	}
	f.expectRejection(etcdutil.ReasonPeerURLTaken, "still running", func(r *replace.Replacement) { r.Join.PeerURL = f.oldMember.PeerURL })
	f.expectRejection(etcdutil.ReasonPeerURLTaken, "node m2", func(r *replace.Replacement) {
		r.Join = etcdutil.Newcomer{PeerURL: f.etcd.Member("m2").PeerURL}
	})
	f.expectRejection(replace.ReasonUnknownMachine, "neither", func(r *replace.Replacement) { r.Old = "typo" })
	f.expectRejection(replace.ReasonUnknownMachine, "OldMember", func(r *replace.Replacement) { r.OldMember = "m2" })
	f.expectRejection(replace.ReasonUnknownMachine, "member of node m2", func(r *replace.Replacement) { r.Old, r.OldMember = "typo", "m2" })

	testutil.Must(nodes.Create(t.Context(), &corev1.Node{Name: "w1"}, metav1.CreateOptions{}))
	f.expectRejection(replace.ReasonUnknownMachine, "not a control-plane node", func(r *replace.Replacement) { r.Old = "w1" })
	testutil.NoError(t, nodes.Delete(t.Context(), "w1", metav1.DeleteOptions{}))

	testutil.Must(pods.Create(t.Context(), &corev1.Pod{Name: "bare", Spec: corev1.PodSpec{NodeName: f.Old}}, metav1.CreateOptions{}))
	f.expectRejection(eviction.ReasonBarePod, "bare", func(*replace.Replacement) {})
	permissive := f.Replacement
	permissive.Drain.DeleteBarePods = true
	_, err := upgrade.Pipeline{Steps: permissive.Steps()}.Plan(t.Context())
	testutil.NoError(t, err)
	testutil.NoError(t, pods.Delete(t.Context(), "bare", metav1.DeleteOptions{}))

	plan, err := f.newPipeline(nil).Plan(t.Context())
	testutil.NoError(t, err)
	for _, expected := range []string{"as a learner", "cordon", "request the deletion of the machine"} {
		if !strings.Contains(plan.String(), expected) {
			t.Errorf("expected %q in the plan:\n%s", expected, plan)
		}
	}
	f.expectMachines(t, "m1", "m2", "m3")

	// A Node whose member has a different name must not be treated as having no member.
	testutil.NoError(t, nodes.Delete(t.Context(), f.Old, metav1.DeleteOptions{}))
	f.registerNode("cp1.example.test")
	f.expectRejection(replace.ReasonUnknownMachine, "belongs to no other", func(r *replace.Replacement) { r.Old = "cp1.example.test" })
	testutil.ExpectEqual(t, "isDeleted", false, f.isDeleted)
}
