package backup

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/upgrade"
)

// Export writes the state at target to output, as an ordinary etcd snapshot or datastore backup. It returns the point
// that it has exported, which also provides the attachments. The output is complete only if the error is nil.
//
// An etcd snapshot has the keys at that revision with their leases, and is compacted up to it. Building it takes about
// 200 bytes of memory for each key, and unlinked temporary files in $TMPDIR or else /var/tmp.
func Export(ctx context.Context, a archive.Archive, target archive.Target, output io.Writer) (*archive.Point, error) {
	if output == nil {
		return nil, upgrade.BadInput("Export: output must not be nil")
	}
	hasOutput := false
	var err error
	return readPoint(ctx, a, target, func(point *archive.Point) error {
		if !hasOutput { // Output cannot be taken back for an attempt with an older base.
			err = exportPoint(ctx, point, target, &observedWriter{output, func() { hasOutput = true }})
		}
		return err
	})
}

// ExportFile is [Export] to a new file with mode 0600, which appears only when it is complete. It creates missing
// parent directories. If path exists, the error matches [fs.ErrExist].
func ExportFile(ctx context.Context, a archive.Archive, target archive.Target, path string) (*archive.Point, error) {
	if path == "" {
		return nil, upgrade.BadInput("ExportFile: path is required")
	}
	rejectExisting := func() error {
		return upgrade.BadInput("%w", fs.ErrExist).On(path).WithHint("choose another path, or remove the file")
	}
	if _, err := os.Lstat(path); err == nil {
		return nil, rejectExisting()
	}
	return readPoint(ctx, a, target, func(point *archive.Point) error {
		if err := atomicfile.Prepare(path); err != nil {
			return upgrade.BadInput("ExportFile: path %q is not writable: %w", path, err)
		}
		write := func(output io.Writer) error { return exportPoint(ctx, point, target, output) }
		return atomicfile.Create(ctx, path, 0o600, write, rejectExisting)
	})
}

// readPoint is [archive.Archive.Read], and returns the point for which use has succeeded.
func readPoint(
	ctx context.Context, a archive.Archive, target archive.Target, use func(*archive.Point) error,
) (used *archive.Point, err error) {
	err = a.Read(ctx, target, func(point *archive.Point) error {
		used = point
		return use(point)
	})
	if _, isClassified := errors.AsType[*upgrade.Error](err); err != nil && !isClassified && ctx.Err() == nil {
		err = upgrade.Errorf(upgrade.Failed, ReasonExportFailed, "%w", err).
			WithHint("check the free space for the output and in $TMPDIR or /var/tmp")
	}
	if err != nil {
		return nil, err
	}
	return used, nil
}

func exportPoint(ctx context.Context, point *archive.Point, _ archive.Target, output io.Writer) error {
	switch point.Source {
	case sourceEtcd:
		return exportEtcd(ctx, point, output)
	case sourceKine:
		return exportKine(ctx, point, output)
	default:
		return upgrade.BadInput("the archive holds backups of %q, which this release cannot export", point.Source)
	}
}
