// Command failover reschedules the pods of dead nodes until it is stopped.
// rbac.yaml lists the permissions that it needs.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/kubeconfig"
	"github.com/quorate-go/quorate/examples/internal/monitoring"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

const usage = `failover [flags]

Watches the nodes until it is stopped. The stateless pods of a node that is down
are evicted after the grace period. Other pods are deleted only when --fencers or
--is-off proves that the machine is powered off. A node that returns is unfenced.

FILE gives each node a Redfish BMC or a fence agent; see fencers.yaml. They are
tested at startup, and every hour.

PROGRAM gets a node's name as its argument, and NODE_UID and NODE_PROVIDER_ID in
its environment. It must exit with 0 only if that machine is off and will stay off.`

var (
	fencersPath    = pflag.String("fencers", "", "`FILE` with the BMC or the fence agent of each node")
	canPowerOff    = pflag.Bool("power-off", false, "power off an unreachable worker through --fencers, if its pods need that")
	program        = pflag.String("is-off", "", "`PROGRAM` that proves that a machine is powered off")
	onlySelfTest   = pflag.Bool("self-test", false, "test the fencer of each node, and exit")
	asJSON         = pflag.Bool("json", false, "print the findings of --self-test as JSON")
	ignoreSelfTest = pflag.Bool("ignore-self-test", false, "start even if the self-test fails")
	dryRun         = pflag.Bool("dry-run", false, "print the actions instead of applying them")
	metricsAddress = monitoring.AddFlag()
)

func main() {
	var policy eviction.Policy
	pflag.DurationVar(&policy.Fencing.Timeout, "is-off-timeout", 10*time.Second, "timeout of one call of a fencer or PROGRAM")
	pflag.DurationVar(&policy.Grace, "grace", time.Minute, "how long a node must be down before its stateless pods are evicted")
	pflag.IntVar(&policy.BrakePercent, "brake-percent", 50, "percentage of a cluster's or zone's nodes that counts as a mass outage")
	pflag.DurationVar(&policy.DeleteAfter, "delete-after", 0, "delete Nodes that have been unreachable for this long (default: never)")
	pflag.StringVar(&policy.Fencing.Self, "self", getOwnNodeName(), "the `node` on which this program runs, which is never fenced")
	loadConfig := kubeconfig.AddFlags()

	cli.Main(usage, func(ctx context.Context, args []string) error {
		switch {
		case len(args) > 0:
			return cli.Usagef("unexpected argument %q", args[0])
		case policy.Grace <= 0 || policy.Fencing.Timeout <= 0 || policy.BrakePercent <= 0:
			return cli.Usagef("--grace, --is-off-timeout and --brake-percent must be positive, got %v, %v and %d",
				policy.Grace, policy.Fencing.Timeout, policy.BrakePercent)
		}
		devices, err := configureFencing(ctx, &policy.Fencing)
		if err != nil {
			return err
		}
		config, err := loadConfig()
		if err != nil {
			return err
		}
		client, err := kubernetes.NewForConfig(config)
		if err != nil {
			return err
		}
		err = runFailover(ctx, policy, &healthChecker{client: client, fencing: policy.Fencing, devices: devices})
		if errors.Is(err, upgrade.ReasonBadInput) {
			return cli.Usagef("%w", err)
		}
		return err
	})
}

// configureFencing completes fencing from the flags. It returns the devices of --fencers, or nil without that flag.
func configureFencing(ctx context.Context, fencing *eviction.Fencing) (devices map[string]device, err error) {
	hasFile, hasProgram := pflag.CommandLine.Changed("fencers"), pflag.CommandLine.Changed("is-off")
	switch {
	case hasFile && hasProgram:
		return nil, cli.Usagef("pass either --fencers or --is-off")
	case *canPowerOff && !hasFile || *onlySelfTest && !hasFile && !hasProgram:
		return nil, cli.Usagef("--power-off requires --fencers, and --self-test requires --fencers or --is-off")
	case *asJSON && !*onlySelfTest:
		return nil, cli.Usagef("--json requires --self-test")
	case hasProgram:
		if fencing.IsOff, err = newProgramFencer(strings.Trim(*program, " \t\r\n\"'")); err != nil {
			return nil, cli.Usagef("--is-off: %w", err)
		}
	case hasFile:
		file, err := readFencersFile(ctx, *fencersPath)
		if err != nil {
			return nil, cli.Usagef("--fencers: %w", err)
		}
		devices = file.Nodes
		if fencing.IsOff, fencing.PowerOff = file.newFencing(); !*canPowerOff {
			fencing.PowerOff = nil
		}
	}
	if fencing.Self != "" {
		if fencing.Self, err = nodehealth.ParseName(fencing.Self); err != nil {
			return nil, cli.Usagef("--self: %w", err)
		}
	}
	return devices, nil
}

func runFailover(ctx context.Context, policy eviction.Policy, health *healthChecker) error {
	if health.devices != nil || *onlySelfTest {
		findings, err := health.runSelfTest(ctx)
		if err != nil {
			return err
		} else if *asJSON {
			return cmp.Or(cli.PrintJSON(findings), cli.CheckHealthy(findings))
		}
		fmt.Printf("self-test of the fencers:\n%s\n", findings)
		if *onlySelfTest || !findings.Healthy() && !*ignoreSelfTest {
			return cli.CheckHealthy(findings)
		}
		go health.repeatSelfTest(ctx)
	}
	recorder, err := monitoring.Serve(ctx, *metricsAddress, health.checkHealth)
	if err != nil {
		return err
	}
	printEvent := cli.NewProgressPrinter()
	failover := eviction.Failover{Client: health.client, Policy: policy, DryRun: *dryRun, OnEvent: func(e upgrade.Event) {
		recorder.RecordEvent(e)
		printEvent(e)
	}}
	return failover.Run(ctx)
}

// getOwnNodeName returns NODE_NAME, which a pod sets from spec.nodeName, or else a kubelet's default name on this host.
func getOwnNodeName() string {
	if name := os.Getenv("NODE_NAME"); name != "" {
		return name
	}
	host, _ := os.Hostname()
	name, _ := nodehealth.ParseName(host) // It is empty if the host name is not a valid node name.
	return name
}
