package kubeadm

import (
	"cmp"
	"context"

	"github.com/quorate-go/quorate/internal/rotationstate"
)

// checkNoRotation rejects an operation while one of the control-plane machines has a rotation record. kubeadm would
// replace the CA bundles in the kubeconfigs, and the flags of the controller-manager's signer. It needs no apiserver.
// Call it under the cluster lock, because a rotation may start while the run waits for that.
func checkNoRotation(ctx context.Context, machines ...Machine) error {
	return forEachMachine(machines, func(m Machine) error {
		credentials, err := rotationstate.ListOnHost(ctx, m.Host)
		return cmp.Or(err, rotationstate.NewError(credentials))
	})
}
