// Command doctor reports the failures in a cluster, lowest layer first, and the
// problems that would block an upgrade. It only reads.
//
// Run as root on a control-plane machine, it also checks that machine and etcd,
// which works even while the apiserver is down. On a k3s or RKE2 server it finds
// the kubeconfig, the datastore and the token in the server's configuration.
package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/kubeconfig"
	"github.com/quorate-go/quorate/examples/internal/sqlstore"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

var (
	to           = pflag.String("to", "", "also check an upgrade to this Kubernetes `version`")
	endpoint     = pflag.String("datastore-endpoint", "", "also check kine's SQL database at this `DSN` (default $K3S_DATASTORE_ENDPOINT)")
	timeout      = pflag.Duration("timeout", 10*time.Second, "timeout for the whole check")
	remote       = pflag.Bool("remote", false, "skip the checks of this machine")
	kubeadmPath  = pflag.String("kubeadm", "kubeadm", "`path` of the kubeadm that renders the manifests to compare with this machine's")
	configPath   = pflag.String("kubeadm-config", "", "kubeadm UpgradeConfiguration `file` that names the cluster's patches")
	allowUnknown = pflag.Bool("allow-unknown-version", false, "accept a --to that is newer than the built-in tables")
	asJSON       = pflag.Bool("json", false, "print JSON")
	loadConfig   = kubeconfig.AddFlags()
)

func main() { cli.Main("doctor [--to VERSION] [--datastore-endpoint DSN]", run) }

func run(ctx context.Context, args []string) (err error) {
	if len(args) > 0 {
		return cli.Usagef("doctor takes no arguments, got %q", args)
	}
	if *timeout <= 0 {
		return cli.Usagef("--timeout must be positive, got %v", *timeout)
	}
	opts := diagnose.Options{Timeout: *timeout}
	opts.Upgrade.Policy.AllowUnknownVersion = *allowUnknown
	kubeadmOptions := kubeadm.Options{Kubeadm: *kubeadmPath}
	if kubeadmOptions.Config, err = kubeadm.ReadConfig(ctx, *configPath); err != nil {
		return err
	}
	if pflag.CommandLine.Changed("to") {
		if opts.Upgrade.To, err = skew.ParseKubernetes(*to); err != nil {
			return err
		}
	}

	var cluster diagnose.Cluster
	if !*remote {
		cluster.Machines = []diagnose.Machine{{Host: host.Local()}}
	}
	if cluster.Datastore, err = sqlstore.Open(*endpoint, datastore.TLSFiles{}); err != nil {
		return err
	}
	// A missing kubeconfig may be part of the failure, so the other checks run without it.
	var configErr error
	if cluster.Config, configErr = loadConfig(); configErr != nil && *remote && cluster.Datastore == nil {
		return configErr
	}

	var (
		localFindings upgrade.Findings
		group         sync.WaitGroup
	)
	if !*remote {
		checkCtx, cancel := context.WithTimeout(ctx, *timeout)
		defer cancel()
		if checkRestart := addLocalServer(checkCtx, &cluster, &configErr); checkRestart != nil {
			group.Go(func() { localFindings = checkRestart(checkCtx) })
		} else {
			group.Go(func() { localFindings = checkEdits(ctx, kubeadmOptions, !opts.Upgrade.To.IsZero()) })
		}
	}
	observation, err := diagnose.Observe(ctx, cluster, opts)
	group.Wait()
	if err != nil {
		return err
	}
	report := observation.Report().With(localFindings)
	if configErr != nil && cluster.Datastore == nil && report.Plain().Healthy() {
		return configErr // The report would add nothing to this error.
	}
	if *asJSON {
		err = cli.PrintJSON(report)
	} else {
		fmt.Println(report)
	}
	if err := errors.Join(err, configErr); err != nil {
		return err
	}
	return cli.CheckHealthy(report.Plain())
}
