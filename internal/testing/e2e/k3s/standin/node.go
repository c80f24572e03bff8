package standin

import (
	"context"
	"crypto/md5"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coordinationv1 "k8s.io/client-go/applyconfigurations/coordination/v1"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const (
	etcdRoleLabel   = "node-role.kubernetes.io/etcd"
	memberFinalizer = "wrangler.cattle.io/managed-etcd-controller"
)

// Annotation returns the key of one of the etcd annotations of a Node, such as "remove".
func (c *Cluster) Annotation(name string) string { return "etcd." + c.Program + ".cattle.io/" + name }

// kubelet registers the Node once, and then posts its status. It runs no pods.
type kubelet struct {
	*Machine
	flags        flags
	version      string
	isRegistered bool
}

// SetKubeletStopped stops or resumes the heartbeats, and nothing else. No heartbeat is in flight when it returns.
func (m *Machine) SetKubeletStopped(isStopped bool) {
	m.kubeletMu.Lock()
	defer m.kubeletMu.Unlock()
	m.isKubeletStopped = isStopped
}

func (k *kubelet) sync(ctx context.Context) error {
	k.kubeletMu.Lock()
	defer k.kubeletMu.Unlock()
	client := k.selectClient()
	if client == nil || k.isKubeletStopped {
		return errors.New("the kubelet is stopped, or no apiserver is ready")
	}
	if !k.isRegistered {
		if _, err := client.CoreV1().Nodes().Create(ctx, k.buildNode(), metav1.CreateOptions{}); err != nil &&
			!apierrors.IsAlreadyExists(err) {
			return err
		}
		k.isRegistered = true
	}
	status := fmt.Appendf(nil, `{"status":{"nodeInfo":{"kubeletVersion":%q,"architecture":"amd64"},`+
		`"conditions":[{"type":"Ready","status":%q,"lastHeartbeatTime":%q}]}}`,
		k.version, map[bool]string{false: "True", true: "False"}[k.IsNotReady.Load()], time.Now().UTC().Format(time.RFC3339))
	_, err := client.CoreV1().Nodes().Patch(ctx, k.Name, types.StrategicMergePatchType, status, metav1.PatchOptions{}, "status")
	return errors.Join(err, k.renewLease(ctx, client), k.syncMirrorPods(ctx, client))
}

func (k *kubelet) renewLease(ctx context.Context, client kubernetes.Interface) error {
	if !k.RenewsLease {
		return nil
	}
	lease := coordinationv1.Lease(k.Name, corev1.NamespaceNodeLease).
		WithSpec(coordinationv1.LeaseSpec().WithLeaseDurationSeconds(40).WithRenewTime(metav1.NowMicro()))
	_, err := client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Apply(ctx, lease, metav1.ApplyOptions{FieldManager: "kubelet"})
	return err
}

func (k *kubelet) buildNode() *corev1.Node {
	node := &corev1.Node{Name: k.Name, Labels: map[string]string{}}
	if k.Args[0] == "server" && !k.flags.isTrue("disable-apiserver") {
		node.Labels["node-role.kubernetes.io/control-plane"] = "true"
	}
	if name := k.MemberName(); name != "" {
		node.Labels[etcdRoleLabel], node.Finalizers = "true", []string{memberFinalizer}
		node.Annotations = map[string]string{k.cluster.Annotation("node-name"): name, k.cluster.Annotation("node-address"): "127.0.0.1"}
	}
	return node
}

// syncRemovals removes the member of each Node that is being deleted or has the annotation "remove".
func (m *Machine) syncRemovals(ctx context.Context, removeMember func(name string) error) error {
	nodes, err := m.Client().CoreV1().Nodes().List(ctx, metav1.ListOptions{LabelSelector: etcdRoleLabel})
	if err != nil {
		return err
	}
	annotation := m.cluster.Annotation
	for _, node := range nodes.Items {
		name, isRemoved := node.Annotations[annotation("node-name")], node.Annotations[annotation("removed-node-name")] != ""
		switch {
		case node.DeletionTimestamp != nil:
			if !isRemoved && (name == "" || removeMember(name) != nil) {
				continue
			}
			node.Finalizers = slices.DeleteFunc(node.Finalizers, func(finalizer string) bool { return finalizer == memberFinalizer })
		case node.Annotations[annotation("remove")] != "true" || isRemoved || name == "":
			continue
		default:
			if err := removeMember(name); err == nil {
				node.Annotations[annotation("removed-node-name")] = name
				delete(node.Annotations, annotation("node-name"))
				delete(node.Annotations, annotation("node-address"))
			} else if !errors.Is(err, rpctypes.ErrMemberNotEnoughStarted) {
				continue
			}
			delete(node.Annotations, annotation("remove"))
		}
		_, updateErr := m.Client().CoreV1().Nodes().Update(ctx, &node, metav1.UpdateOptions{})
		err = errors.Join(err, updateErr)
	}
	return err
}

// writeManifests writes the static pods of an RKE2 server, except kube-proxy.
func (m *Machine) writeManifests(f flags, release Release) error {
	err := m.writeManifest("etcd", "rancher/hardened-etcd:v"+release.Etcd+"-k3s1-build20261210")
	if f.isTrue("disable-apiserver") {
		return err
	}
	image := formatKubernetesImage(release.Version)
	return errors.Join(err, m.writeManifest("kube-apiserver", image, m.GeneratedAPIServerArgs...), m.writeManifest("kube-scheduler", image))
}

func formatKubernetesImage(version string) string {
	return "rancher/hardened-kubernetes:" + strings.Replace(version, "+", "-", 1) + "-build20261210"
}

func (m *Machine) manifestPath(name string) string {
	return filepath.Join(m.DataDir, "agent/pod-manifests", name+".yaml")
}

// writeManifest writes a static pod whose UID is a hash of its content. It does nothing for k3s.
func (m *Machine) writeManifest(name, image string, args ...string) error {
	if m.cluster.Program != "rke2" {
		return nil
	}
	pod := corev1.Pod{
		APIVersion: "v1", Kind: "Pod", Name: name, Namespace: metav1.NamespaceSystem,
		UID:    types.UID(fmt.Sprintf("%x", md5.Sum([]byte(name+image)))),
		Labels: map[string]string{"component": name, "tier": "control-plane"},
		Spec: corev1.PodSpec{
			HostNetwork: true, Containers: []corev1.Container{{Name: name, Image: image, Command: []string{name}, Args: args}},
		},
	}
	return writeFile(m.manifestPath(name), testutil.Must(yaml.Marshal(pod)), 0o600)
}

// syncMirrorPods replaces each mirror pod whose manifest has changed.
func (k *kubelet) syncMirrorPods(ctx context.Context, client kubernetes.Interface) error {
	if k.HeldStaticPod.Load() != "kube-proxy" {
		if err := k.writeManifest("kube-proxy", formatKubernetesImage(k.version)); err != nil {
			return err
		}
	}
	paths, _ := filepath.Glob(k.manifestPath("*"))
	pods := client.CoreV1().Pods(metav1.NamespaceSystem)
	for _, path := range paths {
		var pod corev1.Pod
		content, err := os.ReadFile(path)
		if err := errors.Join(err, yaml.Unmarshal(content, &pod)); err != nil {
			return err
		}
		hash, isHeld := string(pod.UID), k.HeldStaticPod.Load() == pod.Name
		pod.Name, pod.UID, pod.Spec.NodeName = pod.Name+"-"+k.Name, "", k.Name
		pod.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: hash, "kubernetes.io/config.hash": hash}
		current, err := pods.Get(ctx, pod.Name, metav1.GetOptions{})
		if isHeld || err == nil && current.Annotations[corev1.MirrorPodAnnotationKey] == hash &&
			current.Status.Phase == corev1.PodRunning {
			continue
		}
		_ = pods.Delete(ctx, pod.Name, metav1.DeleteOptions{GracePeriodSeconds: new(int64)}) // It may not exist.
		created, err := pods.Create(ctx, &pod, metav1.CreateOptions{})
		if err != nil {
			return err
		}
		created.Status.Phase, created.Status.Conditions = corev1.PodRunning, []corev1.PodCondition{{Type: corev1.PodReady,
			Status: "True"}}
		if _, err := pods.UpdateStatus(ctx, created, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	return nil
}
