package kubeadm

import (
	"cmp"
	"context"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// Preflight is the step that runs [diagnose.Preflight] from the node. It checks the version skew against the running
// components, etcd's health, the manifests and the certificates.
type Preflight struct{ Node Node }

// Name implements [upgrade.Step].
func (p Preflight) Name() string {
	return p.Node.formatStepName(p.Node.formatPreflightName())
}

// Next implements [upgrade.Step].
func (p Preflight) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	n := p.Node
	kubeadmVersion, err := n.validateOnMachine(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	info, _, err := n.discoverNode(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	restConfig, err := n.loadRESTConfig(ctx, info)
	if err != nil {
		return upgrade.Decision{}, err
	}
	config, err := n.parseConfig()
	if err != nil {
		return upgrade.Decision{}, err
	}
	client, err := n.newClientset(ctx, info)
	if err != nil {
		return upgrade.Decision{}, err
	}
	// If kubeadm-config cannot be read, the findings of the preflight report the cause.
	verb := verbApply
	if cluster, err := fetchClusterConfiguration(ctx, client.CoreV1()); err == nil {
		if verb, _, err = n.selectVerb(ctx, info, cluster); err != nil {
			return upgrade.Decision{}, err
		}
	}
	description := n.describeUpgrade(kubeadmVersion, config.getOptions(verb))
	description.ControlPlaneOnly = true
	return diagnose.Preflight{
		Cluster: diagnose.Cluster{Config: restConfig, Machines: []diagnose.Machine{{Name: info.Name, Host: n.host()}}},
		Upgrade: description,
	}.Next(ctx, s)
}

// validateOnMachine validates the options against the kubelet's actual staticPodPath, and returns kubeadm's version.
func (n Node) validateOnMachine(ctx context.Context) (kubeadmVersion skew.Version, err error) {
	info, err := n.readKubeletPaths(ctx)
	if err := cmp.Or(n.Validate(), err, n.validateStateDir(info.ManifestDir)); err != nil {
		return skew.Version{}, err
	}
	return n.queryKubeadmVersion(ctx)
}
