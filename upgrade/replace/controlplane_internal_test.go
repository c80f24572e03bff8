package replace

import (
	"errors"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestObservation_MatchesMembersByAddress(t *testing.T) {
	o := Observation{machines: []Machine{
		{Name: "running", NodeName: "cp1", Addresses: []string{"192.0.2.1"}},
		{Name: "address reused by running", NodeName: "dead", Addresses: []string{"192.0.2.1"}},
		{Name: "joining", Addresses: []string{"192.0.2.2"}},
		{Name: "first of two", Addresses: []string{"192.0.2.3"}},
		{Name: "second of two", Addresses: []string{"192.0.2.3"}},
	}}
	o.etcd.Members = []etcdutil.Member{
		{ID: 1, Name: "cp1", PeerURLs: []string{"https://192.0.2.1:2380"}},
		{ID: 2, PeerURLs: []string{"https://192.0.2.2:2380"}},
		{ID: 3, PeerURLs: []string{"https://192.0.2.3:2380"}},
	}
	for index, expected := range []etcdutil.ID{1, 0, 2} {
		testutil.ExpectEqual(t, "member of "+o.machines[index].Name, expected, testutil.Must(o.findMemberOfMachine(o.machines[index])).ID)
	}
	if _, err := o.findMemberOfMachine(o.machines[3]); !errors.Is(err, ReasonUnknownMachine) {
		t.Errorf("findMemberOfMachine() with a shared address = %v, expected reason %s", err, ReasonUnknownMachine)
	}
}

// Cluster API deletes the Node, and k3s then removes the member that its annotation names.
func TestObservation_MatchesMemberByK3sAnnotation(t *testing.T) {
	o := Observation{machines: []Machine{{Name: "renamed", NodeName: "s1"}}}
	o.nodes = []corev1.Node{{Name: "s1", Annotations: map[string]string{"etcd.k3s.cattle.io/node-name": "earlier-0123abcd"}}}
	o.etcd.Members = []etcdutil.Member{{ID: 1, Name: "s1-00000000"}, {ID: 2, Name: "earlier-0123abcd"}}
	testutil.ExpectEqual(t, "member", 2, testutil.Must(o.findMemberOfMachine(o.machines[0])).ID)
}

func TestObservation_EvaluatesPod(t *testing.T) {
	exited := corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 1}}
	waiting := corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{}}
	for expected, test := range map[string]struct {
		nodeReady corev1.ConditionStatus
		container corev1.ContainerStatus
	}{
		"False Provisioning":       {corev1.ConditionTrue, corev1.ContainerStatus{State: waiting}},
		"False Failed":             {corev1.ConditionTrue, corev1.ContainerStatus{State: waiting, LastTerminationState: exited}},
		"Unknown InspectionFailed": {corev1.ConditionUnknown, corev1.ContainerStatus{State: exited}},
	} {
		o := Observation{hasObjects: true, pods: []corev1.Pod{{
			Labels: map[string]string{"component": "etcd"}, Annotations: map[string]string{corev1.MirrorPodAnnotationKey: "x"},
			Spec: corev1.PodSpec{NodeName: "cp1"}, Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{test.container}},
		}}}
		conditions := []corev1.NodeCondition{{Type: corev1.NodeReady, Status: test.nodeReady}}
		o.nodes = []corev1.Node{{Name: "cp1", Status: corev1.NodeStatus{Conditions: conditions}}}
		condition := o.evaluatePod(Machine{NodeName: "cp1"}, "etcd")
		testutil.ExpectEqual(t, "condition", expected, string(condition.Status)+" "+condition.Reason)
	}
}
