// Package replace replaces one control-plane machine with another, in a cluster with stacked etcd. It is designed for
// Cluster API providers and other controllers that call Tick, and also works in a script.
//
//	steps := replace.Replacement{
//		Client: client, Etcd: etcd,
//		Old: "cp1", New: "cp2",
//		Join:   etcdutil.Newcomer{PeerURL: "https://10.0.0.12:2380", SelfJoin: true, Start: createMachine, Stop: stopJoin},
//		Delete: deleteMachine,
//		Gone:   isMachineDeleted,
//	}.Steps()
//	status := upgrade.Pipeline{Steps: steps, Journal: journal}.Tick(ctx)
//
// A healthy old machine is removed only after the new one is ready, so a cluster of one machine grows to two before it
// shrinks again. The etcd member of a dead machine is removed first, because it would count against the quorum.
//
// Where Cluster API itself creates, drains and deletes the machines, a control-plane provider needs only [ControlPlane]:
// it removes a member in a pre-terminate hook, decides whether a remediation is safe, and reports each Machine's conditions.
// See docs/providers.md.
package replace
