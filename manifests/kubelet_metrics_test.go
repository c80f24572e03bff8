package manifests

import (
	"strings"
	"testing"
)

func TestParseKubeletCounters(t *testing.T) {
	const metrics = `# HELP kubelet_pleg_relist_duration_seconds [ALPHA] Duration in seconds for relisting pods in PLEG.
kubelet_cgroup_manager_duration_seconds_count{operation_type="create"} 9
kubelet_cgroup_manager_duration_seconds_count{operation_type="destroy"} 2
kubelet_pleg_pod_relist_duration_seconds_count 6
kubelet_pleg_relist_duration_seconds_count 1.234567e+06
kubelet_pleg_relist_interval_seconds_count 1.234567e+06
storage_operation_duration_seconds_count{operation_name="volume_mount",status="success",volume_plugin="kubernetes.io/host-path"} 42
storage_operation_duration_seconds_count{operation_name="volume_unmount",status="fail-unknown",volume_plugin="kubernetes.io/host-path"} 5
storage_operation_duration_seconds_count{operation_name="volume_unmount",status="success",volume_plugin="kubernetes.io/empty-dir"} 1
storage_operation_duration_seconds_count{operation_name="volume_unmount",status="success",volume_plugin="kubernetes.io/host-path"} 28
`
	expected := kubeletCounters{relistsStarted: 1234568, relistsFinished: 1234567, volumesUnmounted: 29, cgroupsDestroyed: 2,
		managesCgroups: true}
	if got, err := parseKubeletCounters(strings.NewReader(metrics)); err != nil || got != expected {
		t.Errorf("got %+v, %v; expected %+v", got, err, expected)
	}
	if got, err := parseKubeletCounters(strings.NewReader(strings.ReplaceAll(metrics, "relist_interval", "renamed"))); err == nil {
		t.Errorf("got %+v for metrics without the relist interval, expected an error", got)
	}
}
