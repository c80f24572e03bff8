package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/upgrade/backup"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

var bundlePath = pflag.String("bundle", "", "export: also write what --kubeadm has stored to this `file`, as a tar archive")

func listArchive(ctx context.Context, a archive.Archive) error {
	listing, err := a.List(ctx)
	if err != nil {
		return err
	} else if *asJSON {
		return cli.PrintJSON(listing)
	}
	fmt.Printf("source: %s; attachments: %s\n", listing.Source, cmp.Or(strings.Join(listing.Attachments, ", "), "none"))
	for _, chain := range listing.Chains {
		first := chain.Bases[0]
		if first.Break != nil {
			fmt.Println(describeBreak(*first.Break))
		}
		fmt.Printf("lineage %d: revisions %d to %d, %s to %s, %s\n", chain.Lineage, first.Revision, chain.LastRevision,
			formatTime(first.Time), formatTime(chain.LastTime), map[bool]string{true: "encrypted", false: "plaintext"}[chain.Encrypted])
		for _, base := range chain.Bases {
			fmt.Println(" ", describeBase(base))
		}
	}
	if len(listing.Chains) == 0 {
		fmt.Println("the archive has no base yet")
	}
	return nil
}

func describeBase(base archive.Base) string {
	return fmt.Sprintf("base at revision %d, %s, %d bytes", base.Revision, formatTime(base.Time), base.Size)
}

func describeBreak(b archive.Break) string {
	if b.Kind == archive.NewLineage {
		return "new lineage: " + b.Reason
	}
	return "gap: " + b.Reason
}

func verifyArchive(ctx context.Context, a archive.Archive) error {
	lastPrint := time.Now()
	a.OnProgress = func(readCount, totalCount uint64) {
		if time.Since(lastPrint) >= *statusInterval {
			lastPrint = time.Now()
			fmt.Fprintf(os.Stderr, "verified %d of %d log entries\n", readCount, totalCount)
		}
	}
	report, err := a.Verify(ctx)
	if err != nil && len(report.Defects) == 0 {
		return err
	} else if *asJSON {
		return cmp.Or(cli.PrintJSON(report), err)
	}
	for _, defect := range report.Defects {
		fmt.Println(defect.Error())
	}
	fmt.Printf("bases: %d, segments: %d, defects: %d\n", report.BaseCount, report.SegmentCount, len(report.Defects))
	if !report.Decoded {
		fmt.Println("checked digests only; pass --identity to decrypt the content too")
	}
	if good := report.LastGood; good.Revision > 0 {
		fmt.Printf("last good point: revision %d of lineage %d, %s\n", good.Revision, good.Lineage, formatTime(good.Time))
	}
	return err
}

func pruneArchive(ctx context.Context, a archive.Archive) error {
	retention, err := parseRetention(archive.Retention{MaxAge: defaultKeepAge})
	if err != nil {
		return err
	}
	prune, verb := a.Prune, "deleted"
	if *dryRun {
		prune, verb = a.PreviewPrune, "would delete"
	}
	result, err := prune(ctx, retention)
	if err != nil {
		return err
	} else if *asJSON {
		return cli.PrintJSON(result)
	}
	fmt.Printf("%s %d bases and %d log entries\n", verb, result.DeletedBases, result.DeletedEntries)
	if result.Oldest.Revision > 0 {
		fmt.Println("the oldest point is the", describeBase(result.Oldest))
	}
	return nil
}

func exportPoint(ctx context.Context, a archive.Archive, path string) error {
	target, err := archiveFlags.Target()
	if err != nil {
		return err
	} else if path == "-" && *asJSON {
		return cli.Usagef("--json needs a FILE other than -")
	}
	point, err := a.Select(ctx, target)
	if err != nil {
		return err
	}
	if *bundlePath != "" {
		if target.Time.IsZero() { // A running writer must not move the latest point away from the bundle's.
			target.Revision, target.Lineage = point.Revision, point.Lineage
		}
		if err := exportBundle(ctx, point); err != nil {
			return err
		}
	}
	verb := "would export"
	if !*dryRun {
		fmt.Fprintf(os.Stderr, "exporting from the %s\n", describeBase(point.Base))
		if verb = "exported"; path == "-" {
			point, err = backup.Export(ctx, a, target, os.Stdout)
		} else {
			point, err = backup.ExportFile(ctx, a, target, path)
		}
	}
	if err != nil {
		return err
	} else if *asJSON {
		return cli.PrintJSON(point)
	}
	summary := os.Stdout
	if path == "-" {
		summary = os.Stderr
	}
	fmt.Fprintf(summary, "%s revision %d of lineage %d, %s\n", verb, point.Revision, point.Lineage, formatTime(point.Time))
	return nil
}

// exportBundle accepts an existing file only if it has the same content, so that a failed export can be repeated.
func exportBundle(ctx context.Context, point *archive.Point) error {
	bundle, err := point.Attachment(ctx, kubeadm.BundleAttachment)
	if err != nil || *dryRun {
		return err
	}
	write := func(file io.Writer) error {
		_, err := file.Write(bundle)
		return err
	}
	return atomicfile.Create(ctx, *bundlePath, 0o600, write, func() error {
		if existing, err := os.ReadFile(*bundlePath); errors.Is(err, fs.ErrNotExist) || string(existing) == string(bundle) {
			return nil
		}
		return fmt.Errorf("--bundle %s: %w", *bundlePath, fs.ErrExist)
	})
}
