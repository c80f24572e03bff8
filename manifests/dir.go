package manifests

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// Dir is a manifest directory as the kubelet sees it.
type Dir struct {
	Path string
	// Files are the regular files whose names do not start with a dot, with any extension, sorted by name.
	Files []File
}

// File is one file of a [Dir].
type File struct {
	Path string
	// Manifest is zero if the file cannot be decoded as a Pod.
	Manifest Manifest
	// Err is the error of [Parse] for this file, if any.
	Err error

	mode      fs.FileMode
	isSymlink bool
}

// ObserveDir reads the node's manifest directory.
func ObserveDir(ctx context.Context, node Node) (Dir, error) {
	node = node.withDefaults()
	dir := Dir{Path: node.ManifestDir}
	entries, err := node.Host.ReadDir(ctx, node.ManifestDir)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return dir, upgrade.Invalidf(ReasonManifestMissing, "%w", err).
			WithHint("run as root on the node, and check the kubelet's staticPodPath")
	}
	if err != nil {
		return dir, err
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name, ".") || !entry.Mode.IsRegular() {
			continue
		}
		file := File{Path: path.Join(node.ManifestDir, entry.Name), mode: entry.Mode.Perm(), isSymlink: entry.Link}
		data, err := host.ReadFile(ctx, node.Host, file.Path, MaxSize)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			continue
		case errors.Is(err, fs.ErrPermission):
			return dir, upgrade.BadInput("%w", err).WithHint("run as root")
		case err != nil && !errors.Is(err, host.ReasonFileTooLarge):
			return dir, err
		case err == nil:
			file.Manifest, err = decodeAndValidate(data)
		}
		if err != nil {
			file.Err = upgrade.AsError(err).On(file.Path)
		}
		dir.Files = append(dir.Files, file)
	}
	return dir, nil
}

// Find returns the file of the pod whose metadata.name is name. It returns an error if there is no such file, if there
// are several, or if [Parse] rejects it.
func (d Dir) Find(name string) (File, error) {
	var found []File
	var decodeErrs []error
	for _, file := range d.Files {
		if file.Manifest.data == nil {
			decodeErrs = append(decodeErrs, file.Err)
		} else if file.Manifest.pod.Name == name {
			found = append(found, file)
		}
	}
	switch len(found) {
	case 0:
		e := upgrade.Invalidf(ReasonManifestMissing, "no manifest defines pod %q", name).On(d.Path)
		e.Cause = errors.Join(append([]error{e.Cause}, decodeErrs...)...)
		return File{}, e
	case 1:
		return found[0], found[0].Err
	default:
		return File{}, newShadowedError(found[0], found[len(found)-1])
	}
}

// NodeName returns the node name that the kubelet appends to the names of the directory's pods.
// It returns "" if pods contains none of them.
func (d Dir) NodeName(pods []Pod) string {
	// One pod's name can be a prefix of another's, so this selects the most frequent suffix, and then the shortest.
	counts, best := map[string]int{}, ""
	for _, pod := range pods {
		for _, file := range d.Files {
			if name, ok := strings.CutPrefix(pod.Name, file.Manifest.pod.Name+"-"); ok {
				if counts[name]++; counts[name] > counts[best] || counts[name] == counts[best] && len(name) < len(best) {
					best = name
				}
			}
		}
	}
	return best
}

// Findings reports the files that the kubelet ignores or rejects, and pods that are defined twice.
func (d Dir) Findings() upgrade.Findings {
	var findings upgrade.Findings
	filesByPod := map[string]File{}
	for _, file := range d.Files {
		if file.Manifest.data == nil {
			findings = append(findings, upgrade.FindingOf(upgrade.Warning, file.Err))
			continue
		}
		if file.Err != nil {
			findings = append(findings, upgrade.FindingOf(upgrade.Critical, file.Err))
		}
		if other, ok := filesByPod[file.Manifest.key()]; ok {
			findings = append(findings, upgrade.FindingOf(upgrade.Critical, newShadowedError(other, file)))
			continue
		}
		filesByPod[file.Manifest.key()] = file
	}
	return findings.Sorted()
}

func newShadowedError(file, by File) error {
	return upgrade.Invalidf(ReasonManifestShadowed, "%s also defines pod %s, and the kubelet reads both files",
		by.Path, file.Manifest.pod.Name).
		On(file.Path).WithHint("move one of the files out of the manifest directory")
}
