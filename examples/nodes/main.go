// Command nodes prints the state of each node, and the pods that are stranded on nodes
// that are down. rbac.yaml lists the permissions that it needs.
package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/kubeconfig"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

const usage = `nodes [flags]

Prints each node's state and, for each pod on a node that is down, why
Kubernetes has not rescheduled it. Exits with 1 if a node is down.`

func main() {
	asJSON := pflag.Bool("json", false, "print JSON")
	timeout := pflag.Duration("timeout", time.Minute, "timeout for reading the cluster")
	loadConfig := kubeconfig.AddFlags()

	cli.Main(usage, func(ctx context.Context, args []string) error {
		switch {
		case len(args) > 0:
			return cli.Usagef("unexpected argument %q", args[0])
		case *timeout <= 0:
			return cli.Usagef("--timeout must be positive, got %v", *timeout)
		}
		config, err := loadConfig()
		if err != nil {
			return err
		}
		client, err := kubernetes.NewForConfig(config)
		if err != nil {
			return err
		}
		observation, err := nodehealth.Observe(ctx, client, nodehealth.Options{Timeout: *timeout})
		if err != nil {
			return err
		}
		report := nodehealth.Judge(observation)
		findings := report.Findings()
		if *asJSON {
			err = cli.PrintJSON(struct {
				nodehealth.Report
				Findings upgrade.Findings `json:"findings"`
			}{report, findings})
		} else {
			err = printTables(report)
		}
		if err != nil {
			return err
		}
		return cli.CheckHealthy(findings)
	})
}

func printTables(report nodehealth.Report) error {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NODE\tSTATUS\tFOR\tVERSION\tEVIDENCE")
	for _, n := range report.Nodes {
		age := "-"
		if !n.Since.IsZero() {
			age = duration.HumanDuration(max(report.Time.Sub(n.Since), 0))
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", n.Name, n.Status(), age, n.Version, strings.Join(strings.Fields(n.Evidence), " "))
	}
	for _, message := range report.Paused {
		fmt.Fprintf(table, "\n%s\n", message)
	}
	if len(report.Stranded) > 0 {
		fmt.Fprintln(table, "\nSTRANDED POD\tNODE\tCAUSES")
	}
	for _, pod := range report.Stranded {
		causes := make([]string, len(pod.Causes))
		for i, cause := range pod.Causes {
			causes[i] = cause.Message
		}
		fmt.Fprintf(table, "%s/%s\t%s\t%s\n", pod.Namespace, pod.Name, pod.Node, strings.Join(causes, "; "))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	_, err := os.Stdout.WriteString(text.String())
	return err
}
