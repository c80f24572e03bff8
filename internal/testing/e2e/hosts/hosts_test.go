// Package hosts_test tests the hosts against Debian's sshd, on loopback and on a lab machine with sudo.
package hosts_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/crypto/ssh"
	"golang.org/x/crypto/ssh/knownhosts"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/hostfault"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/hosttest"
	"github.com/quorate-go/quorate/upgrade/host/sshhost"
)

func startBareNode(tb testing.TB) (*lab.Cluster, *lab.Node) {
	c := lab.Start(tb, lab.Options{Bare: true})
	return c, c.Node("cp1")
}

func buildHosts(tb testing.TB, n *lab.Node) map[string]host.Host {
	return map[string]host.Host{"lab": n.Host(), "root": n.SSHHost(tb, "root"), "sudo": n.SSHHost(tb, lab.SudoUser)}
}

func assertErrorIs(t *testing.T, operation string, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Errorf("%s: error %v, expected %v", operation, err, target)
	}
}

func TestConformance(t *testing.T) {
	t.Parallel()
	_, n := startBareNode(t)
	for name, h := range buildHosts(t, n) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			// Only root may enter these directories, or reach the sockets in them.
			hosttest.Run(t, h, "/var/lib/"+name, n.Listen)
			hostfault.CheckStaleTemporaryFiles(t, h, "/var/lib/"+name+"/stale")
			expected := n.ReadFile(t, "/proc/1/limits")
			if got, err := host.ReadFile(t.Context(), h, "/proc/1/limits", 1<<20); err != nil || string(got) != expected {
				t.Errorf("a file of /proc: error %v, (-expected +got):\n%s", err, cmp.Diff(expected, string(got)))
			}
		})
	}
}

// With I/O logging, sudo puts its own pipes and processes between sshd and the program.
func TestConformance_SudoLogsIOAndOmitsUsrLocal(t *testing.T) {
	t.Parallel()
	_, n := startBareNode(t)
	h := n.SSHHost(t, lab.SudoUser)
	n.WriteFile(t, "/etc/sudoers.d/rhel", "Defaults log_output, secure_path=/sbin:/bin:/usr/sbin:/usr/bin\n")
	n.Run(t, "ln", "-s", "/bin/true", "/usr/local/bin/local-program")
	_, err := h.Run(t.Context(), host.Command{Path: "local-program"})
	assertErrorIs(t, "a program in /usr/local/bin", err, nil)
	hosttest.Run(t, h, "/var/lib/logged", n.Listen)
}

func TestHost_ConnectionLoss(t *testing.T) {
	t.Parallel()
	_, n := startBareNode(t)
	for _, user := range []string{"root", lab.SudoUser} {
		h, dir := n.SSHHost(t, user), "/var/lib/"+user
		t.Run(user+"/WriteFile leaves no partial file", func(t *testing.T) {
			n.WriteFile(t, dir+"/file", "old")
			content, contentWriter := io.Pipe()
			written := make(chan error)
			go func() { written <- h.WriteFile(t.Context(), dir+"/file", content, host.WriteOptions{}) }()
			_, _ = contentWriter.Write(make([]byte, 1<<20))
			n.DisconnectSSH(t)
			_ = contentWriter.Close()
			assertErrorIs(t, "WriteFile", <-written, sshhost.ReasonSSHLinkLost)
			lab.WaitUntil(t, "the removal of the temporary file", func(ctx context.Context) error {
				if files, err := h.ReadDir(ctx, dir); err != nil || len(files) != 1 {
					return errors.Join(err, fmt.Errorf("there are %v", files))
				}
				return nil
			})
			if got := n.ReadFile(t, dir+"/file"); got != "old" {
				t.Errorf("the file has %d bytes, expected the old content", len(got))
			}
		})
		t.Run(user+"/is not a file system error", func(t *testing.T) {
			n.Run(t, "sh", "-c", `printf '#!/bin/sh\ntouch /run/syncing; sleep 60' >/usr/local/bin/sync; chmod +x /usr/local/bin/sync`)
			defer n.Run(t, "rm", "/usr/local/bin/sync", "/run/syncing")
			written := make(chan error)
			go func() {
				written <- h.WriteFile(t.Context(), dir+"/slow", strings.NewReader("new"), host.WriteOptions{})
			}()
			lab.WaitUntil(t, "the sync", func(ctx context.Context) error { _, err := n.Host().Stat(ctx, "/run/syncing"); return err })
			n.DisconnectSSH(t)
			err := <-written
			_, isPathError := errors.AsType[*fs.PathError](err)
			if !errors.Is(err, sshhost.ReasonSSHLinkLost) || host.Answered(err) || isPathError {
				t.Errorf("WriteFile = %#v, expected only SSHLinkLost", err)
			}
		})
		t.Run(user+"/is not the end of a file", func(t *testing.T) {
			n.WriteFile(t, dir+"/large", strings.Repeat("x", 8<<20))
			f, err := h.Open(t.Context(), dir+"/large")
			if err != nil {
				t.Fatal(err)
			}
			defer f.Close()
			_, _ = f.Read(make([]byte, 1))
			n.DisconnectSSH(t)
			if _, err := io.ReadAll(f); !errors.Is(err, sshhost.ReasonSSHLinkLost) || errors.Is(err, io.EOF) {
				t.Errorf("ReadAll = %v, expected SSHLinkLost", err)
			}
		})
		t.Run(user+"/kills the program and does not repeat it", func(t *testing.T) {
			ran := make(chan error)
			go func() {
				_, err := h.Run(t.Context(), host.Command{Path: "sh",
					Args: []string{"-c", `echo ran >>"$0"; exec sleep 1234`, dir + "/runs"}})
				ran <- err
			}()
			lab.WaitUntil(t, "the program", func(ctx context.Context) error { _, err := n.Host().Stat(ctx, dir+"/runs"); return err })
			n.DisconnectSSH(t)
			err := <-ran
			assertErrorIs(t, "Run", err, sshhost.ReasonSSHLinkLost)
			if got := n.ReadFile(t, dir+"/runs"); got != "ran\n" || upgrade.AsError(err).NotApplied {
				t.Errorf("runs: %q, error %#v; expected one run, and NotApplied to be false", got, upgrade.AsError(err))
			}
			lab.WaitUntil(t, "the program to be killed", func(context.Context) error {
				if strings.Contains(n.Run(t, "ps", "-eo", "args"), "sleep 1234") {
					return errors.New("it is still running")
				}
				return nil
			})
		})
	}
}

func TestHost_ReconnectsAfterPowerLoss(t *testing.T) {
	t.Parallel()
	_, n := startBareNode(t)
	h := sshhost.New(n.SSHConnect(t, "root"), sshhost.Options{Timeout: 2 * time.Second})
	defer h.Close()
	checkReachable := func(ctx context.Context) error { _, err := h.Stat(ctx, "/etc"); return err }
	lab.WaitUntil(t, "a login", checkReachable)
	n.PowerOff(t)
	shortCtx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	assertErrorIs(t, "a call with a deadline", checkReachable(shortCtx), context.DeadlineExceeded)
	assertErrorIs(t, "a call without a deadline", checkReachable(t.Context()), sshhost.ReasonSSHUnreachable)
	n.PowerOn(t)
	lab.WaitUntil(t, "a new login", checkReachable)
}

func TestHost_ReportsUnusableLogin(t *testing.T) {
	t.Parallel()
	c, n := startBareNode(t)
	stat := func(connect sshhost.Connect, opts sshhost.Options) error {
		h := sshhost.New(connect, opts)
		defer h.Close()
		_, err := h.Stat(t.Context(), "/etc/lab/upgrade.yaml")
		return err
	}
	connect := n.SSHConnect(t, lab.SudoUser)

	empty := filepath.Join(t.TempDir(), "known_hosts")
	if err := os.WriteFile(empty, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	unknown, err := knownhosts.New(empty)
	if err != nil {
		t.Fatal(err)
	}
	untrustedConnect := sshhost.Connector(n.SSH(t).Address, &ssh.ClientConfig{User: "root", HostKeyCallback: unknown}, c.Dial)
	assertErrorIs(t, "an unknown host key", stat(untrustedConnect, sshhost.Options{}), sshhost.ReasonSSHHostKey)

	n.WriteFile(t, "/var/tmp/.bashrc", "printf 'welcome\\nto this machine'\n")
	n.Run(t, "chmod", "644", "/var/tmp/.bashrc")
	assertErrorIs(t, "a login script that prints", stat(connect, sshhost.Options{Sudo: true}), nil)

	n.Run(t, "chmod", "700", "/etc/lab")
	assertErrorIs(t, "root's file without sudo", stat(connect, sshhost.Options{}), fs.ErrPermission)

	assertUnusable := func(cause string) {
		t.Helper()
		if err := stat(connect, sshhost.Options{Sudo: true}); !errors.Is(err, sshhost.ReasonSSHUnusable) ||
			!strings.Contains(err.Error(), cause) {
			t.Errorf("error %v, expected SSHUnusable with %q", err, cause)
		}
	}
	n.Run(t, "sh", "-c", `printf '#!/bin/sh\necho "usage: mv [-fi] SOURCE DEST"' >/usr/local/bin/mv; chmod 755 /usr/local/bin/mv`)
	assertUnusable("mv has no option -T")
	n.Run(t, "rm", "/usr/local/bin/mv", "/usr/lib/openssh/sftp-server")
	assertUnusable("sftp-server: not found")
	n.WriteFile(t, "/etc/sudoers.d/lab", lab.SudoUser+" ALL=(ALL) ALL\n")
	assertUnusable("a password is required")
}

func TestClose_LeaksNoGoroutineOrProcess(t *testing.T) {
	_, n := startBareNode(t)
	h := n.SSHHost(t, lab.SudoUser)
	conn, err := h.Dial(t.Context(), "unix", lab.CRISocket)
	if err != nil {
		t.Fatal(err)
	}
	_, err = h.Run(t.Context(), host.Command{Path: "true"})
	if err := errors.Join(err, conn.Close(), h.Close()); err != nil {
		t.Fatal(err)
	}
	lab.WaitUntil(t, "goroutines and processes to end", func(context.Context) error {
		stacks := make([]byte, 1<<20)
		stacks = stacks[:runtime.Stack(stacks, true)]
		if bytes.Contains(stacks, []byte("host/sshhost.")) || bytes.Contains(stacks, []byte("crypto/ssh.")) {
			return fmt.Errorf("goroutines:\n%s", stacks)
		}
		if list := n.Run(t, "ps", "-eo", "args"); strings.Contains(list, "read -r script") || strings.Contains(list, "perl") ||
			strings.Contains(list, "sftp-server") {
			return fmt.Errorf("processes:\n%s", list)
		}
		return nil
	})
}

// BenchmarkHost times the calls that recipes poll, and a large transfer each way.
func BenchmarkHost(b *testing.B) {
	_, n := startBareNode(b)
	large := make([]byte, 32<<20)
	_, _ = rand.Read(large)
	n.WriteFile(b, "/var/lib/large", string(large))
	ctx := b.Context()
	for name, h := range buildHosts(b, n) {
		read := func(path string) error { _, err := host.ReadFile(ctx, h, path, 1<<30); return err }
		dial := func(network, address string) error {
			conn, err := h.Dial(ctx, network, address)
			if err != nil {
				return err
			}
			return conn.Close()
		}
		for call, f := range map[string]func() error{
			"Stat":       func() error { _, err := h.Stat(ctx, "/etc/hosts"); return err },
			"ReadFile":   func() error { return read("/etc/hosts") },
			"Read32MiB":  func() error { return read("/var/lib/large") },
			"WriteFile":  func() error { return h.WriteFile(ctx, "/var/lib/f", strings.NewReader("x"), host.WriteOptions{}) },
			"Write32MiB": func() error { return h.WriteFile(ctx, "/var/lib/f", bytes.NewReader(large), host.WriteOptions{}) },
			"Run":        func() error { _, err := h.Run(ctx, host.Command{Path: "true"}); return err },
			"DialUnix":   func() error { return dial("unix", lab.CRISocket) },
		} {
			b.Run(name+"/"+call, func(b *testing.B) {
				err := f() // The first call connects.
				for b.Loop() {
					err = errors.Join(err, f())
				}
				if err != nil {
					b.Fatal(err)
				}
			})
		}
	}
}
