package kubeadm

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

var renderedReleases = []string{"v1.33.4", "v1.34.3", "v1.35.12", "v1.36.8", "v1.37.4"}

// loadManifest returns what a release's kubeadm rendered, with each pair of old and new text replaced.
func loadManifest(t *testing.T, release, component string, replacements ...string) manifests.Manifest {
	t.Helper()
	data, err := os.ReadFile(filepath.Join("testdata", release, component+".yaml"))
	if err != nil {
		t.Fatal(err)
	}
	text := string(data)
	for pair := range slices.Chunk(replacements, 2) {
		if !strings.Contains(text, pair[0]) {
			t.Fatalf("%s of %s has no %q", component, release, pair[0])
		}
		text = strings.Replace(text, pair[0], pair[1], 1)
	}
	m, err := manifests.Parse([]byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return m
}

// mergeInto merges current into a release's manifest, to which the configuration has added the replacements.
func mergeInto(
	t *testing.T, o Options, current manifests.Manifest, release string, replacements ...string,
) (manifests.Manifest, []edit) {
	t.Helper()
	return mergeWithRecord(t, o, nil, current, release, replacements...)
}

func mergeWithRecord(
	t *testing.T, o Options, record keptEdits, current manifests.Manifest, release string, replacements ...string,
) (manifests.Manifest, []edit) {
	t.Helper()
	component := current.Pod().Name
	merged, edits, err := o.mergeEdits(manifestComparison{
		component: component, current: current, record: record,
		target: loadManifest(t, release, component, replacements...), etcdPatchImage: o.EtcdPatchImage,
		renderDefaults: func() (manifests.Manifest, error) { return loadManifest(t, release, component), nil },
	})
	if err != nil {
		t.Fatal(err)
	}
	return merged, edits
}

func listRejected(edits []edit) (names []string) {
	for _, f := range reportEdits(edits) {
		if f.Severity == upgrade.Critical {
			names = append(names, f.Subject)
		}
	}
	return names
}

func TestManifestComparison_UntouchedManifests(t *testing.T) {
	for i, from := range renderedReleases {
		for _, to := range renderedReleases[i:] {
			for _, component := range []string{etcd, apiServer, controllerManager, scheduler} {
				merged, edits := mergeInto(t, Options{KeepEdits: true}, loadManifest(t, from, component), to)
				if len(edits) > 0 || merged.SHA256() != loadManifest(t, to, component).SHA256() {
					t.Errorf("%s from %s to %s: %v", component, from, to, reportEdits(edits))
				}
			}
		}
	}
}

func TestManifestComparison_NoEdit(t *testing.T) {
	for name, c := range map[string]struct {
		component           string
		current, configured []string
	}{
		"a joined member": {
			etcd, []string{
				"--initial-cluster=cp1=", "--initial-cluster-state=existing\n    - --initial-cluster=cp0=https://192.0.2.10:2380,cp1=",
			}, nil,
		},
		"etcd's minimum patch": {etcd, []string{"3.6.8-0", "3.6.11-0"}, nil},
		"the caller's patch image": {
			etcd, []string{"registry.k8s.io/etcd:3.6.8-0", "mirror.test/etcd:patched"}, nil,
		},
		"defaults that are written out": {
			scheduler, []string{"  hostNetwork: true", "  hostNetwork: true\n  dnsPolicy: ClusterFirst", "cpu: 100m", "cpu: 0.1"}, nil,
		},
		"a value as its own argument": {
			scheduler, []string{"--bind-address=127.0.0.1", "--bind-address\n    - 127.0.0.1"}, nil,
		},
		"a comment and CRLF": {scheduler, []string{"kind: Pod\n", "kind: Pod # ours\r\n"}, nil},
		"a new extra argument": {
			scheduler, nil, []string{"- --leader-elect=true", "- --leader-elect=true\n    - --v=2"},
		},
		"a default that is overridden": {
			scheduler, nil, []string{"--bind-address=127.0.0.1", "--bind-address=0.0.0.0", "registry.k8s.io", "mirror.test:5000"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			current := loadManifest(t, "v1.36.8", c.component, c.current...)
			_, edits := mergeInto(t, Options{EtcdPatchImage: "mirror.test/etcd:patched"}, current, "v1.37.4", c.configured...)
			if len(edits) > 0 {
				t.Error(reportEdits(edits))
			}
		})
	}
}

// Each edit is rejected by name, kept over two hops with the option given once, and discarded on request.
func TestOptions_MergeEdits(t *testing.T) {
	const flag = "    - --leader-elect=true\n"
	for name, replacements := range map[string][]string{
		"--v":            {flag, flag + "    - --v=4\n"},
		"--bind-address": {"--bind-address=127.0.0.1", "--bind-address=0.0.0.0"},
		"--leader-elect": {flag, ""},
		"env/TOKEN":      {"    image:", "    env: [{name: TOKEN, value: hunter2}]\n    image:"},
		"readinessProbe": {
			"        path: /readyz\n", "        path: /readyz\n        httpHeaders: [{name: X-Key, value: hunter2}]\n",
		},
		"volume/etc-ca-certificates": {
			"  volumes:\n",
			"  volumes:\n  - {name: etc-ca-certificates, hostPath: {path: /etc/ca-certificates}}\n",
		},
		"resources":     {"cpu: 100m", "cpu: 300m"},
		"image":         {"registry.k8s.io/", "mirror.test:5000/k8s/"},
		"livenessProbe": {"failureThreshold: 8", "failureThreshold: 20"},
		"volume/kubeconfig": {
			"      path: /etc/kubernetes/scheduler.conf", "      path: /etc/kubernetes/other.conf",
		},
		"volume/extra": {
			"    volumeMounts:\n", "    volumeMounts:\n    - {name: extra, mountPath: /extra}\n",
			"  volumes:\n",
			"  volumes:\n  - {name: extra, hostPath: {path: /srv}}\n",
		},
		"container/sidecar": {
			"  containers:\n", "  containers:\n  - {name: sidecar, image: sidecar:1, env: [{name: TOKEN, value: hunter2}]}\n",
		},
		"label/example.test/os": {"  labels:\n", "  labels:\n    example.test/os: linux\n"},
		"spec/fieldFromFuture":  {"  hostNetwork:", "  fieldFromFuture: 1000000\n  hostNetwork:"},
	} {
		t.Run(name, func(t *testing.T) {
			current := loadManifest(t, "v1.35.12", scheduler, replacements...)
			_, edits := mergeInto(t, Options{}, current, "v1.36.8")
			diff := cmp.Diff([]string{scheduler + ":" + name}, listRejected(edits))
			if diff != "" || strings.Contains(reportEdits(edits).String(), "hunter2") {
				t.Errorf("%s\n%v", diff, reportEdits(edits))
			}

			first, edits := mergeInto(t, Options{KeepEdits: true}, current, "v1.36.8")
			record := keptEdits{edits[0].name(): edits[0].configuredDigest()}
			second, edits := mergeWithRecord(t, Options{}, record, first, "v1.37.4")
			_, differences := mergeInto(t, Options{}, second, "v1.37.4", replacements...)
			unedited := loadManifest(t, "v1.37.4", scheduler)
			if changesRecord(edits) || listRejected(edits) != nil || differences != nil || second.Equivalent(unedited) {
				t.Errorf("after two hops: %v\n%s", reportEdits(slices.Concat(edits, differences)), second.Bytes())
			}
			again, _ := mergeWithRecord(t, Options{}, record, second, "v1.37.4")
			if again.SHA256() != second.SHA256() || !strings.Contains(string(second.Bytes()), ":v1.37.4") {
				t.Errorf("a second run changes the manifest, or it has the old image:\n%s", again.Bytes())
			}

			discarded, edits := mergeInto(t, Options{KeepEdits: true, DiscardEdits: []string{scheduler + ":" + name}}, first, "v1.37.4")
			if listRejected(edits) != nil || discarded.SHA256() != unedited.SHA256() {
				t.Errorf("discarding left:\n%s", discarded.Bytes())
			}
		})
	}
}

func TestOptions_MergeEditsRejectsDespiteKeep(t *testing.T) {
	for expected, replacements := range map[string][]string{
		"etcd:image":               {"3.6.8-0", "3.6.8-0@sha256:" + strings.Repeat("0", 64)},
		"etcd:--force-new-cluster": {"    - etcd\n", "    - etcd\n    - --force-new-cluster\n"},
	} {
		_, edits := mergeInto(t, Options{KeepEdits: true}, loadManifest(t, "v1.36.8", etcd, replacements...), "v1.37.4")
		if diff := cmp.Diff([]string{expected}, listRejected(edits)); diff != "" {
			t.Error(diff)
		}
	}
}

func TestOptions_MergeEditsKeepsInherentSettings(t *testing.T) {
	replacements := []string{
		"    image:", "    env: [{name: https_proxy, value: proxy.test}]\n    image:", "failureThreshold: 24", "failureThreshold: 60",
	}
	merged, edits := mergeInto(t, Options{}, loadManifest(t, "v1.33.4", scheduler, replacements...), "v1.34.3")
	text := string(merged.Bytes())
	isKept := strings.Contains(text, "proxy.test") && strings.Contains(text, "failureThreshold: 60")
	if listRejected(edits) != nil || !isKept || changesRecord(edits) {
		t.Errorf("%v\n%s", reportEdits(edits), text)
	}
}

func TestOptions_MergeEditsKeepsTheOrderOfVariables(t *testing.T) {
	current := loadManifest(t, "v1.36.8", scheduler, "    image:", "    env: [{name: Z, value: z}, {name: A, value: $(Z)}]\n    image:")
	merged, _ := mergeInto(t, Options{KeepEdits: true}, current, "v1.37.4")
	if diff := cmp.Diff(current.Pod().Spec.Containers[0].Env, merged.Pod().Spec.Containers[0].Env); diff != "" {
		t.Error(diff)
	}
}

// The format is stored on nodes, so the digests must stay as they are.
func TestKeptEdits_StoredFormat(t *testing.T) {
	var record keptEdits
	if err := json.Unmarshal([]byte(`{"etcd:--quota-backend-bytes":"74234e98","etcd:volume/etcd-data":"c7bf5298"}`), &record); err != nil {
		t.Fatal(err)
	}
	current := loadManifest(t, "v1.36.8", etcd,
		"      path: /var/lib/etcd\n", "      path: /restored\n", "    - etcd\n", "    - etcd\n    - --quota-backend-bytes=1\n")
	if _, edits := mergeWithRecord(t, Options{}, record, current, "v1.37.4"); len(edits) != 2 || listRejected(edits) != nil {
		t.Error(reportEdits(edits))
	}
}

func TestCheckEtcdStorage(t *testing.T) {
	const volume, flag = "      path: /var/lib/etcd\n", "--data-dir=/var/lib/etcd"
	restored := []string{volume, "      path: /var/lib/etcd-restored\n"}
	for name, c := range map[string]struct {
		current, target []string
		expectedError   string
	}{
		"unchanged": {nil, nil, ""},
		"another volume": {
			restored, nil, `"/var/lib/etcd-restored", and would become "/var/lib/etcd"`,
		},
		"a subdirectory": {[]string{flag, flag + "/restored"}, nil, "/var/lib/etcd/restored"},
		"a new dataDir":  {nil, restored, `would become "/var/lib/etcd-restored"`},
		"a separate WAL": {
			[]string{flag, flag + "\n    - --wal-dir=/var/lib/etcd/wal"}, nil, "WAL directory",
		},
		"a configuration file": {
			[]string{flag, flag + "\n    - --config-file=/etc/etcd.yaml"}, nil, "--config-file",
		},
		"another volume, with the file": {
			append([]string{flag, "--config-file=/a"}, restored...), []string{flag, "--config-file=/a"}, "may be under",
		},
		"the same directory elsewhere": {
			restored, append([]string{flag, "--data-dir=/data/", "mountPath: /var/lib/etcd", "mountPath: /data"}, restored...), "",
		},
	} {
		err := checkEtcdStorage(loadManifest(t, "v1.36.8", etcd, c.current...), loadManifest(t, "v1.37.4", etcd, c.target...))
		if (err == nil) != (c.expectedError == "") ||
			err != nil && (!errors.Is(err, ReasonEtcdDataChanged) || !strings.Contains(err.Error(), c.expectedError)) {
			t.Errorf("%s: got %v, expected %q", name, err, c.expectedError)
		}
	}
}

func TestDiffKubeletConfigs(t *testing.T) {
	edits, err := diffKubeletConfigs(
		[]byte("{failSwapOn: false, maxPods: 250, oldField: 0s, logging: {verbosity: 0}, "+
			"evictionHard: {memory.available: 1Gi}, qosReserved: {a/b: c}, resolvConf: ''}"),
		[]byte("{staticPodPath: /manifests, maxPods: 110, newField: true, evictionHard: {nodefs.available: 5%}}"))
	expected := []string{
		"kubelet:evictionHard/memory.available", "kubelet:failSwapOn", "kubelet:maxPods",
		"kubelet:qosReserved/a~1b", "kubelet:resolvConf", "kubelet:staticPodPath",
	}
	if diff := cmp.Diff(expected, listRejected(edits)); err != nil || diff != "" {
		t.Fatal(err, diff)
	}
	Options{KeepEdits: true, DiscardEdits: []string{"kubelet:maxPods"}}.resolveEdits(edits, nil)
	const expectedPatch = `{"evictionHard":{"memory.available":"1Gi"},"failSwapOn":false,"qosReserved":{"a/b":"c"},` +
		`"resolvConf":"","staticPodPath":null}`
	if diff := cmp.Diff(expectedPatch, string(formatKubeletPatch(edits))); diff != "" {
		t.Error(diff)
	}
}

func TestOptions_ExplainRejectedGate(t *testing.T) {
	o := Options{To: newRelease(34), hop: hopPosition{finalTarget: newRelease(37)}}
	for gate, isRejected := range map[string]bool{"SizeMemoryBackedVolumes": true, "KubeletInUserNamespace": false} {
		reason := o.explainRejectedGate(edit{setting: "featureGates/" + gate, current: true})
		if strings.Contains(reason, gate) != isRejected {
			t.Errorf("%s: got %q", gate, reason)
		}
	}
}

func TestOptions_CheckUnmergedEdits(t *testing.T) {
	target := loadManifest(t, "v1.37.4", etcd)
	restored := loadManifest(t, "v1.36.8", etcd, "      path: /var/lib/etcd\n", "      path: /var/lib/etcd-restored\n")
	if err := (Options{}).checkUnmergedEdits(etcd, loadManifest(t, "v1.36.8", etcd), target); err != nil {
		t.Errorf("an untouched manifest: %v", err)
	}
	if err := (Options{KeepEdits: true}).checkUnmergedEdits(etcd, restored, target); !errors.Is(err, ReasonLocalEdit) {
		t.Errorf("a kept edit: %v", err)
	}
	discarding := Options{DiscardEdits: []string{"etcd:volume/etcd-data"}}
	if err := discarding.checkUnmergedEdits(etcd, restored, target); !errors.Is(err, ReasonEtcdDataChanged) {
		t.Errorf("a discarded edit: %v", err)
	}
}

func TestValidateKubeletFlags(t *testing.T) {
	const migrated = "--pod-infra-container-image"
	for text, isValid := range map[string]bool{
		`KUBELET_KUBEADM_ARGS="--node-ip 192.0.2.11 ` + migrated + `=pause"` + "\r\n": true,
		`KUBELET_KUBEADM_ARGS="--protect-kernel-defaults"`:                            true,
		`KUBELET_KUBEADM_ARGS="--protect-kernel-defaults ` + migrated + `=pause"`:     false,
		`KUBELET_KUBEADM_ARGS="` + migrated + `=pause --rotate-server-certificates"`:  false,
		"# ours\n" + `KUBELET_KUBEADM_ARGS=""`:                                        false,
	} {
		if err := validateKubeletFlags(text, migrated); (err == nil) != isValid {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestOptions_DiscardEditsIsValidated(t *testing.T) {
	for _, name := range []string{"", "--audit-log-path", "apiserver:--v", "etcd:", "etcd:--quota-backend-bytes=1", "etcd: --name"} {
		node := Node{Options: Options{To: target, StateDir: "/state", DiscardEdits: []string{name}}}
		if err := node.Validate(); !errors.Is(err, upgrade.ReasonBadInput) {
			t.Errorf("%q: got %v", name, err)
		}
	}
}
