// Package standin is a stand-in for k3s and RKE2. It starts real kine, etcd and kube-apiserver processes the way that
// their source does, from the same files. README.md lists each behavior, and the upstream file that it follows.
package standin

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// Cluster is a set of machines, which share the loopback interface. All processes end with the test.
type Cluster struct {
	// Program is "k3s" or "rke2".
	Program string

	tb                      testing.TB
	directory, logDirectory string
	launcher                []byte
	// programPaths has kine, and each etcd and kube-apiserver by its version.
	programPaths map[string]string

	mu       sync.Mutex
	machines []*Machine
}

// New returns a cluster without machines, whose files are in directory.
func New(tb testing.TB, program, directory string) *Cluster {
	launcherPath, err := testbin.Command(tb.Context(), "internal/testing/e2e/k3s/programs/k3s")
	testutil.NoError(tb, err)
	c := &Cluster{Program: program, tb: tb, directory: directory, logDirectory: tb.TempDir()}
	c.launcher, err = os.ReadFile(launcherPath)
	testutil.NoError(tb, err)
	c.programPaths = map[string]string{"kine": testbin.Kine().Path(tb)}
	for _, version := range []string{lab.Old, lab.New} {
		c.programPaths[version] = lab.Binary(tb, version, "kube-apiserver")
	}
	for _, version := range []string{testbin.Etcd35, testbin.Etcd36, testbin.Etcd37} {
		c.programPaths[version] = testbin.Etcd(version).Path(tb)
	}
	return c
}

// Release is the content of a binary.
type Release struct {
	// Version is such as v1.37.4+k3s1. A server starts only if it is a build of lab.Old or lab.New.
	Version string
	// Etcd is the bundled etcd. The default has the minor version that upstream bundles with Version.
	Etcd string
}

// hash names the directory to which the release is unpacked.
func (r Release) hash() string { return fmt.Sprintf("%x", sha256.Sum256([]byte(r.Version+r.Etcd))) }

// BuildBinary returns the content of the release's binary.
func (c *Cluster) BuildBinary(r Release) []byte {
	if r.Etcd == "" {
		r.Etcd = testbin.Etcd36
		if strings.HasPrefix(r.Version, "v1.37.") {
			r.Etcd = testbin.Etcd37
		}
	}
	return fmt.Appendf(slices.Clip(c.launcher), "\n%s %s embed/%s.tar.zst", r.Version, r.Etcd, r.hash())
}

// ReadRelease returns the release of the binary at path.
func ReadRelease(path string) (r Release, err error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return r, err
	}
	_, trailer, _ := strings.CutLast(string(content), "\n")
	_, err = fmt.Sscan(trailer, &r.Version, &r.Etcd)
	return r, err
}

// Machines returns the machines in the order of their installation.
func (c *Cluster) Machines() []*Machine {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.machines)
}

// findServingMachine returns the first machine whose apiserver is ready, or nil.
func (c *Cluster) findServingMachine() *Machine {
	for _, m := range c.Machines() {
		if m.isServing.Load() {
			return m
		}
	}
	return nil
}

// selectClient returns a client of the machine's own apiserver or, if that is not ready, of another one. It may return nil.
func (m *Machine) selectClient() kubernetes.Interface {
	if !m.isServing.Load() {
		m = m.cluster.findServingMachine()
	}
	if m == nil {
		return nil
	}
	return m.Client()
}

// writeFile creates the parent directories, and leaves a file that already has the content untouched.
func writeFile(path string, content []byte, mode os.FileMode) error {
	if current, err := os.ReadFile(path); err == nil && string(current) == string(content) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := os.WriteFile(path+".tmp", content, mode); err != nil {
		return err
	}
	return os.Rename(path+".tmp", path)
}

func fileExists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
