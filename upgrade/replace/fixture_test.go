package replace_test

import (
	"context"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/internal/testing/transcript"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
)

// fixture is a real etcd cluster whose member m1 is to be replaced. Its Kubernetes client is a fake, so that a test
// controls when a Node or a pod becomes ready. internal/testing/e2e/replace tests with real Nodes.
type fixture struct {
	replace.Replacement
	t                    *testing.T
	etcd                 *etcdtest.Cluster
	oldMember, newMember *etcdtest.Member
	recorder             *transcript.Recorder
	// skipNodeRegistration prevents Join.Start from creating the new machine's Node.
	skipNodeRegistration      bool
	isDeregistered, isDeleted bool
}

func newFixture(t *testing.T, memberCount int) *fixture {
	return newFixtureWithOptions(t, etcdtest.Options{Size: memberCount})
}

func newFixtureWithOptions(t *testing.T, options etcdtest.Options) *fixture {
	f := &fixture{t: t, etcd: etcdtest.Start(t, options), recorder: newRecorder()}
	f.Client = fake.NewClientset()
	for _, member := range f.etcd.Members() {
		f.registerNode(member.Name)
	}
	f.oldMember, f.newMember = f.etcd.Member("m1"), f.etcd.NewMember()
	f.Etcd = testutil.Must(etcdutil.New(etcdutil.Config{Endpoints: f.etcd.Endpoints(), Timeout: 10 * time.Second}))
	f.Old, f.New = f.oldMember.Name, f.newMember.Name
	f.Join = etcdutil.Newcomer{Name: f.New, PeerURL: f.newMember.PeerURL, Start: func(ctx context.Context, join etcdutil.Join) error {
		if !f.skipNodeRegistration && !f.newMember.Running() {
			f.registerNode(f.newMember.Name)
		}
		return f.newMember.Launch(ctx, join.Flags()...)
	}}
	f.TakeOut = func(context.Context) error {
		f.isDeregistered = true
		return nil
	}
	f.PutBack = func(context.Context) error {
		f.isDeregistered = false
		return nil
	}
	f.Delete = func(context.Context) error {
		if members := f.listMemberNames(); slices.Contains(members, f.oldMember.Name) || !f.isDeregistered {
			t.Errorf("Delete was called too early: members = %v, isDeregistered = %t", members, f.isDeregistered)
		}
		f.oldMember.Kill()
		f.isDeleted = true
		return nil
	}
	f.Gone = func(context.Context) (bool, error) { return f.isDeleted, nil }
	return f
}

// newRecorder omits the leadership transfer, which depends on elections that a loaded machine can trigger at any time.
func newRecorder() *transcript.Recorder {
	recorder := transcript.New()
	recorder.Omit(`^acting .*leadership`)
	recorder.Replace(`^(done +transfer etcd leadership from m1).*`, "$1")
	return recorder
}

func (f *fixture) newPipeline(journal upgrade.Journal) upgrade.Pipeline {
	return upgrade.Pipeline{Steps: f.Steps(), Journal: journal, OnEvent: f.recorder.RecordEvent}
}

func (f *fixture) registerNode(name string) {
	_, err := f.Client.CoreV1().Nodes().Create(f.t.Context(), &corev1.Node{
		Name: name, UID: types.UID("uid-" + name), Labels: map[string]string{"node-role.kubernetes.io/control-plane": ""},
		Status: corev1.NodeStatus{Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}},
	}, metav1.CreateOptions{})
	testutil.NoError(f.t, err)
	pod := newAPIServerPod(name, corev1.ConditionTrue)
	_, err = f.Client.CoreV1().Pods(pod.Namespace).Create(f.t.Context(), pod, metav1.CreateOptions{})
	testutil.NoError(f.t, err)
}

func (f *fixture) fetchOldNode() *corev1.Node {
	return testutil.Must(f.Client.CoreV1().Nodes().Get(f.t.Context(), f.Old, metav1.GetOptions{}))
}

func newAPIServerPod(nodeName string, ready corev1.ConditionStatus) *corev1.Pod {
	return &corev1.Pod{
		Namespace: metav1.NamespaceSystem, Name: "kube-apiserver-" + nodeName,
		Labels:      map[string]string{"tier": "control-plane", "component": "kube-apiserver"},
		Annotations: map[string]string{corev1.MirrorPodAnnotationKey: "x"},
		Spec:        corev1.PodSpec{NodeName: nodeName},
		Status:      corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: ready}}},
	}
}

func (f *fixture) setNewAPIServerReady(ready corev1.ConditionStatus) {
	f.setAPIServerReady(f.New, ready)
}

func (f *fixture) setAPIServerReady(nodeName string, ready corev1.ConditionStatus) {
	pod := newAPIServerPod(nodeName, ready)
	_, err := f.Client.CoreV1().Pods(pod.Namespace).Update(f.t.Context(), pod, metav1.UpdateOptions{})
	testutil.NoError(f.t, err)
}

func (f *fixture) waitForQuorum() (health etcdutil.Health) {
	etcdtest.WaitUntil(f.t, "a quorum", func(ctx context.Context) (err error) {
		if health, err = etcdutil.ObserveHealth(ctx, f.Etcd, etcdutil.HealthOptions{}); err == nil && !health.HasQuorum() {
			return etcdutil.ReasonNoQuorum
		}
		return err
	})
	return health
}

func (f *fixture) listMemberNames() (names []string) {
	for _, member := range f.waitForQuorum().Members {
		names = append(names, member.Name)
	}
	return names
}

// expectMachines checks that exactly the expected machines have a member, an uncordoned Node and pods, and that the lock is free.
func (f *fixture) expectMachines(t *testing.T, expected ...string) {
	t.Helper()
	var nodeNames, podNodeNames []string
	for _, node := range testutil.Must(f.Client.CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})).Items {
		nodeNames = append(nodeNames, node.Name)
		if node.Spec.Unschedulable {
			t.Errorf("node %s is cordoned", node.Name)
		}
	}
	for _, pod := range testutil.Must(f.Client.CoreV1().Pods("").List(t.Context(), metav1.ListOptions{})).Items {
		podNodeNames = append(podNodeNames, pod.Spec.NodeName)
	}
	testutil.ExpectEqual(t, "members", expected, f.listMemberNames())
	testutil.ExpectEqual(t, "nodes", expected, nodeNames)
	testutil.ExpectEqual(t, "nodes with pods", expected, podNodeNames)
	testutil.ExpectEqual(t, "lock", nil, f.waitForQuorum().Lock)
}

// tickUntil ticks until the status has the expected reason. Like a reconciler, it rebuilds the pipeline for each tick.
func (f *fixture) tickUntil(journal upgrade.Journal, expected upgrade.Reason) upgrade.Status {
	f.t.Helper()
	for deadline := time.Now().Add(etcdtest.Timeout); ; time.Sleep(20 * time.Millisecond) {
		status := f.newPipeline(journal).Tick(f.t.Context())
		if status.Reason == expected {
			return status
		}
		if status.Phase.Ended() || time.Now().After(deadline) {
			f.t.Fatalf("expected reason %s, got %+v", expected, status)
		}
	}
}
