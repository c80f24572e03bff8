package kubeadm

import (
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// BundleAttachment is the name under which a backup stores the result of [CollectBundle].
const BundleAttachment = "kubeadm"

const (
	// kubeletFlagsPath holds the flags that kubeadm passes to the kubelet.
	kubeletFlagsPath = kubeletDirectory + "/kubeadm-flags.env"
	// kubeletClientPath is a symbolic link to the kubelet's client certificate and key.
	kubeletClientPath = kubeletDirectory + "/pki/kubelet-client-current.pem"
)

// nodeFiles are the files of a control-plane node that no manifest refers to.
var nodeFiles = []string{
	adminKubeconfigPath, "/etc/kubernetes/super-admin.conf", kubeletKubeconfigPath, keptEditsFile,
	kubeletDirectory + "/config.yaml", kubeletDirectory + "/instance-config.yaml", kubeletFlagsPath, kubeletClientPath,
}

// CollectBundle reads the files from which [Restore] rebuilds control-plane nodes. h is any control-plane node, or nil
// for this machine. The result is a tar archive that contains private keys, so store it encrypted. It holds:
//   - the certificates directory and the kubeconfigs
//   - the static pod manifests, and the files that their flags name, such as the encryption configuration
//   - the other files, up to 1 MiB each, of the read-only volumes that contain those files
//   - the kubelet's configuration
//   - kubeadm's ClusterConfiguration, if the apiserver responds; a restore does not need it, as etcd's data has it too
//
// The bytes are the same in every call until one of these changes.
func CollectBundle(ctx context.Context, h host.Host) ([]byte, error) {
	n := Node{Host: h}
	info, dir, err := n.discoverNode(ctx)
	if err != nil {
		return nil, err
	}
	b, err := collectBundle(ctx, n.host(), info, dir)
	if err != nil {
		return nil, err
	}
	if member, err := dir.Find(etcd); err == nil {
		if b.ClusterID, err = etcdutil.ReadClusterID(ctx, n.host(), locateEtcdStorage(member.Manifest).dataDirectory); err != nil {
			return nil, err
		}
	}
	if client, err := n.newClientset(ctx, info); err == nil {
		if cluster, err := fetchClusterConfiguration(ctx, client.CoreV1()); err == nil {
			b.clusterConfiguration, _ = yaml.Marshal(cluster) // It was decoded from YAML.
		}
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return b.encode()
}

// collectBundle reads the files of the node whose manifests are dir.
func collectBundle(ctx context.Context, h host.Host, info nodeInfo, dir manifests.Dir) (bundle, error) {
	c := bundleCollector{host: h, modes: map[string]fs.FileMode{}}
	files, trees := listReferencedPaths(dir)
	for _, tree := range trees {
		if err := c.addTree(ctx, tree); err != nil {
			return bundle{}, err
		}
	}
	for _, name := range slices.Concat(files, nodeFiles) {
		if _, isListed := c.modes[name]; isListed {
			continue
		}
		file, err := h.Stat(ctx, name)
		if err == nil && file.Mode.IsRegular() {
			err = c.addFile(name, file)
		}
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return bundle{}, err
		}
	}
	b := bundle{bundleHeader: bundleHeader{Version: bundleVersion, Node: info}}
	var err error
	if b.files, err = c.readFiles(ctx); err != nil {
		return b, err
	}
	for _, file := range dir.Files {
		if content := file.Manifest.Bytes(); len(content) > 0 {
			b.files[path.Join(info.ManifestDir, path.Base(file.Path))] = bundleFile{content, 0o600}
		}
	}
	return b, nil
}

// listReferencedPaths returns the node's paths of the input files that the flags of the static pods name, and of the
// read-only volumes that contain them. A configuration file can refer to other files of its volume.
func listReferencedPaths(dir manifests.Dir) (files, trees []string) {
	for _, file := range dir.Files {
		pod := file.Manifest.Pod()
		container := podflags.FindContainer(pod, pod.Name)
		for flag, value := range podflags.Parse(pod, pod.Name) {
			hostPath := resolveHostPath(pod, container, value)
			if !path.IsAbs(value) || hostPath == "" || flag == "audit-log-path" || flag == "log-file" || flag == "log-outputs" {
				continue
			}
			files = append(files, hostPath)
			trees = append(trees, listReadOnlyParents(pod, container, hostPath)...)
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(files))), slices.Compact(slices.Sorted(slices.Values(trees)))
}

// listReadOnlyParents returns the node's paths of the container's read-only volumes that contain hostPath.
// It omits the operating system's trust stores.
func listReadOnlyParents(pod *corev1.Pod, container corev1.Container, hostPath string) (parents []string) {
	for _, mount := range container.VolumeMounts {
		parent := resolveHostPath(pod, container, mount.MountPath)
		isInParent := func(name string) bool { return strings.HasPrefix(name+"/", strings.TrimSuffix(parent, "/")+"/") }
		hasTrustStore := isInParent("/etc/ssl/certs") || slices.ContainsFunc(caDirectories, isInParent)
		if mount.ReadOnly && parent != hostPath && isInParent(hostPath) && !hasTrustStore {
			parents = append(parents, parent)
		}
	}
	return parents
}

// bundleCollector lists the files of a bundle, and then reads them.
type bundleCollector struct {
	host      host.Host
	modes     map[string]fs.FileMode
	totalSize int64
}

func (c *bundleCollector) addFile(name string, file host.File) error {
	if _, isListed := c.modes[name]; !isListed {
		c.modes[name], c.totalSize = file.Mode.Perm(), c.totalSize+file.Size
	}
	if c.totalSize > maxBundleSize {
		return upgrade.Invalidf(host.ReasonFileTooLarge, "the files of the bundle exceed %d bytes", maxBundleSize).On(name).
			WithHint("move unrelated files out of the static pods' read-only volumes")
	}
	return nil
}

// addTree adds the files below directory, except for hidden and large ones. It follows no link to a directory.
func (c *bundleCollector) addTree(ctx context.Context, directory string) error {
	entries, err := c.host.ReadDir(ctx, directory)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		switch name := path.Join(directory, entry.Name); {
		case err != nil || strings.HasPrefix(entry.Name, "."):
		case entry.Mode.IsDir() && !entry.Link && name != "/etc/kubernetes/tmp": // kubeadm keeps copies of etcd's data there.
			err = c.addTree(ctx, name)
		case entry.Mode.IsRegular() && entry.Size <= maxFileSize:
			err = c.addFile(name, entry)
		}
	}
	return err
}

func (c *bundleCollector) readFiles(ctx context.Context) (map[string]bundleFile, error) {
	var (
		mutex sync.Mutex
		reads errgroup.Group
		files = map[string]bundleFile{}
	)
	reads.SetLimit(pki.MaxConcurrentFiles)
	for name := range c.modes {
		reads.Go(func() error {
			content, err := host.ReadFile(ctx, c.host, name, maxBundleSize)
			mutex.Lock()
			defer mutex.Unlock()
			files[name] = bundleFile{content, c.modes[name]}
			return err
		})
	}
	return files, reads.Wait()
}
