package upgrade_test

import (
	"context"
	"fmt"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// scaleStep is a step that observes a replica count and proposes to change it.
type scaleStep struct {
	replicas *int
	desired  int
}

func (s scaleStep) Name() string { return fmt.Sprint("scale to ", s.desired) }

func (s scaleStep) Next(context.Context, upgrade.State) (upgrade.Decision, error) {
	if *s.replicas == s.desired {
		return upgrade.Done("%d replicas", s.desired), nil
	}
	return upgrade.Do(upgrade.Action{
		ID: "scale", Summary: "set the replicas", Repeatable: true,
		Run: func(context.Context) error { *s.replicas = s.desired; return nil },
	}), nil
}

func ExamplePipeline_Run() {
	replicas := 1
	err := upgrade.Pipeline{
		Steps:   []upgrade.Step{scaleStep{&replicas, 3}},
		OnEvent: func(e upgrade.Event) { fmt.Println(e) },
	}.Run(context.Background())
	fmt.Println(replicas, err)
	// Output:
	// acting   scale to 3: set the replicas
	// done     scale to 3: 3 replicas
	// 3 <nil>
}

func ExamplePipeline_Tick() {
	replicas, journal := 1, new(upgrade.MemoryJournal)
	for range 2 {
		status := upgrade.Pipeline{
			Steps: []upgrade.Step{scaleStep{&replicas, 3}}, Journal: journal,
		}.Tick(context.Background())
		fmt.Println(status.Phase, status.RequeueAfter > 0)
	}
	// Output:
	// Running true
	// Succeeded false
}

func ExampleFunc() {
	err := upgrade.Run(context.Background(), upgrade.Func("greet", func(context.Context) error {
		return upgrade.Errorf(upgrade.Invalid, "NoName", "name is required").WithHint("set the name")
	}))
	fmt.Println(err)
	fmt.Println(upgrade.ClassOf(err), upgrade.AsError(err).Hint)
	// Output:
	// greet: name is required [NoName]
	// not undone: greet
	// Invalid set the name
}

func ExamplePipeline_Plan() {
	replicas := 1
	plan, err := upgrade.Pipeline{
		Steps: []upgrade.Step{scaleStep{&replicas, 1}, scaleStep{&replicas, 3}},
	}.Plan(context.Background())
	fmt.Println(plan)
	fmt.Println(replicas, err)
	// Output:
	// 1. scale to 3
	//    - set the replicas
	// 1 <nil>
}

func ExampleTogether() {
	web, api := 1, 1
	err := upgrade.Run(context.Background(), upgrade.Together{
		Title: "scale both",
		Lanes: [][]upgrade.Step{{scaleStep{&web, 3}}, {scaleStep{&api, 2}}},
	})
	fmt.Println(web, api, err)
	// Output: 3 2 <nil>
}

// Example is the loop of the package comment, with a journal in memory.
func Example() {
	ctx, replicas := context.Background(), 1
	pipeline := upgrade.Pipeline{
		Name:    "scale",
		Journal: new(upgrade.MemoryJournal),
		OnEvent: func(e upgrade.Event) { fmt.Println(e) },
		Steps:   []upgrade.Step{scaleStep{&replicas, 3}},
	}
	for {
		status := pipeline.Tick(ctx)
		if status.Phase.Ended() || upgrade.ClassOf(status.Err) == upgrade.NeedsOperator {
			fmt.Println(status.Phase, status.Err)
			return
		}
		time.Sleep(status.RequeueAfter)
	}
	// Output:
	// acting   scale to 3: set the replicas
	// done     scale to 3: 3 replicas
	// Succeeded <nil>
}
