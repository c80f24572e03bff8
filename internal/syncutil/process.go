package syncutil

import (
	"crypto/rand"
	"errors"
	"os"
	"strings"
	"sync"
	"syscall"
)

// Process identifies an operating system process across machines and containers. The journal stores it, so the JSON
// tags must not change. No field contains a comma, a slash or an at sign.
type Process struct {
	// ID is random. It distinguishes two processes with the same PIDScope and PID, such as a restarted container.
	ID string `json:"process,omitempty"`
	// PIDScope is the kernel's boot ID and the PID namespace, within which PID is meaningful.
	// It is empty where /proc does not provide them. A host name would not do: containers and machines can share one.
	PIDScope string `json:"pidScope,omitempty"`
	PID      int    `json:"pid,omitempty"`
}

var currentProcess = sync.OnceValue(func() Process {
	process := Process{ID: rand.Text(), PID: os.Getpid()}
	bootID, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, namespaceErr := os.Readlink("/proc/self/ns/pid")
	if bootErr == nil && namespaceErr == nil {
		process.PIDScope = strings.TrimSpace(string(bootID)) + " " + namespace
	}
	return process
})

// CurrentProcess returns the identity of the calling process.
func CurrentProcess() Process { return currentProcess() }

// HasExited reports whether p has certainly exited. It returns false if the caller cannot tell,
// which is the case for a process of another boot, machine or PID namespace, and on systems other than Linux.
func (p Process) HasExited() bool {
	current := CurrentProcess()
	if p.PIDScope == "" || p.PIDScope != current.PIDScope || p.PID <= 0 {
		return false
	}
	if p.PID == current.PID {
		return p.ID != current.ID
	}
	process, err := os.FindProcess(p.PID)
	if err != nil {
		return false
	}
	defer process.Release() //nolint:errcheck // It only closes a handle.
	return errors.Is(process.Signal(syscall.Signal(0)), os.ErrProcessDone)
}
