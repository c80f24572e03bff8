// Package process runs a local program so that its children neither delay its result nor outlive its cancellation.
package process

import (
	"context"
	"io"
	"os"
	"os/exec"
	"sync"
)

// Command is [exec.CommandContext] for a program in its own session, without a terminal.
// When ctx ends, the program's whole process group is killed.
func Command(ctx context.Context, path string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, path, args...)
	setNewSession(cmd)
	return cmd
}

// Run runs cmd, and returns once it has exited and all its output has been copied to stdout and stderr.
// It does not wait for a background child that inherited the pipes. [exec.Cmd.WaitDelay] would bound
// that wait too, but truncates the output on a slow machine.
func Run(cmd *exec.Cmd, stdout, stderr io.Writer) error {
	return captureOutput(cmd, stdout, stderr, cmd.Run)
}

// RunWithWatchdog is like [Run] for a cmd from [Command] with the same ctx. Until cmd exits, a separate watchdog process
// kills cmd's process group if this process dies, or if it is suspended past the deadline of ctx.
func RunWithWatchdog(ctx context.Context, cmd *exec.Cmd, stdout, stderr io.Writer) error {
	return captureOutput(cmd, stdout, stderr, func() error { return runWatched(ctx, cmd) })
}

func captureOutput(cmd *exec.Cmd, stdout, stderr io.Writer, run func() error) error {
	for _, stream := range []struct {
		field       *io.Writer
		destination io.Writer
	}{{&cmd.Stdout, stdout}, {&cmd.Stderr, stderr}} {
		pipe, flush, err := openPipe(stream.destination)
		if err != nil {
			return err
		}
		defer flush()
		*stream.field = pipe
	}
	return run()
}

// openPipe returns a pipe to destination. flush returns when all that has been written so far is copied.
func openPipe(destination io.Writer) (pipe *os.File, flush func(), err error) {
	reader, pipe, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	delimiter := NewDelimiter()
	var copying sync.WaitGroup
	copying.Go(func() {
		defer reader.Close()
		_ = CopyUntil(destination, reader, delimiter) // A pipe with an open write end has no read error.
	})
	return pipe, func() {
		_, _ = pipe.WriteString(delimiter) // If this fails, the copy ends at EOF.
		_ = pipe.Close()
		copying.Wait()
	}, nil
}
