package main

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"
)

const (
	// serviceDir holds a shell script for each service.
	serviceDir    = "/etc/lab/services"
	controlSocket = "/run/init.sock"
	restartDelay  = time.Second
	stopTimeout   = 10 * time.Second
)

// supervisor runs services as systemd would with Restart=always and KillMode=process.
type supervisor struct {
	mu      sync.Mutex
	enabled map[string]bool
	running map[string]process
}

type process struct {
	pid    int
	exited chan struct{}
}

func supervise() error {
	listener, err := net.Listen("unix", controlSocket)
	if err != nil {
		return err
	}
	s := &supervisor{enabled: map[string]bool{}, running: map[string]process{}}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	go func() {
		for range exits {
			s.reap()
		}
	}()
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go s.serve(conn)
		}
	}()
	fmt.Println("ready")
	waitForStdinEOF()
	return nil // The kernel now kills every other process in the namespace.
}

func (s *supervisor) serve(conn net.Conn) {
	defer conn.Close()
	var req request
	if json.NewDecoder(conn).Decode(&req) == nil {
		_ = json.NewEncoder(conn).Encode(s.handle(req))
	}
}

func (s *supervisor) handle(req request) reply {
	if _, err := os.Stat(filepath.Join(serviceDir, req.Service)); err != nil {
		return reply{4, "Unit " + req.Service + ".service could not be found."}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	p, active := s.running[req.Service]
	switch req.Verb {
	case "stop":
		s.stop(req.Service)
	case "restart":
		s.stop(req.Service)
		fallthrough
	case "start":
		s.enabled[req.Service] = true
		if err := s.start(req.Service); err != nil {
			return reply{1, err.Error()}
		}
	case "kill":
		if !active || syscall.Kill(p.pid, req.Signal) != nil {
			return reply{1, req.Service + " is not running"}
		}
	case "is-active", "status":
		if !active {
			return reply{3, "inactive"}
		}
		return reply{0, "active"}
	case "is-enabled":
		return reply{0, "enabled"}
	default:
		return reply{1, "the lab's systemctl has no " + req.Verb}
	}
	return reply{}
}

// start runs a service that is enabled and not running. The caller holds the lock.
func (s *supervisor) start(name string) error {
	if _, active := s.running[name]; active || !s.enabled[name] {
		return nil
	}
	pid, err := syscall.ForkExec("/bin/sh",
		[]string{"sh", "-c", `exec </dev/null >>"$1" 2>&1; . "$0"`, filepath.Join(serviceDir, name), "/var/log/" + name + ".log"},
		&syscall.ProcAttr{Env: os.Environ(), Sys: &syscall.SysProcAttr{Setsid: true}})
	if err == nil {
		s.running[name] = process{pid, make(chan struct{})}
	}
	return err
}

// stop ends a service. The caller holds the lock, which is released while it waits.
func (s *supervisor) stop(name string) {
	s.enabled[name] = false
	p, active := s.running[name]
	if !active {
		return
	}
	_ = syscall.Kill(p.pid, syscall.SIGTERM)
	_ = syscall.Kill(p.pid, syscall.SIGCONT)
	s.mu.Unlock()
	defer s.mu.Lock()
	defer time.AfterFunc(stopTimeout, func() { _ = syscall.Kill(p.pid, syscall.SIGKILL) }).Stop()
	<-p.exited
}

// reap waits for every child that has exited, including orphans.
func (s *supervisor) reap() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		pid, _ := syscall.Wait4(-1, nil, syscall.WNOHANG, nil)
		if pid <= 0 {
			return
		}
		for name, p := range s.running {
			if p.pid != pid {
				continue
			}
			delete(s.running, name)
			close(p.exited)
			time.AfterFunc(restartDelay, func() {
				s.mu.Lock()
				defer s.mu.Unlock()
				if err := s.start(name); err != nil {
					fmt.Fprintln(os.Stderr, "restart", name+":", err)
				}
			})
		}
	}
}
