package fenceagent

import (
	"context"
	"encoding/xml"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/quorate-go/quorate/upgrade"
)

// rejectedOptions maps the options that a [Fencer] does not allow to the reason.
var rejectedOptions = map[string]string{
	"action":            "the Fencer selects the action",
	"missing_as_off":    "it reports a machine that the agent cannot find as off",
	"network_fencing":   "it reports a running machine as off",
	"baremetalsolution": "it makes the agent's status independent of the machine",
}

// rejectedAgents maps the agents that can report a running machine as off, by design, to the source of their status.
var rejectedAgents = map[string]string{
	"fence_crosslink": "the result of a ping",
	"fence_dummy":     "a local file",
	"fence_evacuate":  "the state of a Nova service",
	"fence_sbd":       "a message on a shared disk",
}

// targetOptions are the options that select the device or the machine, with their deprecated names.
var targetOptions = []string{"ip", "ipaddr", "plug", "port", "systems_uri"}

// booleanValues holds the values that the agents accept for a boolean option.
var booleanValues = map[string]bool{
	"1": true, "yes": true, "on": true, "true": true, "0": false, "no": false, "off": false, "false": false,
}

// metadata is the output of an agent's action "metadata".
type metadata struct {
	XMLName    xml.Name    `xml:"resource-agent"`
	Name       string      `xml:"name,attr"`
	Parameters []parameter `xml:"parameters>parameter"`
	Actions    []struct {
		Name string `xml:"name,attr"`
		// Automatic is "1" for the action "on" of an agent that disconnects storage or a network, and cuts no power.
		Automatic string `xml:"automatic,attr"`
	} `xml:"actions>action"`
}

type parameter struct {
	Name    string `xml:"name,attr"`
	Content struct {
		Type    string `xml:"type,attr"`
		Default string `xml:"default,attr"`
	} `xml:"content"`
}

// fetchMetadata returns the metadata of the agent at path, or an error if the agent cannot prove a machine off.
func fetchMetadata(ctx context.Context, path string) (m metadata, err error) {
	c := command{path: path}
	r, err := c.run(ctx, "metadata")
	if err != nil {
		return m, err
	}
	if r.exitCode != 0 || xml.Unmarshal([]byte(r.stdout), &m) != nil {
		return m, c.newError("metadata", r)
	}
	if source := rejectedAgents[m.Name]; source != "" {
		return m, upgrade.BadInput("Agent.Program must read the power state, but the status of %s is %s", path, source)
	}
	hasStatus := false
	for _, action := range m.Actions {
		if action.Name == "on" && action.Automatic == "1" {
			return m, upgrade.BadInput("Agent.Program must control power, but %s disconnects storage or a network", path)
		}
		hasStatus = hasStatus || action.Name == "status"
	}
	if !hasStatus {
		return m, upgrade.BadInput("Agent.Program must have the action status, but %s does not", path)
	}
	return m, nil
}

// encodeOptions returns the agent's standard input. It rejects what the agent would ignore or misread, because the agent
// would then control the device or the machine of its defaults. Errors never quote a value.
func (m metadata) encodeOptions(options map[string]string) (string, error) {
	var input strings.Builder
	for _, name := range slices.Sorted(maps.Keys(options)) {
		value, key := options[name], normalizeName(name)
		index := slices.IndexFunc(m.Parameters, func(p parameter) bool { return normalizeName(p.Name) == key })
		switch {
		case rejectedOptions[key] != "":
			return "", upgrade.BadInput("Agent.Options must not contain %q, because %s", name, rejectedOptions[key])
		case index < 0:
			return "", upgrade.BadInput("Agent.Options contains %q, which is not a parameter of %s", name, m.Name)
		case strings.TrimSpace(value) == "" && slices.Contains(targetOptions, key):
			return "", upgrade.BadInput("Agent.Options[%q] must not be empty", name)
		case strings.ContainsFunc(value, unicode.IsControl):
			return "", upgrade.BadInput("Agent.Options[%q] must not contain a line break or another control character", name)
		}
		p := m.Parameters[index]
		if p.Content.Type == "boolean" {
			isSet, isValid := booleanValues[strings.ToLower(value)]
			if !isValid {
				return "", upgrade.BadInput("Agent.Options[%q] must be true or false", name)
			}
			// An agent tests most flags only for their presence, so ssl_insecure=0 would disable the verification.
			if !isSet && !booleanValues[strings.ToLower(p.Content.Default)] {
				continue
			}
		}
		if value != strings.TrimSpace(value) || strings.HasPrefix(value, `"`) { // An agent trims a line, and one pair of quotes.
			value = `"` + value + `"`
		}
		fmt.Fprintf(&input, "%s=%s\n", p.Name, value)
	}
	return input.String(), nil
}

func normalizeName(name string) string { return strings.ReplaceAll(name, "-", "_") }
