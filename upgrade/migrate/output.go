package migrate

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/upgrade"
)

// outputFile is the snapshot that ToEtcd writes.
type outputFile struct {
	path string
	// mayReplace is true if the run has attempted to write the file, and so had found the path unused.
	mayReplace bool
}

// observeOutput returns isWritten if the run has written the file, and an error if the path is otherwise in use.
func observeOutput(s upgrade.State, path string) (file outputFile, isWritten bool, err error) {
	attempt, wasAttempted := s.Attempt(convertActionID)
	file = outputFile{path, wasAttempted && attempt.Outcome != upgrade.OutcomeNotApplied}
	switch _, err := os.Lstat(path); {
	case errors.Is(err, fs.ErrNotExist):
		return file, false, nil
	case err != nil:
		return file, false, classifyFileError(path, err)
	default:
		return file, s.Returned(convertActionID), file.checkReplace()
	}
}

func (f outputFile) checkReplace() error {
	if f.mayReplace {
		return nil
	}
	return upgrade.Errorf(upgrade.Failed, datastore.ReasonBackupExists, "the path exists").On(f.path).Unapplied().
		WithHint("use another path, or remove the existing file")
}

// prepare creates the parent directory, and checks that it is writable.
func (f outputFile) prepare() error { return classifyFileError(f.path, atomicfile.Prepare(f.path)) }

// write creates the file with mode 0600. It appears only when it is complete.
func (f outputFile) write(ctx context.Context, writeContent func(io.Writer) error) error {
	return classifyFileError(f.path, atomicfile.Create(ctx, f.path, 0o600, writeContent, f.checkReplace))
}

// classifyFileError attributes an unclassified error to path or a temporary file.
func classifyFileError(path string, err error) error {
	_, isClassified := errors.AsType[*upgrade.Error](err)
	if err == nil || isClassified || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return upgrade.Errorf(upgrade.Failed, datastore.ReasonBackupFile, "%w", err).On(path).
		WithHint("check the path, its permissions, and the free space there and in $TMPDIR or /var/tmp")
}
