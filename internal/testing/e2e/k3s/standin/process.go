package standin

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"
)

// process is a running component.
type process struct {
	command *exec.Cmd
	logPath string
	// exited ends when the process has exited.
	exited context.Context
}

// startProcess starts the component name with the machine's host name, unless it already runs with that command line.
func (m *Machine) startProcess(name string, commandLine ...string) (*process, error) {
	commandLine = append([]string{"sh", "-c", `hostname "$0" && exec "$@"`, m.Name}, commandLine...)
	if p := m.processes[name]; p != nil && p.exited.Err() == nil && slices.Equal(p.command.Args, commandLine) {
		return p, nil
	}
	m.killProcess(name)
	p := &process{command: exec.Command(commandLine[0], commandLine[1:]...), logPath: filepath.Join(m.StateDirectory(), name+".log")}
	log, err := os.Create(p.logPath)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p.command.Dir, p.command.Stdout, p.command.Stderr = m.ServerPath(""), log, log
	p.command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Cloneflags: syscall.CLONE_NEWUTS}
	if err := p.command.Start(); err != nil {
		return nil, err
	}
	exited, markExited := context.WithCancel(context.Background())
	go func() {
		defer markExited()
		_ = p.command.Wait()
	}()
	p.exited, m.processes[name] = exited, p
	return p, nil
}

func (m *Machine) killProcess(name string) {
	if name == "kube-apiserver" {
		m.isServing.Store(false)
	}
	if p := m.processes[name]; p != nil {
		_ = p.command.Process.Kill()
		<-p.exited.Done()
		delete(m.processes, name)
	}
}

// waitUntilReady polls check, and fails immediately if the process exits.
func (p *process) waitUntilReady(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(p.exited, cancel)()
	for {
		attemptCtx, cancelAttempt := context.WithTimeout(ctx, 5*time.Second)
		err := check(attemptCtx)
		if cancelAttempt(); err == nil {
			return nil
		}
		if ctx.Err() != nil {
			log, _ := os.ReadFile(p.logPath)
			return fmt.Errorf("%w; %s ends with:\n%s", err, p.logPath, log[max(0, len(log)-2000):])
		}
		time.Sleep(100 * time.Millisecond)
	}
}
