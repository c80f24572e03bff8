package etcdutil

import (
	"context"
	"crypto/tls"
	"errors"
	"io/fs"
	"net"
	"slices"
	"syscall"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/quorate-go/quorate/upgrade"
)

func matchesAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

// isUnsupportedForLearner compares the message, because the gRPC code differs between etcd versions.
func isUnsupportedForLearner(err error) bool {
	return err != nil && rpctypes.ErrorDesc(err) == rpctypes.ErrorDesc(rpctypes.ErrGRPCNotSupportedForLearner)
}

func isTimeout(err error) bool {
	code := status.Code(err)
	return code == codes.DeadlineExceeded || code == codes.Canceled || matchesAny(err, context.DeadlineExceeded, context.Canceled)
}

// errnoWSAConnectionRefused is Windows' WSAECONNREFUSED, which package syscall does not match to ECONNREFUSED.
const errnoWSAConnectionRefused = syscall.Errno(10061)

func isConnectionRefused(err error) bool {
	return matchesAny(err, syscall.ECONNREFUSED, errnoWSAConnectionRefused)
}

func newBlockedError(reason upgrade.Reason, format string, args ...any) *upgrade.Error {
	return upgrade.Errorf(upgrade.Blocked, reason, format, args...).Unapplied()
}

// classifyCallError converts the error of an etcd request to an [upgrade.Error]. One that has a class keeps it.
func classifyCallError(err error, subject string) *upgrade.Error {
	e, isClassified := errors.AsType[*upgrade.Error](err)
	switch {
	case isClassified:
		return e
	case matchesAny(err, rpctypes.ErrAuthFailed, rpctypes.ErrPermissionDenied, rpctypes.ErrUserEmpty):
		e = newBlockedError(ReasonDenied, "%w", err).WithHint(hintRootRole)
	case errors.Is(err, rpctypes.ErrNoSpace):
		e = newBlockedError(ReasonNoSpace, "%w", err).WithHint(hintNoSpace)
	case matchesAny(err, rpctypes.ErrUnhealthy, rpctypes.ErrMemberNotEnoughStarted, rpctypes.ErrMemberLearnerNotReady,
		rpctypes.ErrTooManyLearners, rpctypes.ErrNotLeader, rpctypes.ErrBadLeaderTransferee):
		e = newBlockedError(ReasonRefused, "%w", err)
	default:
		e = upgrade.Errorf(upgrade.Transient, ReasonCallFailed, "%w", err)
	}
	return e.On(subject)
}

// classifyFileError reports a missing file or a denied permission as invalid input.
func classifyFileError(err error) error {
	if matchesAny(err, fs.ErrNotExist, fs.ErrPermission) {
		return upgrade.BadInput("%w", err)
	}
	return err
}

// classifyProbeError explains why e returned no status. The message is the same for repeated failures, so that a
// waiting step does not write the journal on each poll.
func (c *Cluster) classifyProbeError(ctx context.Context, e endpoint, err error) *upgrade.Error {
	newError := func(format string, args ...any) *upgrade.Error {
		return upgrade.Errorf(upgrade.Transient, ReasonUnreachable, format, args...).Unapplied().On(e.String())
	}
	switch _, isDialError := errors.AsType[dialError](err); {
	case isTimeout(err):
		return newError("no response within %s", c.config.Timeout)
	case errors.Is(err, errMemberRemoved), isDialError:
		return newError("%w", err)
	case errors.Is(err, rpctypes.ErrNoLeader):
		return newBlockedError(ReasonNoQuorum, "member cannot authenticate the user without a leader").On(e.String())
	case status.Code(err) != codes.Unavailable:
		return classifyCallError(err, e.String())
	case !e.usesTLS():
		return newError("server closed the connection").WithHint("if the server uses TLS, use https and set the certificates")
	}
	if err := c.probeTLSHandshake(ctx, e); err != nil {
		return newBlockedError(ReasonTLS, "%w", err).On(e.String()).
			WithHint("check the CA, the client certificate and the URL's scheme")
	}
	return newError("server closed the connection")
}

// probeTLSHandshake repeats the handshake and returns its TLS error, or nil if there is none. gRPC reduces that error
// to text, and often reports only a broken pipe when the server rejects the client certificate.
func (c *Cluster) probeTLSHandshake(ctx context.Context, e endpoint) error {
	// After a successful handshake the read lasts until this timeout, so it must not use up that of the observation.
	ctx, cancel := context.WithTimeout(ctx, max(time.Second, c.config.Timeout/2))
	defer cancel()
	raw, err := c.dialEndpoint(ctx, e)
	if err != nil {
		return nil
	}
	defer raw.Close()
	defer context.AfterFunc(ctx, func() { _ = raw.Close() })()
	_, err = tls.Client(raw, c.newTLSConfig(e)).Read(make([]byte, 1))
	_, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, isNotTLS := errors.AsType[tls.RecordHeaderError](err)
	opError, isOpError := errors.AsType[*net.OpError](err)
	if isUntrusted || isNotTLS || isOpError && opError.Op == "remote error" {
		return err
	}
	return nil
}
