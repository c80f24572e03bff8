package kubeadm

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// maxBundleSize limits the total size of a bundle's files, in bytes.
const maxBundleSize = 16 << 20

// bundle is the decoded result of [CollectBundle].
type bundle struct {
	bundleHeader
	// clusterConfiguration is nil if the apiserver did not respond.
	clusterConfiguration []byte
	// files maps absolute paths on the node to their files.
	files map[string]bundleFile
}

// bundleHeader is the content of bundleHeaderEntry.
type bundleHeader struct {
	Version int `json:"version"`
	// Node describes the node from which the files were read.
	Node nodeInfo `json:"node"`
	// ClusterID is that of the node's etcd member, or 0 if it has none.
	ClusterID etcdutil.ID `json:"clusterID,omitempty"`
}

type bundleFile struct {
	content []byte
	mode    fs.FileMode
}

// encode returns the bundle as a tar archive. Equal bundles have equal bytes.
func (b bundle) encode() ([]byte, error) {
	header, err := json.Marshal(b.bundleHeader)
	entries := map[string]bundleFile{bundleHeaderEntry: {header, 0o600}}
	if b.clusterConfiguration != nil {
		entries[bundleConfigurationEntry] = bundleFile{b.clusterConfiguration, 0o600}
	}
	for name, file := range b.files {
		entries[strings.TrimPrefix(name, "/")] = file
	}
	var output bytes.Buffer
	writer := tar.NewWriter(&output)
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		file := entries[name]
		headerErr := writer.WriteHeader(&tar.Header{Name: name, Mode: int64(file.mode), Size: int64(len(file.content))})
		_, writeErr := writer.Write(file.content)
		err = cmp.Or(err, headerErr, writeErr)
	}
	err = cmp.Or(err, writer.Close())
	return output.Bytes(), err
}

// decodeBundle is the inverse of [bundle.encode].
func decodeBundle(data []byte) (bundle, error) {
	files, err := readTarFiles(data)
	if err != nil {
		return bundle{}, upgrade.BadInput("Restore.Bundle is not a valid tar archive: %w", err)
	}
	b := bundle{files: files, clusterConfiguration: files["/"+bundleConfigurationEntry].content}
	if err := json.Unmarshal(files["/"+bundleHeaderEntry].content, &b.bundleHeader); err != nil {
		return b, upgrade.BadInput("Restore.Bundle has no valid entry %s: %w", bundleHeaderEntry, err)
	}
	if b.Version != bundleVersion {
		return b, upgrade.BadInput("Restore.Bundle has format version %d, but this release reads version %d", b.Version, bundleVersion)
	}
	delete(files, "/"+bundleHeaderEntry)
	delete(files, "/"+bundleConfigurationEntry)
	return b, nil
}

// readTarFiles returns the regular files of a tar archive by absolute path.
func readTarFiles(data []byte) (map[string]bundleFile, error) {
	files, totalSize := map[string]bundleFile{}, int64(0)
	for reader := tar.NewReader(bytes.NewReader(data)); ; {
		entry, err := reader.Next()
		switch {
		case errors.Is(err, io.EOF):
			return files, nil
		case err != nil:
			return nil, err
		case entry.Typeflag == tar.TypeDir:
			continue
		case entry.Typeflag != tar.TypeReg || !fs.ValidPath(entry.Name):
			return nil, fmt.Errorf("entry %q is not a regular file with a clean relative path", entry.Name)
		case entry.Size > 2*maxBundleSize-totalSize:
			return nil, fmt.Errorf("the files exceed %d bytes", 2*maxBundleSize)
		}
		content, err := io.ReadAll(reader)
		if err != nil {
			return nil, err
		}
		files["/"+entry.Name], totalSize = bundleFile{content, fs.FileMode(entry.Mode).Perm()}, totalSize+entry.Size
	}
}

// bundleHost serves the files of a bundle through Open and ReadDir, for code that reads a node's files.
// Its other methods must not be called.
type bundleHost struct {
	host.Host
	bundle *bundle
}

func (h bundleHost) Open(_ context.Context, name string) (io.ReadCloser, error) {
	file, found := h.bundle.files[name]
	if !found {
		return nil, &fs.PathError{Op: "open in the bundle", Path: name, Err: fs.ErrNotExist}
	}
	return io.NopCloser(bytes.NewReader(file.content)), nil
}

func (h bundleHost) ReadDir(_ context.Context, directory string) (entries []host.File, err error) {
	for _, name := range slices.Sorted(maps.Keys(h.bundle.files)) {
		if file := h.bundle.files[name]; path.Dir(name) == path.Clean(directory) {
			entries = append(entries, host.File{Name: path.Base(name), Size: int64(len(file.content)), Mode: file.mode})
		}
	}
	return entries, nil
}
