package rotate

import "github.com/quorate-go/quorate/upgrade"

const (
	// ReasonCredentialInUse means that a file or object still depends on the credential that the phase would drop.
	// Update or delete what the message names, then run the phase again.
	ReasonCredentialInUse upgrade.Reason = "CredentialInUse"
	// ReasonNotRotatable means that a credential is managed outside the cluster, as a CA without its key is.
	// Rotate it with the tool that manages it.
	ReasonNotRotatable upgrade.Reason = "NotRotatable"
)
