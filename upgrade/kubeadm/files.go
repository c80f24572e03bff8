package kubeadm

import (
	"bytes"
	"context"
	"crypto/rand"
	"path"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	// maxFileSize is the size limit, in bytes, of a kubeconfig, certificate, key or other small file on a node.
	maxFileSize = 1 << 20
	// maxConcurrentWrites leaves most of sshd's default 10 sessions to other calls on the same connection.
	maxConcurrentWrites = 4
	// planScratchParent holds the scratch directories of [upgrade.Pipeline.Plan], which must not create StateDir.
	planScratchParent = "/tmp"
)

// runDir returns the directory for the files of the current run and hop.
func (n Node) runDir(s upgrade.State) string { return path.Join(n.StateDir, s.RunID, n.hopPrefix()) }

func (n Node) renderedPath(s upgrade.State, name string) string {
	return path.Join(n.runDir(s), renderedDirectory, name)
}

// writeFiles creates directory and writes files, which maps names to content, into it in no defined order.
func (n Node) writeFiles(ctx context.Context, directory string, files map[string][]byte) error {
	if err := n.host().MkdirAll(ctx, directory); err != nil {
		return err
	}
	var writes errgroup.Group
	writes.SetLimit(maxConcurrentWrites)
	for name, content := range files {
		writes.Go(func() error {
			return n.host().WriteFile(ctx, path.Join(directory, name), bytes.NewReader(content), host.WriteOptions{})
		})
	}
	return writes.Wait()
}

// newScratchPath returns the path of a directory that does not exist yet.
func (n Node) newScratchPath(s upgrade.State) string {
	parent := n.StateDir
	if s.Planning {
		parent = planScratchParent
	}
	return path.Join(parent, ".quorate-"+rand.Text())
}

// withScratchDirectory creates directory with files, calls callback, and removes the directory.
func (n Node) withScratchDirectory(ctx context.Context, directory string, files map[string][]byte, callback func() error) error {
	defer func() { _ = n.host().RemoveAll(ctx, directory) }() // It holds no keys, so a failed removal is harmless.
	if err := n.writeFiles(ctx, directory, files); host.Answered(err) {
		return upgrade.BadInput("cannot write to the state directory %s: %w", path.Dir(directory), err)
	} else if err != nil {
		return err
	}
	return callback()
}
