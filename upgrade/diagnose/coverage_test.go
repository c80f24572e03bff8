package diagnose_test

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"
	clienttesting "k8s.io/client-go/testing"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

func TestPreflight_BlocksOnUnknownVersion(t *testing.T) {
	for name, c := range map[string]diagnose.Cluster{
		"a machine with no control plane": newMachineCluster(newMachine("w1", nil)),
		"a kubelet with no version":       newFakeCluster("v1.33.4", newNode("w1", "", ready)),
	} {
		_, err := diagnose.Preflight{Cluster: c, Upgrade: diagnose.Upgrade{To: mustParseVersion("1.34.3")}}.Next(t.Context(),
			upgrade.State{})
		if !errors.Is(err, skew.ReasonVersionUnknown) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestInventory_UnknownKubeletIfNodeListFails(t *testing.T) {
	c := newFakeCluster("v1.33.4")
	c.Client.(*fake.Clientset).PrependReactor("list", "nodes", func(clienttesting.Action) (bool, runtime.Object, error) {
		return true, nil, errors.New("list failed")
	})
	inventory := observeReport(t, c, diagnose.Upgrade{}).Inventory.Of(skew.APIServer, skew.Kubelet)
	if findings := (skew.Policy{}).CheckUpgrade(inventory, mustParseVersion("1.34.3"),
		skew.Version{}); !findings.Has(skew.ReasonVersionUnknown) {
		t.Errorf("expected VersionUnknown for the inventory:\n%v", inventory)
	}
}

func TestPreflight_RetriesForbiddenWhileServerStarts(t *testing.T) {
	for readyz, expected := range map[int]upgrade.Class{http.StatusOK: upgrade.Invalid, http.StatusInternalServerError: upgrade.Blocked} {
		s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/version":
				fmt.Fprint(w, `{"gitVersion": "v1.33.4"}`)
			case "/readyz":
				http.Error(w, "[-]informer-sync failed", readyz)
			default:
				w.WriteHeader(http.StatusForbidden)
			}
		}))
		step := diagnose.Preflight{Cluster: diagnose.Cluster{Config: &rest.Config{Host: s.URL}},
			Upgrade: diagnose.Upgrade{To: mustParseVersion("1.34.3")}}
		if _, err := step.Next(t.Context(), upgrade.State{}); upgrade.ClassOf(err) != expected {
			t.Errorf("with /readyz status %d: got %v, expected class %s", readyz, err, expected)
		}
		s.Close()
	}
}

func TestObserve_ReadyzNotServed(t *testing.T) {
	s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if r.URL.Path == "/readyz" {
			w.WriteHeader(http.StatusNotFound)
		}
		fmt.Fprint(w, `{"gitVersion": "v1.33.4"}`)
	}))
	defer s.Close()
	assertFindings(t, observeReport(t, diagnose.Cluster{Config: &rest.Config{Host: s.URL}}, diagnose.Upgrade{}),
		"warning NotChecked the API at "+s.Listener.Addr().String())
}
