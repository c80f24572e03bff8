package rotate

import (
	"context"
	"slices"

	"github.com/quorate-go/quorate/upgrade"
)

// procedure holds what is specific to rotating some of the credentials. Its functions receive a Rotation whose
// Credentials are those of the run that belong to the procedure, so that these can share restarts.
type procedure struct {
	credentials []Credential
	// check is the procedure's part of the preflight, in every phase. isNew means that credential has no record yet.
	check func(ctx context.Context, r Rotation, credential Credential, isNew bool) error
	// generate returns the data of a new record, such as the old and the new key. It must change nothing.
	generate func(ctx context.Context, r Rotation, credential Credential) (map[string]string, error)
	// newChecks returns the steps that run under the lock before r.Phase is recorded. They hold the proofs without
	// which Complete or Revert must not begin, and are skipped once an earlier run has recorded that phase. It may be nil.
	newChecks func(r Rotation) []upgrade.Step
	// newSteps returns the steps of r.Phase. They must converge from any state in which an earlier run has stopped.
	newSteps func(r Rotation) []upgrade.Step
}

// listProcedures returns all procedures, in the order in which they run.
func listProcedures() []procedure {
	return []procedure{newCAProcedure(), newServiceAccountProcedure(), newEncryptionProcedure()}
}

// findProcedure returns the procedure of a credential that has been validated.
func findProcedure(credential Credential) procedure {
	for _, p := range listProcedures() {
		if slices.Contains(p.credentials, credential) {
			return p
		}
	}
	return procedure{}
}

// restrictTo returns r with only the credentials of p, in p's order.
func (r Rotation) restrictTo(p procedure) Rotation {
	requested := r.Credentials
	r.Credentials = slices.DeleteFunc(slices.Clone(p.credentials), func(c Credential) bool { return !slices.Contains(requested, c) })
	return r
}
