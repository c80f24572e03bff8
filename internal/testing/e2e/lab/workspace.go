package lab

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab/internal/scratch"
)

// workspace is a directory, and control groups, that a cleaner process removes
// when the workspace is closed or this process exits.
type workspace struct {
	dir string
	// init is the workspace's own link to the init program.
	init    string
	cgroups []string

	cleaner       *exec.Cmd
	cleanerStdin  io.Closer
	cleanerStderr bytes.Buffer
}

func newWorkspace(ctx context.Context) (*workspace, error) {
	built, err := buildProgram(ctx, "init")
	if err != nil {
		return nil, err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, err
	}
	// In the cache, because hard links to the image store cannot cross file systems.
	lockedDirectory, err := scratch.New(filepath.Join(cache, "quorate", "labs"))
	if err != nil {
		return nil, err
	}
	defer lockedDirectory.Close()
	w := &workspace{dir: lockedDirectory.Name(), init: filepath.Join(lockedDirectory.Name(), "init")}
	if err := os.Link(built, w.init); err != nil {
		return nil, err
	}
	w.cleaner = exec.Command(w.init, "clean", w.dir)
	w.cleaner.ExtraFiles = []*os.File{lockedDirectory}
	w.cleaner.Stderr = &w.cleanerStderr
	w.cleaner.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if w.cleanerStdin, err = w.cleaner.StdinPipe(); err != nil {
		return nil, err
	}
	return w, w.cleaner.Start()
}

// makeCgroups creates the lab's control groups below those of this process, so that its limits still apply.
func (w *workspace) makeCgroups() error {
	hierarchies, err := scratch.ListHierarchies()
	if err != nil {
		return err
	}
	for _, h := range hierarchies {
		w.cgroups = append(w.cgroups, filepath.Join(h.Mount, h.CurrentGroup, "quorate-lab-"+filepath.Base(w.dir)))
	}
	if err := scratch.RecordCgroups(w.dir, w.cgroups); err != nil {
		return err
	}
	for _, dir := range w.cgroups {
		if err := scratch.MakeCgroup(dir); err != nil {
			return err
		}
		// By default a whole cluster would get as much CPU as one thread of a compiler.
		if _, err := os.Stat(filepath.Join(dir, "cpu.shares")); err == nil {
			if err := os.WriteFile(filepath.Join(dir, "cpu.shares"), []byte("4096"), 0); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *workspace) close() error {
	if err := errors.Join(w.cleanerStdin.Close(), w.cleaner.Wait()); err != nil {
		return fmt.Errorf("remove %s: %w: %s", w.dir, err, &w.cleanerStderr)
	}
	return nil
}
