// Quickstart replaces the leader of a three-member etcd cluster under a write load, and then shows that an unsafe
// removal is rejected. The members run inside this process, so it needs neither root nor a network.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/internal/testing/etcdload"
	"github.com/quorate-go/quorate/upgrade"
)

func main() { cli.Main("quickstart", run) }

func run(ctx context.Context, args []string) error {
	if len(args) > 0 {
		return cli.Usagef("quickstart takes no arguments")
	}
	dir, err := os.MkdirTemp("", "quorate-quickstart-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)

	fmt.Println("Starting three etcd members, and writing to them 200 times a second.")
	allMembers, err := startCluster(ctx, dir)
	defer allMembers.stop()
	if err != nil {
		return err
	}
	newMember := allMembers[3]
	cluster, err := etcdutil.New(etcdutil.Config{Endpoints: allMembers[:3].endpoints(), Timeout: 10 * time.Second})
	if err != nil {
		return err
	}
	health, err := etcdutil.ObserveHealth(ctx, cluster, etcdutil.HealthOptions{})
	if err != nil {
		return err
	}
	leader, _ := health.Member(health.Leader)
	followers := slices.DeleteFunc(slices.Clone(allMembers[:3]), func(m *member) bool { return m.name == leader.Name })
	client, err := followers.newClient()
	if err != nil {
		return err
	}
	defer client.Close()
	stopWriting := etcdload.Start(ctx, client, 5*time.Millisecond)
	defer stopWriting()

	fmt.Printf("\nReplacing the leader, %s, with %s:\n", leader.Name, newMember.name)
	if err := replaceMember(ctx, cluster, leader.Name, newMember, filepath.Join(dir, "etcd.db")); err != nil {
		return err
	}

	fmt.Printf("\nStopping %s, then trying to remove %s:\n", newMember.name, followers[0].name)
	newMember.stop()
	if err := showRejectedRemoval(ctx, cluster, followers[0].name); err != nil {
		return err
	}

	writes := stopWriting()
	lost, err := writes.CountLost(ctx, client)
	if err != nil {
		return err
	}
	fmt.Printf("\n%d writes acknowledged, %d lost (and %d not acknowledged); longest stall %s\n",
		writes.Acknowledged, lost, writes.Failed, writes.LongestGap.Round(time.Millisecond))
	if lost > 0 {
		return cli.ErrUnhealthy
	}
	return nil
}

// replaceMember checks the cluster, saves a snapshot, replaces the member oldName, and checks the cluster again.
func replaceMember(ctx context.Context, cluster *etcdutil.Cluster, oldName string, newMember *member, snapshotPath string) error {
	checkHealth := func(ctx context.Context) (upgrade.Findings, error) {
		health, err := etcdutil.ObserveHealth(ctx, cluster, etcdutil.HealthOptions{CompareHashes: true})
		return health.Findings(), err
	}
	return upgrade.Pipeline{
		Name: "quickstart",
		Steps: []upgrade.Step{
			upgrade.Gate("check", checkHealth),
			etcdutil.Snapshot{Cluster: cluster, Path: snapshotPath},
			etcdutil.Replace{Cluster: cluster, Old: oldName, New: etcdutil.Newcomer{
				Name: newMember.name, PeerURL: newMember.peer.String(),
				Start: func(_ context.Context, join etcdutil.Join) error {
					return newMember.start(join.InitialCluster, "existing")
				},
			}},
			upgrade.Gate("verify", checkHealth),
		},
		OnEvent:     newEventPrinter(),
		StepTimeout: time.Minute,
	}.Run(ctx)
}

// showRejectedRemoval tries a removal that would lose the quorum, and prints the error.
// It uses Tick, because Run would wait for the removal to become safe.
func showRejectedRemoval(ctx context.Context, cluster *etcdutil.Cluster, name string) error {
	pipeline := upgrade.Pipeline{
		Steps:   []upgrade.Step{etcdutil.Remove{Cluster: cluster, Member: name}},
		Journal: new(upgrade.MemoryJournal),
	}
	status := pipeline.Tick(ctx)
	for errors.Is(status.Err, etcdutil.ReasonNoQuorum) { // If the stopped member was the leader, wait for an election.
		time.Sleep(status.RequeueAfter)
		status = pipeline.Tick(ctx)
	}
	if !errors.Is(status.Err, etcdutil.ReasonQuorumAtRisk) {
		return fmt.Errorf("expected the removal to be rejected, got: %s", status.Message)
	}
	fmt.Printf("rejected: %v\nhint: %s\n", status.Err, upgrade.AsError(status.Err).Hint)
	return nil
}

// newEventPrinter returns an event handler that prints each step's name once, and its events below it.
func newEventPrinter() func(upgrade.Event) {
	start, step := time.Now(), ""
	return func(e upgrade.Event) {
		if e.Phase == upgrade.PhaseCleaningUp {
			e.Step = "clean up"
		}
		if e.Step != step {
			fmt.Println("-", e.Step)
		}
		step = e.Step
		fmt.Printf("  %4.1fs  %s\n", e.Time.Sub(start).Seconds(), e.Message)
	}
}
