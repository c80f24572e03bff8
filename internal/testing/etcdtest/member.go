package etcdtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// Member is one etcd process. Its fields may be changed while it is stopped.
type Member struct {
	Name, ClientURL, PeerURL, DataDir string
	// PeerAddress is where the process listens for its peers, behind any proxy.
	PeerAddress string
	// Version is the etcd version that Start runs.
	Version string
	// Flags come last on the command line, and so override the others.
	Flags []string
	// Client returns a client with only this member's endpoint.
	Client func() *clientv3.Client

	cluster  *Cluster
	logPath  string
	paused   atomic.Bool
	isolated atomic.Bool

	mu      sync.Mutex
	process *os.Process
	exited  chan struct{}
}

// NewMember returns a member with its own addresses. It is neither started nor added to the cluster.
func (c *Cluster) NewMember() *Member {
	c.tb.Helper()
	dir, scheme := c.tb.TempDir(), "http://"
	if c.PKI != nil {
		scheme = "https://"
	}
	m := &Member{
		ClientURL: scheme + testutil.ReserveAddress(c.tb), PeerAddress: testutil.ReserveAddress(c.tb), Version: c.opts.Version,
		DataDir: filepath.Join(dir, "data"), logPath: filepath.Join(dir, "log"), cluster: c,
	}
	if c.opts.Dir != nil {
		m.DataDir = filepath.Join(c.opts.Dir(), "data")
	}
	m.PeerURL = "http://" + m.PeerAddress
	if c.opts.Links {
		m.PeerURL = "http://" + m.startPeerProxy()
	}
	m.Client = sync.OnceValue(func() *clientv3.Client { return c.Client(m) })
	c.mu.Lock()
	defer c.mu.Unlock()
	c.members = append(c.members, m)
	m.Name = "m" + strconv.Itoa(len(c.members))
	c.tb.Cleanup(func() {
		m.Kill()
		if log, _ := os.ReadFile(m.logPath); c.tb.Failed() && len(log) > 0 {
			c.tb.Logf("end of the log of %s:\n%s", m.Name, log[max(0, len(log)-1000):])
		}
	})
	return m
}

// Start starts the process unless it is running. It does not wait for the member to be ready.
func (m *Member) Start() {
	m.cluster.tb.Helper()
	if err := m.Launch(m.cluster.tb.Context()); err != nil {
		m.cluster.tb.Fatal(err)
	}
}

// Launch is like [Member.Start], but returns its error, as a hook must. flags apply to this start only.
func (m *Member) Launch(ctx context.Context, flags ...string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.hasProcess() {
		return nil
	}
	program, err := testbin.Etcd(m.Version).Build(ctx)
	if err != nil {
		return err
	}
	log, err := os.OpenFile(m.logPath, os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(program, append(m.buildArguments(), flags...)...)
	cmd.Stdout, cmd.Stderr, cmd.Env, cmd.SysProcAttr = log, log, []string{}, testutil.NewParentDeathAttributes()
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		_ = cmd.Wait() // Tests kill members.
	}()
	m.process, m.exited = cmd.Process, exited
	m.paused.Store(false)
	return nil
}

func (m *Member) buildArguments() []string {
	c := m.cluster
	args := []string{
		"--name=" + m.Name, "--data-dir=" + m.DataDir, "--log-level=error",
		"--listen-client-urls=" + m.ClientURL, "--advertise-client-urls=" + m.ClientURL,
		"--listen-peer-urls=http://" + m.PeerAddress, "--initial-advertise-peer-urls=" + m.PeerURL,
	}
	if !c.opts.ProductionSettings {
		args = append(args, "--heartbeat-interval=50", "--election-timeout=750", "--unsafe-no-fsync")
	}
	if c.opts.StableLeader {
		args = append(args, "--election-timeout=5000")
	}
	if c.PKI != nil {
		args = append(args, "--client-cert-auth", "--trusted-ca-file="+c.PKI.CA, "--cert-file="+c.PKI.Cert, "--key-file="+c.PKI.Key)
	}
	return append(append(args, c.opts.Flags...), m.Flags...)
}

// WaitUntilReady waits until the member, a voter, serves a linearizable read.
func (m *Member) WaitUntilReady() {
	m.cluster.tb.Helper()
	WaitUntil(m.cluster.tb, m.Name+" to serve", func(ctx context.Context) error {
		if !m.Running() {
			m.cluster.tb.Fatalf("%s is not running", m.Name)
		}
		_, err := m.Client().Get(ctx, "health")
		return err
	})
}

// Running reports whether the process exists and is not paused.
func (m *Member) Running() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.hasProcess() && !m.paused.Load()
}

func (m *Member) hasProcess() bool {
	select {
	case <-m.exited:
		return false
	default:
		return m.process != nil
	}
}

// Kill sends SIGKILL, and waits until the process has exited.
func (m *Member) Kill() { m.terminateProcess(syscall.SIGKILL) }

// Stop sends SIGTERM, and waits until the process has exited.
func (m *Member) Stop() { m.terminateProcess(syscall.SIGTERM) }

func (m *Member) terminateProcess(signal os.Signal) {
	m.mu.Lock()
	process, exited := m.process, m.exited
	m.mu.Unlock()
	if process == nil {
		return
	}
	if err := process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		m.cluster.tb.Errorf("sending %v to %s: %v", signal, m.Name, err)
	}
	<-exited
}

// Pause sends SIGSTOP. As with a machine that has lost power, requests then time out instead of being refused.
func (m *Member) Pause() { m.setPaused(true, "STOP") }

// Resume undoes [Member.Pause].
func (m *Member) Resume() { m.setPaused(false, "CONT") }

func (m *Member) setPaused(paused bool, signal string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.hasProcess() {
		// Package syscall lacks these signals on Windows. A process that has just exited is no error.
		_ = exec.Command("sh", "-c", fmt.Sprintf("kill -%s %d", signal, m.process.Pid)).Run()
		m.paused.Store(paused)
	}
}
