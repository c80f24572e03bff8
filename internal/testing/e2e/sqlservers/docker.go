// Package sqlservers starts real PostgreSQL, MySQL and MariaDB servers for
// tests, through testcontainers-go. They listen on loopback only.
//
//	docker, err := sqlservers.Connect(ctx) // once, in TestMain
//	defer docker.Close()
//	server, err := docker.Start(ctx, sqlservers.MySQL, sqlservers.Options{})
//	kinetest.Start(t, server.Endpoint("k3s"))
//
// If DOCKER_HOST is set or /var/run/docker.sock exists, that Docker runs the
// official images. Otherwise a private daemon runs an image that is built from
// Debian's and conda-forge's packages; this needs root, apt-get and micromamba.
//
// QUORATE_SQL_IMAGES, set to "official" or "packages", overrides that choice.
// QUORATE_POSTGRES_IMAGE, QUORATE_MYSQL_IMAGE and QUORATE_MARIADB_IMAGE each
// name one image. `go run ./sqlservers/install` builds and caches ahead of time.
package sqlservers

import (
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/moby/moby/client"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

//go:embed packages.sh
var packagesScript string

func hashPackagesScript() string { return fmt.Sprintf("%.6x", sha256.Sum256([]byte(packagesScript))) }

func buildFromPackages(ctx context.Context, component string) (string, error) {
	return testbin.Cached("sql-"+component+"-"+hashPackagesScript(), func(outputPath string) error {
		if output, err := exec.CommandContext(ctx, "sh", "-c", packagesScript, "sh", component, outputPath).CombinedOutput(); err != nil {
			return fmt.Errorf("building the %s from packages, which needs apt-get and micromamba: %w\n%s", component, err, output)
		}
		return nil
	})
}

// Docker is a connection to a Docker daemon that has the server images.
type Docker struct {
	image      string // Empty for the official images.
	stopDaemon func()

	mu      sync.Mutex
	servers []*Server
}

// Connect finds or starts a daemon, and builds the image unless it is cached. Call it once per process, because it
// configures testcontainers-go through environment variables.
func Connect(ctx context.Context) (*Docker, error) {
	d := &Docker{stopDaemon: func() {}}
	_, err := os.Stat("/var/run/docker.sock")
	needsPrivateDaemon := err != nil && os.Getenv("DOCKER_HOST") == ""
	images := os.Getenv("QUORATE_SQL_IMAGES")
	if images != "" && images != "official" && images != "packages" {
		return nil, fmt.Errorf("QUORATE_SQL_IMAGES must be official or packages, got %q", images)
	}
	if needsPrivateDaemon {
		if d.stopDaemon, err = startDaemon(ctx); err != nil {
			return nil, err
		}
	}
	if images == "packages" || (images == "" && needsPrivateDaemon) {
		d.image = "quorate-sql:" + hashPackagesScript()
		if err := importImage(ctx, d.image); err != nil {
			d.Close()
			return nil, err
		}
	}
	return d, nil
}

// Close stops every server, and the daemon if it is a private one.
func (d *Docker) Close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range d.servers {
		s.Stop()
	}
	d.stopDaemon()
}

// daemonScript is PID 1 of the daemon's namespaces. It exits when its standard input is closed, which happens even if
// the test is killed. The kernel then kills all other processes in the PID namespace.
const daemonScript = `set -e
mount -t tmpfs none /run
mount -t tmpfs none /opt
echo "{\"deprecated-key-path\": \"$1/key.json\"}" >/run/daemon.json
dockerd --config-file /run/daemon.json --data-root "$1/data" --host "unix://$1/sock" --cgroup-parent "$2" \
	--bridge none --iptables=false --ip-forward=false --ip-masq=false --oom-score-adjust 0 &
read _`

func startDaemon(ctx context.Context) (stop func(), err error) {
	if os.Geteuid() != 0 {
		return nil, errors.New("no Docker daemon was found, and starting a private one requires root")
	}
	installDirectory, err := buildFromPackages(ctx, "daemon")
	if err != nil {
		return nil, err
	}
	stateDirectory, lock, err := lockStateDirectory(filepath.Dir(installDirectory))
	if err != nil {
		return nil, err
	}
	defer lock.Close() // The daemon inherits it.
	log, err := os.Create(filepath.Join(stateDirectory, "log"))
	if err != nil {
		return nil, err
	}
	defer log.Close()

	cgroup := "/quorate-" + filepath.Base(stateDirectory)
	libraries, _ := filepath.Glob(installDirectory + "/*lib/*-linux-*")
	usrLibraries, _ := filepath.Glob(installDirectory + "/usr/lib/*-linux-*")
	cmd := exec.Command("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc",
		"sh", "-c", daemonScript, "sh", stateDirectory, cgroup)
	cmd.Env = []string{
		"PATH=" + installDirectory + "/usr/sbin:" + installDirectory + "/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin",
		"LD_LIBRARY_PATH=" + strings.Join(append(libraries, usrLibraries...), ":"),
	}
	cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = log, log, []*os.File{lock}
	input, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	stop = func() {
		_ = input.Close()
		_ = cmd.Wait()
		removeCgroups(cgroup)
	}
	err = errors.Join(os.Setenv("DOCKER_HOST", "unix://"+stateDirectory+"/sock"),
		os.Setenv("TESTCONTAINERS_RYUK_DISABLED", "true"), pruneContainers(ctx))
	if err != nil {
		stop()
		output, _ := os.ReadFile(log.Name())
		return nil, fmt.Errorf("starting dockerd: %w\n%s", err, output)
	}
	return stop, nil
}

// lockStateDirectory returns a directory for the daemon's state, and holds an flock on it. The directory is reused so
// that the image stays cached. Concurrent runs get different directories.
func lockStateDirectory(cache string) (string, *os.File, error) {
	for i := 0; ; i++ {
		stateDirectory := filepath.Join(cache, fmt.Sprint("docker-", i))
		if err := os.MkdirAll(stateDirectory, 0o755); err != nil {
			return "", nil, err
		}
		lock, err := os.Open(stateDirectory)
		if err != nil {
			return "", nil, err
		}
		if err = syscall.Flock(int(lock.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); err == nil {
			return stateDirectory, lock, nil
		}
		_ = lock.Close()
		if !errors.Is(err, syscall.EWOULDBLOCK) {
			return "", nil, err
		}
	}
}

// removeCgroups removes the daemon's empty cgroups, under cgroup v1 or v2.
func removeCgroups(parent string) {
	for _, pattern := range []string{parent + "/*", parent, "/*" + parent + "/*", "/*" + parent} {
		groups, _ := filepath.Glob("/sys/fs/cgroup" + pattern)
		for _, group := range groups {
			_ = syscall.Rmdir(group)
		}
	}
}

// pruneContainers waits until the private daemon responds, and removes the containers of a killed run.
func pruneContainers(ctx context.Context) error {
	api, err := client.New(client.FromEnv)
	if err != nil {
		return err
	}
	defer api.Close()
	return waitUntil(ctx, "dockerd to respond", func(ctx context.Context) error {
		_, err := api.ContainerPrune(ctx, client.ContainerPruneOptions{})
		return err
	})
}

func importImage(ctx context.Context, name string) error {
	api, err := client.New(client.FromEnv)
	if err != nil {
		return err
	}
	defer api.Close()
	if _, err := api.ImageInspect(ctx, name); err == nil {
		return nil
	}
	path, err := buildFromPackages(ctx, "image")
	if err != nil {
		return err
	}
	archive, err := os.Open(path)
	if err != nil {
		return err
	}
	defer archive.Close()
	progress, err := api.ImageImport(ctx, client.ImageImportSource{Source: archive, SourceName: "-"}, name, client.ImageImportOptions{
		Changes: []string{"ENV PATH=/opt/mysql/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
	})
	if err != nil {
		return err
	}
	defer progress.Close()
	report, _ := io.ReadAll(progress)
	if _, err := api.ImageInspect(ctx, name); err != nil {
		return fmt.Errorf("importing the image: %w\n%s", err, report)
	}
	return nil
}

// waitUntil calls [testutil.Poll] with a timeout of three minutes.
func waitUntil(ctx context.Context, description string, check func(context.Context) error) error {
	const timeout = 3 * time.Minute
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return testutil.Poll(ctx, description, timeout, check)
}
