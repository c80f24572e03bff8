package kubeadm

import (
	"context"
	"slices"

	"github.com/quorate-go/quorate/upgrade"
)

// newOrderStep returns the step that decides the upgrade order. The order is empty for a hop that the cluster has passed.
func (c Cluster) newOrderStep() orderStep {
	return orderStep{
		rolling: c.rolling(), name: addPrefix(c.hopPrefix(), orderStepName),
		isSkipped: c.isHopPassed, skipMessage: "the cluster is already newer than " + c.targetVersion(),
	}
}

// listOrderedNodes returns the control-plane nodes in upgrade order, or none for a hop that the cluster has passed.
func (c Cluster) listOrderedNodes(ctx context.Context, s upgrade.State) ([]Node, error) {
	machines, err := c.newOrderStep().listMachines(ctx, s)
	var nodes []Node
	for index, m := range machines {
		nodes = append(nodes, c.newNode(m))
		nodes[index].peerRunsApply = index > 0
	}
	return nodes, err
}

// findNode returns the node with the given name, which nodes must contain.
func findNode(nodes []Node, name string) Node {
	return nodes[slices.IndexFunc(nodes, func(n Node) bool { return n.Name == name })]
}
