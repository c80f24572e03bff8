package eviction_test

import (
	"context"
	"fmt"
	"time"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/upgrade"
)

func ExampleDrain() {
	client := newFakeCluster(nodetest.NewNode("n", statusReady), newPod("web", "ReplicaSet"), newPod("agent", "DaemonSet"))
	p := upgrade.Pipeline{
		Name:    "kernel patch",
		Steps:   []upgrade.Step{eviction.Drain{Client: client, Node: "n"}, eviction.Uncordon{Client: client, Node: "n"}},
		OnEvent: func(e upgrade.Event) { fmt.Println(e.Message) },
	}
	if err := p.Run(context.Background()); err != nil {
		fmt.Println(err)
	}
	// Output:
	// cordon node n
	// evict default/web
	// set the condition Drained of node n to True
	// node n is drained
	// uncordon node n
	// node n is schedulable
}

func ExampleJudgeDrain() {
	client := newFakeCluster(nodetest.NewNode("n", statusReady), newPod("web", "ReplicaSet"), newPod("agent", "DaemonSet"),
		newPod("debug", ""))
	observation, err := eviction.ObserveDrain(context.Background(), client, "n", eviction.DrainOptions{})
	if err != nil {
		fmt.Println(err)
		return
	}
	plan, _ := eviction.JudgeDrain(observation, eviction.DrainOptions{}) // ObserveDrain has validated the options.
	for _, p := range plan.Pods {
		fmt.Println(p.Pod.Name, p.Fate)
	}
	fmt.Println(plan.Findings[0].Message)
	// Output:
	// agent Stays
	// debug Refused
	// web Evict
	// no controller would recreate default/debug
}

func ExampleJudgeBudgets() {
	all := podList{newPod("web-1", "ReplicaSet"), newPod("web-2", "ReplicaSet", setCrashing), newPod("agent", "DaemonSet")}
	fmt.Println(
		eviction.JudgeBudgets(all, budgetList{newBudget("web", "web", 1, 1, 2), newBudget("agent", "agent", 1, 1, 1)},
			time.Now())[0].Message,
	)
	// Output: it has 1 healthy pods and must keep 1 (unhealthy: default/web-2); it blocks default/web-1 on n
}

func ExampleFailover_Reconcile() {
	queryBMC := func(_ context.Context, m eviction.Machine) (eviction.Proof, error) {
		return eviction.Proof{Machine: m, Off: true, StaysOff: true, Evidence: "chassis power is off, policy always-off"}, nil
	}
	failover := eviction.Failover{
		Client:  newDeadNodeCluster(),
		Policy:  eviction.Policy{Fencing: eviction.Fencing{IsOff: queryBMC}},
		OnEvent: func(e upgrade.Event) { fmt.Println(e.Message) },
	}
	if _, err := failover.Reconcile(context.Background()); err != nil {
		fmt.Println(err)
	}
	// Output:
	// mark node n out of service
	// force-delete default/agent, default/db, default/web
	// node n is fenced: its pods are deleted and its volumes are detached
}
