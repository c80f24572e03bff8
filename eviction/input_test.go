package eviction

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/upgrade"
)

func TestParseSelector_NormalizesInput(t *testing.T) {
	for _, text := range []string{
		"app=web,tier!=db", " app = web, tier != db\r\n", "\uFEFFapp=web,tier!=db", `"app=web,tier!=db"`, `app="web",tier!='db'`,
		"“app=web,tier!=db”",
	} {
		if got, err := parseSelector(text); err != nil || got.String() != "app=web,tier!=db" {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
}

func TestDrain_DescribesInvalidInput(t *testing.T) {
	client := fake.NewSimpleClientset(nodetest.NewNode("w1", corev1.ConditionTrue))
	withSelector := func(text string) Drain { return Drain{Node: "w1", Options: DrainOptions{PodSelector: text}} }
	for _, c := range []struct {
		drain           Drain
		expectedMessage string
	}{
		{Drain{Node: "W1\n"}, "use w1"},
		{Drain{Node: "w1", Owner: strings.Repeat("o", maxOwnerBytes+1)}, "at most 1024 bytes, got 1025"},
		{Drain{Node: "w1", Options: DrainOptions{Rules: []Rule{{Namespace: "storage\r"}}}}, `Rules[0].Namespace must be up to 63`},
		{withSelector(" \n"), "blank"},
		{withSelector(`""`), "blank"},
		{withSelector("app: web"), "of the form app=web"},
		{withSelector("app=web tier=db"), "of the form app=web"},
		{withSelector("app=web # the front"), "of the form app=web"},
		{withSelector("app=web\ntier=db"), "one line"},
		{withSelector("app=web\x00,tier=db"), "one line"},
		{withSelector(strings.Repeat("a,", maxSelectorBytes) + "a"), "at most 4096 bytes"},
	} {
		c.drain.Client = client
		if err := upgrade.Run(t.Context(), c.drain); !errors.Is(err, upgrade.ReasonBadInput) ||
			!strings.Contains(fmt.Sprint(err), c.expectedMessage) {
			t.Errorf("got %v, expected %q", err, c.expectedMessage)
		}
	}
	if calls := client.Actions(); len(calls) > 0 {
		t.Errorf("unexpected requests: %v", calls)
	}
}

func FuzzParseSelector(f *testing.F) {
	f.Add(`'app in (web, "db"),!canary'`)
	f.Add("' '\uFEFF")
	f.Fuzz(func(t *testing.T, text string) {
		got, err := parseSelector(text)
		if err != nil {
			return
		}
		if got.Empty() != (text == "") {
			t.Errorf("%q parses as %q", text, got)
		}
		if exact, err := labels.Parse(text); err == nil && exact.String() != got.String() {
			t.Errorf("%q parses as %q, but labels.Parse returns %q", text, got, exact)
		}
	})
}

func FuzzCordonedBy(f *testing.F) {
	f.Add("a,b", "a")
	f.Add("a%2Cb", "a,b")
	f.Fuzz(func(t *testing.T, owner, other string) {
		if owner == "" || strings.ToValidUTF8(owner+" "+other, "") != owner+" "+other {
			return
		}
		node := nodetest.NewNode("n", corev1.ConditionTrue)
		node.Spec.Unschedulable, node.Annotations = true, map[string]string{CordonAnnotation: escapeOwner(owner) + "," + escapeOwner(owner)}
		if !CordonedBy(node, owner) || CordonedBy(node, other) != (other == owner) {
			t.Errorf("CordonedBy confuses %q and %q in %q", owner, other, node.Annotations)
		}
	})
}
