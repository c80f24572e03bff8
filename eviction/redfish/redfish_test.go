package redfish_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/eviction/redfish"
	"github.com/quorate-go/quorate/internal/testing/bmctest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

var machine = eviction.Machine{Name: "w1", UID: "uid", ProviderID: "metal://1"}

type handlers = map[string]http.HandlerFunc

type fixture struct {
	*redfish.Fencer
	power   bmctest.Switch
	service *bmctest.Redfish
	bmc     redfish.BMC
}

func newFixture(t *testing.T) *fixture {
	f := new(fixture)
	f.service = bmctest.StartRedfish(t, &f.power)
	f.bmc = redfish.BMC{URL: f.service.URL, Username: bmctest.Username, Password: bmctest.Password, TLS: f.service.NewTLSConfig()}
	f.Fencer = &redfish.Fencer{
		ConfirmDelay: time.Millisecond, Lookup: func(context.Context, eviction.Machine) (redfish.BMC, error) { return f.bmc, nil },
	}
	return f
}

func newHandler(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

func newSystemHandler(fields string) http.HandlerFunc {
	return newHandler(http.StatusOK, `{"@odata.type": "#ComputerSystem.v1_0_0.ComputerSystem", `+fields+`}`)
}

func TestFencer_PowersOffAndProves(t *testing.T) {
	for _, path := range []string{"", "/", "/redfish/v1", "/redfish/v1/Systems/", bmctest.SystemPath} {
		f := newFixture(t)
		f.bmc.URL, f.bmc.UUID = f.service.URL+path, bmctest.UUID
		expected := eviction.Proof{Machine: machine, Evidence: f.service.URL + bmctest.SystemPath + " reports PowerState On"}
		testutil.ExpectEqual(t, "proof for "+path, expected, testutil.Must(f.IsOff(t.Context(), machine)))
		testutil.NoError(t, f.PowerOff(t.Context(), machine))
		testutil.NoError(t, f.PowerOff(t.Context(), machine))
		expected.Off, expected.StaysOff, expected.Evidence = true, true, strings.TrimSuffix(expected.Evidence, "On")+"Off"
		testutil.ExpectEqual(t, "proof for "+path, expected, testutil.Must(f.IsOff(t.Context(), machine)))
	}
}

func TestFencer_TransitionalStatesAreNotProof(t *testing.T) {
	f := newFixture(t)
	for _, state := range []string{"PoweringOn", "PoweringOff", "Paused"} {
		f.service.Override(handlers{bmctest.SystemPath: newSystemHandler(`"PowerState": "` + state + `"`)})
		testutil.ExpectEqual(t, "Off in state "+state, false, testutil.Must(f.IsOff(t.Context(), machine)).Off)
	}
}

// The machine is off in each case, so a fencer that reads it by mistake returns a proof.
func TestFencer_FailuresAreErrors(t *testing.T) {
	other := bmctest.StartRedfish(t, new(bmctest.Switch))
	other.Override(handlers{bmctest.SystemPath: func(http.ResponseWriter, *http.Request) { t.Error("another origin received the password") }})
	override := func(path string, handler http.HandlerFunc) func(*fixture) {
		return func(f *fixture) { f.service.Override(handlers{path: handler}) }
	}
	const systemsPath = "/redfish/v1/Systems"
	for expected, test := range map[string]struct {
		class upgrade.Class
		setUp func(*fixture)
	}{
		"status 401": {upgrade.NeedsOperator, func(f *fixture) { f.bmc.Password += "x" }},
		"status 404": {upgrade.NeedsOperator, func(f *fixture) { f.bmc.URL += systemsPath + "/2" }},
		// A gateway selects the BMC by the prefix, so the service root without it is another machine's.
		"/bmc2/redfish/v1/Systems": {upgrade.NeedsOperator, func(f *fixture) { f.bmc.URL += "/bmc2" + systemsPath }},
		"certificate":              {upgrade.NeedsOperator, func(f *fixture) { f.bmc.TLS = nil }},
		"but BMC.UUID is":          {upgrade.NeedsOperator, func(f *fixture) { f.bmc.UUID = "other" }},
		"connection refused":       {upgrade.Transient, func(f *fixture) { f.bmc.URL = "https://" + testutil.ReserveAddress(t) }},
		"https://HOST":             {upgrade.Invalid, func(f *fixture) { f.bmc.URL = "http://127.0.0.1" }},
		"contain credentials":      {upgrade.Invalid, func(f *fixture) { f.bmc.URL = "https://u:" + bmctest.Password + "@127.0.0.1" }},
		"Password are required":    {upgrade.Invalid, func(f *fixture) { f.bmc.Password = "" }},
		"Lookup is required":       {upgrade.Invalid, func(f *fixture) { f.Lookup = nil }},
		"status 503 busy: ***": {upgrade.Transient, override(bmctest.SystemPath,
			newHandler(http.StatusServiceUnavailable, fmt.Sprintf(`{"error": {"message": %q}}`, "busy: "+bmctest.Password)))},
		"not a Redfish resource":   {upgrade.Transient, override(bmctest.SystemPath, newHandler(http.StatusOK, "<html>Off</html>"))},
		`unknown PowerState ""`:    {upgrade.Transient, override(bmctest.SystemPath, newSystemHandler(`"PowerState": null`))},
		"must be a ComputerSystem": {upgrade.NeedsOperator, override(bmctest.SystemPath, newHandler(http.StatusOK, `{"PowerState": "Off"}`))},
		"lists 2":                  {upgrade.NeedsOperator, override(systemsPath, newHandler(http.StatusOK, `{"Members": [{}, {}]}`))},
		"not a path of this service": {upgrade.NeedsOperator, override(systemsPath,
			newHandler(http.StatusOK, `{"Members": [{"@odata.id": "`+other.URL+bmctest.SystemPath+`"}]}`))},
		"status 307": {upgrade.NeedsOperator, override(bmctest.SystemPath,
			http.RedirectHandler(other.URL+bmctest.SystemPath, http.StatusTemporaryRedirect).ServeHTTP)},
	} {
		f := newFixture(t)
		f.power.PowerOff(t)
		test.setUp(f)
		proof, proofErr := f.IsOff(t.Context(), machine)
		testutil.ExpectEqual(t, "proof for "+expected, eviction.Proof{}, proof)
		for _, err := range []error{proofErr, f.PowerOff(t.Context(), machine)} {
			text := fmt.Sprint(err)
			if !strings.Contains(text, expected) || strings.Contains(text, "s3c") || upgrade.ClassOf(err) != test.class {
				t.Errorf("got %s error %v, expected a %s error with %q and no password", upgrade.ClassOf(err), err, test.class, expected)
			}
		}
	}
}

func TestFencer_PowerOffChecksTheResponse(t *testing.T) {
	f := newFixture(t)
	for expected, overrides := range map[string]handlers{
		"status 403": {bmctest.ResetPath: newHandler(http.StatusForbidden, "")},
		// A client that follows this redirect sends a GET, which succeeds.
		"status 302":     {bmctest.ResetPath: http.RedirectHandler(bmctest.SystemPath, http.StatusFound).ServeHTTP},
		"does not offer": {bmctest.SystemPath: newSystemHandler(`"PowerState": "On"`)},
	} {
		f.service.Override(overrides)
		if err := f.PowerOff(t.Context(), machine); !errors.Is(err, eviction.ReasonFencerFailed) || !strings.Contains(err.Error(), expected) {
			t.Errorf("PowerOff = %v, expected FencerFailed with %q", err, expected)
		}
	}
	f.service.Override(handlers{
		"/redfish/v1/Systems": http.RedirectHandler("/redfish/v1/Systems/", http.StatusPermanentRedirect).ServeHTTP,
		bmctest.ResetPath:     func(http.ResponseWriter, *http.Request) { f.power.PowerOff(t); panic(http.ErrAbortHandler) },
	})
	testutil.NoError(t, f.PowerOff(t.Context(), machine))
}

func TestFencer_PowerCycleIsNotProof(t *testing.T) {
	f := newFixture(t)
	var readingCount atomic.Int32
	f.service.Override(handlers{bmctest.SystemPath: func(w http.ResponseWriter, r *http.Request) {
		newSystemHandler(`"PowerState": "`+[]string{"On", "Off"}[readingCount.Add(1)%2]+`"`)(w, r)
	}})
	for range 2 {
		testutil.ExpectEqual(t, "Off", false, testutil.Must(f.IsOff(t.Context(), machine)).Off)
	}
}

func TestFencer_ReturnsWhenContextEnds(t *testing.T) {
	f := newFixture(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	f.service.Override(handlers{bmctest.SystemPath: func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		<-r.Context().Done()
		panic(http.ErrAbortHandler) // A response would race with the cancellation.
	}})
	if proof, err := f.IsOff(ctx, machine); proof.Off || !errors.Is(err, context.Canceled) {
		t.Errorf("IsOff = %+v, %v; expected a cancellation", proof, err)
	}
}
