// Package bmctest simulates the Redfish service of a BMC, which controls a power switch such as a node of the lab.
package bmctest

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
)

// The credentials and resources of a simulated BMC. Password has characters that a careless client would corrupt.
const (
	Username   = "operator"
	Password   = "s3c $r't=#;\\x "
	UUID       = "38947555-7742-3448-3784-823347823834"
	SystemPath = "/redfish/v1/Systems/1"
	ResetPath  = SystemPath + "/Actions/ComputerSystem.Reset"
)

// PowerSwitch is the machine that a BMC controls. A node of the lab is one.
type PowerSwitch interface {
	IsOn() bool
	PowerOn(testing.TB)
	PowerOff(testing.TB)
}

// Switch is a PowerSwitch without a machine. Its zero value is on.
type Switch struct{ isOff atomic.Bool }

// IsOn implements [PowerSwitch].
func (s *Switch) IsOn() bool { return !s.isOff.Load() }

// PowerOn implements [PowerSwitch].
func (s *Switch) PowerOn(testing.TB) { s.isOff.Store(false) }

// PowerOff implements [PowerSwitch].
func (s *Switch) PowerOff(testing.TB) { s.isOff.Store(true) }

// Redfish is a running Redfish service with one system.
type Redfish struct {
	*httptest.Server
	tb        testing.TB
	power     PowerSwitch
	overrides atomic.Pointer[map[string]http.HandlerFunc]
}

// StartRedfish starts a service on loopback that lasts as long as the test.
func StartRedfish(tb testing.TB, power PowerSwitch) *Redfish {
	r := &Redfish{tb: tb, power: power}
	r.Override(nil)
	r.Server = httptest.NewUnstartedServer(http.HandlerFunc(r.handleRequest))
	r.Config.ErrorLog = log.New(io.Discard, "", 0) // Tests provoke failed handshakes.
	r.StartTLS()
	tb.Cleanup(r.Close)
	return r
}

// NewTLSConfig returns a client configuration that trusts the service.
func (r *Redfish) NewTLSConfig() *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AddCert(r.Certificate())
	return config
}

// Override replaces the handlers of the given paths, for authenticated requests.
func (r *Redfish) Override(handlers map[string]http.HandlerFunc) { r.overrides.Store(&handlers) }

type object = map[string]any

func (r *Redfish) handleRequest(w http.ResponseWriter, request *http.Request) {
	username, password, _ := request.BasicAuth()
	switch path := strings.TrimSuffix(request.URL.Path, "/"); {
	case path == "/redfish/v1": // The specification requires the service root to be readable without credentials.
		writeJSON(w, http.StatusOK, object{"RedfishVersion": "1.15.0", "Systems": object{"@odata.id": "/redfish/v1/Systems"}})
	case username != Username || password != Password:
		writeError(w, http.StatusUnauthorized, "The credentials are not valid.")
	case (*r.overrides.Load())[request.URL.Path] != nil:
		(*r.overrides.Load())[request.URL.Path](w, request)
	case path == "/redfish/v1/Systems":
		writeJSON(w, http.StatusOK, object{"Members@odata.count": 1, "Members": []object{{"@odata.id": SystemPath}}})
	case path == SystemPath:
		writeJSON(w, http.StatusOK, object{
			"@odata.id": SystemPath, "@odata.type": "#ComputerSystem.v1_20_0.ComputerSystem", "Id": "1", "UUID": UUID,
			"PowerState": map[bool]string{true: "On", false: "Off"}[r.power.IsOn()],
			"Actions": object{"#ComputerSystem.Reset": object{
				"target": ResetPath, "ResetType@Redfish.AllowableValues": []string{"On", "ForceOff"},
			}},
		})
	case path == ResetPath && request.Method == http.MethodPost:
		r.handleReset(w, request)
	default:
		writeError(w, http.StatusNotFound, "The resource was not found.")
	}
}

func (r *Redfish) handleReset(w http.ResponseWriter, request *http.Request) {
	var body struct{ ResetType string }
	err := json.NewDecoder(request.Body).Decode(&body)
	switch isOn := body.ResetType == "On"; {
	case err != nil || request.Header.Get("Content-Type") != "application/json" || !isOn && body.ResetType != "ForceOff":
		writeError(w, http.StatusBadRequest, "The value of ResetType is not supported.")
	case isOn == r.power.IsOn():
		writeError(w, http.StatusConflict, "The system already has this power state.")
	case isOn:
		r.power.PowerOn(r.tb)
		w.WriteHeader(http.StatusNoContent)
	default:
		r.power.PowerOff(r.tb)
		w.WriteHeader(http.StatusNoContent)
	}
}

func writeError(w http.ResponseWriter, status int, message string) {
	writeJSON(w, status, object{"error": object{"code": "Base.1.0.GeneralError", "@Message.ExtendedInfo": []object{{"Message": message}}}})
}

func writeJSON(w http.ResponseWriter, status int, body object) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // The client may have disconnected.
}
