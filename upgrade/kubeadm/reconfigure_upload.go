package kubeadm

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// storedConfig is the ConfigMap kubeadm-config, with its decoded ClusterConfiguration.
type storedConfig struct {
	client    corev1client.CoreV1Interface
	configMap *corev1.ConfigMap
	cluster   object
}

func (r Rolling) fetchStoredConfig(ctx context.Context) (stored storedConfig, err error) {
	client, err := r.Connect(ctx)
	if err != nil {
		return stored, err
	}
	stored.client = client.CoreV1()
	stored.configMap, stored.cluster, err = fetchKubeadmConfig(ctx, stored.client)
	return stored, err
}

// newUpdateAction returns an action that replaces the ClusterConfiguration, unless the ConfigMap changes before it.
func (c storedConfig) newUpdateAction(id, summary string, text []byte) upgrade.Action {
	return upgrade.Action{ID: id, Summary: summary, Repeatable: true, Run: func(ctx context.Context) error {
		c.configMap.Data[clusterConfigurationKind] = string(text)
		_, err := c.client.ConfigMaps(metav1.NamespaceSystem).Update(ctx, c.configMap, metav1.UpdateOptions{})
		return err
	}}
}

func (c Reconfigure) uploadConfig(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	change, err := c.loadChange(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	stored, err := c.Rolling.fetchStoredConfig(ctx)
	if err != nil || computeDigest(stored.cluster) == change.To {
		return upgrade.Done("kubeadm-config has the new configuration"), err
	}
	desired, err := c.computeDesired(stored.cluster)
	if err != nil || computeDigest(stored.cluster) != change.From || computeDigest(desired) != change.To {
		return upgrade.Decision{}, upgrade.Errorf(upgrade.Failed, host.ReasonFileChanged,
			"kubeadm-config or the requested change was modified during the run").WithHint("review that modification, then run again")
	}
	text, err := yaml.Marshal(desired)
	return upgrade.Do(stored.newUpdateAction(uploadAction, "update kubeadm-config", text)), err
}

func (c Reconfigure) previewUpload(ctx context.Context, _ upgrade.State) ([]upgrade.Action, error) {
	diff, err := c.Diff(ctx)
	if diff == "" {
		return nil, err
	}
	return []upgrade.Action{{Summary: "update kubeadm-config", Diff: diff}}, err
}

func (c Reconfigure) restoreConfig(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	change, err := c.loadChange(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	stored, err := c.Rolling.fetchStoredConfig(ctx)
	switch digest := computeDigest(stored.cluster); {
	case err != nil || digest == change.From:
		return upgrade.Done("kubeadm-config has the old configuration"), err
	case digest != change.To:
		return upgrade.NoReturn("kubeadm-config was modified by another writer"), nil
	}
	var errs []error
	for _, m := range c.Rolling.ControlPlanes { // Each node has a copy.
		var previous object
		text, err := host.ReadFile(ctx, m.Host, c.newNode(m).renderedPath(s, previousConfigFile), maxConfigSize)
		if err == nil && yaml.Unmarshal(text, &previous) == nil && computeDigest(previous) == change.From {
			return upgrade.Do(stored.newUpdateAction(restoreConfigAction, "restore kubeadm-config", text)), nil
		}
		errs = append(errs, wrapWithName(m.Name, cmp.Or(err, errors.New("the file was modified"))))
	}
	return upgrade.Decision{}, fmt.Errorf("read %s: %w", previousConfigFile, errors.Join(errs...))
}

// checkServesConfigMap returns nil if the node's apiserver returns kubeadm-config with the given UID to the
// administrator. An apiserver is also ready with flags that select other data, or that lock the administrator out.
func (n Node) checkServesConfigMap(ctx context.Context, info nodeInfo, uid types.UID) error {
	client, err := n.newClientset(ctx, info)
	if err != nil {
		return err
	}
	configMap, _, err := fetchKubeadmConfig(ctx, client.CoreV1())
	if err == nil && configMap.UID != uid {
		return upgrade.Errorf(upgrade.Failed, ReasonEtcdDataChanged, "the new apiserver serves kubeadm-config with UID %s, expected %s",
			configMap.UID, uid)
	}
	return err
}
