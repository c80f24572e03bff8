package lab

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// The Kubernetes releases of the default upgrade.
const (
	Old = "v1.36.8"
	New = "v1.37.4"
)

// Releases are all Kubernetes releases of the lab, one for each minor, oldest
// first. Each is installed when a test first uses it.
var Releases = []string{"v1.34.3", "v1.35.12", Old, New}

// release has the image tags that `kubeadm config images list` prints, and the source of the binaries.
type release struct {
	etcdTag, corednsTag, pauseTag string
	// etcdVersion is the etcd in the image with etcdTag.
	etcdVersion string
	// fromConda selects conda-forge's packages over a build of the module in internal/testing/tools.
	fromConda bool
}

var releaseTable = map[string]release{
	"v1.34.3":  {etcdTag: "3.6.5-0", corednsTag: "v1.12.1", pauseTag: "3.10.1", etcdVersion: testbin.Etcd36, fromConda: true},
	"v1.35.12": {etcdTag: "3.6.6-0", corednsTag: "v1.13.1", pauseTag: "3.10.1", etcdVersion: testbin.Etcd36},
	Old:        {etcdTag: "3.6.8-0", corednsTag: "v1.14.2", pauseTag: "3.10.2", etcdVersion: testbin.Etcd36},
	New:        {etcdTag: "3.7.0-0", corednsTag: "v1.14.6", pauseTag: "3.10.2", etcdVersion: testbin.Etcd37},
}

func (r release) etcdImage() string { return "registry.k8s.io/etcd:" + r.etcdTag }

func checkReleases(versions ...string) error {
	for _, version := range versions {
		if _, found := releaseTable[version]; !found {
			return fmt.Errorf("the Kubernetes release must be one of %v, got %q", Releases, version)
		}
	}
	return nil
}

// normalizeReleases returns versions oldest first and without duplicates, or [Old] and [New] if it is empty.
func normalizeReleases(versions []string) ([]string, error) {
	if len(versions) == 0 {
		return []string{Old, New}, nil
	}
	return slices.DeleteFunc(slices.Clone(Releases),
		func(version string) bool { return !slices.Contains(versions, version) }), checkReleases(versions...)
}

// EtcdImage returns the etcd image that the kubeadm of one of [Releases] uses.
func EtcdImage(tb testing.TB, version string) string {
	tb.Helper()
	testutil.NoError(tb, checkReleases(version))
	return releaseTable[version].etcdImage()
}

// Binary returns the path of a Kubernetes program, such as "kubeadm", of one
// of [Releases]. The path is the same on every node.
func Binary(tb testing.TB, version, name string) string {
	tb.Helper()
	dir, err := installKubernetes(tb.Context(), version)
	testutil.NoError(tb, err)
	return filepath.Join(dir, name)
}

// installKubernetes returns the directory of a release's programs.
func installKubernetes(ctx context.Context, version string) (string, error) {
	if err := checkReleases(version); err != nil {
		return "", err
	}
	prefix, err := testbin.Cached("kubernetes-"+version, func(staged string) error {
		if releaseTable[version].fromConda {
			return downloadKubernetes(ctx, version, staged)
		}
		return buildKubernetes(ctx, version, staged)
	})
	return filepath.Join(prefix, "bin"), err
}

func downloadKubernetes(ctx context.Context, version, prefix string) error {
	if _, err := exec.LookPath("micromamba"); err != nil {
		return fmt.Errorf("the lab needs micromamba to install Kubernetes %s from conda-forge: %w", version, err)
	}
	pin := "=" + strings.TrimPrefix(version, "v")
	return runCommand(exec.CommandContext(ctx, "micromamba", "create", "-q", "-y", "-p", prefix, "--override-channels", "-c", "conda-forge",
		"kubernetes-server"+pin, "kubernetes-node"+pin, "kubernetes-client"+pin))
}

// buildKubernetes sets the version variables that Kubernetes' own build takes from git.
func buildKubernetes(ctx context.Context, version, prefix string) error {
	minor := strings.Split(version, ".")[1]
	var linkerFlags []string
	for _, pkg := range []string{"k8s.io/component-base/version", "k8s.io/client-go/pkg/version"} {
		linkerFlags = append(linkerFlags, fmt.Sprintf("-X %[1]s.gitVersion=%[2]s -X %[1]s.gitMajor=1 -X %[1]s.gitMinor=%[3]s",
			pkg, version, minor))
	}
	return testbin.BuildPinned(ctx, "kubernetes-"+strings.TrimPrefix(version, "v"), "tool", filepath.Join(prefix, "bin")+"/",
		linkerFlags...)
}
