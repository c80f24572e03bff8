// Package rotate replaces the CAs and keys of a kubeadm cluster without an outage.
//
// A rotation has two phases, each a pipeline of its own. [Start] makes the cluster use the new credential and accept
// both. [Complete] then drops the old credential, or [Revert] drops the new one. Between the phases the operator updates
// the clients outside the cluster. The state and the keys are stored on the control-plane nodes, so any machine can run
// the next phase, and no key enters a journal. See docs/rotation.md.
package rotate
