package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/quorate-go/quorate/internal/testing/soak"
)

func checkGuards(root, filter string) error {
	guards, err := soak.Guards()
	if err != nil {
		return err
	}
	var errs []error
	for _, g := range guards {
		if strings.Contains(g.Name+" "+g.File+" "+g.Package, filter) {
			errs = append(errs, runWithoutGuard(root, g))
		}
	}
	if len(errs) == 0 {
		return fmt.Errorf("no guard matches %q", filter)
	}
	return errors.Join(errs...)
}

// runWithoutGuard runs the guard's schedules on an overlay of the source that lacks the guard.
func runWithoutGuard(root string, g soak.Guard) error {
	source, err := g.Mutate(root)
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "guard")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	changed, overlay := filepath.Join(dir, "changed.go"), filepath.Join(dir, "overlay.json")
	mapping, err := json.Marshal(map[string]map[string]string{"Replace": {filepath.Join(root, g.File): changed}})
	if err := errors.Join(err, os.WriteFile(changed, []byte(source), 0o600), os.WriteFile(overlay, mapping, 0o600)); err != nil {
		return err
	}
	cmd := exec.Command("go", "test", "-overlay", overlay, "-vet=off", "-count=1", "-failfast", "-timeout=20m", "-run", g.Run, g.Package)
	cmd.Env = append(cmd.Environ(), "QUORATE_SOAK="+g.Seeds)
	out, err := cmd.CombinedOutput()
	if err == nil || !strings.Contains(string(out), "--- FAIL") || !strings.Contains(string(out), g.Expect) {
		return fmt.Errorf("%s\nNOT DETECTED: %s: no schedule failed with %q", out, g.Name, g.Expect)
	}
	log.Printf("detected: %s: %s", g.Name, g.Expect)
	return nil
}
