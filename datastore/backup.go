package datastore

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/upgrade"
)

// BackupOptions configures [WriteBackup].
type BackupOptions struct {
	// Replace allows overwriting an existing backup. A file that is not a backup is never overwritten.
	Replace bool
	// IdleTimeout is how long the server may send no row before the backup fails. The default is 1 minute.
	IdleTimeout time.Duration
}

// WriteBackup streams one consistent snapshot of a running store to path, with mode 0600, and creates the parent
// directory. The file appears only when it is complete and synced.
//
// The backup contains the cluster's Secrets. For k3s, keep the server token with it.
func WriteBackup(ctx context.Context, store *Store, path string, opts BackupOptions) (BackupInfo, error) {
	err := errors.Join(store.validate("store"), validatePath("path", path),
		validateNonNegative("BackupOptions.IdleTimeout", opts.IdleTimeout))
	if err != nil {
		return BackupInfo{}, err
	}
	return writeBackup(ctx, store, path, opts, "")
}

// VerifyBackup reads the entire backup at path, and verifies its checksum and the encoding of every row.
func VerifyBackup(ctx context.Context, path string) (BackupInfo, error) {
	file, err := openBackup(path)
	if err != nil {
		return BackupInfo{}, err
	}
	defer file.Close()
	if err := file.verify(ctx, func(*row) error { return nil }); err != nil {
		return BackupInfo{}, err
	}
	return file.info, nil
}

// writeBackup records runID, which is empty outside a pipeline, in the backup's summary.
func writeBackup(ctx context.Context, store *Store, path string, opts BackupOptions, runID string) (BackupInfo, error) {
	checkReplace := func() error { return checkDestination(path, opts, runID) }
	if err := checkReplace(); err != nil {
		return BackupInfo{}, err
	}
	if err := atomicfile.Prepare(path); err != nil {
		return BackupInfo{}, newFileError(path, err)
	}
	var info BackupInfo
	err := atomicfile.Create(ctx, path, 0o600, func(file io.Writer) (err error) {
		info, err = store.encodeBackup(ctx, namedWriter{path, file}, opts.IdleTimeout, runID, nil)
		return err
	}, checkReplace)
	if err != nil {
		return BackupInfo{}, store.classifyError(ctx, classifyWriteError(path, err), ReasonQueryFailed)
	}
	return info, nil
}

// encodeBackup writes one snapshot to output. If prepareRow is not nil, it receives each row first, and may modify it.
func (s *Store) encodeBackup(
	ctx context.Context, output namedWriter, idleTimeout time.Duration, runID string, prepareRow func(*row),
) (BackupInfo, error) {
	writer, err := newBackupWriter(output, BackupInfo{Engine: s.endpoint.Engine, Time: time.Now().UTC(), Run: runID})
	if err != nil {
		return BackupInfo{}, err
	}
	defer writer.stopCompressor()
	err = s.scanRows(ctx, "backed up", idleTimeout, func(r *row) error {
		if prepareRow != nil {
			prepareRow(r)
		}
		return writer.writeRow(r)
	})
	if err != nil {
		return BackupInfo{}, err
	}
	return writer.writeTrailer()
}

// classifyWriteError attributes an unclassified file system error to the backup's path instead of the database.
func classifyWriteError(path string, err error) error {
	_, isClassified := errors.AsType[*upgrade.Error](err)
	_, isPathError := errors.AsType[*fs.PathError](err)
	_, isLinkError := errors.AsType[*os.LinkError](err)
	if !isClassified && (isPathError || isLinkError) {
		return newFileError(path, err)
	}
	return err
}

// scanRows calls visit for each row of one snapshot, in ascending id order. The row is valid only during the call.
func (s *Store) scanRows(ctx context.Context, progressVerb string, idleTimeout time.Duration, visit func(*row) error) error {
	selectAll := func(_ context.Context, _ *session, scan func(string) error) error {
		return scan("SELECT " + kineColumns + " FROM kine ORDER BY id")
	}
	_, err := s.scanSelectedRows(ctx, selectAll, progressVerb, idleTimeout, visit)
	return err
}

// rowSelector calls scan with one or more queries, which together return rows in ascending id order.
type rowSelector func(ctx context.Context, c *session, scan func(query string) error) error

// scanSelectedRows is scanRows for the rows of selectRows. It returns the snapshot's revision.
func (s *Store) scanSelectedRows(
	ctx context.Context, selectRows rowSelector, progressVerb string, idleTimeout time.Duration, visit func(*row) error,
) (revision int64, err error) {
	var isVisiting, hasVisited atomic.Bool
	// Time spent in visit, for example on a slow disk, does not count as server idle time.
	isActive := func(context.Context) bool { return isVisiting.Load() || hasVisited.Swap(false) }
	err = s.runWithWatchdog(ctx, idleTimeout, isActive, func(ctx context.Context) error {
		c, err := s.connect(ctx, AccessRead)
		if err != nil {
			return err
		}
		defer c.close()
		revision, err = c.scanTable(ctx, selectRows, progressVerb, func(r *row) error {
			isVisiting.Store(true)
			defer isVisiting.Store(false)
			defer hasVisited.Store(true)
			return visit(r)
		})
		return s.classifyError(ctx, err, ReasonQueryFailed)
	})
	return revision, err
}

// scanTable reads the revision and the selected rows from one snapshot.
func (c *session) scanTable(ctx context.Context, selectRows rowSelector, progressVerb string, visit func(*row) error) (int64, error) {
	if err := c.exec(ctx, c.dialect.buildSnapshotStatements(ctx)...); err != nil {
		return 0, err
	}
	revision, err := c.queryRevision(ctx)
	if err != nil {
		return 0, err
	}
	progress := newProgressReporter(progressVerb, revision)
	var r row
	var previousID int64
	visitRow := func() error {
		if r.id <= previousID {
			return fmt.Errorf("kine.id must be positive and unique, got %d after %d", r.id, previousID)
		}
		previousID = r.id
		if err := visit(&r); err != nil {
			return err
		}
		return progress.report(ctx, r.id)
	}
	err = selectRows(ctx, c, func(query string) error { return c.forEachRow(ctx, query, visitRow, r.scanTargets()...) })
	if err != nil {
		return 0, err
	}
	if revision = max(revision, previousID); revision == 0 {
		return 0, c.newError(ReasonNoTable, errEmptyTable)
	}
	return revision, c.exec(ctx, "ROLLBACK")
}

// readBackupInfo returns the summary of the backup at path, without verifying the checksum.
func readBackupInfo(path string) (BackupInfo, error) {
	file, err := openBackup(path)
	if err != nil {
		return BackupInfo{}, err
	}
	defer file.Close()
	return file.info, nil
}

// checkDestination returns an error if writing path would overwrite a file. A run may overwrite its own backup.
func checkDestination(path string, opts BackupOptions, runID string) error {
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return newFileError(path, err)
	}
	message := "a backup already exists at this path"
	if info, err := readBackupInfo(path); err != nil {
		message = "the path exists and is not a readable backup"
	} else if opts.Replace || (runID != "" && info.Run == runID) {
		return nil
	}
	return upgrade.Errorf(upgrade.Failed, ReasonBackupExists, "%s", message).On(path).Unapplied().
		WithHint("use another path, or remove the existing file")
}
