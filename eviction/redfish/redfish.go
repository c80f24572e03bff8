// Package redfish queries and powers off machines through the Redfish API of their BMCs. See docs/eviction.md.
package redfish

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/eviction/internal/power"
	"github.com/quorate-go/quorate/upgrade"
)

// BMC is the address of one machine in a Redfish service, and the credentials for it.
type BMC struct {
	// URL is that of a ComputerSystem, such as https://10.0.0.5/redfish/v1/Systems/1.
	// The path may be omitted if the service has exactly one system.
	URL                string
	Username, Password string
	// TLS configures the connection. By default, the system's CAs must trust the BMC's certificate.
	TLS *tls.Config
	// UUID, if set, must equal the system's UUID. It protects other machines from a wrong or reassigned address.
	UUID string
}

// Validate checks the fields, without contacting the BMC.
func (b BMC) Validate() error {
	_, err := b.parseURL()
	return err
}

func (b BMC) parseURL() (*url.URL, error) {
	address, err := url.Parse(b.URL)
	switch {
	case strings.ContainsAny(b.URL, "@?#"): // The value is not quoted, because it may contain a password.
		return nil, upgrade.BadInput("BMC.URL must not contain credentials, a query or a fragment")
	case err != nil || address.Scheme != "https" || address.Hostname() == "":
		return nil, upgrade.BadInput("BMC.URL must have the form https://HOST[:PORT][/PATH], got %q", b.URL)
	case b.Username == "" || b.Password == "":
		return nil, upgrade.BadInput("BMC.Username and BMC.Password are required for %s", b.URL)
	}
	return address, nil
}

// Fencer provides the IsOff and PowerOff of an [eviction.Fencing]. It is safe for concurrent use.
// Do not copy it or change its fields after the first call.
type Fencer struct {
	// Lookup returns the BMC of a machine. It is called for each operation, so it can return a changed password.
	Lookup func(ctx context.Context, m eviction.Machine) (BMC, error)
	// ConfirmDelay is the time between the two readings that prove a machine off. It should exceed the time for which
	// a power cycle leaves the machine off, and be well below Fencing.Timeout. The default is 3 seconds.
	ConfirmDelay time.Duration

	prover power.Prover
}

// IsOff is an [eviction.Fencer]. Only the PowerState "Off" is proof. A state that is missing or unknown is an error,
// as is any failure of a request.
func (f *Fencer) IsOff(ctx context.Context, m eviction.Machine) (eviction.Proof, error) {
	c, err := f.newClient(ctx, m)
	if err != nil {
		return eviction.Proof{}, err
	}
	defer c.http.CloseIdleConnections()
	return f.prover.Prove(ctx, m, f.ConfirmDelay, func(ctx context.Context) (bool, string, error) {
		s, err := c.fetchSystem(ctx)
		return s.PowerState == stateOff, fmt.Sprintf("%s reports PowerState %s", c.address, s.PowerState), err
	})
}

// PowerOff cuts the machine's power with the reset type ForceOff, unless it is off. It does not wait for the result.
func (f *Fencer) PowerOff(ctx context.Context, m eviction.Machine) error {
	c, err := f.newClient(ctx, m)
	if err != nil {
		return err
	}
	defer c.http.CloseIdleConnections()
	s, err := c.fetchSystem(ctx)
	if err != nil || s.PowerState == stateOff { // Many BMCs reject ForceOff for a system that is off.
		return err
	}
	reset := s.Actions.Reset
	if reset.Target == "" || reset.AllowedTypes != nil && !slices.Contains(reset.AllowedTypes, resetForceOff) {
		return power.Errorf(upgrade.NeedsOperator, "%s does not offer the reset type %s", c.address, resetForceOff)
	}
	if err = c.post(ctx, reset.Target, map[string]string{"ResetType": resetForceOff}); err != nil {
		if s, readErr := c.fetchSystem(ctx); readErr == nil && s.PowerState == stateOff {
			return nil // The machine went off since the first reading, or only the response was lost.
		}
	}
	return err
}

func (f *Fencer) newClient(ctx context.Context, m eviction.Machine) (*client, error) {
	if f == nil || f.Lookup == nil {
		return nil, upgrade.BadInput("Fencer.Lookup is required, got nil")
	}
	bmc, err := f.Lookup(ctx, m)
	if err != nil {
		return nil, fmt.Errorf("look up the BMC of node %s: %w", m.Name, err)
	}
	address, err := bmc.parseURL()
	if err != nil {
		return nil, err
	}
	return &client{bmc: bmc, address: address, http: newHTTPClient(bmc.TLS)}, nil
}
