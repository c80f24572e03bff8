package compat

import (
	"archive/zip"
	"encoding/json"
	"errors"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	modulePath = "github.com/quorate-go/quorate/"
	// overlayDirectory is where the go command sees a release's programs. It does not exist on disk.
	// It is in the examples' module, which requires all that they import.
	overlayDirectory = "examples/released/"
)

// readRelease returns the Go files and the Markdown pages in a release's archive, by path.
func readRelease(t *testing.T, archivePath string) (sources, pages map[string]string) {
	t.Helper()
	archive, err := zip.OpenReader(archivePath)
	if err != nil {
		t.Fatal(err)
	}
	defer archive.Close()
	sources, pages = map[string]string{}, map[string]string{}
	for _, file := range archive.File {
		if files := map[string]map[string]string{".go": sources, ".md": pages}[path.Ext(file.Name)]; files != nil {
			content, err := fs.ReadFile(archive, file.Name)
			if err != nil {
				t.Fatal(err)
			}
			files[file.Name] = string(content)
		}
	}
	if len(sources) == 0 || len(pages) == 0 {
		t.Fatalf("%s has %d Go files and %d pages; expected some of each", archivePath, len(sources), len(pages))
	}
	return sources, pages
}

// compileSources compiles the Go files against the current library, and returns the compiler's errors.
// It links nothing, and takes the dependencies from the build cache.
func compileSources(t *testing.T, sources map[string]string) error {
	t.Helper()
	// The programs import their own helper packages from the archive, and the library from the working tree.
	var importRewrites []string
	for name := range sources {
		if directory := path.Dir(name); strings.Contains(directory+"/", "internal/") {
			importRewrites = append(importRewrites, `"`+modulePath+directory+`"`, `"`+modulePath+overlayDirectory+directory+`"`)
		}
	}
	rewriter, temporaryDirectory := strings.NewReplacer(importRewrites...), t.TempDir()
	overlay, packages := map[string]string{}, map[string]bool{}
	for name, source := range sources {
		// An example_test.go becomes an ordinary file, alone in its package.
		overlayPath := overlayDirectory + strings.Replace(name, "_test.go", ".go", 1)
		overlay[overlayPath] = filepath.Join(temporaryDirectory, strings.ReplaceAll(name, "/", "-"))
		packages[modulePath+path.Dir(overlayPath)] = true
		if err := os.WriteFile(overlay[overlayPath], []byte(rewriter.Replace(source)), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	overlayFile := filepath.Join(temporaryDirectory, "overlay.json")
	overlayJSON, err := json.Marshal(map[string]any{"Replace": overlay})
	if err := errors.Join(err, os.WriteFile(overlayFile, overlayJSON, 0o600)); err != nil {
		t.Fatal(err)
	}
	arguments := append([]string{"list", "-export", "-buildvcs=false", "-overlay", overlayFile}, slices.Sorted(maps.Keys(packages))...)
	cmd := exec.CommandContext(t.Context(), "go", arguments...)
	var stderr strings.Builder
	cmd.Dir, cmd.Stderr = root, &stderr
	if err := cmd.Run(); err != nil {
		return errors.Join(err, errors.New(stderr.String()))
	}
	return nil
}

func TestLibrary_CompilesReleasedPrograms(t *testing.T) {
	archives, _ := filepath.Glob(filepath.Join("testdata", "releases", "*.zip"))
	if len(archives) == 0 {
		t.Fatal("testdata/releases has no archive")
	}
	pageChecker := newChecker(t)
	for _, archive := range archives {
		t.Run(filepath.Base(archive), func(t *testing.T) {
			sources, pages := readRelease(t, archive)
			if err := compileSources(t, sources); err != nil {
				t.Error(err)
			}
			for name, page := range pages {
				for _, typeError := range pageChecker.checkPage(name, page) {
					t.Error(typeError)
				}
			}
		})
	}
}

func TestCompileSources_ReportsMissingIdentifier(t *testing.T) {
	source := "package upgrade_test\nimport \"" + modulePath + "upgrade\"\nvar _ = upgrade.NoSuchStep\n"
	if err := compileSources(t, map[string]string{"upgrade/example_test.go": source}); err == nil ||
		!strings.Contains(err.Error(), "undefined: upgrade.NoSuchStep") {
		t.Errorf("expected the error undefined: upgrade.NoSuchStep, got %v", err)
	}
}
