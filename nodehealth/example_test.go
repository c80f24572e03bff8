package nodehealth_test

import (
	"context"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/nodehealth"
)

func ExampleObserve() {
	client := fake.NewSimpleClientset(
		nodetest.NewNode("w1", corev1.ConditionTrue),
		nodetest.NewNode("w2", corev1.ConditionUnknown), nodetest.NewPod("db-0", "w2", "StatefulSet"),
	)
	observation, err := nodehealth.Observe(context.Background(), client, nodehealth.Options{})
	if err != nil {
		fmt.Println(err)
		return
	}
	report := nodehealth.Judge(observation)
	for _, node := range report.Nodes {
		fmt.Println(node.Name, node.Status())
	}
	for _, pod := range report.Stranded {
		for _, cause := range pod.Causes {
			fmt.Println(pod.Name+":", cause.Message)
		}
	}
	// Output:
	// w1 Ready
	// w2 Unreachable
	// db-0: the controller manager has not tainted the node yet
	// db-0: the StatefulSet creates no replacement until the pod is confirmed stopped
}

func ExampleHistory() {
	var history nodehealth.History
	var report nodehealth.Report
	start := nodetest.Epoch()
	for now := start; now.Sub(start) <= 30*time.Second; now = now.Add(5 * time.Second) {
		// A reconciler fills this from its listers. Only w1 renews its Lease.
		observation := nodehealth.Observation{
			Time:   now,
			Nodes:  []*corev1.Node{nodetest.NewNode("w1", corev1.ConditionTrue), nodetest.NewNode("w2", corev1.ConditionTrue)},
			Leases: []*coordinationv1.Lease{nodetest.NewLease("w1", now), nodetest.NewLease("w2", start)},
		}
		report = nodehealth.Judge(history.Record(observation))
	}
	for _, node := range report.Nodes {
		fmt.Println(node.Name, node.Status())
	}
	// Output:
	// w1 Ready
	// w2 Ready,HeartbeatOverdue
}
