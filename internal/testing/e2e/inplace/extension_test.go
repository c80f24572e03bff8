package inplace

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	bootstrapv1 "sigs.k8s.io/cluster-api/api/bootstrap/kubeadm/v1beta2"
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	hooks "sigs.k8s.io/cluster-api/api/runtime/hooks/v1alpha1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// TestWithoutNodes shares one apiserver, which is both the management cluster and, with stub kubelets, the workload cluster.
func TestWithoutNodes(t *testing.T) {
	m := startManagementCluster(t)
	m.registerWorkloadCluster(t, m.RESTConfig())
	for name, test := range map[string]func(*testing.T, *managementCluster){
		"Extension_PlansUpdates":          testExtensionPlansUpdates,
		"Extension_SurvivesLostReplica":   testExtensionSurvivesLostReplica,
		"Extension_RejectsOtherBootstrap": testExtensionRejectsOtherBootstrap,
		"Extension_DryRun":                testExtensionDryRun,
		"Extension_ReportsBadCredentials": testExtensionReportsBadCredentials,
		"Runner_RunsInOneReplica":         testRunnerRunsInOneReplica,
		"Runner_ReportsErrors":            testRunnerReportsErrors,
		"Run_ResumesAfterCrash":           testRunResumesAfterCrash,
		"Run_ReportsFailures":             testRunReportsFailures,
		"Run_WaitsForPodOfAbortedRun":     testRunWaitsForPodOfAbortedRun,
		"Sequence_ResumesAfterCrash":      testSequenceResumesAfterCrash,
		"Sequence_StopsAtFailure":         testSequenceStopsAtFailure,
		"Conditions_PassMachineSchema":    testConditionsPassMachineSchema,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, m)
		})
	}
}

var stubScripts = []string{"--install-kubeadm=true", "--install-kubelet=true"}

func testExtensionPlansUpdates(t *testing.T, m *managementCluster) {
	r := m.startReplica(t, append(stubScripts, "--releases=v1.35.12,v1.36.8,v1.35.2")...)
	var discovery hooks.DiscoveryResponse
	testutil.NoError(t, r.callHook(t.Context(), hooks.Discovery, "", &hooks.DiscoveryRequest{}, &discovery))
	testutil.ExpectEqual(t, "handler count", 4, len(discovery.Handlers))

	for _, test := range []struct {
		from, to                          string
		acceptsMachine, acceptsMachineSet bool
	}{
		{"v1.36.8", "v1.37.4", true, true}, {"v1.37.1", "v1.37.4", true, true}, {"v1.34.3", "v1.37.4", false, true},
		{"v1.33.1", "v1.37.4", false, false}, {"v1.37.4", "v1.36.8", false, false}, {"v1.37.4", "v1.37.4", false, false},
		{"", "v1.37.4", false, false}, {"v1.36.8", `v1.37.4"}`, false, false},
	} {
		var request hooks.CanUpdateMachineRequest
		var response hooks.CanUpdateMachineResponse
		request.Current.Machine.Spec.Version, request.Desired.Machine.Spec.Version = test.from, test.to
		request.Current.Machine.Spec.Bootstrap = newBootstrap("KubeadmConfig")
		testutil.NoError(t, r.callHook(t.Context(), hooks.CanUpdateMachine, "can-update-machine", &request, &response))
		var setRequest hooks.CanUpdateMachineSetRequest
		var setResponse hooks.CanUpdateMachineSetResponse
		setRequest.Current.MachineSet.Spec.Template.Spec.Version = test.from
		setRequest.Current.MachineSet.Spec.Template.Spec.Bootstrap = newBootstrap("KubeadmConfigTemplate")
		setRequest.Desired.MachineSet.Spec.Template.Spec.Version = test.to
		testutil.NoError(t, r.callHook(t.Context(), hooks.CanUpdateMachineSet, "can-update-machine-set", &setRequest, &setResponse))

		expected := []string{"Success", "", "Success", ""}
		if test.acceptsMachine {
			expected[1] = `JSONMergePatch{"spec":{"version":"v1.37.4"}}`
		}
		if test.acceptsMachineSet {
			expected[3] = `JSONMergePatch{"spec":{"template":{"spec":{"version":"v1.37.4"}}}}`
		}
		formatPatch := func(p hooks.Patch) string { return string(p.PatchType) + string(p.Patch) }
		testutil.ExpectEqual(t, "responses for "+test.from+" to "+test.to, expected, []string{
			string(response.Status), formatPatch(response.MachinePatch), string(setResponse.Status), formatPatch(setResponse.MachineSetPatch),
		})
	}

	expectFeatureGatePatches(t, r)

	for from, expected := range map[string]string{
		"v1.34.3": "Success [{v1.35.12} {v1.36.8} {v1.37.4}]", "v1.37.1": "Success [{v1.37.4}]", "v1.37.4": "Success []",
		"v1.33.1": "Failure []", "v1.38.0": "Failure []", "latest": "Failure []",
	} {
		request := &hooks.GenerateUpgradePlanRequest{FromControlPlaneKubernetesVersion: from, ToKubernetesVersion: "v1.37.4"}
		var response hooks.GenerateUpgradePlanResponse
		testutil.NoError(t, r.callHook(t.Context(), hooks.GenerateUpgradePlan, "generate-upgrade-plan", request, &response))
		actual := fmt.Sprint(response.Status, " ", response.ControlPlaneUpgrades)
		testutil.ExpectEqual(t, "plan from "+from+": "+response.Message, expected, actual)
	}
}

// expectFeatureGatePatches checks, as KubeadmControlPlane does, whether the patched KubeadmConfig equals the desired one.
func expectFeatureGatePatches(t *testing.T, r *replica) {
	type config = bootstrapv1.ClusterConfiguration
	encode := func(c config) []byte {
		spec := bootstrapv1.KubeadmConfigSpec{ClusterConfiguration: c, Format: bootstrapv1.CloudConfig}
		return testutil.Must(json.Marshal(bootstrapv1.KubeadmConfig{Spec: spec}))
	}
	const gate = "ControlPlaneKubeletLocalMode"
	enabled, both := map[string]bool{gate: true}, map[string]bool{gate: true, "Other": true}
	for name, test := range map[string]struct {
		current, desired config
		isAccepted       bool
	}{
		"unchanged":       {config{FeatureGates: enabled}, config{FeatureGates: enabled}, true},
		"only setting":    {config{FeatureGates: enabled}, config{}, true},
		"only gate":       {config{FeatureGates: enabled, ImageRepository: "a"}, config{ImageRepository: "a"}, true},
		"other gate kept": {config{FeatureGates: both}, config{FeatureGates: map[string]bool{"Other": true}}, true},
		"other gate lost": {config{FeatureGates: both}, config{}, false},
		"other change":    {config{FeatureGates: enabled, ImageRepository: "a"}, config{}, false},
		"disabled":        {config{FeatureGates: map[string]bool{gate: false}}, config{}, false},
	} {
		var request hooks.CanUpdateMachineRequest
		var response hooks.CanUpdateMachineResponse
		request.Current.Machine.Spec.Version, request.Desired.Machine.Spec.Version = "v1.35.12", "v1.36.8"
		request.Current.Machine.Spec.Bootstrap = newBootstrap("KubeadmConfig")
		patched, desired := encode(test.current), encode(test.desired)
		request.Current.BootstrapConfig.Raw, request.Desired.BootstrapConfig.Raw = patched, desired
		testutil.NoError(t, r.callHook(t.Context(), hooks.CanUpdateMachine, "can-update-machine", &request, &response))
		if response.BootstrapConfigPatch.IsDefined() {
			patched = testutil.Must(testutil.Must(jsonpatch.DecodePatch(response.BootstrapConfigPatch.Patch)).Apply(patched))
		}
		testutil.ExpectEqual(t, name, test.isAccepted, jsonpatch.Equal(patched, desired))
	}
}

func testExtensionRejectsOtherBootstrap(t *testing.T, m *managementCluster) {
	r := m.startReplica(t, stubScripts...)
	var request hooks.CanUpdateMachineSetRequest
	var response hooks.CanUpdateMachineSetResponse
	request.Current.MachineSet.Spec.Template.Spec = clusterv1.MachineSpec{Version: lab.Old, Bootstrap: newBootstrap("RKE2ConfigTemplate")}
	request.Desired.MachineSet.Spec.Template.Spec.Version = lab.New
	testutil.NoError(t, r.callHook(t.Context(), hooks.CanUpdateMachineSet, "can-update-machine-set", &request, &response))
	if response.Status != hooks.ResponseStatusSuccess || response.MachineSetPatch.IsDefined() {
		t.Errorf("expected a Success without a patch, got %+v", response)
	}
	update := m.startUpdate(t, "rke2", false)
	m.runKubectl(t, "patch", "machine", update.Desired.Machine.Name, "--type=merge",
		`--patch={"spec":{"bootstrap":{"configRef":{"kind":"RKE2Config"}}}}`)
	expectFailure(t, pollUpdate(t, update, nil, r), `got "RKE2Config"`)
}

func testExtensionDryRun(t *testing.T, m *managementCluster) {
	r := m.startReplica(t, append(stubScripts, "--dry-run")...)
	var request hooks.CanUpdateMachineRequest
	var response hooks.CanUpdateMachineResponse
	request.Current.Machine.Spec.Version, request.Desired.Machine.Spec.Version = lab.Old, lab.New
	request.Current.Machine.Spec.Bootstrap = newBootstrap("KubeadmConfig")
	testutil.NoError(t, r.callHook(t.Context(), hooks.CanUpdateMachine, "can-update-machine", &request, &response))
	if response.Status != hooks.ResponseStatusSuccess || response.MachinePatch.IsDefined() {
		t.Errorf("expected a Success without a patch, got %+v", response)
	}
	expectFailure(t, pollUpdate(t, m.startUpdate(t, "dry-run", false), nil, r), "--dry-run")
}

func testExtensionReportsBadCredentials(t *testing.T, m *managementCluster) {
	config, kubeconfig := m.RESTConfig(), filepath.Join(t.TempDir(), "kubeconfig")
	config.BearerToken = "expired"
	testutil.NoError(t, os.WriteFile(kubeconfig, encodeKubeconfig(config), 0o600))
	r := m.startReplica(t, append(stubScripts, "--kubeconfig", kubeconfig)...)
	if response := r.fetchMonitoring(t, "/healthz"); !strings.HasPrefix(response, "503") {
		t.Errorf("/healthz returned %q, expected status 503", response)
	}
}

func testExtensionSurvivesLostReplica(t *testing.T, m *managementCluster) {
	kubelet := startStubKubelet(t, m.Client(), "extension")
	first, second := m.startReplica(t, stubScripts...), m.startReplica(t, stubScripts...)
	request := m.startUpdate(t, kubelet.nodeName, false)
	mismatched := request.DeepCopy()
	mismatched.Desired.Machine.Spec.Version = lab.Old
	expectFailure(t, pollUpdate(t, mismatched, nil, first), "no in-place update")

	pollUpdate(t, request, containsText("is Running"), first, second)
	survivor := killActiveReplica(t, first, second)
	kubelet.setResult(failureResult)
	response := pollUpdate(t, request, nil, survivor)
	expectFailure(t, response, "the disk is full [DiskLow]")
	testutil.ExpectEqual(t, "pod count after the takeover", 1, kubelet.countPods())

	kubelet.setResult(successResult)
	m.deleteJournal(t, response)
	expectCompletion(t, pollUpdate(t, request, nil, survivor))
	testutil.ExpectEqual(t, "pod count", 3, kubelet.countPods())
	node := testutil.Must(m.Client().CoreV1().Nodes().Get(t.Context(), kubelet.nodeName, metav1.GetOptions{}))
	testutil.ExpectEqual(t, "unschedulable", false, node.Spec.Unschedulable)

	testutil.ExpectEqual(t, "/healthz", "200 OK\nok\n", survivor.fetchMonitoring(t, "/healthz"))
	lab.WaitUntil(t, "the metrics of both runs", func(context.Context) error {
		metrics := survivor.fetchMonitoring(t, "/metrics")
		for _, phase := range []string{"Failed", "Succeeded"} {
			if !regexp.MustCompile(`quorate_run_duration_seconds_count{.*"` + phase + `".*machine-extension.*} 1`).MatchString(metrics) {
				return fmt.Errorf("no run in phase %s:\n%s", phase, metrics)
			}
		}
		return nil
	})
}
