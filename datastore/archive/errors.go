package archive

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/quorate-go/quorate/upgrade"
)

// Reasons about archives.
const (
	// ReasonUnavailable means that a call to the archive's store failed. Check the store and the network, and retry.
	ReasonUnavailable upgrade.Reason = "ArchiveUnavailable"
	// ReasonOtherWriter means that another writer is appending to the archive, or has replaced this one. Run one writer
	// for each archive.
	ReasonOtherWriter upgrade.Reason = "ArchiveOtherWriter"
	// ReasonCorrupt means that an object of the archive is missing, truncated, altered or reordered. Verify the archive,
	// and restore the last good point that it reports.
	ReasonCorrupt upgrade.Reason = "ArchiveCorrupt"
	// ReasonNoPoint means that the archive does not contain the requested revision or time. List the archive, and choose
	// a point in one of its ranges.
	ReasonNoPoint upgrade.Reason = "ArchiveNoPoint"
	// ReasonIdentity means that no identity decrypts an object. Pass the private key of one of the writer's recipients.
	ReasonIdentity upgrade.Reason = "ArchiveIdentity"
)

// Problem is the way in which an object is corrupt.
type Problem string

// The values of [Defect.Problem].
const (
	Missing   Problem = "missing"
	Truncated Problem = "truncated"
	Altered   Problem = "altered"
	Reordered Problem = "reordered"
)

// Defect identifies a corrupt object. It is the cause of an error with [ReasonCorrupt].
type Defect struct {
	// Object is the name in the store.
	Object  string  `json:"object"`
	Problem Problem `json:"problem"`
	Detail  string  `json:"detail,omitempty"`
}

func (d *Defect) Error() string {
	if d.Detail == "" {
		return fmt.Sprintf("%s is %s", d.Object, d.Problem)
	}
	return fmt.Sprintf("%s is %s: %s", d.Object, d.Problem, d.Detail)
}

func newDefect(object string, problem Problem, format string, args ...any) *Defect {
	return &Defect{Object: object, Problem: problem, Detail: fmt.Sprintf(format, args...)}
}

func isDefect(err error) bool {
	_, ok := errors.AsType[*Defect](err)
	return ok
}

// classifyError converts a [Defect] or an error of store to an [upgrade.Error].
func classifyError(store Store, err error) error {
	if _, isClassified := errors.AsType[*upgrade.Error](err); err == nil || isClassified {
		return err
	}
	classified := &upgrade.Error{Class: upgrade.Transient, Subject: store.String(), Cause: err}
	switch {
	case isDefect(err):
		classified.Class, classified.Reason = upgrade.Failed, ReasonCorrupt
		classified.Hint = "verify the archive, and restore the last good point that it reports"
	case errors.Is(err, context.Canceled):
		classified.Reason, classified.Hint = upgrade.ReasonPaused, "retry the call"
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.ENOTDIR):
		classified.Class, classified.Reason = upgrade.Failed, ReasonUnavailable
		classified.Hint = "check that the path is a directory, and that this user may access it"
	default:
		classified.Reason, classified.Hint = ReasonUnavailable, "check that the store is reachable, writable and not full"
	}
	return classified
}
