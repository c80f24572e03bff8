// Package nodepod runs a recipe on a node without SSH, in a privileged pod.
//
// The recipe runs inside the pod, with its journal on the node's disk. It therefore continues while it restarts the
// apiserver or the kubelet, which would interrupt any access to the node through the API.
//
// A controller uses the step [Run] to create the pod and to wait for its result. The pod's program calls [Serve]:
//
//	err := nodepod.Serve(ctx, func(ctx context.Context, node host.Host) error {
//		recipe := kubeadm.Node{Host: node, Options: options}
//		journal := upgrade.FileJournal(options.StateDir + "/journal.json")
//		return upgrade.Pipeline{Steps: recipe.Steps(), Journal: journal}.StartOrResume(ctx)
//	})
//
// See docs/in-place.md.
package nodepod
