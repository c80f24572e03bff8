package rotate

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// This file adds encryptionFlag to a cluster that had no encryption, and removes it in a Revert.

const (
	kubeadmConfigMap = "kubeadm-config"
	kubeadmConfigKey = "ClusterConfiguration"
)

// newFlagEdit returns the [kubeadm.Restart.Edit] that gives the apiserver's manifest the flag if stage needs it.
func (r Rotation) newFlagEdit(
	m kubeadm.Machine, stage encryptionStage,
) func(context.Context, skew.Component, manifests.Manifest) (manifests.Manifest, error) {
	return func(ctx context.Context, _ skew.Component, current manifests.Manifest) (manifests.Manifest, error) {
		record, recordErr := readRecord(ctx, m.Host, EncryptionKey)
		n, err := observeKeyNode(ctx, m)
		if err := errors.Join(recordErr, err); err != nil {
			return current, err
		}
		hasFlag := podflags.Parse(current.Pod(), string(skew.APIServer))[encryptionFlag] != ""
		isAdded := !hasFlag && r.Phase == Start
		isRemoved := hasFlag && stage == stageOldOnly && record.State != "" && newEncryptionPlan(record.Data).isFirstTime()
		if !isAdded && !isRemoved {
			return current, nil
		}
		return current.Edit(func(pod *corev1.Pod) {
			index := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == string(skew.APIServer) })
			container := &pod.Spec.Containers[max(index, 0)]
			container.Command = slices.DeleteFunc(container.Command, func(arg string) bool { return strings.HasPrefix(arg, "--"+encryptionFlag+"=") })
			if isAdded {
				container.Command = append(container.Command, "--"+encryptionFlag+"="+n.getFirstConfigPath())
			}
		})
	}
}

// setRecordedFlag sets encryptionFlag in a ClusterConfiguration, or removes it if value is empty. It returns the previous value.
func setRecordedFlag(cluster map[string]any, value string) (previous string) {
	server, _ := cluster["apiServer"].(map[string]any)
	if server == nil {
		server = map[string]any{}
	}
	cluster["apiServer"] = server
	if cluster["apiVersion"] == "kubeadm.k8s.io/v1beta3" { // It has a map of arguments, and later versions have a list.
		args, _ := server["extraArgs"].(map[string]any)
		previous, _ = args[encryptionFlag].(string)
		updated := map[string]any{}
		maps.Copy(updated, args)
		if updated[encryptionFlag] = value; value == "" {
			delete(updated, encryptionFlag)
		}
		server["extraArgs"] = updated
		return previous
	}
	args, _ := server["extraArgs"].([]any)
	args = slices.DeleteFunc(args, func(item any) bool {
		arg, _ := item.(map[string]any)
		if arg["name"] == encryptionFlag {
			previous, _ = arg["value"].(string)
		}
		return arg["name"] == encryptionFlag
	})
	if value != "" {
		args = append(args, map[string]any{"name": encryptionFlag, "value": value})
	}
	if server["extraArgs"] = args; len(args) == 0 {
		delete(server, "extraArgs")
	}
	return previous
}

// listRecordedFlagChanges returns the update of kubeadm-config that sets encryptionFlag to value, or none.
func (r Rotation) listRecordedFlagChanges(ctx context.Context, value string) ([]change, error) {
	client, err := r.Connect(ctx)
	if err != nil {
		return nil, err
	}
	configMaps := client.CoreV1().ConfigMaps(metav1.NamespaceSystem)
	configMap, err := configMaps.Get(ctx, kubeadmConfigMap, metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("read ConfigMap %s: %w", kubeadmConfigMap, err)
	}
	var cluster map[string]any
	if err := yaml.Unmarshal([]byte(configMap.Data[kubeadmConfigKey]), &cluster); err != nil || cluster == nil {
		return nil, upgrade.BadInput("data.%s of ConfigMap %s is not a YAML object", kubeadmConfigKey, kubeadmConfigMap)
	}
	if setRecordedFlag(cluster, value) == value {
		return nil, nil
	}
	return []change{{"ConfigMap " + kubeadmConfigMap, func(ctx context.Context) error {
		text, err := yaml.Marshal(cluster)
		if err == nil {
			configMap.Data[kubeadmConfigKey] = string(text)
			_, err = configMaps.Update(ctx, configMap, metav1.UpdateOptions{})
		}
		return err
	}}}, nil
}

// checkEncryptionUnrecorded rejects a kubeadm-config that has a flag which the apiservers lack.
func (r Rotation) checkEncryptionUnrecorded(ctx context.Context) error {
	changes, err := r.listRecordedFlagChanges(ctx, "")
	if err == nil && len(changes) > 0 {
		return upgrade.BadInput("ConfigMap %s has --%s, but the apiservers do not", kubeadmConfigMap, encryptionFlag).
			WithHint("apply that configuration to the apiservers, or remove the flag from the ConfigMap")
	}
	return err
}

// newRecordFlagStep returns the step that adds the flag to kubeadm-config or, in a Revert, removes it. Without
// that entry, kubeadm upgrade would start apiservers that cannot read the Secrets.
func (r Rotation) newRecordFlagStep() upgrade.Step {
	return newConvergeStep(recordFlagStepName, func(ctx context.Context) ([]change, error) {
		plan, planErr := r.loadEncryptionPlan(ctx)
		n, err := observeKeyNode(ctx, r.ControlPlanes[0])
		switch err := errors.Join(planErr, err); {
		case err != nil || !plan.isFirstTime():
			return nil, err
		case r.Phase == Revert:
			return r.listRecordedFlagChanges(ctx, "")
		}
		return r.listRecordedFlagChanges(ctx, n.getFirstConfigPath())
	})
}

// newDisableEncryptionSteps returns the steps that remove what a first encryption has added, after the apiservers' flag.
func (r Rotation) newDisableEncryptionSteps() []upgrade.Step {
	remove := r.newKeyFileStep(removeFirstConfigStepName, EncryptionKey,
		func(ctx context.Context, n keyNode, data map[string]string) ([]change, error) {
			file, err := n.readEncryptionFile(ctx)
			if err != nil || file.content == nil || !newEncryptionPlan(data).isFirstTime() {
				return nil, err
			}
			return []change{{file.path, func(ctx context.Context) error { return n.Host.RemoveAll(ctx, file.path) }}}, nil
		})
	return []upgrade.Step{r.newRecordFlagStep(), remove}
}
