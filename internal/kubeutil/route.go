package kubeutil

import (
	"context"
	"errors"
)

// ErrPodRoute is wrapped by the error of a request whose port-forward could not be opened.
var ErrPodRoute = errors.New("port-forward failed")

type podRouteKey struct{}

// WithPodRoute marks the requests of ctx as addressed to a pod of kube-system, so that
// a transport that cannot reach the nodes may use a port-forward. An empty pod removes the mark.
func WithPodRoute(ctx context.Context, pod string) context.Context {
	return context.WithValue(ctx, podRouteKey{}, pod)
}

// PodRoute returns the pod name set by [WithPodRoute], or "".
func PodRoute(ctx context.Context) string {
	pod, _ := ctx.Value(podRouteKey{}).(string)
	return pod
}
