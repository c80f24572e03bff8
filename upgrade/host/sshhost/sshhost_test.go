package sshhost

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/crypto/ssh"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// The tests against a real sshd are in internal/testing/e2e/hosts.

func FuzzQuote(f *testing.F) {
	for _, seed := range []string{"", "a b", "'", `\`, "\n", "a\n\n", "$(echo x)`echo y`$quorate_nl", "*", "\r\t ",
		"é\x81\x88\xff", `'"$quorate_nl"'`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if rejectNUL(text) != nil {
			return
		}
		cmd := exec.CommandContext(t.Context(), "sh", "-c", bootstrapCommand)
		cmd.Stdin = strings.NewReader(scriptPrelude + "printf %s " + quote(text) + "\n")
		out, err := cmd.Output()
		if diff := cmp.Diff(startMarker+"\n"+text, string(out)); err != nil || diff != "" {
			t.Errorf("error %v, output (-expected +got):\n%s", err, diff)
		}
	})
}

func TestRun_RejectsInvalidInput(t *testing.T) {
	unused := func(context.Context) (*ssh.Client, error) { return nil, errors.New("connected") }
	closed := New(unused, Options{})
	_ = closed.Close()
	ok := host.Command{Path: "true"}
	for name, c := range map[string]struct {
		host *Host
		cmd  host.Command
	}{
		"nil host":          {nil, ok},
		"zero host":         {new(Host), ok},
		"no connect":        {New(nil, Options{}), ok},
		"no client":         {New(func(context.Context) (*ssh.Client, error) { return nil, nil }, Options{}), ok},
		"no host key check": {New(Connector("127.0.0.1:0", &ssh.ClientConfig{}, nil), Options{}), ok},
		"negative timeout":  {New(unused, Options{Timeout: -1}), ok},
		"closed":            {closed, ok},
		"no program":        {New(unused, Options{}), host.Command{}},
		"NUL":               {New(unused, Options{}), host.Command{Path: "true", Args: []string{"a\x00"}}},
		"bad variable":      {New(unused, Options{}), host.Command{Path: "true", Env: []string{"a b=c"}}},
	} {
		if _, err := c.host.Run(t.Context(), c.cmd); !errors.Is(err, upgrade.ReasonBadInput) {
			t.Errorf("%s: Run = %v, expected BadInput", name, err)
		}
		_ = c.host.Close()
	}
}

func TestHost_ConnectErrorDoesNotWrapCause(t *testing.T) {
	h := New(func(context.Context) (*ssh.Client, error) {
		return nil, errors.Join(fs.ErrNotExist, syscall.ECONNREFUSED)
	}, Options{})
	defer h.Close()
	_, err := h.Stat(t.Context(), "/etc/kubernetes")
	if !errors.Is(err, ReasonSSHUnreachable) || errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("Stat = %v, expected SSHUnreachable that wraps neither cause", err)
	}
}

func TestHost_TimesOutOnUnresponsiveServer(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	config := &ssh.ClientConfig{HostKeyCallback: ssh.FixedHostKey(nil)}
	h := New(Connector(listener.Addr().String(), config, nil), Options{Timeout: 50 * time.Millisecond})
	defer h.Close()
	if _, err := h.Stat(t.Context(), "/"); !errors.Is(err, ReasonSSHUnreachable) {
		t.Errorf("Stat = %v, expected SSHUnreachable", err)
	}
}
