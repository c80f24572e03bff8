package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	hooks "sigs.k8s.io/cluster-api/api/runtime/hooks/v1alpha1"

	"github.com/quorate-go/quorate/skew"
)

// The patches of the next two hooks cover only an upgrade. Cluster API replaces a Machine that has any other change.

func (e *extension) canUpdateMachine(
	_ context.Context, request *hooks.CanUpdateMachineRequest, response *hooks.CanUpdateMachineResponse,
) {
	// Only a control plane calls this hook.
	current, to := request.Current.Machine.Spec, request.Desired.Machine.Spec.Version
	response.MachinePatch = e.newVersionPatch(response, `{"spec":{"version":%q}}`, to, checkUpgrade(skew.APIServer, current, to))
	if response.MachinePatch.IsDefined() {
		response.BootstrapConfigPatch = newFeatureGatePatch(request.Current.BootstrapConfig, request.Desired.BootstrapConfig)
	}
}

// newFeatureGatePatch accepts the removal of a feature gate that KubeadmControlPlane sets until 1.35, and that is always
// enabled from 1.36. Cluster API compares JSON objects, so the patch also removes the parents that become empty.
func newFeatureGatePatch(currentConfig, desiredConfig runtime.RawExtension) hooks.Patch {
	var current, desired map[string]any
	path := []string{"spec", "clusterConfiguration", "featureGates", "ControlPlaneKubeletLocalMode"}
	err := cmp.Or(json.Unmarshal(currentConfig.Raw, &current), json.Unmarshal(desiredConfig.Raw, &desired))
	isEnabled, _, _ := unstructured.NestedBool(current, path...)
	if _, isKept, _ := unstructured.NestedFieldNoCopy(desired, path...); err != nil || !isEnabled || isKept {
		return hooks.Patch{}
	}
	for ; len(path) > 2; path = path[:len(path)-1] {
		if parent, _, _ := unstructured.NestedMap(current, path[:len(path)-1]...); len(parent) > 1 {
			break
		}
	}
	return hooks.Patch{PatchType: hooks.JSONPatchType, Patch: fmt.Appendf(nil, `[{"op":"remove","path":"/%s"}]`, strings.Join(path, "/"))}
}

func (e *extension) canUpdateMachineSet(
	_ context.Context, request *hooks.CanUpdateMachineSetRequest, response *hooks.CanUpdateMachineSetResponse,
) {
	current, to := request.Current.MachineSet.Spec.Template.Spec, request.Desired.MachineSet.Spec.Template.Spec.Version
	const format = `{"spec":{"template":{"spec":{"version":%q}}}}`
	response.MachineSetPatch = e.newVersionPatch(response, format, to, checkUpgrade(skew.Kubelet, current, to))
}

// newVersionPatch returns no patch if rejection is not nil. That is a successful response, which declines the update.
func (e *extension) newVersionPatch(response hooks.ResponseObject, format, version string, rejection error) hooks.Patch {
	response.SetStatus(hooks.ResponseStatusSuccess)
	e.logger.Info("evaluated an in-place update", "version", version, "rejection", rejection)
	if rejection != nil {
		response.SetMessage(rejection.Error())
	}
	if rejection != nil || *dryRun {
		return hooks.Patch{}
	}
	return hooks.Patch{PatchType: hooks.JSONMergePatchType, Patch: fmt.Appendf(nil, format, version)}
}

// checkBootstrap rejects a Machine that kubeadm has not set up. Cluster API calls the hooks for every bootstrap provider.
func checkBootstrap(spec clusterv1.MachineSpec) error {
	if kind := spec.Bootstrap.ConfigRef.Kind; kind != "KubeadmConfig" && kind != "KubeadmConfigTemplate" {
		return fmt.Errorf("bootstrap.configRef.kind must be KubeadmConfig or KubeadmConfigTemplate, got %q", kind)
	}
	return nil
}

// checkUpgrade returns nil for a kubeadm Machine if the skew policy allows one upgrade of component to toText.
func checkUpgrade(component skew.Component, current clusterv1.MachineSpec, toText string) error {
	from, fromErr := skew.ParseKubernetes(current.Version)
	to, toErr := skew.ParseKubernetes(toText)
	if err := cmp.Or(checkBootstrap(current), fromErr, toErr); err != nil {
		return err
	}
	if to.MinorOnly || to.Release().Compare(from.Release()) <= 0 {
		return fmt.Errorf("the desired version must be a later release than %s, got %s", current.Version, toText)
	}
	running := skew.Cluster{{Component: component, Version: from}}
	if component == skew.Kubelet { // The control plane is upgraded before its workers.
		running = append(running, skew.Instance{Component: skew.APIServer, Version: to})
	}
	return skew.Policy{}.CheckUpgrade(running, to, to).Err()
}

// generateUpgradePlan returns the latest of --releases for each intermediate minor version. It leaves the workers' plan
// empty, so that Cluster API upgrades them as rarely as the skew policy allows.
func (e *extension) generateUpgradePlan(
	_ context.Context, request *hooks.GenerateUpgradePlanRequest, response *hooks.GenerateUpgradePlanResponse,
) {
	steps, err := e.planControlPlane(request.FromControlPlaneKubernetesVersion, request.ToKubernetesVersion)
	if err != nil {
		response.Status, response.Message = hooks.ResponseStatusFailure, err.Error()
		return
	}
	response.Status, response.ControlPlaneUpgrades = hooks.ResponseStatusSuccess, steps
}

func (e *extension) planControlPlane(fromText, toText string) (steps []hooks.UpgradeStep, err error) {
	from, fromErr := skew.ParseKubernetes(fromText)
	to, toErr := skew.ParseKubernetes(toText)
	if err := cmp.Or(fromErr, toErr); err != nil || fromText == toText { // With equal versions, only workers remain.
		return nil, err
	}
	if _, err := (skew.Policy{}).Plan(skew.Cluster{{Component: skew.APIServer, Version: from}}, skew.Target{Kubernetes: to}); err != nil {
		return nil, err
	}
	for minor := from.Minor + 1; minor < to.Minor; minor++ {
		var latest skew.Version
		for _, release := range e.releases {
			if release.Minor == minor && release.AtLeast(latest) {
				latest = release
			}
		}
		if latest.IsZero() {
			return nil, fmt.Errorf("--releases has no release of v1.%d, which lies between %s and %s", minor, from, to)
		}
		steps = append(steps, hooks.UpgradeStep{Version: latest.String()})
	}
	return append(steps, hooks.UpgradeStep{Version: toText}), nil
}
