// Command drain cordons a node and evicts its pods. rbac.yaml lists the permissions that it needs.
package main

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/kubeconfig"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

const usage = `drain [flags] NODE

Cordons NODE and evicts its pods within their disruption budgets. DaemonSet and
mirror pods stay. It reports any blocker before it cordons, and removes its own
cordon if it fails. If it is interrupted, run it again.`

func main() {
	var opts eviction.DrainOptions
	timeout := pflag.Duration("timeout", 10*time.Minute, "fail and remove the cordon after this duration")
	dryRun := pflag.Bool("dry-run", false, "print the pods that would be evicted, or what blocks the drain")
	uncordon := pflag.Bool("uncordon", false, "do not drain; remove the cordon of an earlier drain")
	owner := pflag.String("owner", "drain", "`name` of the cordon's owner; a node stays cordoned until every owner has uncordoned it")
	pflag.StringVar(&opts.PodSelector, "pod-selector", "", "evict only the pods that this label `selector` matches")
	pflag.DurationVar(&opts.GracePeriod, "grace-period", 0, "termination grace period (default: each pod's own)")
	pflag.BoolVar(&opts.Surge, "surge", false, "evict a Deployment's pod only after its replacement is Ready")
	pflag.BoolVar(&opts.WaitForBudgets, "wait-for-budgets", false, "cordon and wait even if a budget is unmet or never allows an eviction")
	pflag.BoolVar(&opts.DeleteBarePods, "delete-bare-pods", false, "evict pods that no controller will recreate")
	pflag.BoolVar(&opts.DeleteEmptyDirData, "delete-emptydir-data", false, "evict pods whose emptyDir data is then lost")
	pflag.BoolVar(&opts.IgnoreEvictionResponders, "ignore-eviction-responders", false,
		"evict pods that have evictionResponders, without notifying the responders")
	loadConfig := kubeconfig.AddFlags()

	cli.Main(usage, func(ctx context.Context, args []string) error {
		switch {
		case len(args) != 1:
			return cli.Usagef("expected the name of one node, got %d arguments", len(args))
		case *timeout <= 0:
			return cli.Usagef("--timeout must be positive, got %v", *timeout)
		}
		node, err := nodehealth.ParseName(args[0])
		if err != nil {
			return cli.Usagef("%w", err)
		}
		config, err := loadConfig()
		if err != nil {
			return err
		}
		client, err := kubernetes.NewForConfig(config)
		if err != nil {
			return err
		}
		var step upgrade.Step = eviction.Drain{Client: client, Node: node, Owner: strings.TrimSpace(*owner), Options: opts}
		if *uncordon {
			// Uncordon succeeds for a Node that does not exist, but on a command line that is probably a typo.
			observeCtx, cancel := context.WithTimeout(ctx, *timeout)
			defer cancel()
			if _, err := eviction.ObserveDrain(observeCtx, client, node, opts); errors.Is(err, nodehealth.ReasonNoSuchNode) {
				return err
			}
			step = eviction.Uncordon{Client: client, Node: node, Owner: strings.TrimSpace(*owner)}
		}
		err = cli.Execute(ctx, upgrade.Pipeline{Name: "drain", Steps: []upgrade.Step{step}, StepTimeout: *timeout}, *dryRun)
		return translateError(err)
	})
}

// translateError maps the library's errors to this program's exit codes and flags.
func translateError(err error) error {
	switch {
	case errors.Is(err, upgrade.ReasonBadInput):
		return cli.Usagef("%w", err)
	case errors.Is(err, upgrade.ReasonPaused):
		return upgrade.AsError(err).WithHint("the node may still be cordoned: run again to resume, or run with --uncordon")
	case errors.Is(err, eviction.ReasonBarePod), errors.Is(err, eviction.ReasonEmptyDirData):
		return upgrade.AsError(err).
			WithHint("move those pods yourself, or accept the loss with --delete-bare-pods or --delete-emptydir-data")
	case errors.Is(err, eviction.ReasonBudgetNeverAllows):
		return upgrade.AsError(err).
			WithHint("change the budget, add a replica or use --surge; if an operator moves the pod during a drain, use --wait-for-budgets")
	}
	return err
}
