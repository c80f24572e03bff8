package kubeadm_test

import (
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// internal/testing/e2e/inplace runs the recipe on real nodes.
func TestKubelet_RejectsInvalidFields(t *testing.T) {
	valid := kubeadm.Kubelet{Install: kubeadm.ShellOnNode("true"), IsControlPlane: true, Node: kubeadm.Node{
		Name: "cp1", Options: kubeadm.Options{To: skew.Version{Major: 1, Minor: 37, Patch: 4}, StateDir: "/var/lib/quorate"},
	}}
	for expected, modify := range map[string]func(*kubeadm.Kubelet){
		"Kubelet.Node.Name":       func(k *kubeadm.Kubelet) { k.Node.Name = "" },
		"Kubelet.Install":         func(k *kubeadm.Kubelet) { k.Install = nil },
		"Kubelet.Node.Reversible": func(k *kubeadm.Kubelet) { k.Node.Reversible = true },
		"Options.StateDir":        func(k *kubeadm.Kubelet) { k.Node.StateDir = "relative" },
	} {
		invalid := valid
		modify(&invalid)
		if _, err := (upgrade.Pipeline{Steps: invalid.Steps()}).Plan(t.Context()); !errors.Is(err, upgrade.ReasonBadInput) ||
			!strings.Contains(err.Error(), expected) {
			t.Errorf("Plan() = %v, expected reason BadInput and %q", err, expected)
		}
	}

	// ClearEnded validates the steps, whose names must be unique in a pipeline that upgrades the whole machine.
	wholeMachine := upgrade.Pipeline{Steps: append(valid.Node.Steps(), valid.Steps()...), Journal: new(upgrade.MemoryJournal)}
	if err := wholeMachine.ClearEnded(t.Context()); err != nil {
		t.Error(err)
	}
}

func TestListEtcdPatchNodes(t *testing.T) {
	client := fake.NewClientset()
	listNodes := func(to string) []string {
		options := kubeadm.Options{To: testutil.Must(skew.ParseKubernetes(to)), StateDir: "/var/lib/quorate"}
		return testutil.Must(kubeadm.ListEtcdPatchNodes(t.Context(), client, options))
	}
	images := map[string]string{
		"old": "etcd:3.6.8-0", "patched": "etcd:3.6.11-0", "upgraded": "etcd:3.7.0-0", "untagged": "etcd:latest", "without-pod": "",
	}
	for name := range images {
		node := &corev1.Node{Name: name, Labels: map[string]string{kubeutil.ControlPlaneLabel: ""}}
		testutil.Must(client.CoreV1().Nodes().Create(t.Context(), node, metav1.CreateOptions{}))
	}
	testutil.ExpectEqual(t, "nodes with an external etcd", nil, listNodes("v1.37.4"))

	delete(images, "without-pod")
	for name, image := range images {
		testutil.Must(client.CoreV1().Pods(metav1.NamespaceSystem).Create(t.Context(), &corev1.Pod{
			Name: "etcd-" + name, Labels: map[string]string{"component": "etcd"},
			Annotations: map[string]string{corev1.MirrorPodAnnotationKey: "hash"},
			Spec:        corev1.PodSpec{NodeName: name, Containers: []corev1.Container{{Name: "etcd", Image: image}}},
		}, metav1.CreateOptions{}))
	}
	testutil.ExpectEqual(t, "nodes before etcd 3.7", []string{"old", "untagged", "without-pod"}, listNodes("v1.37.4"))
	testutil.ExpectEqual(t, "nodes within etcd 3.6", []string{"untagged", "without-pod"}, listNodes("v1.36.8"))
}
