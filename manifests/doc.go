// Package manifests reads and replaces a kubelet's static pods.
//
// [ObserveDir] reads a manifest directory as the kubelet does, and [ObservePods]
// lists the pods in the container runtime. [Swap] is the step that replaces
// manifests, verifies that the new processes are healthy, and rolls back:
//
//	err := upgrade.Run(ctx, manifests.Swap{
//		BackupDir: "/var/lib/installer",
//		Pods: []manifests.Replacement{{
//			Name: "kube-scheduler",
//			New:  manifests.SetImage("registry.k8s.io/kube-scheduler:v1.34.3"),
//		}},
//	})
//
// [CheckStartup] runs a new manifest's binary to validate its settings before a swap.
//
// None of these needs an apiserver. For callers that have only API access,
// [MirrorHash], [WaitHashChange] and [WaitMirror] observe the mirror pod.
package manifests
