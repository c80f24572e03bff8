package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/internal/testing/testbin"
)

// listMissingPackages returns the Debian packages that the lab needs and does not find.
func listMissingPackages() (missing []string) {
	for name, program := range map[string]string{
		"containernetworking-plugins": "/usr/lib/cni/ptp",
		"haproxy":                     "/usr/sbin/haproxy",
		"iproute2":                    "/sbin/ip",
		"nftables":                    "/usr/sbin/nft",
		"openssh-server":              "/usr/sbin/sshd",
		"procps":                      "/bin/kill",
		"runc":                        "/usr/sbin/runc",
		"systemd-standalone-tmpfiles": "/usr/bin/systemd-tmpfiles",
		"sudo":                        "/usr/bin/sudo",
	} {
		if _, err := os.Stat(program); err != nil {
			missing = append(missing, name)
		}
	}
	slices.Sort(missing)
	return missing
}

// Install installs the Debian packages that are missing, and fills the cache
// with the Kubernetes releases, by default [Old] and [New], etcd, containerd and the images.
// It needs root and apt-get, and micromamba for a release from conda-forge.
func Install(ctx context.Context, releases ...string) error {
	releases, err := normalizeReleases(releases)
	if err != nil {
		return err
	}
	if os.Geteuid() != 0 {
		return errors.New("the lab needs root")
	}
	var group errgroup.Group
	group.Go(func() error {
		missing := listMissingPackages()
		if missing == nil {
			return nil
		}
		if err := runCommand(exec.CommandContext(ctx, "apt-get", "update", "-qq")); err != nil {
			return err
		}
		install := exec.CommandContext(ctx, "apt-get", append([]string{"install", "-y", "-qq", "--no-install-recommends"}, missing...)...)
		install.Env = append(os.Environ(), "DEBIAN_FRONTEND=noninteractive")
		return runCommand(install)
	})
	group.Go(func() error {
		if _, err := buildImagePrograms(ctx, releases); err != nil {
			return err
		}
		_, err := buildContainerd(ctx)
		return err
	})
	if err := group.Wait(); err != nil {
		return err
	}
	_, err = ensureImageStore(ctx, releases)
	return err
}

func checkPrerequisites() error {
	if os.Geteuid() != 0 {
		return errors.New("the lab needs root")
	}
	if missing := listMissingPackages(); missing != nil {
		return fmt.Errorf("the lab needs the Debian packages %s: run `go run ./internal/testing/e2e/lab/cmd install`",
			strings.Join(missing, ", "))
	}
	return nil
}

// buildProgram builds one of the lab's own programs, statically linked.
func buildProgram(ctx context.Context, name string) (string, error) {
	return testbin.Command(ctx, "internal/testing/e2e/lab/programs/"+name, "CGO_ENABLED=0")
}

// runCommand runs a command, and puts its output in the error.
func runCommand(cmd interface {
	CombinedOutput() ([]byte, error)
	String() string
},
) error {
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd, err, lastLines(string(out), 30))
	}
	return nil
}

func lastLines(text string, n int) string {
	lines := strings.Split(strings.TrimSpace(text), "\n")
	return strings.Join(lines[max(0, len(lines)-n):], "\n")
}
