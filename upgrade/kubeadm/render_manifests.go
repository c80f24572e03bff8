package kubeadm

import (
	"context"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

// renderedTargets is the target state of a node's static pods and the add-ons.
type renderedTargets struct {
	// current and target hold the manifests by pod name. A target includes the kept edits.
	current, target map[string]manifests.Manifest
	// files maps file names to the text of each target and of the configuration that it was rendered from.
	files map[string][]byte
	// addons holds the add-ons that kubeadm will upgrade.
	addons map[string]addonTarget
	// edits holds the edits of the pods and the add-ons.
	edits []edit
}

// kubeadmOutput is what kubeadm renders from one configuration.
type kubeadmOutput struct {
	pods map[string]manifests.Manifest
	// addons holds the YAML objects of each add-on, as kubeadm prints them.
	addons map[string][]byte
}

// renderTargets renders the given static pods and in.addons with kubeadm, and merges the kept edits into them.
func (n Node) renderTargets(ctx context.Context, s upgrade.State, in renderInputs, pods []string) (targets renderedTargets, err error) {
	config, err := n.formatInitConfig(in.node, in.cluster, in.options().Patches)
	if err != nil {
		return targets, err
	}
	configured, err := n.renderWithKubeadm(ctx, s, in, config, pods)
	if err != nil {
		return targets, err
	}
	record, err := n.loadKeptEdits(ctx)
	if err != nil {
		return targets, err
	}
	renderDefaults := sync.OnceValues(func() (kubeadmOutput, error) {
		config, err := n.formatInitConfig(in.node, removeCustomizations(in.cluster), nil)
		if err != nil {
			return kubeadmOutput{}, err
		}
		return n.renderWithKubeadm(ctx, s, in, config, pods)
	})

	targets = renderedTargets{
		current: map[string]manifests.Manifest{}, target: map[string]manifests.Manifest{},
		files: map[string][]byte{initConfigFile: config}, addons: map[string]addonTarget{},
	}
	for _, pod := range pods {
		file, err := in.manifestDir.Find(pod)
		if err != nil {
			return targets, err
		}
		merged, edits, err := n.mergeEdits(manifestComparison{
			component: pod, current: file.Manifest, target: configured.pods[pod], record: record, etcdPatchImage: n.EtcdPatchImage,
			renderDefaults: func() (manifests.Manifest, error) {
				defaults, err := renderDefaults()
				return defaults.pods[pod], err
			},
		})
		if err != nil {
			return targets, err
		}
		targets.current[pod], targets.target[pod], targets.files[pod+".yaml"] = file.Manifest, merged, merged.Bytes()
		targets.edits = append(targets.edits, edits...)
	}
	for _, addon := range in.addons {
		target, err := n.computeAddonTarget(ctx, in.client.AppsV1().RESTClient(), addon, configured, record, renderDefaults)
		if err != nil {
			return targets, wrapWithName(addon, err)
		}
		targets.addons[addon], targets.edits = target, append(targets.edits, target.edits...)
	}
	return targets, nil
}

// computeAddonTarget compares an add-on with kubeadm's output, and validates the result with a server-side dry run.
func (n Node) computeAddonTarget(
	ctx context.Context, client rest.Interface, addon string, configured kubeadmOutput, record keptEdits,
	renderDefaults func() (kubeadmOutput, error),
) (addonTarget, error) {
	current, replaced, err := fetchAddon(ctx, client, addon, configured.addons[addon])
	if err != nil {
		return addonTarget{}, err
	}
	target, err := n.mergeAddonEdits(addon, current, replaced, record, func() (state addonState, err error) {
		defaults, err := renderDefaults()
		if err == nil {
			_, state, err = fetchAddon(ctx, client, addon, defaults.addons[addon])
		}
		return state, err
	})
	if err == nil && reportEdits(target.edits).Healthy() {
		err = checkWorkloadPatch(ctx, client, addon, target.patch)
	}
	return target, err
}

// removeCustomizations returns a copy of a ClusterConfiguration from which kubeadm renders its defaults.
func removeCustomizations(cluster object) object {
	cluster = runtime.DeepCopyJSON(cluster)
	delete(cluster, "imageRepository")
	for _, component := range [][]string{{"apiServer"}, {"controllerManager"}, {"scheduler"}, {"etcd", "local"}, {"dns"}} {
		for _, field := range []string{"extraArgs", "extraVolumes", "extraEnvs", "imageRepository", "imageTag"} {
			unstructured.RemoveNestedField(cluster, append(component, field)...)
		}
	}
	return cluster
}

// formatInitConfig returns an InitConfiguration for the node, followed by the ClusterConfiguration at the target version.
func (n Node) formatInitConfig(info nodeInfo, clusterConfig object, patches *patchOptions) ([]byte, error) {
	address, portText, err := net.SplitHostPort(info.Address)
	port, portErr := strconv.Atoi(portText)
	if err != nil || portErr != nil {
		return nil, upgrade.Invalidf(ReasonNotControlPlane, "annotation %s must be HOST:PORT, got %q", addressAnnotation, info.Address).
			On(apiServer)
	}
	initDocument, err := yaml.Marshal(object{
		"apiVersion": clusterConfig["apiVersion"], "kind": "InitConfiguration", "patches": patches,
		"localAPIEndpoint": object{"advertiseAddress": address, "bindPort": port},
		"nodeRegistration": object{"name": info.Name, "criSocket": info.RuntimeEndpoint},
	})
	if err != nil {
		return nil, err
	}
	clusterConfig = maps.Clone(clusterConfig)
	clusterConfig["kubernetesVersion"] = n.targetVersion()

	// "kubeadm init" rejects removed kubeadm feature gates, whereas "kubeadm upgrade" only warns about them.
	// RootlessControlPlane is the only gate that affects the manifests.
	gates := asObject(clusterConfig["featureGates"])
	delete(clusterConfig, "featureGates")
	if gates["RootlessControlPlane"] == true {
		return nil, upgrade.BadInput("featureGates.RootlessControlPlane is true, but kubeadm's dry run renders pods that run as root").
			On("ConfigMap kubeadm-config").WithHint("upgrade this cluster with kubeadm upgrade, or disable the feature gate")
	}
	clusterDocument, err := yaml.Marshal(clusterConfig)
	return slices.Concat(initDocument, []byte("---\n"), clusterDocument), err
}
