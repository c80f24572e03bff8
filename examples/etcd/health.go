package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/upgrade"
)

func printHealth(ctx context.Context, c *etcdutil.Cluster) error {
	h, err := etcdutil.ObserveHealth(ctx, c, etcdutil.HealthOptions{CompareHashes: *compareHashes})
	findings := h.Findings()
	if err != nil {
		findings = upgrade.Findings{upgrade.FindingOf(upgrade.Critical, err)}
	}
	if *asJSON {
		return cmp.Or(cli.PrintJSON(map[string]any{"healthy": findings.Healthy(), "cluster": h, "findings": findings}),
			cli.CheckHealthy(findings))
	} else if err != nil {
		return err
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "ID\tNAME\tPEER URLS\tROLE\tSTATE\tVERSION\tDB (MiB)\tLAG")
	for _, m := range h.Members {
		role, detail := "voter", "-\t-\t-"
		if m.Learner {
			role = "learner"
		} else if m.ID == h.Leader && !h.Kine {
			role = "leader"
		}
		if m.Endpoint != "" {
			detail = fmt.Sprintf("%s\t%.1f\t%d", m.Version, float64(m.DBSize)/(1<<20), h.Lag(m))
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%s\n", m.ID, cmp.Or(m.Name, "-"), strings.Join(m.PeerURLs, ","), role,
			m.State, detail)
	}
	fmt.Fprintf(table, "\n%s\n", findings)
	return cmp.Or(table.Flush(), cli.CheckHealthy(findings))
}
