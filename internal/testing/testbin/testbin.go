// Package testbin builds the programs that tests run: etcd, kine and others from
// the pinned modules in internal/testing/tools, and this repository's own commands.
//
//	etcd := testbin.Etcd(testbin.Etcd36).Path(t)
//	drain := testbin.Example(t, "drain")
//
// A program is built on first use, and kept in the user's cache directory.
// Concurrent processes share the cache through file locks.
package testbin

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

// The etcd releases that can be built.
const (
	// Etcd35Early is the release of kubeadm 1.33, too old to go straight to 3.6. It has only [Etcd].
	Etcd35Early = "3.5.21"
	Etcd35      = "3.5.37"
	// Etcd36Early is the release of kubeadm 1.36, too old to go straight to 3.7. It has only [Etcd].
	Etcd36Early = "3.6.8"
	Etcd36      = "3.6.18"
	Etcd37      = "3.7.5"
)

// Program is a command of one of the modules in internal/testing/tools.
type Program struct{ name, module, pkg string }

// Etcd is the etcd server of a release, statically linked.
func Etcd(version string) Program {
	return Program{name: "etcd", module: "etcd-" + version, pkg: "go.etcd.io/etcd/server/v3"}
}

// Etcdctl is the etcdctl of a release.
func Etcdctl(version string) Program {
	return Program{name: "etcdctl", module: "etcd-" + version, pkg: "go.etcd.io/etcd/etcdctl/v3"}
}

// Etcdutl is the etcdutl of a release.
func Etcdutl(version string) Program {
	return Program{name: "etcdutl", module: "etcd-" + version, pkg: "go.etcd.io/etcd/etcdutl/v3"}
}

// Kine is kine with its SQLite, MySQL and PostgreSQL drivers.
func Kine() Program {
	return Program{name: "kine", module: "kine", pkg: "github.com/k3s-io/kine"}
}

// Containerd is a command of containerd: "containerd", "containerd-shim-runc-v2" or "ctr".
func Containerd(command string) Program {
	return Program{name: command, module: "containerd", pkg: "github.com/containerd/containerd/v2/cmd/" + command}
}

// GolangciLint is the linter of `make lint`.
func GolangciLint() Program {
	return Program{name: "golangci-lint", module: "golangci-lint", pkg: "github.com/golangci/golangci-lint/v2/cmd/golangci-lint"}
}

// Path is [Program.Build] for a test, which it fails on an error.
func (p Program) Path(tb testing.TB) string {
	tb.Helper()
	path, err := p.Build(tb.Context())
	if err != nil {
		tb.Fatal(err)
	}
	return path
}

// Build returns the program's path, building it unless the cache has it.
func (p Program) Build(ctx context.Context) (string, error) {
	root, err := Root()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(root, "internal", "testing", "tools", p.module)
	key := sha256.New()
	fmt.Fprintln(key, runtime.GOOS, runtime.GOARCH)
	for _, name := range []string{"go.mod", "go.sum"} {
		data, err := os.ReadFile(filepath.Join(dir, name))
		if err != nil {
			return "", fmt.Errorf("no pinned module %s: %w", p.module, err)
		}
		key.Write(data)
	}
	return Cached(fmt.Sprintf("%s-%.6x/%s", p.module, key.Sum(nil), p.name), func(staged string) error {
		return BuildPinned(ctx, p.module, p.pkg, staged)
	})
}

// BuildPinned builds the packages that match pattern in internal/testing/tools/module
// to output, statically linked. The pattern "tool" matches all of its commands.
// All pinned modules use the same compiler flags, and so share compiled packages.
func BuildPinned(ctx context.Context, module, pattern, output string, linkerFlags ...string) error {
	root, err := Root()
	if err != nil {
		return err
	}
	return goBuild(ctx, filepath.Join(root, "internal", "testing", "tools", module), []string{"GOWORK=off", "CGO_ENABLED=0", "GOGC=400"},
		"-gcflags=all=-dwarf=false", "-ldflags=-s -w "+strings.Join(linkerFlags, " "), "-o", output, pattern)
}

// Example builds examples/name as it is now, and returns its path.
func Example(tb testing.TB, name string) string {
	tb.Helper()
	path, err := Command(tb.Context(), "examples/"+name)
	if err != nil {
		tb.Fatal(err)
	}
	return path
}

// Command builds the main package in dir, which is relative to the repository
// root, with env added to the environment. It links only after a change.
func Command(ctx context.Context, dir string, env ...string) (string, error) {
	root, err := Root()
	if err != nil {
		return "", err
	}
	dir = filepath.Join(root, dir)
	path, unlock, err := lockCacheEntry(fmt.Sprintf("commands/%.6x/%s", sha256.Sum256(fmt.Append(nil, dir, env)), filepath.Base(dir)))
	if err != nil {
		return "", err
	}
	defer unlock()
	return path, goBuild(ctx, dir, env, "-ldflags=-s -w", "-o", path, ".")
}

func goBuild(ctx context.Context, dir string, env []string, args ...string) error {
	cmd := exec.CommandContext(ctx, "go", append([]string{"build", "-buildvcs=false"}, args...)...)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), env...)
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("go build %s in %s: %w\n%s", args[len(args)-1], dir, err, strings.TrimSpace(string(output)))
	}
	return nil
}

// Root returns the root of the repository that this package was compiled in.
func Root() (string, error) {
	_, file, _, _ := runtime.Caller(0)
	root := filepath.Join(file, "..", "..", "..", "..")
	if _, err := os.Stat(filepath.Join(root, "internal", "testing", "tools")); err != nil {
		return "", fmt.Errorf("tests need their source tree, and no -trimpath: %w", err)
	}
	return root, nil
}
