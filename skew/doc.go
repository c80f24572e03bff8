// Package skew checks which versions of Kubernetes and etcd may run together,
// and plans the order in which to upgrade them. It does no I/O.
//
// Parse versions with [ParseKubernetes] and [ParseEtcd], list the running instances
// in a [Cluster], and pass that to a [Policy], whose zero value is the upstream policy:
//
//   - [Policy.Check] checks the current state.
//   - [Policy.CheckUpgrade] and [Policy.CheckEtcdUpgrade] check one hop.
//   - [Policy.CheckFlags] checks that the target starts with a command line.
//   - [Policy.CheckEndOfLife] checks that upstream still patches a minor.
//   - [Policy.Plan] returns the hops to a target that is several minors away.
//
// Package upgrade/diagnose builds a Cluster from a live cluster.
package skew
