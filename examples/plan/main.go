// Command plan prints the hops from one Kubernetes version to another. It does not connect to a cluster.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/skew"
)

var (
	from    = pflag.String("from", "", "the `version` that the control plane runs, such as v1.30.3 or 1.30")
	to      = pflag.String("to", "", "the target `version`")
	kubelet = pflag.String("kubelet", "", "the `version` of the oldest kubelet (default: --from)")
	etcd    = pflag.String("etcd", "", "the `version` of the oldest etcd member, or none "+
		"(default: kubeadm's etcd, or none if --from has a vendor suffix)")
	asJSON = pflag.Bool("json", false, "print JSON")

	allowUnknownVersion = pflag.Bool("allow-unknown-version", false, "accept a target that is newer than the built-in tables")
)

func main() { cli.Main("plan --from VERSION --to VERSION", run) }

func run(_ context.Context, args []string) error {
	if len(args) > 0 || *from == "" || *to == "" {
		return cli.Usagef("plan requires --from and --to and takes no arguments, got --from=%q --to=%q %q", *from, *to, args)
	}
	current, errFrom := skew.ParseKubernetes(*from)
	target, errTo := skew.ParseKubernetes(*to)
	if err := errors.Join(errFrom, errTo); err != nil {
		return err
	}
	kubeletVersion, err := skew.ParseKubernetes(cmp.Or(*kubelet, *from))
	if err != nil {
		return err
	}
	cluster := skew.Cluster{
		{Component: skew.APIServer, Version: current},
		{Component: skew.ControllerManager, Version: current},
		{Component: skew.Scheduler, Version: current},
		{Component: skew.KubeProxy, Version: current},
		{Component: skew.Kubelet, Version: kubeletVersion},
	}

	policy := skew.Policy{AllowUnknownVersion: *allowUnknownVersion}
	var etcdVersion skew.Version
	switch {
	case *etcd == "none":
	case *etcd != "":
		if etcdVersion, err = skew.ParseEtcd(*etcd); err != nil {
			return err
		}
	case current.Suffix == "":
		etcdVersion = policy.KubeadmEtcd(current)
	}
	if !etcdVersion.IsZero() {
		cluster = append(cluster, skew.Instance{Component: skew.Etcd, Version: etcdVersion})
	}

	plan, err := policy.Plan(cluster, skew.Target{Kubernetes: target})
	if err != nil {
		return err
	}
	plan.Findings = append(plan.Findings, policy.CheckEndOfLife(target, time.Now())...)
	if *asJSON {
		return cli.PrintJSON(plan)
	}
	fmt.Println(plan)
	return nil
}
