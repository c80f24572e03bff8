package manifests_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

// readSchedulerManifest returns the manifest that kubeadm 1.34 generates. replace has pairs of old and new text.
func readSchedulerManifest(tb testing.TB, replace ...string) string {
	tb.Helper()
	data, err := os.ReadFile("testdata/kube-scheduler.yaml")
	if err != nil {
		tb.Fatal(err)
	}
	text := string(data)
	for i := 0; i < len(replace); i += 2 {
		if !strings.Contains(text, replace[i]) {
			tb.Fatalf("the manifest has no %q", replace[i])
		}
		text = strings.Replace(text, replace[i], replace[i+1], 1)
	}
	return text
}

func mustParse(tb testing.TB, text string) manifests.Manifest {
	tb.Helper()
	m, err := manifests.Parse([]byte(text))
	if err != nil {
		tb.Fatal(err)
	}
	return m
}

func assertInvalid(t *testing.T, err error, reason upgrade.Reason, expectedText string) {
	t.Helper()
	if upgrade.ClassOf(err) != upgrade.Invalid || !errors.Is(err, reason) || !strings.Contains(err.Error(), expectedText) {
		t.Errorf("got %v, expected an Invalid error with reason %s that contains %q", err, reason, expectedText)
	}
}

func TestEquivalent_IgnoresFormatting(t *testing.T) {
	original := readSchedulerManifest(t)
	asJSON, err := yaml.YAMLToJSON([]byte(original))
	if err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"CRLF":            strings.ReplaceAll(original, "\n", "\r\n"),
		"BOM":             "\ufeff" + original,
		"comments":        "# header\n---\n" + original + "\n---\n# the end\n",
		"no last newline": strings.TrimSpace(original),
		"JSON":            string(asJSON),
		"JSON with a BOM": "\ufeff" + string(asJSON),
		"order of keys": readSchedulerManifest(t, "    component: kube-scheduler\n    tier: control-plane\n",
			"    tier: control-plane\n    component: 'kube-scheduler'\n"),
		"written defaults": readSchedulerManifest(t, "  hostNetwork: true\n",
			"  hostNetwork: true\n  dnsPolicy: ClusterFirst\n  restartPolicy: Always\n  terminationGracePeriodSeconds: 30\n"),
		"omitted defaults": readSchedulerManifest(t, "    imagePullPolicy: IfNotPresent\n", "", "      periodSeconds: 10\n", "",
			"status: {}\n", ""),
		"null time": readSchedulerManifest(t, "metadata:\n", "metadata:\n  creationTimestamp: null\n"),
		"quantity":  readSchedulerManifest(t, "cpu: 100m", "cpu: 0.1"),
	} {
		t.Run(name, func(t *testing.T) {
			if m := mustParse(t, text); !m.Equivalent(mustParse(t, original)) || string(m.Bytes()) != text {
				t.Error("expected an equivalent manifest whose Bytes are unchanged")
			}
		})
	}
}

const unknownFieldLines = "    name: kube-scheduler\n    unknownField: {size: 9007199254740993}\n"

func TestEquivalent_DetectsChangedValues(t *testing.T) {
	base := readSchedulerManifest(t, "    name: kube-scheduler\n    ports", unknownFieldLines+"    ports")
	for from, to := range map[string]string{
		"--leader-elect=true": "--leader-elect=false",
		"v1.34.3":             "v1.34.4",
		"9007199254740993":    "9007199254740992",
		"IfNotPresent":        "Never",
	} {
		if mustParse(t, strings.Replace(base, from, to, 1)).Equivalent(mustParse(t, base)) {
			t.Errorf("%s is reported as equivalent to %s", to, from)
		}
	}
}

func TestEdit_PreservesUnknownFields(t *testing.T) {
	text := readSchedulerManifest(t, "    name: kube-scheduler\n    ports", unknownFieldLines+"    ports", "spec:\n",
		"spec:\n  alsoNew: [a]\n")
	edited, err := manifests.SetImage("example.test/scheduler:2")(mustParse(t, text))
	expected := mustParse(t, strings.Replace(text, "registry.k8s.io/kube-scheduler:v1.34.3", "example.test/scheduler:2", 1))
	if err != nil || !edited.Equivalent(expected) {
		t.Errorf("got %v:\n%s", err, edited.Bytes())
	}
}

func TestSetImage_SkipsSidecar(t *testing.T) {
	edited, err := manifests.SetImage("new")(mustParse(t,
		readSchedulerManifest(t, "  containers:\n", "  containers:\n  - {name: sidecar, image: other}\n")))
	if diff := cmp.Diff([]string{"other", "new"}, edited.Images()); err != nil || diff != "" {
		t.Errorf("%v\n%s", err, diff)
	}
	_, err = manifests.SetImage("new")(manifests.Manifest{})
	assertInvalid(t, err, manifests.ReasonManifestInvalid, "")
}

func TestParse_RejectsInvalidManifests(t *testing.T) {
	_, err := manifests.Parse([]byte(readSchedulerManifest(t, "metadata:\n", "metadata:\n  uid: abc\n")))
	assertInvalid(t, err, manifests.ReasonExplicitUID, "metadata.uid")
	for expectedText, text := range map[string]string{
		`kind is ""`:           "",
		`kind is "Deployment"`: readSchedulerManifest(t, "kind: Pod", "kind: Deployment"),
		"line":                 readSchedulerManifest(t, "  hostNetwork", "\thostNetwork"),
		"several YAML":         readSchedulerManifest(t) + "---\n" + readSchedulerManifest(t),
		"hostNetwork":          readSchedulerManifest(t, "hostNetwork: true", "hostNetwork: 'true'"),
		"metadata.name":        readSchedulerManifest(t, "  name: kube-scheduler\n  namespace", "  name: Scheduler\n  namespace"),
		"containers[0].image":  readSchedulerManifest(t, "image: registry.k8s.io/kube-scheduler:v1.34.3", "image: '\"x\"'"),
		"volumeMounts[0].name": readSchedulerManifest(t, "      name: kubeconfig", "      name: other"),
		"hostPath.type":        readSchedulerManifest(t, "FileOrCreate", "file"),
		"API objects":          readSchedulerManifest(t, "  volumes:\n", "  volumes:\n  - {name: s, secret: {secretName: s}}\n"),
		"requests[cpu]":        readSchedulerManifest(t, "    resources:\n", "    resources:\n      limits: {cpu: 1m}\n"),
		"limit of":             strings.Repeat("#", manifests.MaxSize+1),
	} {
		_, err := manifests.Parse([]byte(text))
		assertInvalid(t, err, manifests.ReasonManifestInvalid, expectedText)
	}
}

func newNodeWithFiles(t *testing.T, files map[string]string) manifests.Node {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, []byte(text), 0o600)); err != nil {
			t.Fatal(err)
		}
	}
	return manifests.Node{ManifestDir: dir, RuntimeEndpoint: filepath.Join(dir, ".no-runtime.sock")}
}

func TestObserveDir_ReadsFilesLikeKubelet(t *testing.T) {
	text := readSchedulerManifest(t)
	node := newNodeWithFiles(t, map[string]string{"a.yaml": text, ".a.yaml.swp": text, "old/a.yaml": text, "README": "some notes"})
	if err := errors.Join(os.Symlink("old/a.yaml", filepath.Join(node.ManifestDir, "a.yaml~")),
		os.Symlink("gone", filepath.Join(node.ManifestDir, "broken"))); err != nil {
		t.Fatal(err)
	}
	dir, err := manifests.ObserveDir(t.Context(), node)
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, f := range dir.Findings() {
		got = append(got, string(f.Severity)+" "+string(f.Reason)+" "+filepath.Base(f.Subject))
	}
	if diff := cmp.Diff([]string{"critical ManifestShadowed a.yaml", "warning ManifestInvalid README"}, got); diff != "" {
		t.Error(diff)
	}
}

func TestSwap_RejectsInvalidInputBeforeWriting(t *testing.T) {
	text := readSchedulerManifest(t)
	probeless := "{apiVersion: v1, kind: Pod, metadata: {name: kube-scheduler, namespace: kube-system}, " +
		"spec: {containers: [{name: c, image: i}]}}"
	for name, c := range map[string]struct {
		files        map[string]string
		target       string
		edit         func(*manifests.Swap)
		reason       upgrade.Reason
		expectedText string
	}{
		"duplicate file": {
			files:  map[string]string{"s.yaml": text, "s.yaml.bak": text},
			reason: manifests.ReasonManifestShadowed, expectedText: "s.yaml.bak",
		},
		"explicit UID": {
			files:  map[string]string{"s.yaml": readSchedulerManifest(t, "metadata:\n", "metadata:\n  uid: a\n")},
			reason: manifests.ReasonExplicitUID, expectedText: "s.yaml",
		},
		"undecodable file": {
			files:  map[string]string{"s.yaml": "kind: ["},
			reason: manifests.ReasonManifestMissing, expectedText: "s.yaml",
		},
		"invalid pod": {
			target: readSchedulerManifest(t, "FileOrCreate", "x"),
			reason: manifests.ReasonManifestInvalid, expectedText: "hostPath.type",
		},
		"different pod": {
			target: readSchedulerManifest(t, "namespace: kube-system", "namespace: other"),
			reason: manifests.ReasonManifestInvalid, expectedText: "other/",
		},
		"no probe": {target: "---\n" + probeless, reason: manifests.ReasonNoHealthCheck, expectedText: "probe"},
		"BackupDir in ManifestDir": {
			edit:   func(swap *manifests.Swap) { swap.BackupDir = swap.Node.ManifestDir },
			reason: upgrade.ReasonBadInput, expectedText: "outside",
		},
		"pod listed twice": {
			edit:   func(swap *manifests.Swap) { swap.Pods = append(swap.Pods, swap.Pods...) },
			reason: upgrade.ReasonBadInput, expectedText: "Swap.Pods[1].Name",
		},
		"nil New": {
			edit:   func(swap *manifests.Swap) { swap.Pods[0].New = nil },
			reason: upgrade.ReasonBadInput, expectedText: "Swap.Pods[0].New",
		},
	} {
		t.Run(name, func(t *testing.T) {
			if c.files == nil {
				c.files = map[string]string{"s.yaml": text}
			}
			pods := []manifests.Replacement{{Name: "kube-scheduler", New: manifests.Use([]byte(c.target))}}
			swap := manifests.Swap{Node: newNodeWithFiles(t, c.files), BackupDir: t.TempDir(), Pods: pods}
			if c.edit != nil {
				c.edit(&swap)
			}
			err := upgrade.Run(t.Context(), swap)
			assertInvalid(t, err, c.reason, c.expectedText)
			if entries, _ := os.ReadDir(swap.Node.ManifestDir); !upgrade.AsError(err).NotApplied || len(entries) != len(c.files) {
				t.Errorf("expected NotApplied and no new file, got entries %v", entries)
			}
		})
	}
}

func TestSwap_SkipsEquivalentManifest(t *testing.T) {
	node := newNodeWithFiles(t, map[string]string{"s.yaml": readSchedulerManifest(t)})
	same := readSchedulerManifest(t, "  hostNetwork: true\n", "  hostNetwork: true\n  dnsPolicy: ClusterFirst\n")
	err := upgrade.Run(t.Context(), manifests.Swap{Node: node, BackupDir: t.TempDir(),
		Pods: []manifests.Replacement{{Name: "kube-scheduler", New: manifests.Use([]byte(same))}}})
	if after, _ := os.ReadFile(filepath.Join(node.ManifestDir, "s.yaml")); err != nil || string(after) != readSchedulerManifest(t) {
		t.Errorf("got %v and:\n%s", err, after)
	}
}

func TestSwap_LabelDistinguishesJournals(t *testing.T) {
	node, backups, journal := newNodeWithFiles(t,
		map[string]string{"s.yaml": readSchedulerManifest(t)}), t.TempDir(), new(upgrade.MemoryJournal)
	run := func(label string) error {
		pods := []manifests.Replacement{{Name: "kube-scheduler", New: manifests.Use([]byte(readSchedulerManifest(t)))}}
		swap := manifests.Swap{Node: node, BackupDir: backups, Label: label, Pods: pods}
		return upgrade.Pipeline{Journal: journal, Steps: []upgrade.Step{swap}}.Run(t.Context())
	}
	if err := errors.Join(run("v1.34.2"), run("v1.34.2")); err != nil {
		t.Fatal(err)
	}
	if err := run("v1.34.3"); !errors.Is(err, upgrade.ReasonJournalMismatch) {
		t.Errorf("got %v, expected JournalMismatch", err)
	}
}

func TestNodeName_HandlesPodNamesWithCommonPrefix(t *testing.T) {
	named := func(name string) string {
		return readSchedulerManifest(t, "  name: kube-scheduler\n  namespace", "  name: "+name+"\n  namespace")
	}
	dir, err := manifests.ObserveDir(t.Context(), newNodeWithFiles(t, map[string]string{"1": named("a"), "2": named("a-proxy")}))
	if got := dir.NodeName([]manifests.Pod{{Name: "a-proxy-proxy-1"}, {Name: "a-proxy-1"}}); err != nil || got != "proxy-1" {
		t.Errorf("got %q, %v", got, err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add([]byte(readSchedulerManifest(f)))
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := manifests.Parse(data)
		if err != nil {
			assertInvalid(t, err, upgrade.AsError(err).Reason, "")
			return
		}
		if edited, err := manifests.SetImage(m.Pod().Spec.Containers[0].Image)(m); err == nil && !edited.Equivalent(m) {
			t.Errorf("a no-op edit is not equivalent:\n%s", edited.Bytes())
		}
	})
}
