package lab

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

const allNamespaces = unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC

// enterNamespaces calls f on a thread that has joined the given kinds of the node's
// namespaces. The files, sockets and programs that f creates belong to
// the node. Goroutines that f starts run outside the namespaces.
func (n *Node) enterNamespaces(kinds int, f func() error) error {
	boot := n.boot.Load()
	if boot == nil {
		return fmt.Errorf("%s: %w", n.Name, ErrPoweredOff)
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	// The thread must return to its namespaces and stay alive: its exit would kill each child that it started with Pdeathsig.
	restore, err := saveNamespaces(kinds)
	if err != nil {
		return err
	}
	defer restore()
	if handleErr := boot.init.Process.WithHandle(func(pidfd uintptr) {
		err = unix.Setns(int(pidfd),
			kinds)
	}); handleErr != nil || errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("%s: %w", n.Name, ErrPoweredOff)
	}
	if err != nil {
		return fmt.Errorf("enter %s: %w", n.Name, err)
	}
	return f()
}

// saveNamespaces prepares this thread for setns, and returns a function that restores its current namespaces.
func saveNamespaces(kinds int) (restore func(), err error) {
	var namespaceFiles []*os.File
	var cwd *os.File
	closeFiles := func() {
		for _, f := range append(namespaceFiles, cwd) {
			_ = f.Close()
		}
	}
	for name, kind := range map[string]int{"mnt": unix.CLONE_NEWNS, "net": unix.CLONE_NEWNET, "pid": unix.CLONE_NEWPID,
		"uts": unix.CLONE_NEWUTS, "ipc": unix.CLONE_NEWIPC} {
		if kinds&kind != 0 && err == nil {
			var f *os.File
			f, err = os.Open("/proc/thread-self/ns/" + name)
			namespaceFiles = append(namespaceFiles, f)
		}
	}
	if kinds&unix.CLONE_NEWNS != 0 && err == nil {
		if cwd, err = os.Open("."); err == nil {
			err = unix.Unshare(unix.CLONE_FS)
		}
	}
	if err != nil {
		closeFiles()
		return nil, err
	}
	return func() {
		defer closeFiles()
		var err error
		for _, namespaceFile := range namespaceFiles {
			err = errors.Join(err, unix.Setns(int(namespaceFile.Fd()), 0))
		}
		if cwd != nil {
			err = errors.Join(err, cwd.Chdir())
		}
		if err != nil {
			panic("lab: cannot restore the namespaces of a thread: " + err.Error())
		}
	}, nil
}

// callInNamespaces is [Node.enterNamespaces] for a call with a result.
func callInNamespaces[T any](n *Node, kinds int, f func() (T, error)) (result T, err error) {
	err = n.enterNamespaces(kinds, func() (err error) {
		result, err = f()
		return err
	})
	return result, err
}
