package datastore

import (
	"context"
	"crypto/tls"
	"database/sql"
	"database/sql/driver"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

var errEmptyTable = errors.New("the kine table is empty")

// classifyError converts a driver's error to an [upgrade.Error] with a reason, class and hint. An unrecognized error
// gets defaultReason.
func (s *Store) classifyError(ctx context.Context, err error, defaultReason upgrade.Reason) error {
	if err == nil {
		return nil
	}
	if classified, ok := errors.AsType[*upgrade.Error](err); ok {
		if classified.Subject == "" {
			return classified.On(s.String())
		}
		return classified
	}
	reason := s.dialect.lookupReason(err)
	switch {
	case reason == ReasonReadOnly && s.hasRollbackJournal(ctx):
		reason = ReasonHotJournal
	case reason != "":
	case errors.Is(ctx.Err(), context.Canceled):
		reason, err = upgrade.ReasonPaused, ctx.Err()
	case checkContext(ctx) != nil:
		reason = ReasonTimeout
		if defaultReason == ReasonUnreachable {
			reason = defaultReason
		}
		err = checkContext(ctx) // The driver may report only a broken connection.
	case isTLSError(err):
		reason = ReasonTLS
	case isNetworkError(err):
		reason = ReasonUnreachable
	default:
		reason = defaultReason
	}
	return s.newError(reason, err)
}

// checkContext is like ctx.Err, but also reports a deadline that has passed before the context's timer has fired.
// A socket with the same deadline can fail in that interval.
func checkContext(ctx context.Context) error {
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return context.DeadlineExceeded
	}
	return ctx.Err()
}

func isTLSError(err error) bool {
	_, isVerificationError := errors.AsType[*tls.CertificateVerificationError](err)
	return isVerificationError || containsAny(err.Error(), "tls: ", "x509: ", "refused TLS", "TLS requested")
}

func isNetworkError(err error) bool {
	_, isOpError := errors.AsType[*net.OpError](err)
	return isOpError || errors.Is(err, driver.ErrBadConn) || errors.Is(err, sql.ErrConnDone) ||
		errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		containsAny(err.Error(), "invalid connection", "conn closed")
}

func containsAny(text string, substrings ...string) bool {
	return slices.ContainsFunc(substrings, func(substring string) bool { return strings.Contains(text, substring) })
}

// newError returns an error about the store, with the class and the hint that belong to reason.
func (s *Store) newError(reason upgrade.Reason, cause error) *upgrade.Error {
	e := &upgrade.Error{Class: upgrade.Failed, Reason: reason, Subject: s.String(), Cause: singleLineError{cause}}
	switch reason {
	case upgrade.ReasonPaused:
		e.Class, e.Hint = upgrade.Transient, "retry the call"
	case ReasonUnreachable:
		e.Class, e.Message = upgrade.Transient, "the database server is unreachable"
		e.Hint = "check that the server is running, and that its address and port are reachable from this machine"
	case ReasonTimeout:
		e.Class, e.Message = upgrade.Transient, "the query timed out"
		e.Hint = "check the server's load, disk and locks, or increase the timeout"
	case ReasonConnections:
		e.Class, e.Hint = upgrade.Transient, hintConnections
	case ReasonLocked:
		e.Class, e.Hint = upgrade.Blocked, hintLocked
	case ReasonTLS:
		e.Hint = "check the CA, certificate and key files, that the server's certificate is valid for the host name, " +
			"and that TLS is enabled on both sides"
	case ReasonCredentials:
		e.Hint = "check the user name and password, and that the account may access this database from this host"
	case ReasonNoDatabase:
		e.Hint = "check the database name or path before you start kine, which would create an empty cluster there"
	case ReasonNoTable:
		e.Hint = "check that this is the cluster's database; kine creates its table on its first start"
	case ReasonDenied:
		e.Hint = s.dialect.hints().denied
	case ReasonReadOnly:
		e.Hint = s.dialect.hints().readOnly
	case ReasonHotJournal:
		e.Message = "a killed restore or writer left a rollback journal, which a read-only connection cannot roll back"
		e.Hint = "after a killed restore, run it again; otherwise start kine, which rolls back the transaction; " +
			"never delete the -journal file"
	case ReasonCorrupt:
		e.Hint = "check the path; if it is correct, stop kine, keep the file and its -wal file, and restore a backup to a new file"
	case ReasonDiskFull:
		e.Hint = "free space on the database's disk; a restore needs space for the table, its indexes and the database's logs"
	case ReasonDoesNotFit:
		e.Hint = "delete the object from the cluster and take a new backup, or use another engine"
	default:
		e.Hint = "check the database server's log"
	}
	return e
}

// singleLineError joins the lines of a driver's error, which can have one line for each connection attempt.
type singleLineError struct{ error }

func (e singleLineError) Error() string { return strings.Join(strings.Fields(e.error.Error()), " ") }
func (e singleLineError) Unwrap() error { return e.error }
