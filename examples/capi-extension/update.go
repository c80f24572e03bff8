package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	hooks "sigs.k8s.io/cluster-api/api/runtime/hooks/v1alpha1"
	runtimev1 "sigs.k8s.io/cluster-api/api/runtime/v1beta2"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/background"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
	"github.com/quorate-go/quorate/upgrade/nodepod"
	"github.com/quorate-go/quorate/upgrade/telemetry"
	"github.com/quorate-go/quorate/upgrade/workload"
)

type extension struct {
	management kubernetes.Interface
	objects    dynamic.Interface
	runner     background.Runner
	releases   []skew.Version
	logger     *slog.Logger
	recorder   *telemetry.Recorder
}

// updateMachine starts the Machine's run if necessary, and reports its status. It never waits for the workload cluster.
func (e *extension) updateMachine(ctx context.Context, request *hooks.UpdateMachineRequest, response *hooks.UpdateMachineResponse) {
	// A Success without RetryAfterSeconds completes the update, and a Failure is retried with a backoff.
	response.Status = hooks.ResponseStatusFailure
	machine, version, err := e.fetchMachine(ctx, &request.Desired.Machine)
	if err != nil {
		response.Message = err.Error()
		return
	}
	digest := sha256.Sum256([]byte(machine.Name + "/" + machine.Spec.Version))
	journal := kubejournal.ConfigMap{
		Client: e.management, Namespace: machine.Namespace,
		Name:  fmt.Sprintf("%s-update-%.6x", strings.TrimRight(fmt.Sprintf("%.200s", machine.Name), ".-"), digest),
		Owner: metav1.OwnerReference{APIVersion: machine.APIVersion, Kind: machine.Kind, Name: machine.Name, UID: machine.UID},
	}
	status := e.runner.Poll(ctx, journal, func(ctx context.Context) error { return e.runUpdate(ctx, machine, version, journal) })
	response.Message = strings.Trim(status.DisplayName+": "+status.Message, ": ")
	if status.Phase == upgrade.PhaseFailed {
		response.Message += " [" + string(status.Reason) + "]"
	}
	if status.Err != nil && upgrade.AsError(status.Err).Hint != "" {
		response.Message += "; hint: " + upgrade.AsError(status.Err).Hint
	}
	if status.Phase == upgrade.PhaseFailed {
		response.Message += "; to try again, delete ConfigMap " + journal.Name
		return
	}
	response.Status, response.RetryAfterSeconds = hooks.ResponseStatusSuccess, int32(status.RequeueAfter/time.Second)
}

// fetchMachine reads the Machine, because a request has neither its UID nor its Node. It rejects a request for an update
// that the Machine does not show, so a caller of the hook can start nothing that Cluster API has not decided.
func (e *extension) fetchMachine(ctx context.Context, desired *clusterv1.Machine) (*clusterv1.Machine, skew.Version, error) {
	machines := e.objects.Resource(clusterv1.GroupVersion.WithResource("machines")).Namespace(desired.Namespace)
	machine := new(clusterv1.Machine)
	object, err := machines.Get(ctx, desired.Name, metav1.GetOptions{})
	if err == nil {
		err = runtime.DefaultUnstructuredConverter.FromUnstructured(object.Object, machine)
	}
	// A MachineSet marks a Machine as in progress before it writes the new spec, and marks the hook as pending afterwards.
	isPending := metav1.HasAnnotation(machine.ObjectMeta, clusterv1.UpdateInProgressAnnotation) &&
		slices.Contains(strings.Split(machine.Annotations[runtimev1.PendingHooksAnnotation], ","), "UpdateMachine")
	switch {
	case err != nil:
	case *dryRun:
		err = fmt.Errorf("--dry-run is set, so Machine %s is not updated", machine.Name)
	case !isPending || machine.Spec.Version != desired.Spec.Version:
		err = fmt.Errorf("no in-place update of Machine %s to version %q is in progress", machine.Name, desired.Spec.Version)
	case !machine.Status.NodeRef.IsDefined() || machine.DeletionTimestamp != nil:
		err = fmt.Errorf("the Machine %s has no Node, or is being deleted", machine.Name)
	default: // If a new template equals the old one, Cluster API updates the Machine without a patch from this extension.
		err = checkBootstrap(machine.Spec)
	}
	if err != nil {
		return nil, skew.Version{}, err
	}
	version, err := skew.ParseKubernetes(machine.Spec.Version)
	return machine, version, err
}

func (e *extension) runUpdate(ctx context.Context, machine *clusterv1.Machine, version skew.Version, journal upgrade.Journal) error {
	config, err := workload.LoadRESTConfig(ctx, e.management, machine.Namespace, machine.Spec.ClusterName)
	if err != nil {
		return err
	}
	config.QPS = -1
	client, err := kubernetes.NewForConfig(config)
	if err != nil {
		return err
	}
	name := "update " + machine.Namespace + "/" + machine.Name
	defer e.recorder.Forget(name) // Another replica may continue the run.
	return upgrade.Pipeline{
		Name: name, Steps: buildSteps(client, machine, version), Journal: journal,
		OnEvent: upgrade.Log(e.logger), OnTelemetry: e.recorder.RecordEvent,
	}.Run(ctx)
}

// buildSteps drains the node between two pods, which therefore need no credentials but the node's own.
func buildSteps(client kubernetes.Interface, machine *clusterv1.Machine, version skew.Version) []upgrade.Step {
	node, role := machine.Status.NodeRef.Name, roleWorker
	if metav1.HasLabel(machine.ObjectMeta, clusterv1.MachineControlPlaneLabel) {
		role = roleControlPlane
	}
	newPodStep := func(title, stage, node string) nodepod.Run {
		args := append(formatNodeFlags(), stage, role, version.String())
		return nodepod.Run{Client: client, Node: node, Title: title, Image: *image, Args: args, StateDir: *stateDirectory}
	}
	// No etcd member may go to the next minor version until all have their minimum patch version, and Cluster API
	// updates no other Machine until this one is done. The prepare stage patches this node's own member.
	listPeersToPatch := func(ctx context.Context) ([]string, error) {
		if role != roleControlPlane {
			return nil, nil
		}
		names, err := kubeadm.ListEtcdPatchNodes(ctx, client, newOptions(version))
		return slices.DeleteFunc(names, func(name string) bool { return name == node }), err
	}
	drain := eviction.DrainOptions{DeleteEmptyDirData: *deleteEmptyDirs, DeleteBarePods: *deleteBarePods}
	return []upgrade.Step{
		upgrade.Gate("check the drain", func(ctx context.Context) (upgrade.Findings, error) {
			return eviction.CheckDrains(ctx, client, []string{node}, drain)
		}),
		nodepod.Sequence{Template: newPodStep("patch the other etcd members", stagePatchEtcd, ""), ListNodes: listPeersToPatch},
		newPodStep("prepare the kubelet's upgrade", stagePrepare, node),
		eviction.Drain{Client: client, Node: node, Options: drain, TimeLimit: 30 * time.Minute},
		newPodStep("upgrade the kubelet", stageKubelet, node),
		nodehealth.WaitReady{Client: client, Node: node, Version: version.Release()},
		eviction.Uncordon{Client: client, Node: node},
	}
}
