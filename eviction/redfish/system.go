package redfish

import (
	"context"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/eviction/internal/power"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	serviceRootPath = "/redfish/v1/"
	systemsPath     = serviceRootPath + "Systems"
	stateOff        = "Off"
	resetForceOff   = "ForceOff"
)

// knownStates are the values of the Redfish schema's PowerState.
var knownStates = []string{stateOff, "On", "PoweringOn", "PoweringOff", "Paused"}

type link struct {
	Path string `json:"@odata.id"`
}

// system is a ComputerSystem resource.
type system struct {
	Type       string `json:"@odata.type"`
	UUID       string
	PowerState string
	Actions    struct {
		Reset struct {
			Target       string   `json:"target"`
			AllowedTypes []string `json:"ResetType@Redfish.AllowableValues"`
		} `json:"#ComputerSystem.Reset"`
	}
}

// fetchSystem returns the system if it is the expected one and has a known state. It completes c.address first.
func (c *client) fetchSystem(ctx context.Context) (system, error) {
	if strings.HasPrefix(serviceRootPath, c.address.Path) || strings.TrimSuffix(c.address.Path, "/") == systemsPath {
		if err := c.discoverSystem(ctx); err != nil {
			return system{}, err
		}
	}
	var s system
	err := c.get(ctx, c.address.EscapedPath(), &s)
	switch {
	case err != nil:
	case !strings.HasPrefix(s.Type, "#ComputerSystem."): // A Chassis and a Manager have a PowerState too.
		err = power.Errorf(upgrade.NeedsOperator, "%s must be a ComputerSystem, got the type %q", c.address, c.sanitize(s.Type))
	case c.bmc.UUID != "" && !strings.EqualFold(c.bmc.UUID, s.UUID):
		err = power.Errorf(upgrade.NeedsOperator, "%s has the UUID %q, but BMC.UUID is %q", c.address, c.sanitize(s.UUID), c.bmc.UUID)
	case !slices.Contains(knownStates, s.PowerState):
		err = power.Errorf(upgrade.Transient, "%s reports the unknown PowerState %q", c.address, c.sanitize(s.PowerState))
	}
	return s, err
}

// discoverSystem sets c.address to the service's only system.
func (c *client) discoverSystem(ctx context.Context) error {
	var root struct{ Systems link }
	if err := c.get(ctx, serviceRootPath, &root); err != nil {
		return err
	}
	var systems struct {
		Members  []link
		NextPage string `json:"Members@odata.nextLink"`
	}
	if err := c.get(ctx, root.Systems.Path, &systems); err != nil {
		return err
	}
	if len(systems.Members) != 1 || systems.NextPage != "" {
		return power.Errorf(upgrade.NeedsOperator, "%s does not have exactly one system: it lists %d", c.address, len(systems.Members)).
			WithHint("add the path of the machine's system to BMC.URL")
	}
	address, err := c.resolveLink(systems.Members[0].Path)
	if err == nil {
		c.address = address
	}
	return err
}
