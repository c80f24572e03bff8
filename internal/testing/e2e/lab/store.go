package lab

import (
	"bytes"
	"context"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/internal/testing/testbin"
)

// Images that a node has with the default [Options.Releases], beside those of Kubernetes.
const (
	// PauseImage does nothing until SIGTERM. It serves as a workload, and every node has it.
	PauseImage = "registry.k8s.io/pause:3.10.2"
	// OldEtcdImage is the default of kubeadm [Old]. It holds [testbin.Etcd36], or [Options.EtcdVersion].
	OldEtcdImage = "registry.k8s.io/etcd:3.6.8-0"
	// PatchedEtcdImage has the tag of the minimum patch for an upgrade to etcd 3.7.
	// It holds [testbin.Etcd36], and every node has it.
	PatchedEtcdImage = "registry.k8s.io/etcd:3.6.11-0"
	// NewEtcdImage is the default of kubeadm [New]. It holds [testbin.Etcd37].
	NewEtcdImage = "registry.k8s.io/etcd:3.7.0-0"
)

// storeSources determine the content of the image store, so their digest is its cache key.
//
//go:embed store.go image.go programs/pause programs/coredns
var storeSources embed.FS

// buildImagePrograms builds or fetches the programs of the standard images of releases.
// The builds are sequential, because each uses every core and they share packages.
func buildImagePrograms(ctx context.Context, releases []string) ([]Image, error) {
	pause, pauseErr := buildProgram(ctx, "pause")
	coredns, corednsErr := buildProgram(ctx, "coredns")
	etcd36, etcdErr := testbin.Etcd(testbin.Etcd36).Build(ctx)
	if err := errors.Join(pauseErr, corednsErr, etcdErr); err != nil {
		return nil, err
	}
	var images []Image
	add := func(name string, programs ...string) {
		index := slices.IndexFunc(images, func(image Image) bool { return slices.Equal(image.Programs, programs) })
		if index < 0 {
			images = append(images, Image{[]string{name}, programs})
		} else if !slices.Contains(images[index].Names, name) {
			images[index].Names = append(images[index].Names, name)
		}
	}
	add(PauseImage, pause)
	add(PatchedEtcdImage, etcd36)
	for _, version := range releases {
		r := releaseTable[version]
		etcd, etcdErr := testbin.Etcd(r.etcdVersion).Build(ctx)
		bin, err := installKubernetes(ctx, version)
		if err := errors.Join(etcdErr, err); err != nil {
			return nil, err
		}
		add(r.etcdImage(), etcd)
		add("registry.k8s.io/pause:"+r.pauseTag, pause)
		add("registry.k8s.io/coredns/coredns:"+r.corednsTag, coredns)
		add("registry.k8s.io/kube-proxy:"+version, filepath.Join(bin, "kube-proxy"), "/usr/sbin/nft")
		for _, name := range []string{"kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
			add("registry.k8s.io/"+name+":"+version, filepath.Join(bin, name))
		}
	}
	return images, nil
}

// ensureImageStore returns a containerd root directory with the standard images of releases unpacked in it.
func ensureImageStore(ctx context.Context, releases []string) (string, error) {
	containerd, err := buildContainerd(ctx)
	if err != nil {
		return "", err
	}
	key := sha256.New()
	err = fs.WalkDir(storeSources, ".", func(path string, _ fs.DirEntry, err error) error {
		source, _ := storeSources.ReadFile(path) // A directory adds nothing.
		key.Write(source)
		return err
	})
	if err != nil {
		return "", err
	}
	fmt.Fprintln(key, testbin.Etcd36, containerd)
	for _, version := range releases {
		fmt.Fprintln(key, version, releaseTable[version])
	}
	return testbin.Cached(fmt.Sprintf("images-%.6x", key.Sum(nil)), func(root string) error { return populateImageStore(ctx, root, releases, containerd) })
}

// storeConfig disables the plugins that write outside containerd's root and state directories.
const storeConfig = `version = 3
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime", "io.containerd.cri.v1.images",
  "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]
`

func populateImageStore(ctx context.Context, root string, releases []string, containerd map[string]string) error {
	images, err := buildImagePrograms(ctx, releases)
	if err != nil {
		return err
	}
	state, err := os.MkdirTemp("", "containerd")
	if err != nil {
		return err
	}
	defer os.RemoveAll(state)
	config, socket := filepath.Join(state, "config.toml"), filepath.Join(state, "sock")
	if err := os.WriteFile(config, []byte(storeConfig), 0o600); err != nil {
		return err
	}
	daemon := exec.CommandContext(ctx, containerd["containerd"], "--config", config, "--root", root, "--state", state, "--address", socket)
	daemon.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if err := daemon.Start(); err != nil {
		return err
	}
	var group errgroup.Group
	group.SetLimit(3)
	err = pollUntil(ctx, "containerd", func(context.Context) error { _, err := os.Stat(socket); return err })
	for _, image := range images {
		group.Go(func() error {
			var archive bytes.Buffer
			if err := image.writeArchive(&archive); err != nil {
				return err
			}
			ctr := exec.CommandContext(ctx, containerd["ctr"], append([]string{"--address", socket}, importArgs()...)...)
			ctr.Stdin = &archive
			return runCommand(ctr)
		})
	}
	return errors.Join(err, group.Wait(), daemon.Process.Signal(syscall.SIGTERM), daemon.Wait())
}

func importArgs() []string {
	return []string{"--namespace", "k8s.io", "images", "import", "--local", "-"}
}

// cloneStore copies the image store for a node. Layers are immutable, so they are hard-linked
// and share disk space and page cache. Only the databases are copied.
func cloneStore(store, target string) error {
	return filepath.WalkDir(store, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		clone := filepath.Join(target, path[len(store):])
		switch {
		case entry.IsDir():
			return os.MkdirAll(clone, 0o755)
		case filepath.Ext(path) == ".db":
			data, err := os.ReadFile(path)
			return errors.Join(err, os.WriteFile(clone, data, 0o600))
		default:
			return os.Link(path, clone)
		}
	})
}
