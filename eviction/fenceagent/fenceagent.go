// Package fenceagent queries and powers off machines through the ClusterLabs fence agents, such as fence_ipmilan and
// fence_aws. The agents run on the caller's machine, which needs a POSIX sh. See docs/eviction.md.
package fenceagent

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"sync"
	"time"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/eviction/internal/power"
	"github.com/quorate-go/quorate/upgrade"
)

// exitCodeOff is an agent's exit status for a machine that is off.
const exitCodeOff = 2

// Agent is a fence agent, and the options with which it controls one machine.
type Agent struct {
	// Program is the agent's path, or its name in PATH.
	Program string
	// Options holds the agent's "stdin parameters", as its man page names them: ip, username, password, plug and so on.
	// They are passed on standard input. A name that the agent does not know is an error.
	Options map[string]string
}

// Fencer provides the IsOff and PowerOff of an [eviction.Fencing]. It is safe for concurrent use.
// Do not copy it or change its fields after the first call.
type Fencer struct {
	// Lookup returns the agent of a machine. It is called for each operation, so it can return a changed password.
	Lookup func(ctx context.Context, m eviction.Machine) (Agent, error)
	// ConfirmDelay is the time between the two readings that prove a machine off. It should exceed the time for which
	// a power cycle leaves the machine off. The default is 3 seconds. Fencing.Timeout must cover it and both readings.
	ConfirmDelay time.Duration

	prover power.Prover
	// metadataByPath maps the path of each agent that has been used to its metadata.
	metadataByPath sync.Map
}

// IsOff is an [eviction.Fencer]. It runs the action "status", whose exit status and output must agree. Any other result
// is an error: the status 2, which means "off", is also that of a usage error and of a script that Python cannot open.
func (f *Fencer) IsOff(ctx context.Context, m eviction.Machine) (eviction.Proof, error) {
	c, err := f.prepareCommand(ctx, m)
	if err != nil {
		return eviction.Proof{}, err
	}
	return f.prover.Prove(ctx, m, f.ConfirmDelay, func(ctx context.Context) (bool, string, error) {
		r, err := c.run(ctx, "status")
		switch {
		case err != nil:
			return false, "", err
		case r.exitCode == 0 && r.hasLine("Status: ON"):
			return false, c.path + " reports the status ON", nil
		case r.exitCode == exitCodeOff && r.hasLine("Status: OFF"):
			return true, c.path + " reports the status OFF", nil
		}
		return false, "", c.newError("status", r)
	})
}

// PowerOff runs the action "off", which waits until the machine is off.
func (f *Fencer) PowerOff(ctx context.Context, m eviction.Machine) error {
	c, err := f.prepareCommand(ctx, m)
	if err != nil {
		return err
	}
	r, err := c.run(ctx, "off")
	if err == nil && r.exitCode != 0 {
		return c.newError("off", r)
	}
	return err
}

// prepareCommand looks up the agent of m, and checks it and its options against its metadata.
func (f *Fencer) prepareCommand(ctx context.Context, m eviction.Machine) (command, error) {
	if f == nil || f.Lookup == nil {
		return command{}, upgrade.BadInput("Fencer.Lookup is required, got nil")
	}
	agent, err := f.Lookup(ctx, m)
	if err != nil {
		return command{}, fmt.Errorf("look up the fence agent of node %s: %w", m.Name, err)
	}
	path, err := exec.LookPath(agent.Program)
	if err != nil {
		return command{}, upgrade.BadInput("Agent.Program must be one executable, without arguments: %w", err)
	}
	cached, isCached := f.metadataByPath.Load(path)
	if !isCached {
		if cached, err = fetchMetadata(ctx, path); err != nil {
			return command{}, err
		}
		f.metadataByPath.Store(path, cached)
	}
	input, err := cached.(metadata).encodeOptions(agent.Options)
	c := command{path: path, input: input}
	for name, value := range agent.Options {
		if secretOptionPattern.MatchString(strings.ToLower(name)) {
			c.secrets = append(c.secrets, value)
		}
	}
	return c, err
}
