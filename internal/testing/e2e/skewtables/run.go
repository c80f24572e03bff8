package skewtables

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/skew"
)

// missingFile appears in a component's error only if the component has accepted its feature gates.
const missingFile = "no-such-file"

// exitArguments make each component exit after it has parsed its flags, and before it acts on the machine.
var exitArguments = map[skew.Component][]string{
	skew.APIServer:         {"--tls-cert-file=" + missingFile, "--tls-private-key-file=" + missingFile},
	skew.ControllerManager: {"--secure-port=0", "--kubeconfig=" + missingFile},
	skew.Scheduler:         {"--secure-port=0", "--config=" + missingFile},
	skew.Kubelet:           {"--healthz-port=-1"},
	skew.KubeProxy:         {"--proxy-mode=invalid"},
}

// runComponent runs a component with args and its exitArguments in an empty
// network namespace, and returns its output.
func runComponent(t *testing.T, release string, component skew.Component, args ...string) string {
	t.Helper()
	binary := lab.Binary(t, release, string(component))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, binary, slices.Concat(exitArguments[component], args)...)
	cmd.Dir = t.TempDir()
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	output, err := cmd.CombinedOutput()
	if _, exited := errors.AsType[*exec.ExitError](err); ctx.Err() != nil || err != nil && !exited {
		t.Fatalf("%s: %v\n%s", cmd, err, output)
	}
	return string(output)
}

// runWithGates runs kube-controller-manager, which has every gate, and returns its output.
func runWithGates(t *testing.T, release string, settings map[string]bool) string {
	t.Helper()
	output := runComponent(t, release, skew.ControllerManager, formatGates(settings))
	if strings.Contains(output, "unrecognized feature gate") {
		t.Fatalf("kube-controller-manager %s lacks a gate of kube-apiserver:\n%s", release, output)
	}
	return output
}

func formatGates(settings map[string]bool) string {
	var entries []string
	for _, name := range slices.Sorted(maps.Keys(settings)) {
		entries = append(entries, fmt.Sprintf("%s=%t", name, settings[name]))
	}
	return "--feature-gates=" + strings.Join(entries, ",")
}
