package kubeutil

import (
	"context"
	"errors"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	// reasonAccessDenied is nodehealth.ReasonAccessDenied. It is read back from the journal.
	reasonAccessDenied upgrade.Reason = "AccessDenied"
	// rbacPropagationDelay is how long a role binding created just before a step may take to become effective.
	rbacPropagationDelay = 3 * time.Second
)

// FailOnPermissionDenied calls next, the body of a step's Next. It fails the step, instead of
// retrying until the timeout, if the client lacks a permission for the observation or the action.
//
// A starting apiserver denies every request until its authorizer has synced.
// A denial is therefore final only if it recurs after /readyz has succeeded.
func FailOnPermissionDenied(
	ctx context.Context, client kubernetes.Interface, s upgrade.State, next func() (upgrade.Decision, error),
) (upgrade.Decision, error) {
	isPropagated, hasAttempts := s.Now.Sub(s.Started) > rbacPropagationDelay, len(s.Attempts) > 0
	// After the first action, 401 is retried: an expired credential may still be renewed.
	isUnauthenticated := func(err error) bool { return !hasAttempts && apierrors.IsUnauthorized(err) }

	decision, err := next()
	if isPropagated && (isUnauthenticated(err) || isDeniedByReadyServer(ctx, client, err)) {
		switch decision, err = next(); {
		case !isUnauthenticated(err) && !IsPermissionDenied(err):
		case hasAttempts:
			return upgrade.Decision{}, newAccessDeniedError(upgrade.Failed, err)
		default:
			return upgrade.Decision{}, newAccessDeniedError(upgrade.Invalid, err).Unapplied()
		}
	}
	if IsPermissionDenied(err) {
		return upgrade.Decision{}, newAccessDeniedError(upgrade.Transient, err)
	}
	if run := decision.Action.Run; run != nil {
		previous, _ := s.Attempt(decision.Action.ID)
		decision.Action.Run = func(ctx context.Context) error {
			switch err := run(ctx); {
			case !isDeniedByReadyServer(ctx, client, err):
				return err
			case isPropagated && previous.Err != nil && previous.Err.Reason == reasonAccessDenied:
				return newAccessDeniedError(upgrade.Failed, err)
			default:
				return newAccessDeniedError(upgrade.Transient, err)
			}
		}
	}
	return decision, err
}

func newAccessDeniedError(class upgrade.Class, err error) *upgrade.Error {
	// One status names the user, the verb and the resource. Further joined errors would only repeat them.
	if status, ok := errors.AsType[*apierrors.StatusError](err); ok {
		err = status
	}
	return &upgrade.Error{
		Class: class, Reason: reasonAccessDenied, Cause: err, Hint: "grant the user this verb on this resource",
	}
}

// IsPermissionDenied reports whether the apiserver's authorizer rejected the request. It is false for
// a 403 from an admission webhook or a terminating namespace, which may succeed on a retry.
func IsPermissionDenied(err error) bool {
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), `forbidden: User "`)
}

func isDeniedByReadyServer(ctx context.Context, client kubernetes.Interface, err error) bool {
	return IsPermissionDenied(err) && CheckReadyz(ctx, client.CoreV1().RESTClient()) == nil
}
