package lab

import (
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"
)

// Paths on every node.
const (
	// KubeadmConfig is the configuration with which the node ran kubeadm init or join.
	KubeadmConfig = "/etc/lab/kubeadm.yaml"
	// UpgradeConfig is an UpgradeConfiguration for a non-interactive upgrade to [New].
	UpgradeConfig = "/etc/lab/upgrade.yaml"
	// UnpinnedUpgradeConfig is [UpgradeConfig] without apply.kubernetesVersion.
	UnpinnedUpgradeConfig = "/etc/lab/upgrade-unpinned.yaml"
	// PatchesDir holds [Options.Patches].
	PatchesDir = "/etc/lab/patches"

	pkiDirectory = "/etc/kubernetes/pki/"
	kubeadmAPI   = "apiVersion: kubeadm.k8s.io/v1beta4\n"
)

// UpgradeConfigFor returns the path, on every node, of [UpgradeConfig] with
// apply.kubernetesVersion set to version, which is one of [Options.Releases].
func UpgradeConfigFor(version string) string { return "/etc/lab/upgrade-" + version + ".yaml" }

// kubeletConfig lets a kubelet share a kernel and a disk with others.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: [none]
featureGates: {KubeletInUserNamespace: true}
oomScoreAdj: 0
failSwapOn: false
failCgroupV1: false
resolvConf: ""
maxPods: 250
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: "0%", nodefs.available: "0%", imagefs.available: "0%", nodefs.inodesFree: "0%"}
`

// proxyConfig prevents kube-proxy from changing kernel-wide settings.
const proxyConfig = `apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: nftables
oomScoreAdj: 0
conntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
`

// mergeYAML merges the YAML of extra into that of base: maps are merged by key, and other values are replaced.
func mergeYAML(base, extra string) (string, error) {
	var into, from map[string]any
	if err := errors.Join(yaml.Unmarshal([]byte(base), &into), yaml.Unmarshal([]byte(extra), &from)); err != nil {
		return "", err
	}
	mergeMaps(into, from)
	text, err := yaml.Marshal(into)
	return string(text), err
}

func mergeMaps(into, from map[string]any) {
	for key, value := range from {
		old, wasMap := into[key].(map[string]any)
		if sub, isMap := value.(map[string]any); wasMap && isMap {
			mergeMaps(old, sub)
		} else {
			into[key] = value
		}
	}
}

func (c *Cluster) formatPatches() string {
	if len(c.opts.Patches) == 0 {
		return "null"
	}
	return "{directory: " + PatchesDir + "}"
}

// formatRegistration returns the fields that InitConfiguration and JoinConfiguration share.
func (n *Node) formatRegistration() string {
	taints := ""
	if n.cluster.opts.Workers == 0 {
		taints = ", taints: []"
	}
	return fmt.Sprintf("nodeRegistration: {criSocket: 'unix://%s'%s}\npatches: %s\n", CRISocket, taints, n.cluster.formatPatches())
}

// configure writes the files, and imports the image, that Options specifies for every node.
func (n *Node) configure(ctx context.Context) error {
	c, skip, ignore := n.cluster, "[addon]", "[SystemVerification, CoreDNSUnsupportedPlugins, CoreDNSMigration]"
	if c.opts.Addons {
		skip, ignore = "[]", "[SystemVerification]"
	}
	common := fmt.Sprintf("ignorePreflightErrors: %s, skipPhases: %s, patches: %s", ignore, skip, c.formatPatches())
	writeUpgradeConfig := func(name, versionField string) error {
		return n.writeFile(ctx, name, fmt.Sprintf(
			"%skind: UpgradeConfiguration\napply: {%sforceUpgrade: true, %s}\nnode: {%s}\n", kubeadmAPI, versionField, common, common))
	}
	err := errors.Join(writeUpgradeConfig(UpgradeConfig, "kubernetesVersion: "+New+", "), writeUpgradeConfig(UnpinnedUpgradeConfig, ""))
	for _, version := range c.opts.Releases {
		err = errors.Join(err, writeUpgradeConfig(UpgradeConfigFor(version), "kubernetesVersion: "+version+", "))
	}
	for name, text := range c.opts.Patches {
		err = errors.Join(err, n.writeFile(ctx, path.Join(PatchesDir, name), text))
	}
	for name, text := range c.opts.Files {
		err = errors.Join(err, n.writeFile(ctx, name, text))
	}
	if err != nil {
		return err
	}
	initial := releaseTable[c.opts.Version]
	if err := pollUntil(ctx, "containerd on "+n.Name, func(ctx context.Context) error {
		_, err := n.Host().Stat(ctx, CRISocket)
		return err
	}); err != nil || !n.isControlPlane() || c.opts.EtcdVersion == initial.etcdVersion {
		return err
	}
	return n.importImage(ctx, Image{[]string{initial.etcdImage()}, []string{c.etcdPath}})
}

func (n *Node) isControlPlane() bool { return strings.HasPrefix(n.Name, "cp") }

// runKubeadmInit makes n the first control-plane node.
func (n *Node) runKubeadmInit(ctx context.Context) error {
	c := n.cluster
	base := fmt.Sprintf("%skind: ClusterConfiguration\nkubernetesVersion: %s\ncontrolPlaneEndpoint: %s\n", kubeadmAPI,
		c.opts.Version, Endpoint)
	if etcd := c.Node("etcd"); etcd != nil {
		base += fmt.Sprintf("etcd: {external: {endpoints: ['https://%s:2379'], caFile: %[2]setcd/ca.crt, certFile: %[2]sapiserver-etcd-client.crt, keyFile: %[2]sapiserver-etcd-client.key}}", etcd.IP, pkiDirectory)
	}
	cluster, err := mergeYAML(base, c.opts.ClusterConfiguration)
	if err != nil {
		return fmt.Errorf("Options.ClusterConfiguration: %w", err)
	}
	kubelet, err := mergeYAML(kubeletConfig, c.opts.KubeletConfiguration)
	if err != nil {
		return fmt.Errorf("Options.KubeletConfiguration: %w", err)
	}
	skip := "preflight, show-join-command"
	if !c.opts.Addons {
		skip += ", addon"
	}
	first := fmt.Sprintf("%skind: InitConfiguration\nlocalAPIEndpoint: {advertiseAddress: %s}\nbootstrapTokens: [{token: %s}]\nskipPhases: [%s]\n%s",
		kubeadmAPI, n.IP, c.bootstrapToken, skip, n.formatRegistration())
	return n.runKubeadm(ctx, "init", strings.Join([]string{first, cluster, kubelet, proxyConfig}, "---\n"))
}

// Join runs the node's own kubeadm join, with a bootstrap token, and waits until the node is Ready.
func (n *Node) Join(tb testing.TB) {
	tb.Helper()
	mustRunWithTimeout(tb, func(ctx context.Context) error {
		if err := n.runKubeadmJoin(ctx); err != nil {
			return err
		}
		return n.waitUntilReady(ctx)
	})
}

func (n *Node) runKubeadmJoin(ctx context.Context) error {
	c := n.cluster
	// kubeadm would wait for the signature too, but it polls only every five seconds.
	if err := pollUntil(ctx, "cluster-info to be signed", func(ctx context.Context) error {
		info, err := c.client.CoreV1().ConfigMaps(metav1.NamespacePublic).Get(ctx, "cluster-info", metav1.GetOptions{})
		if id, _, _ := strings.Cut(c.bootstrapToken, "."); err == nil && info.Data["jws-kubeconfig-"+id] == "" {
			return errors.New("no signature")
		}
		return err
	}); err != nil {
		return err
	}
	config := fmt.Sprintf("%skind: JoinConfiguration\ndiscovery: {bootstrapToken: {apiServerEndpoint: '%s', token: %s, unsafeSkipCAVerification: true}}\nskipPhases: [preflight]\n%s",
		kubeadmAPI, Endpoint, c.bootstrapToken, n.formatRegistration())
	if n.isControlPlane() {
		config += "controlPlane: {localAPIEndpoint: {advertiseAddress: " + n.IP + "}}\n"
	}
	return n.runKubeadm(ctx, "join", config)
}

func (n *Node) runKubeadm(ctx context.Context, verb, config string) error {
	c := n.cluster
	if n.isControlPlane() {
		for name, text := range c.sharedPKI {
			if err := n.writeFile(ctx, pkiDirectory+name, text); err != nil {
				return err
			}
		}
		if err := c.configureBalancer(ctx, "set server api/"+n.Name+" state ready"); err != nil {
			return err
		}
	}
	if err := n.writeFile(ctx, KubeadmConfig, config); err != nil {
		return err
	}
	return runCommand(n.Command(ctx, "sh", "-c", `unset KUBECONFIG; kubeadm "$@" >/var/log/kubeadm.log 2>&1 || { cat /var/log/kubeadm.log; exit 1; }`,
		n.Name, verb, "--config", KubeadmConfig, "--v=1"))
}

// loadSharedPKI reads the named PKI files of the node, for the control-plane nodes that join later.
func (n *Node) loadSharedPKI(ctx context.Context, names ...string) (err error) {
	for _, name := range names {
		if n.cluster.sharedPKI[name], err = n.readFile(ctx, pkiDirectory+name); err != nil {
			return err
		}
	}
	return nil
}

// startExternalEtcd makes n an external etcd, with kubeadm's certificates.
func (n *Node) startExternalEtcd(ctx context.Context) error {
	for _, cert := range []string{"etcd-ca", "etcd-server", "apiserver-etcd-client"} {
		if err := runCommand(n.Command(ctx, "kubeadm", "init", "phase", "certs", cert, "--kubernetes-version",
			n.cluster.opts.Version)); err != nil {
			return err
		}
	}
	return errors.Join(n.loadSharedPKI(ctx, "etcd/ca.crt", "apiserver-etcd-client.crt", "apiserver-etcd-client.key"),
		n.addService(ctx, "etcd", fmt.Sprintf("exec '%s' --name=etcd --data-dir=/var/lib/etcd --client-cert-auth "+
			"--listen-client-urls=https://0.0.0.0:2379 --advertise-client-urls=https://%s:2379 "+
			"--trusted-ca-file=%[3]setcd/ca.crt --cert-file=%[3]setcd/server.crt --key-file=%[3]setcd/server.key", n.cluster.etcdPath, n.IP, pkiDirectory)))
}
