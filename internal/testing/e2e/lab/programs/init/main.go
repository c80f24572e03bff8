// Command init is the first process of a lab machine, the systemctl that
// controls it, and the process that removes a lab.
//
//	init boot NAME DISK CGROUP...   set up new namespaces, then supervise
//	init supervise                  run services until standard input ends
//	init clean DIR                  remove DIR once standard input ends
//	systemctl VERB SERVICE...
package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab/internal/scratch"
)

func main() {
	if filepath.Base(os.Args[0]) == "systemctl" {
		os.Exit(systemctl(os.Args[1:]))
	}
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case len(args) > 3 && args[0] == "boot" && os.Getpid() == 1:
		return boot(args[1], args[2], args[3:])
	case len(args) == 1 && args[0] == "supervise" && os.Getpid() == 1:
		return supervise()
	case len(args) == 2 && args[0] == "clean":
		waitForStdinEOF()
		return scratch.Remove(args[1])
	default:
		return errors.New("only the lab runs this program")
	}
}

// waitForStdinEOF returns when the lab's process closes the pipe, or exits.
func waitForStdinEOF() { _, _ = io.Copy(io.Discard, os.Stdin) }
