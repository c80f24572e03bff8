package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/upgrade/host"
)

// newProgramFencer returns a fencer that runs program. Exit code 0 is proof.
func newProgramFencer(program string) (eviction.Fencer, error) {
	path, err := exec.LookPath(program)
	if err != nil {
		return nil, fmt.Errorf("must be one program, without arguments: %w", err)
	}
	if err := checkScript(path); err != nil && runtime.GOOS != "windows" {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return func(ctx context.Context, m eviction.Machine) (eviction.Proof, error) {
		_, err := host.Local().Run(ctx, host.Command{
			Path: path, Args: []string{m.Name}, Output: os.Stderr,
			Env: []string{"NODE_UID=" + string(m.UID), "NODE_PROVIDER_ID=" + m.ProviderID},
		})
		if err == nil {
			return eviction.Proof{Machine: m, Off: true, StaysOff: true, Evidence: path + " exited with 0"}, nil
		}
		if _, hasExited := errors.AsType[*host.ExitError](err); hasExited {
			return eviction.Proof{}, nil
		}
		return eviction.Proof{}, err
	}, nil
}

// checkScript rejects a script that cannot be executed. Otherwise the failure would appear only when a node dies.
func checkScript(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return nil // An executable binary need not be readable.
	}
	defer file.Close()
	head, err := io.ReadAll(io.LimitReader(file, 256))
	line, _, _ := bytes.Cut(head, []byte("\n"))
	switch {
	case err != nil:
		return err
	case bytes.HasPrefix(head, []byte("\uFEFF")), bytes.HasPrefix(head, []byte("\xff\xfe")), bytes.HasPrefix(head, []byte("\xfe\xff")):
		return errors.New("the script starts with a byte order mark; save it as UTF-8 without one")
	case bytes.IndexByte(head, 0) >= 0: // The file is a binary.
		return nil
	case !bytes.HasPrefix(line, []byte("#!")):
		return errors.New("the script's first line must name an interpreter, such as #!/bin/sh")
	case bytes.Contains(line, []byte("\r")):
		return errors.New("the script has CRLF line endings; save it with LF")
	}
	return nil
}
