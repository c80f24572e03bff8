package fenceagent

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/eviction/internal/power"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// pipeScript passes the variable's value to the agent's standard input, which a [host.Command] does not have.
// printf is a builtin, so the value is in no process's arguments, which every user could read.
const (
	inputVariable = "QUORATE_AGENT_INPUT"
	pipeScript    = `set -- "$` + inputVariable + `"; unset ` + inputVariable + `; printf %s "$1" | "$0"`
)

// secretOptionPattern matches the names of the options whose values are masked in errors.
var secretOptionPattern = regexp.MustCompile(`pass|secret|key|token|community|credential|[-_]kg$`)

// command is an agent with its encoded options.
type command struct {
	path, input string
	secrets     []string
}

type result struct {
	exitCode       int
	stdout, stderr string
}

// run returns an error only if the agent did not run to its end.
func (c command) run(ctx context.Context, action string) (result, error) {
	stdout, err := host.Local().Run(ctx, host.Command{
		Path: "sh", Args: []string{"-c", pipeScript, c.path}, Env: []string{inputVariable + "=" + c.input + "action=" + action + "\n"},
	})
	r := result{stdout: string(stdout)}
	if exit, hasExited := errors.AsType[*host.ExitError](err); hasExited {
		r.exitCode, r.stderr = exit.Code, exit.Stderr
	} else if err != nil {
		return r, power.Errorf(upgrade.Transient, "action %s of %s did not finish: %w", action, c.path, cmp.Or(ctx.Err(), err)).
			WithHint("check the device's address and the network to it, or raise Fencing.Timeout")
	}
	return r, nil
}

func (r result) hasLine(line string) bool {
	return slices.Contains(strings.Split(r.stdout, "\n"), line)
}

// newError describes a failed action. It is transient, because an agent's result does not distinguish a wrong password
// from a device that is down.
func (c command) newError(action string, r result) error {
	cause := cmp.Or(findCause(power.MaskSecrets(r.stderr, c.secrets...)), "it printed no valid result")
	return power.Errorf(upgrade.Transient, "action %s of %s exited with status %d: %s", action, c.path, r.exitCode, cause).
		WithHint("check the device's address and credentials, and the network to it")
}

// findCause returns the first logged error in an agent's standard error or, if there is none, the last line, which is
// the exception of a traceback. It never returns debug output, which may hold encoded credentials.
func findCause(stderr string) (cause string) {
	for line := range strings.Lines(stderr) {
		if _, message, isError := strings.Cut(line, " ERROR: "); isError {
			return strings.TrimSpace(message)
		}
		if !strings.Contains(line, " DEBUG: ") && !strings.Contains(line, " INFO: ") {
			cause = cmp.Or(strings.TrimSpace(line), cause)
		}
	}
	return cause
}
