package replace_test

import (
	"context"
	"errors"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// useProvisioning makes the replacement learn the new machine from *discovered. Provision calls provision.
func (f *fixture) useProvisioning(discovered *replace.NewMachine, provision func(context.Context) error) {
	f.New, f.Join = "", etcdutil.Newcomer{Start: f.Join.Start}
	f.Provision = provision
	f.Discover = func(context.Context) (replace.NewMachine, error) { return *discovered, nil }
}

func TestReplacement_SavesProvisionedMachine(t *testing.T) {
	t.Parallel()
	f, discovered := newFixture(t, 1), new(replace.NewMachine)
	f.useProvisioning(discovered, func(context.Context) error {
		*discovered = replace.NewMachine{NodeName: f.newMember.Name, PeerURL: f.newMember.PeerURL}
		return nil
	})
	start := f.Join.Start
	f.Join.Start = func(ctx context.Context, join etcdutil.Join) error {
		*discovered = replace.NewMachine{NodeName: "another", PeerURL: "https://192.0.2.1:2380"} // The run must ignore this.
		return start(ctx, join)
	}
	_, err := f.newPipeline(nil).Plan(t.Context())
	testutil.NoError(t, err)
	testutil.ExpectEqual(t, "machine after the plan", replace.NewMachine{}, *discovered)
	steptest.Forward(t, steptest.World{Steps: f.Steps, Done: func(t *testing.T) { f.expectMachines(t, "m2") }})
}

func TestReplacement_CompletesAfterEarlierRunHasProvisioned(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	testutil.NoError(t, upgrade.Run(t.Context(), etcdutil.Add{Cluster: f.Etcd, New: f.Join}))
	f.useProvisioning(&replace.NewMachine{NodeName: "m2"}, func(context.Context) error { return nil })
	f.Join = etcdutil.Newcomer{SelfJoin: true, Stop: func(context.Context) error {
		t.Error("Join.Stop was called, although the join is complete")
		return nil
	}}
	nodesByStep := map[string]string{}
	testutil.NoError(t, upgrade.Pipeline{Steps: f.Steps(), OnEvent: func(e upgrade.Event) { nodesByStep[e.Step] = e.Node }}.Run(t.Context()))
	f.expectMachines(t, "m2")
	var nodes []string
	for _, step := range f.Steps() {
		nodes = append(nodes, nodesByStep[step.Name()])
	}
	testutil.ExpectEqual(t, "node of each step", []string{"m1", "m1", "m2", "m2", "m2", "m1", "m1", "m1", "m1", "m1", "m1"}, nodes)
}

func TestReplacement_RemovesLearnerOfUndiscoveredMachine(t *testing.T) {
	t.Parallel()
	f, discovered := newFixture(t, 1), new(replace.NewMachine)
	// Like "kubeadm join", the machine adds its learner as soon as it boots.
	f.useProvisioning(discovered, func(ctx context.Context) error {
		if len(f.waitForQuorum().Members) > 1 {
			return nil
		}
		_, err := f.oldMember.Client().MemberAddAsLearner(ctx, []string{f.newMember.PeerURL})
		return err
	})
	isStopped := false
	f.Join = etcdutil.Newcomer{SelfJoin: true, Stop: func(context.Context) error {
		isStopped = true
		return nil
	}}
	for name, endRun := range map[string]func(upgrade.Pipeline, context.Context) error{
		"Abort": upgrade.Pipeline.Abort, "Abandon": upgrade.Pipeline.Abandon,
	} {
		journal := new(upgrade.MemoryJournal)
		isStopped = false
		f.tickUntil(journal, replace.ReasonMachineNotDiscovered)
		testutil.ExpectEqual(t, "member count before "+name, 2, len(f.listMemberNames()))
		testutil.NoError(t, endRun(f.newPipeline(journal), t.Context()))
		if err := f.newPipeline(journal).Run(t.Context()); !errors.Is(err, upgrade.ReasonAborted) {
			t.Errorf("Run() after %s = %v, expected reason Aborted", name, err)
		}
		testutil.ExpectEqual(t, "isStopped after "+name, true, isStopped)
		f.expectMachines(t, "m1")
	}

	// A machine that turns out to be the old one fails the run, which then rolls back.
	journal := new(upgrade.MemoryJournal)
	f.tickUntil(journal, replace.ReasonMachineNotDiscovered)
	*discovered = replace.NewMachine{NodeName: "m2", PeerURL: f.oldMember.PeerURL}
	if err := f.newPipeline(journal).Run(t.Context()); !errors.Is(err, etcdutil.ReasonPeerURLTaken) {
		t.Errorf("Run() = %v, expected reason %s", err, etcdutil.ReasonPeerURLTaken)
	}
	f.expectMachines(t, "m1")

	for message, modify := range map[string]func(*replace.Replacement){
		"Replacement.Provision is required": func(r *replace.Replacement) { r.Provision = nil },
		"Replacement.Discover is required":  func(r *replace.Replacement) { r.Discover = nil },
		`got "m2" and ""`:                   func(r *replace.Replacement) { r.New = "m2" },
		"PeerURL must be empty":             func(r *replace.Replacement) { r.Join.PeerURL = f.newMember.PeerURL },
		"Replacement.Join.Stop":             func(r *replace.Replacement) { r.Join.Stop = nil },
		"Discover returned an invalid":      func(*replace.Replacement) { *discovered = replace.NewMachine{NodeName: "m1"} },
	} {
		f.expectRejection(upgrade.ReasonBadInput, message, modify)
	}
}
