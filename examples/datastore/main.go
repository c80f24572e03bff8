// Command datastore checks, backs up, restores, repairs and migrates the SQL database of a k3s, RKE2 or k0s cluster.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/sqlstore"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const usage = `datastore --endpoint DSN [flags] COMMAND

  check           report the datastore's health
  backup FILE     write a backup
  restore FILE    load a backup
  compact         do a stalled compaction
  repair          fix an old schema, a wrong collation or a missing index
  to-etcd FILE    write the data as an etcd snapshot
  from-etcd FILE  load an etcd snapshot

DSN is the value of k3s's --datastore-endpoint. The default datastore of k3s is
sqlite:///var/lib/rancher/k3s/server/db/state.db.

backup and compact are safe while the cluster runs; keep the server token with a
backup. repair blocks the cluster while it rewrites the table. Before restore,
to-etcd and from-etcd, stop every server. The target of restore and from-etcd is a
new or empty database of any engine.`

// sqlstore.Open reads the environment variables. They are not flag defaults, because -h would print the password.
var (
	endpoint    = pflag.String("endpoint", "", "the datastore's `DSN` (default $K3S_DATASTORE_ENDPOINT)")
	caFile      = pflag.String("cafile", "", "`file` of the database's CA (default $K3S_DATASTORE_CAFILE)")
	certFile    = pflag.String("certfile", "", "`file` of the client certificate (default $K3S_DATASTORE_CERTFILE)")
	keyFile     = pflag.String("keyfile", "", "`file` of the client key (default $K3S_DATASTORE_KEYFILE)")
	timeout     = pflag.Duration("timeout", 0, "overall timeout (default 10s for a check, otherwise 1h)")
	tokenFile   = pflag.String("token-file", "", "check: `file` of the k3s server token, which must decrypt the bootstrap data")
	writeProbe  = pflag.Bool("write-probe", false, "check: also commit an update that changes nothing")
	asJSON      = pflag.Bool("json", false, "check: print JSON")
	replace     = pflag.Bool("replace", false, "backup: overwrite an existing backup")
	minRevision = pflag.Int64("min-revision", 0, "restore, from-etcd: lower bound of the restored revision, in case a clock is or was wrong")
	minAge      = pflag.Duration("min-age", 0, "compact: keep revisions this recent (default: as the apiserver has requested, or else 5m)")
	minRetain   = pflag.Int64("min-retain", 0, "compact: number of recent revisions to keep (default 1000)")
	reclaim     = pflag.Bool("reclaim", false, "compact: then rebuild the table to free disk space; blocks SQLite and PostgreSQL")
	online      = pflag.Bool("online", false, "to-etcd: allow running servers, for a rehearsal; their later writes are not included")
	dryRun      = pflag.Bool("dry-run", false, "run the checks and print the plan, without changing anything")
)

// command is a subcommand. flags are those that the other commands reject.
type command struct {
	takesFile bool
	flags     []string
	run       func(ctx context.Context, store *datastore.Store, file string) error
}

var commands = map[string]command{
	"check":     {false, []string{"token-file", "write-probe", "json"}, checkHealth},
	"backup":    {true, nil, writeBackup},
	"restore":   {true, nil, restoreBackup},
	"compact":   {false, []string{"min-age", "min-retain", "reclaim"}, compactHistory},
	"repair":    {false, nil, repairSchema},
	"to-etcd":   {true, []string{"online"}, migrateToEtcd},
	"from-etcd": {true, nil, migrateFromEtcd},
}

func main() {
	cli.Main(usage, func(ctx context.Context, args []string) error {
		name, file := pflag.Arg(0), pflag.Arg(1)
		selected, exists := commands[name]
		switch {
		case !exists || len(args) > 2 || selected.takesFile != (len(args) == 2):
			return cli.Usagef("expected check, compact, repair, backup FILE, restore FILE, to-etcd FILE or from-etcd FILE")
		case *writeProbe && *dryRun:
			return cli.Usagef("--write-probe and --dry-run are mutually exclusive")
		case *timeout < 0:
			return cli.Usagef("--timeout must not be negative, got %s", *timeout)
		}
		for _, other := range commands {
			for _, flag := range other.flags {
				if pflag.Lookup(flag).Changed && !slices.Contains(selected.flags, flag) {
					return cli.Usagef("--%s is not valid with %s", flag, name)
				}
			}
		}
		store, err := openStore()
		if err != nil {
			return err
		}
		return selected.run(ctx, store, file)
	})
}

func openStore() (*datastore.Store, error) {
	store, err := sqlstore.Open(*endpoint, datastore.TLSFiles{CA: *caFile, Cert: *certFile, Key: *keyFile})
	switch {
	case errors.Is(err, upgrade.ReasonBadInput):
		return nil, cli.Usagef("%v\nhint: %s", err, upgrade.AsError(err).Hint)
	case err == nil && store == nil:
		return nil, cli.Usagef("--endpoint or K3S_DATASTORE_ENDPOINT is required")
	}
	return store, err
}

func checkHealth(ctx context.Context, store *datastore.Store, _ string) error {
	opts := datastore.HealthOptions{Timeout: *timeout, WriteProbe: *writeProbe}
	if *tokenFile != "" {
		token, err := host.ReadFile(ctx, host.Local(), *tokenFile, 16<<10)
		if err != nil {
			return err
		}
		opts.Token = string(token) + "\n" // The newline makes an empty file an invalid token instead of no token.
	}
	health, err := datastore.ObserveHealth(ctx, store, opts)
	if err != nil {
		return err
	}
	findings := health.Findings()
	if *asJSON {
		err = cli.PrintJSON(map[string]any{"healthy": findings.Healthy(), "findings": findings, "observed": health})
		return cmp.Or(err, cli.CheckHealthy(findings))
	}
	if health.Revision > 0 {
		fmt.Println(health)
	}
	fmt.Println(findings)
	return cli.CheckHealthy(findings)
}
