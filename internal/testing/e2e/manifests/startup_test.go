package manifests_test

import (
	"context"
	"errors"
	"flag"
	"io/fs"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

var startupRelease = flag.String("startup-release", lab.New, "the release of lab.Releases whose binaries TestCheckStartup runs")

const (
	apiServer         = "kube-apiserver"
	controllerManager = "kube-controller-manager"
	scheduler         = "kube-scheduler"
	etcd              = "etcd"

	settingsDirectory = "/etc/settings/"
	encryptionKey     = "c2VjcmV0IGtleSBvZiAzMiBieXRlcyBleGFjdGx5ISE="
)

// settingsFiles are the files in settingsDirectory. No server listens at any of their addresses.
var settingsFiles = map[string]string{
	"kms.yaml": `{apiVersion: apiserver.config.k8s.io/v1, kind: EncryptionConfiguration, resources: [{resources: [secrets], providers: [
  {kms: {apiVersion: v2, name: plugin, endpoint: "unix:///run/kms/kms.sock", timeout: 100ms}}, {identity: {}}]}]}`,
	"no-kind.yaml": "apiVersion: apiserver.config.k8s.io/v1\nresources:\n- resources: [secrets]\n  providers:\n  - aescbc:\n" +
		"      keys:\n      - name: one\n        secret: " + encryptionKey + "\n",
	"oidc.yaml": `{apiVersion: apiserver.config.k8s.io/v1, kind: AuthenticationConfiguration, jwt: [
  {issuer: {url: "https://127.0.0.1:9", audiences: [lab]}, claimMappings: {username: {claim: sub, prefix: ""}}}]}`,
	"webhook.conf":   formatWebhookConfig("https://127.0.0.1:9"),
	"audit.yaml":     `{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: Metadata}]}`,
	"bad-audit.yaml": `{apiVersion: audit.k8s.io/v1, kind: Policy, rules: [{level: Everything}]}`,
	"admission.yaml": `{apiVersion: apiserver.config.k8s.io/v1, kind: AdmissionConfiguration,
  plugins: [{name: PodSecurity, configuration: {
  apiVersion: pod-security.admission.config.k8s.io/v1, kind: PodSecurityConfiguration, defaults: {enforce: baseline}}}]}`,
	"bad-admission.yaml": `{apiVersion: apiserver.config.k8s.io/v1, kind: AdmissionConfiguration,
  plugins: [{name: PodSecurity, configuration: {
  apiVersion: pod-security.admission.config.k8s.io/v1, kind: PodSecurityConfiguration, defaults: {enforce: strictest}}}]}`,
	"scheduler.yaml": `{apiVersion: kubescheduler.config.k8s.io/v1, kind: KubeSchedulerConfiguration,
  clientConnection: {kubeconfig: /etc/kubernetes/scheduler.conf}}`,
	"bad-scheduler.yaml": `{apiVersion: kubescheduler.config.k8s.io/v1, kind: KubeSchedulerConfiguration,
  clientConnection: {kubeconfig: /etc/kubernetes/scheduler.conf},
  profiles: [{plugins: {filter: {enabled: [{name: RemovedPlugin}]}}}]}`,
	"etcd.yaml": "data-dir: /var/lib/etcd\n",
}

func formatWebhookConfig(server string) string {
	return "apiVersion: v1\nkind: Config\ncurrent-context: c\nclusters: [{name: c, cluster: {server: '" + server + "'}}]\n" +
		"contexts: [{name: c, context: {cluster: c}}]\n"
}

type podEdit func(*corev1.Pod)

// addArgs appends arguments, in which @ stands for settingsDirectory.
func addArgs(args ...string) podEdit {
	return func(pod *corev1.Pod) {
		for _, arg := range args {
			pod.Spec.Containers[0].Command = append(pod.Spec.Containers[0].Command, strings.ReplaceAll(arg, "@", settingsDirectory))
		}
	}
}

func addVolume(name, mountPath string, source corev1.VolumeSource) podEdit {
	return func(pod *corev1.Pod) {
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
		pod.Spec.Containers[0].VolumeMounts = append(pod.Spec.Containers[0].VolumeMounts,
			corev1.VolumeMount{Name: name, MountPath: mountPath})
	}
}

func addHostPath(name, path string, pathType corev1.HostPathType) podEdit {
	return addVolume(name, path, corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: path, Type: &pathType}})
}

func addEnv(variable corev1.EnvVar) podEdit {
	return func(pod *corev1.Pod) { pod.Spec.Containers[0].Env = append(pod.Spec.Containers[0].Env, variable) }
}

func removeFlag(name string) podEdit {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Command = slices.DeleteFunc(pod.Spec.Containers[0].Command,
			func(arg string) bool { return strings.HasPrefix(arg, "--"+name+"=") })
	}
}

// editManifest returns the node's manifest of the named pod with the edits applied.
func editManifest(t *testing.T, n *lab.Node, name string, edits ...podEdit) manifests.Manifest {
	t.Helper()
	m, err := manifests.Parse([]byte(n.ReadFile(t, manifestDir+name+".yaml")))
	if err == nil {
		m, err = m.Edit(func(pod *corev1.Pod) {
			for _, edit := range edits {
				edit(pod)
			}
		})
	}
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// startupFixture is a control-plane node with the images of startupRelease.
type startupFixture struct{ node *lab.Node }

func (f startupFixture) buildTarget(t *testing.T, name string, edits ...podEdit) manifests.Manifest {
	t.Helper()
	image := "registry.k8s.io/" + name + ":" + *startupRelease
	if name == etcd {
		image = lab.EtcdImage(t, *startupRelease)
	}
	setImage := func(pod *corev1.Pod) { pod.Spec.Containers[0].Image = image }
	return editManifest(t, f.node, name, append([]podEdit{setImage,
		addHostPath("settings", settingsDirectory, corev1.HostPathDirectory)}, edits...)...)
}

func (f startupFixture) checkStartup(t *testing.T, targets ...manifests.Manifest) error {
	return manifests.CheckStartup(t.Context(), manifests.Node{Host: f.node.Host()}, targets...)
}

func (f startupFixture) observePods(t *testing.T) []manifests.Pod {
	t.Helper()
	pods, err := manifests.ObservePods(t.Context(), manifests.Node{Host: f.node.Host()})
	if err != nil {
		t.Fatal(err)
	}
	return pods
}

// listTrialArtifacts returns the containers and logs of startup checks.
func (f startupFixture) listTrialArtifacts(t *testing.T) string {
	t.Helper()
	out, err := f.node.Command(t.Context(), "sh", "-ec",
		`ctr -n k8s.io containers ls -q 'labels."quorate.io/startup-check"==true'; find /var/log/pods -name 'quorate*'`).Output()
	if err != nil {
		t.Fatal(err)
	}
	return string(out)
}

func TestCheckStartup(t *testing.T) {
	var f startupFixture
	if *startupRelease == lab.New {
		f.node = getSharedCluster(t).Node("cp1")
	} else {
		f.node = lab.Start(t, lab.Options{Releases: []string{*startupRelease}}).Node("cp1")
	}
	for name, text := range settingsFiles {
		// Kubernetes reads a file that starts with a brace as JSON.
		f.node.WriteFile(t, settingsDirectory+name, "# YAML\n"+text)
	}
	before := f.observePods(t)
	t.Run("interrupted", f.testInterrupted)
	t.Run("valid", f.testValid)
	t.Run("rejected", f.testRejected)
	t.Run("every rejected pod is named", func(t *testing.T) {
		err := f.checkStartup(t, f.buildTarget(t, scheduler, addArgs("--first")), f.buildTarget(t, apiServer),
			f.buildTarget(t, etcd, addArgs("--second")))
		assertRejected(t, err, scheduler, "--first")
		assertRejected(t, err, etcd, "-second")
	})
	t.Run("missing image", func(t *testing.T) {
		err := f.checkStartup(t, f.buildTarget(t, scheduler, func(pod *corev1.Pod) { pod.Spec.Containers[0].Image = "lab.test/missing:1" }))
		if !errors.Is(err, manifests.ReasonImageMissing) {
			t.Errorf("got %v, expected %s", err, manifests.ReasonImageMissing)
		}
	})

	if artifacts := f.listTrialArtifacts(t); artifacts != "" {
		t.Errorf("the checks left:\n%s", artifacts)
	}
	if _, err := f.node.Host().Stat(t.Context(), "/var/missing"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing hostPath was created: Stat returned %v", err)
	}
	if diff := cmp.Diff(before, f.observePods(t), cmp.AllowUnexported(manifests.Pod{})); diff != "" {
		t.Errorf("the static pods changed:\n%s", diff)
	}
}

var hostIPVariable = corev1.EnvVar{Name: "HOST_IP",
	ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "status.hostIP"}}}

func (f startupFixture) testValid(t *testing.T) {
	build := func(name string, edits ...podEdit) manifests.Manifest { return f.buildTarget(t, name, edits...) }
	tlsFlags := addArgs("--tls-min-version=VersionTLS12", "--tls-cipher-suites=TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256")
	for name, targets := range map[string][]manifests.Manifest{
		"kubeadm's manifests": {build(apiServer), build(controllerManager), build(scheduler), build(etcd)},
		"configuration files": {
			build(apiServer, addHostPath("audit", "/var/missing/audit", corev1.HostPathDirectoryOrCreate),
				addHostPath("kms", "/var/missing/kms", corev1.HostPathUnset),
				addArgs("--encryption-provider-config=@kms.yaml", "--authentication-config=@oidc.yaml",
					"--admission-control-config-file=@admission.yaml",
					"--audit-policy-file=@audit.yaml", "--audit-log-path=@audit.log", "--audit-webhook-config-file=@webhook.conf",
					"--authentication-token-webhook-config-file=@webhook.conf", "--authorization-mode=Webhook",
					"--authorization-webhook-config-file=@webhook.conf",
					"--feature-gates=kube:APIResponseCompression=true", "--logging-format=json", "--v=2")),
			build(scheduler, tlsFlags, addArgs("--config=@scheduler.yaml")),
			build(controllerManager, tlsFlags),
			build(etcd, addArgs("--config-file=@etcd.yaml")),
		},
		"variables": {
			build(apiServer, addEnv(hostIPVariable), addArgs("--advertise-address", "$(HOST_IP)")),
			build(scheduler, addEnv(corev1.EnvVar{Name: "LEVEL", Value: "2"}), addArgs("--v=$(LEVEL)")),
			build(etcd, removeFlag("data-dir"), addEnv(corev1.EnvVar{Name: "ETCD_DATA_DIR", Value: "/var/lib/etcd"}),
				addArgs("--log-outputs=@etcd.log", "--enable-log-rotation", "--listen-client-http-urls=https://127.0.0.1:2382",
					"--initial-cluster=stale")),
		},
		"sidecar and shell": {
			build(scheduler, addArgs("--config=/generated/scheduler.yaml"),
				addVolume("generated", "/generated", corev1.VolumeSource{}), func(pod *corev1.Pod) {
					pod.Spec.Containers = slices.Insert(pod.Spec.Containers, 0, corev1.Container{Name: "sidecar", Image: lab.PauseImage})
				}),
			build(etcd, func(pod *corev1.Pod) { pod.Spec.Containers[0].Command = []string{"sh", "-c", "exec etcd"} }),
		},
	} {
		t.Run(name, func(t *testing.T) {
			if err := f.checkStartup(t, targets...); err != nil {
				t.Error(err)
			}
		})
	}
}

func (f startupFixture) testRejected(t *testing.T) {
	type testCase struct {
		pod, expected string
		edits         []podEdit
	}
	cases := []testCase{
		{apiServer, "unknown flag: --cloud-provider", []podEdit{addArgs("--cloud-provider=external")}},
		{apiServer, "unrecognized feature gate: PodSecurity", []podEdit{addArgs("--feature-gates=PodSecurity=true")}},
		{apiServer, "PodSecurityPolicy", []podEdit{addArgs("--enable-admission-plugins=PodSecurityPolicy")}},
		{apiServer, "batch/v2alpha1", []podEdit{addArgs("--runtime-config=batch/v2alpha1=true")}},
		{apiServer, "absent.yaml", []podEdit{addArgs("--encryption-provider-config=@absent.yaml", "--v=2")}},
		{apiServer, "Object 'Kind' is missing", []podEdit{addArgs("--encryption-provider-config=@no-kind.yaml")}},
		{apiServer, "Everything", []podEdit{addArgs("--audit-policy-file=@bad-audit.yaml", "--logging-format=json")}},
		{apiServer, "authentication", []podEdit{addArgs("--authentication-config=@audit.yaml")}},
		{apiServer, `admission plugin "PodSecurity"`, []podEdit{addArgs("--admission-control-config-file=@bad-admission.yaml")}},
		{apiServer, "--removed", []podEdit{addEnv(hostIPVariable), addArgs("--advertise-address=$(HOST_IP)", "--removed")}},
		{apiServer, "/var/missing/file", []podEdit{addHostPath("required", "/var/missing/file", corev1.HostPathFile)}},
		{controllerManager, `"absent" is not in the list of known controllers`, []podEdit{addArgs("--controllers=absent")}},
		{controllerManager, "VersionTLS9", []podEdit{addArgs("--tls-min-version=VersionTLS9")}},
		{controllerManager, "cannot run its command", []podEdit{func(pod *corev1.Pod) { pod.Spec.Containers[0].Image = lab.PauseImage }}},
		{scheduler, "RemovedPlugin", []podEdit{addArgs("--config=@bad-scheduler.yaml")}},
		{etcd, "-enable-v2", []podEdit{addArgs("--enable-v2")}},
		{etcd, "-enable-v2", []podEdit{addArgs("--config-file=@etcd.yaml", "--enable-v2")}},
		{etcd, "nitial-corrupt-check", []podEdit{addArgs("--experimental-initial-corrupt-check=true",
			"--feature-gates=InitialCorruptCheck=true")}},
		{etcd, "CompactionRetention", []podEdit{addArgs("--auto-compaction-retention=daily")}},
		{etcd, "absent.crt", []podEdit{addArgs("--peer-cert-file=@absent.crt")}},
	}
	if *startupRelease >= "v1.36" {
		cases = append(cases, testCase{apiServer, "APIServerIdentity",
			[]podEdit{addArgs("--feature-gates=APIServerIdentity=false", "--admission-control-config-file=@admission.yaml")}})
	}
	for _, c := range cases {
		t.Run(c.pod+" "+c.expected, func(t *testing.T) {
			t.Parallel()
			assertRejected(t, f.checkStartup(t, f.buildTarget(t, c.pod, c.edits...)), c.pod, c.expected)
		})
	}
}

func assertRejected(t *testing.T, err error, pod, expected string) {
	t.Helper()
	t.Log(err)
	if upgrade.ClassOf(err) != upgrade.Invalid || !errors.Is(err, manifests.ReasonStartupRejected) || !upgrade.AsError(err).NotApplied {
		t.Fatalf("got %v, expected %s", err, manifests.ReasonStartupRejected)
	}
	if text := err.Error(); !strings.Contains(text, pod+": ") || !strings.Contains(text, expected) ||
		strings.Contains(text, encryptionKey) {
		t.Errorf("expected the pod %s and %q, and no key, in: %s", pod, expected, text)
	}
}

// disconnectingHost loses its connections when a command is first run, as when the caller is killed.
type disconnectingHost struct {
	host.Host
	connected  context.Context
	disconnect context.CancelFunc
}

var errDisconnected = upgrade.Errorf(upgrade.Transient, upgrade.ReasonUnclassified, "the connection is lost")

func (h disconnectingHost) Run(context.Context, host.Command) ([]byte, error) {
	h.disconnect()
	return nil, errDisconnected
}

func (h disconnectingHost) RemoveAll(context.Context, string) error { return errDisconnected }

func (h disconnectingHost) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if h.connected.Err() != nil {
		return nil, errDisconnected
	}
	conn, err := h.Host.Dial(ctx, network, address)
	if err == nil {
		context.AfterFunc(h.connected, func() { conn.Close() })
	}
	return conn, err
}

func (f startupFixture) testInterrupted(t *testing.T) {
	h := disconnectingHost{Host: f.node.Host()}
	h.connected, h.disconnect = context.WithCancel(t.Context())
	before, target := f.observePods(t), f.buildTarget(t, scheduler, addArgs("--removed"))
	if err := manifests.CheckStartup(t.Context(), manifests.Node{Host: h}, target); upgrade.ClassOf(err) != upgrade.Transient {
		t.Errorf("got %v, expected a transient error", err)
	}
	if f.listTrialArtifacts(t) == "" {
		t.Fatal("the interrupted check left no container")
	}
	if diff := cmp.Diff(before, f.observePods(t), cmp.AllowUnexported(manifests.Pod{})); diff != "" {
		t.Errorf("ObservePods reports the leftover container:\n%s", diff)
	}
	time.Sleep(5 * time.Second) // A younger container may belong to a concurrent check.
	assertRejected(t, f.checkStartup(t, target), scheduler, "--removed")
	if artifacts := f.listTrialArtifacts(t); artifacts != "" {
		t.Errorf("the next check left:\n%s", artifacts)
	}
}
