package sshhost

import "github.com/quorate-go/quorate/upgrade"

// The reasons of this package.
const (
	// ReasonSSHUnreachable means that the connection failed, or that the login was rejected, which is not retried.
	// Check the address, the user and the key.
	ReasonSSHUnreachable upgrade.Reason = "SSHUnreachable"
	// ReasonSSHHostKey means that the machine's host key is unknown, changed or revoked. Verify it, then correct
	// known_hosts.
	ReasonSSHHostKey upgrade.Reason = "SSHHostKey"
	// ReasonSSHLinkLost means that the connection was lost during a call, which may have taken effect.
	// The next call reconnects.
	ReasonSSHLinkLost upgrade.Reason = "SSHLinkLost"
	// ReasonSSHUnusable means that the login succeeded, but sudo, forwarding or a required program is unavailable.
	// Fix the cause that the error names.
	ReasonSSHUnusable upgrade.Reason = "SSHUnusable"
)
