package manifests

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// SupportsRuntimeConfig reports whether the node's runtime implements the CRI call
// RuntimeConfig, from which the kubelet gets its cgroup driver. containerd 1.x does not.
func SupportsRuntimeConfig(ctx context.Context, node Node) (bool, error) {
	return withRuntime(node, func(r runtimeClient) (bool, error) {
		ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
		defer cancel()
		switch _, err := r.service.RuntimeConfig(ctx, &cri.RuntimeConfigRequest{}); status.Code(err) {
		case codes.OK:
			return true, nil
		case codes.Unimplemented:
			return false, nil
		default:
			return false, r.newUnreachableError(err)
		}
	})
}
