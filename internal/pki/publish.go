package pki

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	// MaxConcurrentFiles is below the 10 sessions that an SSH server allows by default.
	MaxConcurrentFiles = 6
	rootOwner          = "0:0"
)

// File is the new content of a file, and the content that it replaces.
type File struct {
	Path              string
	Previous, Content []byte
}

// destination is where new content is written in place of an existing file, and the attributes that it keeps.
type destination struct {
	// path is that of the file or, for a symbolic link, of its target.
	path  string
	owner string
	mode  fs.FileMode
}

// PublishFiles replaces each file atomically and durably. Like kubeadm, which
// writes in place, it keeps the mode and the owner, and follows a symbolic link.
func PublishFiles(ctx context.Context, h host.Host, files []File) error {
	if len(files) == 0 {
		return nil
	}
	paths := make([]string, len(files))
	for i, file := range files {
		paths[i] = file.Path
	}
	destinations, err := resolveDestinations(ctx, h, paths...)
	if err != nil {
		return err
	}
	var writes errgroup.Group
	writes.SetLimit(MaxConcurrentFiles)
	for i, file := range files {
		writes.Go(func() error { return destinations[i].publish(ctx, h, file) })
	}
	return writes.Wait()
}

// PublishPair is like [PublishFiles] for basePath.crt and basePath.key. It stages both files and renames them in one
// command, so that they mismatch only between two renames. A caller must repair a mismatch after a crash.
func PublishPair(ctx context.Context, h host.Host, basePath string, certificatePEM, keyPEM []byte) error {
	destinations, err := resolveDestinations(ctx, h, basePath+".key", basePath+".crt")
	if err != nil {
		return err
	}
	args := []string{"-c", `mv -f -- "$1" "$2" && mv -f -- "$3" "$4" && sync -- "${2%/*}" "${4%/*}"`, "sh"}
	for i, content := range [][]byte{keyPEM, certificatePEM} {
		staged, err := destinations[i].stage(ctx, h, content)
		if err != nil {
			return err
		}
		args = append(args, staged, destinations[i].path)
	}
	_, err = h.Run(ctx, host.Command{Path: "sh", Args: args})
	return err
}

// CreateLike creates or replaces filePath atomically, with the mode and the owner of modelPath.
func CreateLike(ctx context.Context, h host.Host, filePath string, content []byte, modelPath string) error {
	destinations, err := resolveDestinations(ctx, h, modelPath)
	if err != nil {
		return err
	}
	destinations[0].path = filePath
	return destinations[0].replace(ctx, h, content)
}

func resolveDestinations(ctx context.Context, h host.Host, paths ...string) ([]destination, error) {
	out, err := h.Run(ctx, host.Command{Path: "stat", Args: append([]string{"-L", "-c", "%u:%g", "--"}, paths...)})
	if err != nil {
		return nil, err
	}
	owners := strings.Fields(string(out))
	if len(owners) != len(paths) {
		return nil, fmt.Errorf("stat printed %d owners for %d files", len(owners), len(paths))
	}
	destinations := make([]destination, len(paths))
	var reads errgroup.Group
	reads.SetLimit(MaxConcurrentFiles)
	for i, filePath := range paths {
		reads.Go(func() error {
			info, err := h.Stat(ctx, filePath)
			destinations[i] = destination{filePath, owners[i], info.Mode.Perm()}
			if err != nil || !info.Link {
				return err
			}
			out, err := h.Run(ctx, host.Command{Path: "readlink", Args: []string{"-f", "--", filePath}})
			destinations[i].path = strings.TrimSuffix(string(out), "\n")
			return err
		})
	}
	return destinations, reads.Wait()
}

func (d destination) publish(ctx context.Context, h host.Host, f File) error {
	if d.owner != rootOwner {
		return d.replace(ctx, h, f.Content)
	}
	options := host.WriteOptions{Mode: d.mode, IfSHA256: fmt.Sprintf("%x", sha256.Sum256(f.Previous))}
	err := h.WriteFile(ctx, d.path, bytes.NewReader(f.Content), options)
	if errors.Is(err, host.ReasonFileChanged) { // The next attempt starts from the new content.
		return upgrade.Errorf(upgrade.Transient, host.ReasonFileChanged, "another process changed the file").On(d.path)
	}
	return err
}

func (d destination) replace(ctx context.Context, h host.Host, content []byte) error {
	staged, err := d.stage(ctx, h, content)
	if err == nil {
		err = h.Rename(ctx, staged, d.path)
	}
	if err != nil {
		_ = h.RemoveAll(ctx, staged) // If this fails, err already reports the cause.
	}
	return err
}

// stage writes content beside the destination. The name is fixed, so that the retry after a crash replaces a stale file.
func (d destination) stage(ctx context.Context, h host.Host, content []byte) (staged string, err error) {
	staged = path.Join(path.Dir(d.path), "."+path.Base(d.path)+".renewed")
	err = h.WriteFile(ctx, staged, bytes.NewReader(content), host.WriteOptions{Mode: d.mode})
	if err == nil && d.owner != rootOwner {
		_, err = h.Run(ctx, host.Command{Path: "chown", Args: []string{d.owner, "--", staged}})
	}
	return staged, err
}
