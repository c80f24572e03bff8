package manifests

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

func TestCheckStartup_ClassifiesErrors(t *testing.T) {
	node := Node{RuntimeEndpoint: filepath.Join(t.TempDir(), "absent.sock")}
	if err := CheckStartup(t.Context(), node, Manifest{}); upgrade.ClassOf(err) != upgrade.Invalid {
		t.Errorf("got %v for the zero Manifest, expected an Invalid error", err)
	}
	target, err := Parse([]byte("apiVersion: v1\nkind: Pod\nmetadata: {name: etcd}\n" +
		"spec: {containers: [{name: etcd, image: a, command: [etcd]}]}\n"))
	if err != nil {
		t.Fatal(err)
	}
	if err := CheckStartup(t.Context(), node, target); upgrade.ClassOf(err) != upgrade.Transient {
		t.Errorf("got %v without a runtime, expected a Transient error", err)
	}
}

func TestExpandCommandLine(t *testing.T) {
	spec := corev1.Container{
		Command: []string{"etcd", "--a=$(URL)", "--b=$$(IP)", "--c=$(UNDEFINED)", "--d", "$(IP)"},
		Env:     []corev1.EnvVar{{Name: "IP", ValueFrom: &corev1.EnvVarSource{}}, {Name: "URL", Value: "https://$(IP)"}},
	}
	for name, c := range map[string]struct {
		current  map[string]string
		expected commandLine
	}{
		"known": {map[string]string{"IP": "192.0.2.1", "PATH": "/old"}, commandLine{
			args:        []string{"etcd", "--a=https://192.0.2.1", "--b=$(IP)", "--c=$(UNDEFINED)", "--d", "192.0.2.1"},
			environment: map[string]string{"IP": "192.0.2.1", "URL": "https://192.0.2.1"},
		}},
		"unknown": {nil, commandLine{args: []string{"etcd", "--b=$(IP)", "--c=$(UNDEFINED)"}, environment: map[string]string{},
			incomplete: true}},
	} {
		if diff := cmp.Diff(c.expected, expandCommandLine(spec, c.current), cmp.AllowUnexported(commandLine{})); diff != "" {
			t.Errorf("%s:\n%s", name, diff)
		}
	}
}

func TestBuildTrialMounts_OmitsEtcdData(t *testing.T) {
	source := t.TempDir()
	pod := &corev1.Pod{Spec: corev1.PodSpec{
		Volumes:    []corev1.Volume{{Name: "v", VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: source}}}},
		Containers: []corev1.Container{{Name: "etcd"}},
	}}
	if err := os.Mkdir(filepath.Join(source, "pki"), 0o700); err != nil {
		t.Fatal(err)
	}
	spec := &applyDefaults(pod).Spec.Containers[0]
	for _, mountPath := range []string{"/var", "/var/lib/etcd", "/var/lib/etcd/member", "/wal", "/var/lib/etcd-pki"} {
		spec.VolumeMounts = append(spec.VolumeMounts, corev1.VolumeMount{Name: "v", MountPath: mountPath, SubPath: "pki"})
	}
	for _, c := range []struct{ args, expected []string }{
		{[]string{"etcd", "--data-dir", "/var/lib/etcd/", "--wal-dir=/wal"}, []string{"/var/lib/etcd-pki"}},
		{[]string{"etcd"}, nil},
		{[]string{"etcd", "--data-dir=/unused", "--config-file=/etcd.yaml"}, nil},
	} {
		mounts, _, err := buildTrialMounts(t.Context(), host.Local(), pod, *spec, commandLine{args: c.args}, nil)
		var mountPaths []string
		for _, mount := range mounts {
			if mountPaths = append(mountPaths, mount.GetContainerPath()); !mount.GetReadonly() ||
				mount.GetHostPath() != filepath.Join(source, "pki") {
				t.Errorf("%v: expected a read-only mount of the subPath, got %v", c.args, mount)
			}
		}
		if err != nil || !slices.Equal(mountPaths, c.expected) {
			t.Errorf("%v: got %v, %v; expected %v", c.args, mountPaths, err, c.expected)
		}
	}
}

func TestParseVerboseInfo_ReadsSystemdCgroupParent(t *testing.T) {
	const parent = "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1.slice"
	info := map[string]string{"info": `{"pid":1,"config":{"metadata":{"name":"etcd-cp1"},"linux":{"cgroup_parent":"` + parent + `"}}}`}
	if got := parseVerboseInfo(info).Config.Linux.CgroupParent; got != parent {
		t.Errorf("got %q, expected %q", got, parent)
	}
}
