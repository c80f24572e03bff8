package soak

import (
	"embed"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

//go:embed guards/*.json
var guardFiles embed.FS

// Guard describes a mutation test: a safety check of the library, the edit that removes it, and the schedules
// that must then fail. Each file in the directory guards holds a JSON array of them.
type Guard struct {
	Name string
	// File is relative to the repository root. The mutation replaces its only occurrence of Old with New.
	File, Old, New string
	// Package, Run and Seeds select the schedules: a package path, a -run pattern, and a value of QUORATE_SOAK.
	Package, Run, Seeds string
	// Expect is a substring of the message with which at least one schedule must fail.
	Expect string
}

// Guards returns all guards.
func Guards() (all []Guard, err error) {
	files, err := guardFiles.ReadDir("guards")
	if err != nil {
		return nil, err
	}
	for _, file := range files {
		var guards []Guard
		data, err := guardFiles.ReadFile("guards/" + file.Name())
		if err == nil {
			err = json.Unmarshal(data, &guards)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file.Name(), err)
		}
		all = append(all, guards...)
	}
	return all, nil
}

// Mutate returns the source of g.File in the repository at root, without the guard.
func (g Guard) Mutate(root string) (string, error) {
	source, err := os.ReadFile(filepath.Join(root, g.File))
	if err != nil {
		return "", err
	}
	if g.Expect == "" {
		return "", fmt.Errorf("guard %q: Expect is required", g.Name)
	}
	if count := strings.Count(string(source), g.Old); count != 1 {
		return "", fmt.Errorf("guard %q: Old must occur once in %s, got %d occurrences", g.Name, g.File, count)
	}
	return strings.Replace(string(source), g.Old, g.New, 1), nil
}
