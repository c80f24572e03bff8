// Package kubeadm upgrades clusters that kubeadm created.
//
// The target release's kubeadm renders the static pod manifests and writes the final configuration, so the result is
// the same as that of "kubeadm upgrade". This package performs the steps in between: it checks the cluster, takes the
// cluster lock, saves an etcd snapshot, renews the certificates, replaces the static pods and rolls back on failure.
//
//	node := kubeadm.Node{Options: kubeadm.Options{To: to, StateDir: "/var/lib/installer"}}
//	err := upgrade.Pipeline{
//		Name:    "upgrade",
//		Steps:   node.Steps(),
//		Journal: upgrade.FileJournal("/var/lib/installer/journal.json"),
//	}.StartOrResume(ctx)
//
// [Node] upgrades the control plane of one node. Its steps are exported, so a caller can insert its own between them.
// [Cluster] runs those steps on every control-plane node from one machine, and then upgrades the kubelets.
//
// Only [Render] inspects a node. It saves its decisions in the journal, and the later steps read them from there,
// so a resume or a rollback does not need a running apiserver.
package kubeadm
