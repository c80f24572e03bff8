package nodepod

import (
	"cmp"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"github.com/quorate-go/quorate/upgrade"
)

// checkNamespaces rejects a process whose PID 1 is not the init process of its node.
func checkNamespaces() error {
	const hint = "run in a privileged pod with hostPID and hostNetwork; on the node itself, use host.Local"
	for _, kind := range []string{"mnt", "net"} {
		ownNamespace, ownErr := os.Readlink("/proc/self/ns/" + kind)
		initNamespace, initErr := os.Readlink("/proc/1/ns/" + kind)
		switch err := cmp.Or(ownErr, initErr); {
		case err != nil:
			return upgrade.BadInput("NewHost: %w", err).WithHint(hint)
		case kind == "mnt" && ownNamespace == initNamespace:
			return upgrade.BadInput("NewHost: PID 1 has this process's mount namespace, %s", ownNamespace).WithHint(hint)
		case kind == "net" && ownNamespace != initNamespace:
			return upgrade.BadInput("NewHost: this process has %s, but PID 1 has %s", ownNamespace, initNamespace).WithHint(hint)
		}
	}
	if err := enterNode(func() error { return nil }); err != nil {
		return upgrade.BadInput("NewHost: %w", err).WithHint(hint)
	}
	return nil
}

// enterNode runs call on a thread in the mount namespace of PID 1. The files that call opens and the programs that it
// starts are the node's. The thread stays locked, so the runtime terminates it afterwards instead of reusing it.
func enterNode(call func() error) error {
	returned := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() { // The main thread cannot terminate, and /proc/self describes it.
			defer runtime.UnlockOSThread()
			returned <- enterNode(call)
			return
		}
		if err := joinMountNamespace(); err != nil {
			// %w would make the error look like a result about the caller's file.
			returned <- fmt.Errorf("enter the mount namespace of PID 1: %s", err.Error())
			return
		}
		returned <- call()
	}()
	return <-returned
}

func joinMountNamespace() error {
	namespace, err := os.Open("/proc/1/ns/mnt")
	if err != nil {
		return err
	}
	defer namespace.Close()
	// setns rejects a thread that shares its root and working directory with others.
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return err
	}
	return unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS)
}
