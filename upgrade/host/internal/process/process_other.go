//go:build !unix

package process

import (
	"context"
	"os/exec"
)

// setNewSession does nothing on a system without process groups. Cancellation kills only the program itself.
func setNewSession(*exec.Cmd) {}

// runWatched has no watchdog on a system without process groups.
func runWatched(_ context.Context, cmd *exec.Cmd) error { return cmd.Run() }
