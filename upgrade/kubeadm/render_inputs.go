package kubeadm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// renderInputs holds the clients and the state of a node and its cluster from which kubeadm renders.
type renderInputs struct {
	node        nodeInfo
	manifestDir manifests.Dir
	client      kubernetes.Interface
	kubeadm     kubeadmCLI
	config      upgradeConfig
	// cluster is the ClusterConfiguration in kubeadm-config.
	cluster object
	// verb is the subcommand of "kubeadm upgrade" for this node.
	verb string
	// isFinished means that kubeadm has completed this upgrade on the node in an earlier run.
	isFinished bool
	// addons lists the add-ons that kubeadm will upgrade.
	addons []string
}

func (in renderInputs) options() *upgradeOptions { return in.config.getOptions(in.verb) }

// listPods returns the static pods that kubeadm renders.
func (in renderInputs) listPods() []string {
	pods := []string{apiServer, controllerManager, scheduler}
	if asObject(in.cluster["etcd"])["external"] == nil && ptr.Deref(in.options().EtcdUpgrade, true) {
		pods = append(pods, etcd)
	}
	return pods
}

func (n Node) readInputs(ctx context.Context, info nodeInfo, dir manifests.Dir, config upgradeConfig) (in renderInputs, err error) {
	in = renderInputs{node: info, manifestDir: dir, config: config}
	if in.client, err = n.newClientset(ctx, info); err != nil {
		return in, err
	}
	if in.cluster, err = fetchClusterConfiguration(ctx, in.client.CoreV1()); err != nil {
		return in, err
	}
	if in.verb, in.isFinished, err = n.selectVerb(ctx, info, in.cluster); err != nil {
		return in, err
	}
	if in.addons, err = listUpgradedAddons(ctx, in); err != nil {
		return in, err
	}
	in.kubeadm, err = n.newKubeadmCLI(ctx)
	return in, err
}

// selectVerb returns verbApply for the first node of the cluster to be upgraded, and verbNode for the others.
// isFinished means that kubeadm has completed this upgrade on the node in an earlier run.
func (n Node) selectVerb(ctx context.Context, info nodeInfo, cluster object) (verb string, isFinished bool, err error) {
	if !n.peerRunsApply && !n.isTargetRecorded(cluster) {
		return verbApply, false, nil
	}
	// A node keeps its verb in a repeated run, because the two verbs can have different options.
	finishedVerb, err := host.ReadFile(ctx, n.host(), path.Join(n.StateDir, n.finishedFile()), maxFileSize)
	switch {
	case err != nil && !host.Answered(err):
		return "", false, err
	case err == nil && strings.TrimSpace(string(finishedVerb)) == verbApply:
		return verbApply, true, nil
	case err == nil || n.peerRunsApply:
		return verbNode, err == nil, nil
	}
	// An installer may write the target into kubeadm-config before any node has run apply.
	servers, err := n.observeAPIServers(ctx, info)
	mayBeUpgraded := func(server skew.Instance) bool { return n.mayRunTarget(server) && server.Emulated.IsZero() }
	if len(servers) > 0 && !slices.ContainsFunc(servers, mayBeUpgraded) {
		return verbApply, false, err
	}
	return verbNode, false, err
}

// isTargetRecorded reports whether the kubernetesVersion of a ClusterConfiguration is the target.
func (n Node) isTargetRecorded(cluster object) bool {
	recorded, err := skew.ParseKubernetes(getString(cluster, "kubernetesVersion"))
	return err == nil && recorded == n.To
}

func getCertificatesDirectory(cluster object) string {
	return cmp.Or(getString(cluster, "certificatesDir"), "/etc/kubernetes/pki")
}

func fetchClusterConfiguration(ctx context.Context, client corev1client.CoreV1Interface) (object, error) {
	_, cluster, err := fetchKubeadmConfig(ctx, client)
	return cluster, err
}

func fetchKubeadmConfig(ctx context.Context, client corev1client.CoreV1Interface) (configMap *corev1.ConfigMap, cluster object, err error) {
	configMap, err = client.ConfigMaps(metav1.NamespaceSystem).Get(ctx, "kubeadm-config", metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil, upgrade.Invalidf(ReasonNotControlPlane, "%w", err).WithHint("upload it with kubeadm init phase upload-config")
	}
	if err != nil {
		return nil, nil, fmt.Errorf("read kubeadm-config: %w", err)
	}
	if err := yaml.UnmarshalStrict([]byte(configMap.Data["ClusterConfiguration"]), &cluster); err != nil || cluster == nil {
		return nil, nil, upgrade.BadInput("parse data.ClusterConfiguration: %w", cmp.Or(err, errors.New("the value is empty"))).
			On("ConfigMap kubeadm-config")
	}
	return configMap, cluster, nil
}
