package lab

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"debug/elf"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// Image is a container image of one layer.
type Image struct {
	// Names are its full references, such as "lab.test/writer:1".
	Names []string
	// Programs are paths on this machine. They go into /usr/local/bin, with the
	// shared libraries that they need. The first is the entry point.
	Programs []string
}

// writeArchive writes the image in the form that `ctr images import` reads.
func (im Image) writeArchive(w io.Writer) error {
	if len(im.Names) == 0 || len(im.Programs) == 0 {
		return errors.New("an image needs a name and a program")
	}
	layer, err := im.buildLayer()
	if err != nil {
		return err
	}
	config, err := json.Marshal(map[string]any{
		"architecture": runtime.GOARCH,
		"os":           "linux",
		"config":       map[string]any{"Env": []string{"PATH=/usr/local/bin"}, "Entrypoint": []string{pathInImage(im.Programs[0])}},
		"rootfs":       map[string]any{"type": "layers", "diff_ids": []string{fmt.Sprintf("sha256:%x", sha256.Sum256(layer))}},
	})
	if err != nil {
		return err
	}
	manifest, err := json.Marshal([]any{map[string]any{"Config": "config.json", "RepoTags": im.Names, "Layers": []string{"layer.tar"}}})
	if err != nil {
		return err
	}
	out := tar.NewWriter(w)
	return errors.Join(addFile(out, "layer.tar", layer), addFile(out, "config.json", config), addFile(out, "manifest.json", manifest), out.Close())
}

func pathInImage(program string) string { return path.Join("/usr/local/bin", filepath.Base(program)) }

func (im Image) buildLayer() ([]byte, error) {
	var layer bytes.Buffer
	out := tar.NewWriter(&layer)
	var added []string
	add := func(source, target string) error {
		if slices.Contains(added, target) {
			return nil
		}
		added = append(added, target)
		data, err := os.ReadFile(source)
		if err != nil {
			return err
		}
		return addFile(out, target[1:], data)
	}
	for _, program := range im.Programs {
		libraries, err := listSharedLibraries(program)
		if err != nil {
			return nil, err
		}
		for _, library := range libraries {
			err = errors.Join(err, add(library, library))
		}
		if err := errors.Join(err, add(program, pathInImage(program))); err != nil {
			return nil, err
		}
	}
	err := out.Close()
	return layer.Bytes(), err
}

func addFile(w *tar.Writer, name string, data []byte) error {
	if err := w.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(data))}); err != nil {
		return err
	}
	_, err := w.Write(data)
	return err
}

// listSharedLibraries returns the loader and libraries of a program; a static one has none.
func listSharedLibraries(program string) ([]string, error) {
	f, err := elf.Open(program)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", program, err)
	}
	defer f.Close()
	section := f.Section(".interp")
	if section == nil {
		return nil, nil
	}
	loader, err := section.Data()
	if err != nil {
		return nil, err
	}
	listing, err := exec.Command("ldd", program).Output()
	if err != nil {
		return nil, fmt.Errorf("ldd %s: %w", program, err)
	}
	paths := slices.DeleteFunc(strings.Fields(string(listing)), func(word string) bool { return !path.IsAbs(word) })
	return append(paths, strings.TrimRight(string(loader), "\x00")), nil
}
