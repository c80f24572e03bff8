package kubeadm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// hookStep proposes one action until it fails.
type hookStep struct{ action upgrade.Action }

func (hookStep) Name() string { return "hook" }

func (s hookStep) Next(context.Context, upgrade.State) (upgrade.Decision, error) {
	return upgrade.Do(s.action), nil
}

func TestHook_OutputIsShownAndNotStored(t *testing.T) {
	const script = `printf '%s\n' unrecognisable '--certificate-key hunter' '--token hunter' 'token: hunter' \
		'password: hunter' '--user root:hunter' >&2; exit 3`
	runScript := func(ctx context.Context, m Machine) error {
		_, err := m.Host.Run(ctx, host.Command{Path: "sh", Args: []string{"-c", script}})
		return err
	}
	for name, hook := range map[string]Hook{
		"ShellOnNode": ShellOnNode(script),
		"ShellHere":   ShellHere(script),
		"function":    runScript,
		"wrapped":     func(ctx context.Context, m Machine) error { return fmt.Errorf("install: %w", runScript(ctx, m)) },
		"classified": func(ctx context.Context, m Machine) error {
			return upgrade.Errorf(upgrade.Failed, "InstallFailed", "%w", errors.Join(runScript(ctx, m), runScript(ctx, m)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			journalPath := filepath.Join(t.TempDir(), "journal")
			stderrFile, err := os.Create(filepath.Join(t.TempDir(), "stderr"))
			if err != nil {
				t.Fatal(err)
			}
			defer stderrFile.Close()
			stderr := os.Stderr
			os.Stderr = stderrFile
			defer func() { os.Stderr = stderr }()

			var events strings.Builder
			runErr := upgrade.Pipeline{
				Steps:   []upgrade.Step{hookStep{hook.newAction(Machine{Name: "w1", Host: host.Local()}, "install", "install")}},
				Journal: upgrade.FileJournal(journalPath),
				OnEvent: func(e upgrade.Event) { fmt.Fprintln(&events, e) },
			}.Run(t.Context())
			journal, journalErr := os.ReadFile(journalPath)
			shown, shownErr := os.ReadFile(stderrFile.Name())
			if err := errors.Join(journalErr, shownErr); err != nil {
				t.Fatal(err)
			}
			for _, text := range []string{fmt.Sprint(runErr), fmt.Sprint(upgrade.AsError(runErr)), string(journal), events.String()} {
				if !strings.Contains(text, "status 3") || strings.Contains(text, "unrecognisable") || strings.Contains(text, "hunter") {
					t.Errorf("expected the exit status and no output in:\n%s", text)
				}
			}
			if !strings.Contains(string(shown), ": unrecognisable\n") || strings.Contains(string(shown), "hunter") {
				t.Errorf("expected the masked output on standard error, got:\n%s", shown)
			}
		})
	}
}

func TestShellGate_ClosedUntilScriptSucceeds(t *testing.T) {
	gate := ShellGate(`test "$NODE" = 'w1 $(w2)'`)
	if _, err := gate(t.Context(), []string{"w1"}); upgrade.ClassOf(err) != upgrade.Blocked || !errors.Is(err, ReasonGateShut) {
		t.Errorf("a failing script returned %v, expected a Blocked error with %s", err, ReasonGateShut)
	}
	if _, err := gate(t.Context(), []string{"w1", "$(w2)"}); err != nil {
		t.Errorf("a successful script returned %v", err)
	}
	if ShellGate(" \n") != nil {
		t.Error("expected no gate for a blank script")
	}
}

func TestCluster_GateOutputIsNotStored(t *testing.T) {
	cluster := Cluster{Gate: func(context.Context, []string) (upgrade.Findings, error) {
		return nil, &host.ExitError{Path: "check", Code: 3, Stderr: "unrecognisable"}
	}}
	_, err := cluster.newGateSteps([]Machine{{Name: "w1"}})[0].Next(t.Context(), upgrade.State{})
	if text := fmt.Sprint(err); !strings.Contains(text, "status 3") || strings.Contains(text, "unrecognisable") {
		t.Errorf("got %q, expected the exit status and no output", text)
	}
}
