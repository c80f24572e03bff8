package kubeadm

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

func newValidRestore() Restore {
	return Restore{
		ControlPlanes: []Machine{{"cp1", host.Local()}, {"cp2", host.Local()}}, Survivor: true, StateDir: "/var/lib/quorate",
	}
}

func expectInvalid(t *testing.T, err error, expected string) {
	t.Helper()
	if upgrade.ClassOf(err) != upgrade.Invalid || !strings.Contains(err.Error(), expected) {
		t.Errorf("got error %v, expected an Invalid one with %q", err, expected)
	}
}

func TestRestore_Validate(t *testing.T) {
	testutil.NoError(t, newValidRestore().Validate())
	for expected, change := range map[string]func(*Restore){
		"must be set, got 0":         func(r *Restore) { r.Survivor = false },
		"must be set, got 2":         func(r *Restore) { r.Snapshot = "etcd.db" },
		"required as a name":         func(r *Restore) { r.WriteSnapshot = func(context.Context, io.Writer) error { return nil } },
		"RollBack cannot":            func(r *Restore) { r.RollBack = true },
		"not in Restore.Fenced":      func(r *Restore) { r.Fenced = []string{"cp1", " CP2"} },
		`got "cp1" twice`:            func(r *Restore) { r.Workers = r.ControlPlanes[:1] },
		"Machine.Host is required":   func(r *Restore) { r.ControlPlanes[1].Host = nil },
		"Restore.StateDir must be":   func(r *Restore) { r.StateDir = "/etc/kubernetes/manifests/state" },
		"Restore.Bundle is not a va": func(r *Restore) { r.Bundle = []byte("text") },
	} {
		r := newValidRestore()
		change(&r)
		expectInvalid(t, r.Validate(), expected)
	}
}

func TestRestore_StepsDoNotDependOnFenced(t *testing.T) {
	listStepNames := func(r Restore) (names []string) {
		for _, step := range r.Steps() {
			names = append(names, step.Name())
		}
		return names
	}
	fenced := newValidRestore()
	fenced.Fenced = []string{"cp1"}
	testutil.ExpectEqual(t, "the steps", listStepNames(newValidRestore()), listStepNames(fenced))
}

func TestRestore_SelectFencedMembers(t *testing.T) {
	nodes := []restoreNode{{PeerURL: "https://192.0.2.1:2380"}}
	members := []etcdutil.Member{
		{Name: "cp1", PeerURLs: []string{"https://192.0.2.1:2380"}}, {Name: "cp2", PeerURLs: []string{"https://192.0.2.2:2380"}},
		{ID: 0xa, PeerURLs: []string{"https://[2001:db8::3]:2380"}},
	}
	_, err := Restore{Fenced: []string{"cp2", ""}}.selectFencedMembers(nodes, members)
	expectInvalid(t, err, "neither listed nor fenced: a at 2001:db8::3")
	testutil.ExpectEqual(t, "the fenced members", []string{"https://192.0.2.2:2380", "https://[2001:db8::3]:2380"},
		testutil.Must(Restore{Fenced: []string{"cp2", "2001:db8::3"}}.selectFencedMembers(nodes, members)))
}

func TestSnapshotScan_RejectsAnotherClusterOrANewerRelease(t *testing.T) {
	ownCA, otherCA := newNodeCredentials()["/etc/kubernetes/pki/ca.crt"], newNodeCredentials()["/etc/kubernetes/pki/ca.crt"]
	plan := restorePlan{
		CADigests: listCertificateDigests([]byte(ownCA)),
		Nodes:     []restoreNode{{PeerURL: "https://192.0.2.1:2380", Images: map[string]string{apiServer: "kube-apiserver:v1.36.8"}}},
	}
	check := func(ca, release, peerURL string) error {
		var scan snapshotScan
		for name, data := range map[string]string{"kube-root-ca.crt": ca, "kubeadm-config": "kubernetesVersion: " + release + "\n"} {
			stored := testutil.Must((&corev1.ConfigMap{Data: map[string]string{"key": data}}).Marshal())
			scan.visit([]byte("/registry/configmaps/kube-system/"+name), stored)
		}
		return scan.checkFitsCluster(plan, []etcdutil.Member{{PeerURLs: []string{peerURL}}})
	}
	testutil.NoError(t, check(ownCA, "v1.36.9", "https://192.0.2.9:2380"))
	testutil.NoError(t, check(otherCA, "v1.35.12", "https://192.0.2.1:2380"))
	expectInvalid(t, check(otherCA, "v1.36.8", "https://192.0.2.9:2380"), "another cluster")
	expectInvalid(t, check(ownCA, "v1.37.4", "https://192.0.2.1:2380"), "from Kubernetes v1.37.4")
}

// upgradeHistory is a node's state directory and manifests, as upgrades leave them.
type upgradeHistory struct {
	t    *testing.T
	node inspectedNode
}

func newUpgradeHistory(t *testing.T, name, release string) *upgradeHistory {
	h := &upgradeHistory{t: t}
	h.node.Node = Restore{StateDir: t.TempDir()}.newNode(Machine{name, host.Local()})
	h.install(release)
	return h
}

func (h *upgradeHistory) install(release string) {
	h.node.dir.Files, h.node.Images = nil, map[string]string{}
	for _, pod := range controlPlanePodNames {
		m := loadManifest(h.t, release, pod)
		h.node.dir.Files, h.node.Images[pod] = append(h.node.dir.Files, manifests.File{Manifest: m}), getImage(m, pod)
	}
}

// addHop records that a run has rendered release on a day, in the subdirectory hop, and optionally swapped the pods.
func (h *upgradeHistory) addHop(runID, hop, release string, day int, hasSnapshot, swaps bool) *upgradeHistory {
	files, directory := map[string]string{}, filepath.Join(h.node.StateDir, runID)
	for _, current := range h.node.dir.Files {
		pod := current.Manifest.Pod().Name
		target := loadManifest(h.t, release, pod)
		files[filepath.Join(hop, renderedDirectory, pod+".yaml")] = string(target.Bytes())
		for _, m := range []manifests.Manifest{current.Manifest, target} {
			if swaps {
				files[fmt.Sprintf("%s-%.12s.yaml", pod, m.SHA256())] = string(m.Bytes())
			}
		}
	}
	if hasSnapshot {
		files[filepath.Join(hop, snapshotFile)] = ""
	}
	writeTestFiles(h.t, directory, files)
	for name := range files {
		testutil.NoError(h.t, os.Chtimes(filepath.Join(directory, name), time.Time{}, time.Date(2027, 1, day, 0, 0, 0, 0, time.UTC)))
	}
	if swaps {
		h.install(release)
	}
	return h
}

func TestFindRecordedUpgrade(t *testing.T) {
	const v35, v36, v37 = "v1.35.12", "v1.36.8", "v1.37.4"
	newNode := func(name, release string) *upgradeHistory { return newUpgradeHistory(t, name, release) }
	reverted := newNode("cp1", v36).addHop("A", "", v37, 1, true, true)
	reverted.install(v36)
	for _, test := range []struct {
		name                    string
		nodes                   []*upgradeHistory
		expected, expectedError string
	}{
		{
			name:     "the last of two upgrades",
			nodes:    []*upgradeHistory{newNode("cp1", v35).addHop("B", "", v36, 1, true, true).addHop("A", "", v37, 2, true, true)},
			expected: "v1.36.8 cp1:/A/etcd.db",
		},
		{
			name: "two hops whose snapshots are on different nodes",
			nodes: []*upgradeHistory{
				newNode("cp1", v35).addHop("A", v36, v36, 1, false, true).addHop("A", "", v37, 2, true, true),
				newNode("cp2", v35).addHop("A", v36, v36, 1, true, true).addHop("A", "", v37, 2, false, true),
			},
			expected: "v1.35.12 cp2:/A/v1.36.8/etcd.db",
		},
		{
			name: "one run for each node, and a node that is not upgraded yet",
			nodes: []*upgradeHistory{
				newNode("cp1", v36).addHop("B", "", v37, 2, true, true), newNode("cp2", v36).addHop("A", "", v37, 1, true, true), newNode("cp3", v36),
			},
			expected: "v1.36.8 cp2:/A/etcd.db",
		},
		{
			name:     "an earlier run that was reverted",
			nodes:    []*upgradeHistory{reverted, newNode("cp2", v36).addHop("B", "", v37, 20, true, true)},
			expected: "v1.36.8 cp2:/B/etcd.db",
		},
		{
			name:          "a last upgrade that changed nothing does not select an older one",
			nodes:         []*upgradeHistory{newNode("cp1", v35).addHop("A", "", v36, 1, true, true).addHop("B", "", v37, 2, true, false)},
			expectedError: "already has its manifests from before the upgrade from v1.36.8",
		},
		{
			name:          "an expired snapshot",
			nodes:         []*upgradeHistory{newNode("cp1", v35).addHop("A", "", v36, 1, true, true).addHop("B", "", v37, 2, false, true)},
			expectedError: "no node has the snapshot of run B",
		},
		{
			name:          "a node that joined after the upgrade",
			nodes:         []*upgradeHistory{newNode("cp1", v36).addHop("A", "", v37, 1, true, true), newNode("cp2", v37)},
			expectedError: "cp2 has no manifests of v1.36.8",
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			var nodes []inspectedNode
			for _, h := range test.nodes {
				nodes = append(nodes, h.node)
			}
			found, err := findRecordedUpgrade(t.Context(), nodes)
			if test.expectedError != "" {
				expectInvalid(t, err, test.expectedError)
				return
			}
			testutil.NoError(t, err)
			for _, n := range nodes {
				found.Snapshot = strings.TrimPrefix(found.Snapshot, n.StateDir)
				for _, pod := range controlPlanePodNames {
					testutil.ExpectEqual(t, "the image of "+pod, getImage(loadManifest(t, found.From, pod), pod), n.Images[pod])
				}
			}
			testutil.ExpectEqual(t, "the upgrade", test.expected, found.From+" "+found.Node+":"+found.Snapshot)
		})
	}
}
