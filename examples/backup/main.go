// Command backup continuously backs up etcd or a kine datastore, and exports any revision or time.
package main

import (
	"context"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/examples/internal/archiveflags"
	"github.com/quorate-go/quorate/examples/internal/cli"
)

const usage = `backup COMMAND --archive DIR|s3://BUCKET/PREFIX [flags]

Commands:
  run  (--endpoints URLS | --datastore-endpoint DSN) --recipient AGE_KEY
      store a base, and then every change until a signal; run it again to resume
  save (--endpoints URLS | --datastore-endpoint DSN) --recipient AGE_KEY
      store one base, and exit
  list
      print the ranges of revisions and times that can be exported
  verify [--identity FILE]
      read every object, and name the corrupt ones and the last good point
  prune [--keep-age DURATION] [--keep-bases COUNT]
      delete old points; without either flag, keep 7 days
  export --identity FILE [--revision N | --time T] FILE
      write an etcd snapshot or a datastore backup to FILE, or with - to standard output

Create the keys with age-keygen. S3 takes its credentials from $AWS_ACCESS_KEY_ID and
$AWS_SECRET_ACCESS_KEY, or from ~/.aws/credentials. See docs/backup.md.`

const defaultKeepAge = 7 * 24 * time.Hour

var (
	archiveFlags = archiveflags.Define()
	keepAge      = pflag.Duration("keep-age", 0, "run, prune: keep every point of this period")
	keepBases    = pflag.Int("keep-bases", 0, "run, prune: keep at least this many bases, and every point after them")
	dryRun       = pflag.Bool("dry-run", false, "print what the command would do, and change nothing")
	asJSON       = pflag.Bool("json", false, "print JSON; run prints one object on each line")
)

// flagCommands lists the commands of the flags that would mislead if another command ignored them.
var flagCommands = map[string][]string{
	"revision": {"export"}, "time": {"export"}, "lineage": {"export"}, "bundle": {"export"},
	"keep-age": {"run", "prune"}, "keep-bases": {"run", "prune"}, "base-interval": {"run"},
	"recipient": {"run", "save"}, "plaintext": {"run", "save"}, "kubeadm": {"run", "save"},
	"metrics-address": {"run"}, "max-lag": {"run"},
}

func main() {
	cli.Main(usage, func(ctx context.Context, args []string) error {
		commands := map[string]func(context.Context, archive.Archive) error{
			"run": runWriter, "save": saveBase, "list": listArchive, "verify": verifyArchive, "prune": pruneArchive,
			"export": func(ctx context.Context, a archive.Archive) error { return exportPoint(ctx, a, args[1]) },
		}
		if len(args) == 0 || commands[args[0]] == nil || len(args) > 2 || (len(args) == 2) != (args[0] == "export") {
			return cli.Usagef("expected run, save, list, verify, prune or export FILE")
		}
		for name, validCommands := range flagCommands {
			if pflag.CommandLine.Changed(name) && !slices.Contains(validCommands, args[0]) {
				return cli.Usagef("--%s is not valid with %s", name, args[0])
			}
		}
		a, err := archiveFlags.Open()
		if err != nil {
			return err
		}
		return commands[args[0]](ctx, a)
	})
}

// parseRetention returns defaultRetention if neither flag is given.
func parseRetention(defaultRetention archive.Retention) (archive.Retention, error) {
	retention := archive.Retention{MaxAge: *keepAge, BaseCount: *keepBases}
	if !pflag.CommandLine.Changed("keep-age") && !pflag.CommandLine.Changed("keep-bases") {
		return defaultRetention, nil
	}
	if retention.Validate() != nil {
		return retention, cli.Usagef("--keep-age or --keep-bases must be positive, and neither negative, got %s and %d",
			*keepAge, *keepBases)
	}
	return retention, nil
}

// formatTime returns the value of --time that selects the point with time t.
func formatTime(t time.Time) string { return t.UTC().Format(time.RFC3339Nano) }
