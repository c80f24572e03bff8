package rotate

import (
	"cmp"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// Rotation is one phase of the rotation of one or more credentials.
type Rotation struct {
	// Rolling must list every node of the cluster. Its Client is ignored, because a rotation can invalidate its
	// credentials: each request uses the current admin.conf of a control-plane node. No node is drained.
	kubeadm.Rolling
	// Credentials are rotated together. The CAs among them share their restarts.
	Credentials []Credential
	// Phase defaults to [Start].
	Phase Phase
}

// Validate checks the fields, as [Rotation.Steps] does. It does not access any machine.
func (r Rotation) Validate() error {
	var known []Credential
	for _, p := range listProcedures() {
		known = append(known, p.credentials...)
	}
	if len(r.Credentials) == 0 {
		return upgrade.BadInput("Rotation.Credentials must not be empty; the credentials are %s", joinCredentials(known))
	}
	for i, credential := range r.Credentials {
		if !slices.Contains(known, credential) {
			return upgrade.BadInput("Rotation.Credentials must be among %s, got %q", joinCredentials(known), credential)
		}
		if slices.Contains(r.Credentials[:i], credential) {
			return upgrade.BadInput("Rotation.Credentials must be unique, got %q twice", credential)
		}
	}
	if !slices.Contains([]Phase{"", Start, Complete, Revert}, r.Phase) {
		return upgrade.BadInput("Rotation.Phase must be %s, %s or %s, got %q", Start, Complete, Revert, r.Phase)
	}
	return r.Rolling.Validate()
}

// Steps returns the steps of the phase. The list depends only on the fields, so it is the same when a run resumes.
//
// A run that fails leaves the cluster working and the rotation in progress. Run the phase again, or [Revert] a Start.
func (r Rotation) Steps() []upgrade.Step {
	if err := r.Validate(); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	r.Phase, r.Credentials = cmp.Or(r.Phase, Start), slices.Sorted(slices.Values(r.Credentials))
	r.Client = nil
	var checks, changes []upgrade.Step
	for _, p := range listProcedures() {
		part := r.restrictTo(p)
		if len(part.Credentials) == 0 {
			continue
		}
		if p.newChecks != nil {
			for _, check := range p.newChecks(part) {
				checks = append(checks, part.skipOnceBegun(check))
			}
		}
		changes = append(changes, p.newSteps(part)...)
	}
	// The rotation's own preflight follows that of Rolling, and precedes the lock.
	preflightAndLock := slices.Insert(r.Rolling.Steps(), 1, r.newPreflightStep())
	return slices.Concat(preflightAndLock, checks, []upgrade.Step{r.newBeginStep()}, changes, []upgrade.Step{r.newEndStep()})
}

func (r Rotation) listMachines() []kubeadm.Machine { return slices.Concat(r.ControlPlanes, r.Workers) }

func joinCredentials(credentials []Credential) string {
	names := make([]string, len(credentials))
	for i, credential := range credentials {
		names[i] = string(credential)
	}
	return strings.Join(names, ", ")
}
