package datastore

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

// backupDialect is the engine-specific part of backups and restores.
type backupDialect interface {
	// buildSnapshotStatements returns the statements that begin a transaction for one long read.
	buildSnapshotStatements(ctx context.Context) []string
	// buildCreateDatabaseStatements returns the statements to execute in an [AccessCreate] session.
	buildCreateDatabaseStatements(name string) []string
	// checkPrivileges returns an error if the account or the server would not permit a restore. It modifies nothing.
	// If databaseExists is false, c is an [AccessCreate] session.
	checkPrivileges(ctx context.Context, c *session, databaseExists bool) error
	// countOtherSessions returns the number of other sessions or processes that use the database.
	countOtherSessions(ctx context.Context, c *session) (int, error)
	// restore builds the kine table and commits it atomically. It must call r.checkBeforeCommit before the commit.
	restore(ctx context.Context, r *restorer) error
}

// RestoreBackup verifies the backup at path and loads it into store, creating the database if necessary. It rejects a
// store that contains a cluster or has other connections. The restore is atomic, also if the process crashes.
//
// Each key keeps its value and its revisions. The store's revision is bumped to the Unix time in microseconds, which is
// above any revision that a client has seen, and is marked as compacted, so a client that resumes a watch must relist.
//
// First stop every kine and apiserver of the cluster, including those that use another database. The step [Restore]
// calls a hook for that.
func RestoreBackup(ctx context.Context, store *Store, path string) (BackupInfo, error) {
	if err := store.validate("store"); err != nil {
		return BackupInfo{}, err
	}
	return restoreRequest{target: store, path: path, afterVerify: store.checkRestorePrivileges}.run(ctx)
}

// CheckRestore verifies the backup at path, checks that the store's engine can hold every key, and calls [CheckTarget].
// It modifies nothing.
func CheckRestore(ctx context.Context, store *Store, path string) error {
	if err := store.validate("store"); err != nil {
		return err
	}
	if err := (restoreRequest{target: store, path: path}).checkBackup(ctx); err != nil {
		return err
	}
	return CheckTarget(ctx, store)
}

type contextFunc func(context.Context) error

// restoreRequest holds the parameters of a restore.
type restoreRequest struct {
	target *Store
	path   string
	// writeInput, if set, writes the backup, and path is not used.
	writeInput func(io.Writer) error
	// marker identifies the restore in the table. The default is the result of formatRestoreMarker.
	marker string
	// expectedLastRowSHA256, if set, must equal the file's [BackupInfo.LastRowSHA256].
	expectedLastRowSHA256         string
	minRevision                   int64
	kinePollInterval, idleTimeout time.Duration
	// afterVerify runs after the backup is verified and before the target is modified. It is optional.
	afterVerify contextFunc
	// beforeCommit runs immediately before the table becomes visible. It is optional.
	beforeCommit contextFunc
}

func (request restoreRequest) openBackup() (*backupFile, error) {
	if request.writeInput != nil {
		return spoolBackup(request.writeInput)
	}
	return openBackup(request.path)
}

// verifyBackup reads the entire backup and returns a restorer without a session. The caller must close its file.
func (request restoreRequest) verifyBackup(ctx context.Context) (*restorer, error) {
	file, err := request.openBackup()
	if err != nil {
		return nil, err
	}
	r := &restorer{request: request, file: file, liveRows: newLiveRowSet(file.info.Engine, request.target.endpoint.Engine)}
	err = runSequentially(
		func() error {
			if expected := request.expectedLastRowSHA256; expected != "" && file.info.LastRowSHA256 != expected {
				return upgrade.Errorf(upgrade.Failed, ReasonBackupExists, "this run's backup was overwritten by another backup").
					On(request.path).WithHint("use a separate path for each run")
			}
			return file.verify(ctx, r.liveRows.addRow)
		},
		func() error { return r.liveRows.checkStorable(request.target) },
		r.updateBumpedRevision,
	)
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return r, nil
}

func (request restoreRequest) checkBackup(ctx context.Context) error {
	r, err := request.verifyBackup(ctx)
	if err == nil {
		_ = r.file.Close()
	}
	return err
}

func (request restoreRequest) run(ctx context.Context) (BackupInfo, error) {
	r, err := request.verifyBackup(ctx)
	if err != nil {
		return BackupInfo{}, err
	}
	defer r.file.Close()
	if request.afterVerify != nil {
		if err := request.afterVerify(ctx); err != nil {
			return BackupInfo{}, err
		}
	}
	target := request.target
	if err := target.checkNoCluster(ctx); err != nil {
		return BackupInfo{}, err
	}
	if err := target.preserveOrphanedLogs(ctx); err != nil {
		return BackupInfo{}, err
	}
	err = target.runWithWatchdog(ctx, request.idleTimeout, target.isResponding, func(ctx context.Context) (err error) {
		if r.session, err = target.connectOrCreate(ctx); err != nil {
			return err
		}
		defer r.close()
		return r.classifyError(ctx, r.run(ctx), ReasonQueryFailed)
	})
	if err != nil {
		return BackupInfo{}, err
	}
	return r.file.info, nil
}

// connectOrCreate opens an [AccessWrite] session, and creates the database first if it does not exist.
func (s *Store) connectOrCreate(ctx context.Context) (*session, error) {
	c, err := s.connect(ctx, AccessWrite)
	if !errors.Is(err, ReasonNoDatabase) || s.callerPool != nil {
		return c, err
	}
	c, err = s.connect(ctx, AccessCreate)
	if err == nil {
		err = c.exec(ctx, s.dialect.buildCreateDatabaseStatements(s.endpoint.Database)...)
		err = s.classifyError(ctx, err, ReasonQueryFailed)
		c.close()
	}
	if err != nil {
		return nil, wrapCreateDatabaseError(err)
	}
	return s.connect(ctx, AccessWrite)
}

// restorer holds the state of a running restore. Each dialect calls its methods in the order that the engine needs.
type restorer struct {
	*session
	request  restoreRequest
	file     *backupFile
	liveRows *liveRowSet
	// bumpedRevision is the id of the restored table's last row.
	bumpedRevision int64
	startTime      time.Time
	// hasEmptyTable is true if the target has a kine table without cluster data, which the restore replaces.
	hasEmptyTable bool
}

func (r *restorer) updateBumpedRevision() (err error) {
	r.bumpedRevision, err = computeBumpedRevision(r.file.info, time.Now(), r.request.minRevision)
	return err
}

func (r *restorer) run(ctx context.Context) error {
	r.startTime = time.Now()
	if err := r.waitForExclusiveAccess(ctx); err != nil {
		return err
	}
	// Read the clock again: clients could see new revisions until the servers stopped.
	if err := r.updateBumpedRevision(); err != nil {
		return err
	}
	err := r.classifyError(ctx, r.checkTableEmpty(ctx), ReasonQueryFailed)
	if r.hasEmptyTable = err == nil; !r.hasEmptyTable && !errors.Is(err, ReasonNoTable) {
		return err
	}
	return r.dialect.restore(ctx, r)
}

// dropEmptyTable drops the existing table, if any, after executing lockStatements and checking again that it is empty.
func (r *restorer) dropEmptyTable(ctx context.Context, lockStatements ...string) error {
	if !r.hasEmptyTable {
		return nil
	}
	if err := r.exec(ctx, lockStatements...); err != nil {
		return err
	}
	if err := r.checkTableEmpty(ctx); err != nil {
		return err
	}
	return r.exec(ctx, "DROP TABLE kine")
}

// checkBeforeCommit checks again that the database has no other session.
//
// A kine whose database was dropped is still running but has no connection. It detects that on one poll and reconnects
// on the next. On PostgreSQL and MySQL this check therefore waits until 2.2 poll intervals after the first check.
func (r *restorer) checkBeforeCommit(ctx context.Context) error {
	if r.endpoint.Engine != SQLite {
		interval := max(r.request.kinePollInterval, time.Second)
		if err := syncutil.Sleep(ctx, 2*interval+interval/5-time.Since(r.startTime)); err != nil {
			return err
		}
	}
	if err := r.waitForExclusiveAccess(ctx); err != nil || r.request.beforeCommit == nil {
		return err
	}
	return r.request.beforeCommit(ctx)
}

func (r *restorer) createIndexes(ctx context.Context, indexes []index) error {
	for _, index := range indexes {
		if err := r.exec(ctx, index.buildCreateStatement()); err != nil {
			return err
		}
	}
	return nil
}

// runSequentially calls funcs in order, and stops at the first error.
func runSequentially(funcs ...func() error) error {
	for _, f := range funcs {
		if err := f(); err != nil {
			return err
		}
	}
	return nil
}
