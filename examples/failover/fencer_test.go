//go:build unix

package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/quorate-go/quorate/eviction"
)

func writeScript(t *testing.T, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "is off; really")
	if err := os.WriteFile(path, []byte(text), 0o755); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestNewProgramFencer_ValidatesScript(t *testing.T) {
	const validScript = "#!/bin/sh\n# Query the BMC.\ntest \"$1 $NODE_PROVIDER_ID\" = 'w1 $(x); y'\n"
	for text, expectedError := range map[string]string{
		validScript:                    "",
		strings.TrimSpace(validScript): "",
		strings.ReplaceAll(validScript, "\n", "\r\n"): "CRLF",
		"\uFEFF" + validScript:                        "byte order mark",
		"\xff\xfe#\x00!\x00":                          "byte order mark",
		"\n" + validScript:                            "first line",
		"exit 0\n":                                    "first line",
		"":                                            "first line",
	} {
		fencer, err := newProgramFencer(writeScript(t, text))
		if expectedError != "" || err != nil {
			if expectedError == "" || !strings.Contains(fmt.Sprint(err), expectedError) {
				t.Errorf("%q: got %v, expectedError %q", text, err, expectedError)
			}
			continue
		}
		for _, name := range []string{"w1", "w2"} {
			if proof, err := fencer(t.Context(), eviction.Machine{Name: name, ProviderID: "$(x); y"}); err != nil ||
				proof.Off != (name == "w1") {
				t.Errorf("%q for node %s: got %+v, %v", text, name, proof, err)
			}
		}
	}
	if _, err := newProgramFencer("true"); err != nil {
		t.Errorf("a binary: %v", err)
	}
}

func TestNewProgramFencer_KillsChildrenOnCancel(t *testing.T) {
	// The pipe reaches EOF when the last process that has it open exits.
	pipe := filepath.Join(t.TempDir(), "pipe")
	if err := syscall.Mkfifo(pipe, 0o600); err != nil {
		t.Fatal(err)
	}
	fencer, err := newProgramFencer(writeScript(t, "#!/bin/sh\nsleep 120 >\"$NODE_PROVIDER_ID\" 2>&1 &\nwait\n"))
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error, 1)
	go func() {
		child, err := os.Open(pipe) // This blocks until the child has started.
		cancel()
		if err == nil {
			_, err = io.ReadAll(child)
			child.Close()
		}
		result <- err
	}()
	if proof, err := fencer(ctx, eviction.Machine{Name: "w1", ProviderID: pipe}); proof.Off || !errors.Is(err, context.Canceled) {
		t.Errorf("got %+v, %v", proof, err)
	}
	select {
	case err := <-result:
		if err != nil {
			t.Error(err)
		}
	case <-time.After(time.Minute):
		t.Error("the child process is still running")
	}
}
