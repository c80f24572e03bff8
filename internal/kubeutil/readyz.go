package kubeutil

import (
	"context"
	"errors"
	"fmt"
	"regexp"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
)

// failedCheckPattern matches a line such as "[-]etcd failed: reason withheld".
var failedCheckPattern = regexp.MustCompile(`(?m)^\[-\](\S+)`)

// ReadyzError reports a /readyz response with an unsuccessful status. It wraps
// the *apierrors.StatusError, so apierrors.IsForbidden and similar predicates apply.
type ReadyzError struct {
	// FailedChecks names the readiness checks that the response lists as failed.
	FailedChecks []string
	status       *apierrors.StatusError
}

func (e *ReadyzError) Error() string {
	message := fmt.Sprintf("/readyz returned status %d", e.status.Status().Code)
	if len(e.FailedChecks) > 0 {
		message += " (failed checks: " + JoinNames(e.FailedChecks, 5) + ")"
	}
	return message
}

func (e *ReadyzError) Unwrap() error { return e.status }

// CheckReadyz sends one GET /readyz, without retries, and returns nil if the apiserver is ready.
// An unsuccessful response yields a [*ReadyzError]. The error text is stable across
// calls, so it can be used in a Wait message.
//
// The fake clientset has no REST client. CheckReadyz returns nil for it.
func CheckReadyz(ctx context.Context, client rest.Interface) error {
	if concrete, ok := client.(*rest.RESTClient); client == nil || ok && concrete == nil {
		return nil
	}
	body, err := client.Get().AbsPath("/readyz").SetHeader("Accept", "application/json, */*").MaxRetries(0).DoRaw(ctx)
	if err == nil {
		return nil
	}
	status, ok := errors.AsType[*apierrors.StatusError](err)
	if !ok {
		return fmt.Errorf("/readyz: %w", RemoveLocalPort(err))
	}
	result := &ReadyzError{status: status}
	for _, match := range failedCheckPattern.FindAllSubmatch(body, -1) {
		result.FailedChecks = append(result.FailedChecks, string(match[1]))
	}
	return result
}
