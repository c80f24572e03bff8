// Package rotation_test tests package rotate, and "maintain rotate", on lab clusters.
package rotation_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/rotate"
)

const (
	// ecdsaKeysConfig saves the time of generating RSA keys.
	ecdsaKeysConfig = "encryptionAlgorithm: ECDSA-P256"
	stepTimeout     = 2 * time.Minute
)

func listMachines(nodes []*lab.Node) (machines []kubeadm.Machine) {
	for _, n := range nodes {
		machines = append(machines, kubeadm.Machine{Name: n.Name, Host: n.Host()})
	}
	return machines
}

// newRotation returns a rotation over all nodes of c, with hooks for the load balancer.
func newRotation(c *lab.Cluster, phase rotate.Phase, credentials ...rotate.Credential) rotate.Rotation {
	return rotate.Rotation{Phase: phase, Credentials: credentials, Rolling: kubeadm.Rolling{
		ControlPlanes: listMachines(c.ControlPlanes()), Workers: listMachines(c.Workers()), StateDir: "/var/lib/quorate",
		TakeOut: func(ctx context.Context, m kubeadm.Machine) error { return c.DrainServer(ctx, m.Name) },
		PutBack: func(ctx context.Context, m kubeadm.Machine) error { return c.EnableServer(ctx, m.Name) },
	}}
}

// runSteps runs steps with a new journal, as another machine would. It logs the events, and checks that neither they
// nor the journal hold a private key.
func runSteps(tb testing.TB, steps []upgrade.Step) error {
	tb.Helper()
	journalPath, started := filepath.Join(tb.TempDir(), "journal"), time.Now()
	var events strings.Builder
	err := upgrade.Pipeline{
		Name: "rotation", Steps: steps, Journal: upgrade.FileJournal(journalPath), StepTimeout: stepTimeout,
		OnEvent: func(e upgrade.Event) {
			fmt.Fprintln(&events, e)
			tb.Logf("%5.1f %s", time.Since(started).Seconds(), e)
		},
	}.Run(tb.Context())
	journal, _ := os.ReadFile(journalPath) // A rejected run saves nothing.
	if strings.Contains(events.String()+string(journal), "PRIVATE KEY") {
		tb.Error("an event or the journal holds a private key")
	}
	return err
}

// expectRejected checks that steps fail as invalid, with reason and with each of parts in the message.
func expectRejected(tb testing.TB, steps []upgrade.Step, reason upgrade.Reason, parts ...string) {
	tb.Helper()
	err := runSteps(tb, steps)
	if !errors.Is(err, reason) || upgrade.ClassOf(err) != upgrade.Invalid {
		tb.Errorf("expected an Invalid error with reason %s, got class %v: %v", reason, upgrade.ClassOf(err), err)
	}
	for _, part := range parts {
		if !strings.Contains(fmt.Sprint(err), part) {
			tb.Errorf("expected %q in the error: %v", part, err)
		}
	}
}

// diagnoseCluster returns the findings about c. With withMachines false, it uses only the API.
func diagnoseCluster(tb testing.TB, c *lab.Cluster, withMachines bool) upgrade.Findings {
	tb.Helper()
	cluster := diagnose.Cluster{Config: c.Node("cp1").RESTConfig()}
	for _, n := range c.Nodes() {
		if withMachines {
			cluster.Machines = append(cluster.Machines, diagnose.Machine{Name: n.Name, Host: n.Host()})
		}
	}
	observation, err := diagnose.Observe(tb.Context(), cluster, diagnose.Options{Timeout: time.Minute})
	testutil.NoError(tb, err)
	return observation.Findings()
}

// runMaintain runs the example from outside the cluster, through SSH, and checks its exit status.
func runMaintain(tb testing.TB, c *lab.Cluster, expectedStatus int, args ...string) (output string, duration time.Duration) {
	tb.Helper()
	cmd := c.Command(tb.Context(), testbin.Example(tb, "maintain"), append([]string{"--inventory", writeInventory(tb, c)}, args...)...)
	pipe, err := cmd.StdoutPipe()
	testutil.NoError(tb, err)
	cmd.Stderr = cmd.Stdout
	started := time.Now()
	testutil.NoError(tb, cmd.Start())
	for lines := bufio.NewScanner(pipe); lines.Scan(); {
		output += lines.Text() + "\n"
		if _, isBenchmark := tb.(*testing.B); !isBenchmark || testing.Verbose() {
			tb.Log(lines.Text())
		}
	}
	if err := cmd.Wait(); cmd.ProcessState.ExitCode() != expectedStatus {
		tb.Fatalf("maintain %q ended with %v, expected status %d", args, err, expectedStatus)
	}
	return output, time.Since(started)
}

// writeInventory writes an inventory of c into a new directory, so that no run finds the journal of another.
func writeInventory(tb testing.TB, c *lab.Cluster) (inventoryPath string) {
	type object = map[string]any
	formatNodes := func(nodes []*lab.Node) (list []object) {
		for _, n := range nodes {
			list = append(list, object{"name": n.Name, "address": n.SSH(tb).Address})
		}
		return list
	}
	const script = `bash -c 'exec 3<>/dev/tcp/127.0.0.1/9999; echo "set server api/$NODE state %s" >&3; cat <&3 >/dev/null'`
	ssh := c.Node("cp1").SSH(tb)
	text, err := yaml.Marshal(object{
		"ssh":           object{"config": "none", "user": lab.SudoUser, "key": ssh.KeyFile, "knownHosts": ssh.KnownHostsFile},
		"controlPlanes": formatNodes(c.ControlPlanes()), "workers": formatNodes(c.Workers()),
		"here": object{"takeOut": fmt.Sprintf(script, "drain"), "putBack": fmt.Sprintf(script, "ready")},
	})
	inventoryPath = filepath.Join(tb.TempDir(), "inventory.yaml")
	testutil.NoError(tb, errors.Join(err, os.WriteFile(inventoryPath, text, 0o600)))
	return inventoryPath
}
