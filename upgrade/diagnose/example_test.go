package diagnose_test

import (
	"context"
	"fmt"
	"log"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

func ExampleObserve() {
	client := newFakeCluster("v1.33.4", newNode("w1", "v1.30.3", corev1.ConditionTrue)).Client // Your own client.
	to := skew.Version{Major: 1, Minor: 34, Patch: 3}

	options := diagnose.Options{Upgrade: diagnose.Upgrade{To: to}}
	observation, err := diagnose.Observe(context.Background(), diagnose.Cluster{Client: client}, options)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(observation.Report().Findings[0])
	// Output:
	// critical kubelet v1.30.3 on w1: 4 minors behind kube-apiserver v1.34.3; the limit is 3 [ComponentTooOld]
	//          hint: first upgrade kubelet to v1.31 or later
}

func ExamplePreflight() {
	client := newFakeCluster("v1.32.3").Client // Your own client.
	err := upgrade.Run(context.Background(), diagnose.Preflight{
		Cluster: diagnose.Cluster{Client: client},
		Upgrade: diagnose.Upgrade{To: skew.Version{Major: 1, Minor: 34, Patch: 3}},
	})
	fmt.Println(upgrade.AsError(err).Reason)
	// Output: MinorSkipped
}
