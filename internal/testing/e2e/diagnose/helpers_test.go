package diagnose

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

func mustParseVersion(text string) skew.Version { return testutil.Must(skew.ParseKubernetes(text)) }

// startFiveNodeCluster starts a cluster with short termination and node-monitor grace periods.
func startFiveNodeCluster(tb testing.TB) *lab.Cluster {
	const shortGracePeriod = "spec: {terminationGracePeriodSeconds: 1}"
	c := lab.Start(tb, lab.Options{
		ControlPlanes: 3, Workers: 2, Addons: true,
		ClusterConfiguration: "controllerManager: {extraArgs: [{name: node-monitor-grace-period, value: 20s}]}",
		KubeletConfiguration: "nodeLeaseDurationSeconds: 16",
		Patches:              map[string]string{"kube-apiserver.yaml": shortGracePeriod, "etcd.yaml": shortGracePeriod},
	})
	c.WaitSystemPods(tb)
	return c
}

// newCluster returns a kubeconfig for the load balancer of c, and the named machines.
func newCluster(c *lab.Cluster, machines ...string) diagnose.Cluster {
	config := c.Node("cp1").RESTConfig()
	config.Host = "https://" + lab.Endpoint
	cluster := diagnose.Cluster{Config: config}
	for _, name := range machines {
		cluster.Machines = append(cluster.Machines, diagnose.Machine{Name: name, Host: c.Node(name).Host()})
	}
	return cluster
}

func newClusterWithAllMachines(c *lab.Cluster) diagnose.Cluster {
	return newCluster(c, "cp1", "cp2", "cp3", "w1", "w2")
}

// formatFindings formats the findings of severity Warning and above as "Reason subject: message".
// A symptom has the prefix "from N", where N is the number of its cause.
func formatFindings(r diagnose.Report) (all []string) {
	for _, f := range r.Findings {
		line := fmt.Sprintf("%s %s: %s", f.Reason, f.Subject, f.Message)
		if f.CausedBy > 0 {
			line = fmt.Sprintf("from %d %s", f.CausedBy, line)
		}
		if f.Severity != upgrade.Info && f.Reason != skew.ReasonEndOfLife { // EndOfLife depends on the current date.
			all = append(all, line)
		}
	}
	return all
}

// matchFindings checks that first is a prefix of the first finding, and each of others a prefix of some finding.
// If first is empty, it checks that there are no findings.
func matchFindings(r diagnose.Report, first string, others ...string) error {
	actual := formatFindings(r)
	if (first == "") != (len(actual) == 0) || first != "" && !strings.HasPrefix(actual[0], first) {
		return fmt.Errorf("the first finding is not %q:\n%v", first, r)
	}
	for _, expected := range others {
		if !slices.ContainsFunc(actual, func(line string) bool { return strings.HasPrefix(line, expected) }) {
			return fmt.Errorf("no finding %q:\n%v", expected, r)
		}
	}
	return nil
}

// waitForReport polls until matchFindings accepts a report, and returns that report.
func waitForReport(tb testing.TB, c diagnose.Cluster, opts diagnose.Options, first string, others ...string) (r diagnose.Report) {
	tb.Helper()
	lab.WaitUntil(tb, "the diagnosis", func(ctx context.Context) error {
		observation, err := diagnose.Observe(ctx, c, opts)
		if err != nil {
			return err
		}
		r = observation.Report()
		return matchFindings(r, first, others...)
	})
	tb.Logf("\n%v", r)
	return r
}

// newDoctorRunner returns a function that runs the example on a node.
func newDoctorRunner(tb testing.TB, n *lab.Node) func(ctx context.Context, args ...string) (diagnose.Report, error) {
	program := testbin.Example(tb, "doctor")
	return func(ctx context.Context, args ...string) (r diagnose.Report, err error) {
		cmd := n.Command(ctx, program, append(args, "--json", "--kubeadm-config", lab.UpgradeConfig)...)
		out, runErr := cmd.Output()
		if err := json.Unmarshal(out, &r); err != nil {
			return r, fmt.Errorf("%w; exit: %w", err, runErr)
		}
		if expected := map[bool]int{true: 0, false: 1}[r.Plain().Healthy()]; cmd.ProcessState.ExitCode() != expected {
			tb.Errorf("exit status %d, expected %d, for\n%v", cmd.ProcessState.ExitCode(), expected, r)
		}
		return r, nil
	}
}

// editManifest replaces every from with to in the manifest of component.
func editManifest(tb testing.TB, n *lab.Node, component, from, to string) {
	tb.Helper()
	path := "/etc/kubernetes/manifests/" + component + ".yaml"
	before := n.ReadFile(tb, path)
	if !strings.Contains(before, from) {
		tb.Fatalf("%s does not contain %q", path, from)
	}
	n.WriteFile(tb, path, strings.ReplaceAll(before, from, to))
}
