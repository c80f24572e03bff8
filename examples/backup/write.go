package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/etcdflags"
	"github.com/quorate-go/quorate/examples/internal/monitoring"
	"github.com/quorate-go/quorate/examples/internal/sqlstore"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/backup"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/telemetry"
)

var (
	dsn            = pflag.String("datastore-endpoint", "", "the kine datastore's `DSN` (or $K3S_DATASTORE_ENDPOINT)")
	caFile         = pflag.String("datastore-cafile", "", "`file` of the database's CA (or $K3S_DATASTORE_CAFILE)")
	certFile       = pflag.String("datastore-certfile", "", "`file` of the client certificate (or $K3S_DATASTORE_CERTFILE)")
	keyFile        = pflag.String("datastore-keyfile", "", "`file` of the client key (or $K3S_DATASTORE_KEYFILE)")
	recipients     = pflag.StringArray("recipient", nil, "run, save: an age public `key` to encrypt to; may be repeated")
	plaintext      = pflag.Bool("plaintext", false, "run, save: do not encrypt, although the archive holds every Secret")
	withKubeadm    = pflag.Bool("kubeadm", false, "run, save: also store this control-plane node's PKI and configuration")
	baseInterval   = pflag.Duration("base-interval", time.Hour, "run: the time between bases, if the source has changed")
	statusInterval = pflag.Duration("status-interval", 10*time.Second, "run, verify: the time between status lines")
)

func runWriter(ctx context.Context, a archive.Archive) error {
	if *maxLag <= 0 {
		return cli.Usagef("--max-lag must be positive, got %v", *maxLag)
	}
	return withWriter(ctx, a, func(writer backup.Writer) error {
		var health healthChecker
		recorder, err := monitoring.Serve(ctx, *metricsAddress, health.checkHealth)
		if err != nil {
			return err
		}
		printStatus := newStatusPrinter()
		writer.OnStatus = func(s backup.Status) {
			recorder.RecordBackup(telemetry.Backup{Age: s.Age, Lag: s.Lag, BaseTime: s.BaseTime, Err: s.Err})
			health.recordStatus(s)
			printStatus(s)
		}
		return writer.Run(ctx)
	})
}

func saveBase(ctx context.Context, a archive.Archive) error {
	return withWriter(ctx, a, func(writer backup.Writer) error {
		_, err := writer.Save(ctx)
		return err
	})
}

// withWriter calls write with the writer that the flags describe, unless this is a dry run.
func withWriter(ctx context.Context, a archive.Archive, write func(backup.Writer) error) (err error) {
	writer := backup.Writer{Store: a.Store, Plaintext: *plaintext, BaseInterval: *baseInterval, OnBase: printBase}
	if writer.Retention, err = parseRetention(archive.Retention{}); err != nil {
		return err
	}
	if *plaintext == (len(*recipients) > 0) {
		return cli.Usagef("pass either --recipient with an age public key, or --plaintext")
	} else if !*plaintext {
		if writer.Recipients, err = archive.ParseRecipients([]byte(strings.Join(*recipients, "\n"))); err != nil {
			return cli.Usagef("--recipient: %w", err)
		}
	}
	if writer.Source, err = openSource(ctx); err != nil {
		return err
	}
	if *withKubeadm {
		collect := func(ctx context.Context) ([]byte, error) { return kubeadm.CollectBundle(ctx, nil) }
		writer.Attachments = map[string]func(context.Context) ([]byte, error){kubeadm.BundleAttachment: collect}
	}
	if err := writer.Validate(); err != nil {
		return cli.Usagef("%w", err)
	} else if !*dryRun {
		return write(writer)
	}
	if err = listArchive(ctx, a); errors.Is(err, archive.ReasonNoPoint) {
		printEvent(map[string]any{"chains": []any{}}, "would create an archive in %s", a.Store)
		return nil
	}
	return err
}

// openSource prefers a flag to the other source's environment variable.
func openSource(ctx context.Context) (backup.Source, error) {
	hasEtcdFlag := pflag.CommandLine.Changed("endpoints")
	isEtcd := hasEtcdFlag || *dsn == "" && etcdflags.Endpoints() != ""
	isKine := *dsn != "" || !hasEtcdFlag && os.Getenv("K3S_DATASTORE_ENDPOINT") != ""
	if isEtcd == isKine {
		return nil, cli.Usagef("pass either --endpoints or --datastore-endpoint")
	} else if isEtcd {
		cluster, err := etcdflags.NewCluster(ctx)
		return backup.Etcd(cluster), err
	}
	store, err := sqlstore.Open(*dsn, datastore.TLSFiles{CA: *caFile, Cert: *certFile, Key: *keyFile})
	if errors.Is(err, upgrade.ReasonBadInput) {
		err = cli.Usagef("--datastore-endpoint: %w", err)
	} else if err == nil && store == nil {
		err = cli.Usagef("--datastore-endpoint is empty")
	}
	return backup.Kine(store), err
}

// printEvent prints one line: value with --json, and otherwise the formatted text.
func printEvent(value map[string]any, format string, args ...any) {
	if *asJSON {
		_ = json.NewEncoder(os.Stdout).Encode(value)
	} else {
		fmt.Printf("%s %s\n", time.Now().UTC().Format(time.RFC3339), fmt.Sprintf(format, args...))
	}
}

func printBase(base archive.Base) {
	text := "stored a " + describeBase(base)
	if base.Break != nil {
		text += "; " + describeBreak(*base.Break)
	}
	printEvent(map[string]any{"base": base}, "%s", text)
}

// newStatusPrinter prints the status in every --status-interval, and when the writer starts or stops failing.
func newStatusPrinter() func(backup.Status) {
	var lastPrint time.Time
	var wasFailing bool
	return func(status backup.Status) {
		isFailing := status.Err != nil
		if isFailing == wasFailing && time.Since(lastPrint) < *statusInterval || !isFailing && status.Revision == 0 {
			return
		}
		lastPrint, wasFailing = time.Now(), isFailing
		value := map[string]any{"status": status}
		text := fmt.Sprintf("revision %d is durable; age %.1fs, lag %.1fs", status.Revision, status.Age.Seconds(), status.Lag.Seconds())
		if status.Revision == 0 {
			text = "no revision is durable yet"
		}
		if isFailing {
			value["error"] = (&upgrade.Error{Cause: status.Err}).Error() // upgrade.Error redacts credentials.
			text += fmt.Sprint("; retrying after: ", value["error"])
		}
		printEvent(value, "%s", text)
	}
}
