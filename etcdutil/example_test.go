package etcdutil_test

import (
	"context"
	"fmt"
	"log"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
)

// On a kubeadm control-plane node: check the cluster's health, save a snapshot, and remove a member.
func Example() {
	ctx := context.Background()
	config, err := etcdutil.KubeadmConfig(ctx, nil, "")
	if err != nil {
		log.Fatal(err)
	}
	cluster, err := etcdutil.New(config)
	if err != nil {
		log.Fatal(err)
	}
	health, err := etcdutil.ObserveHealth(ctx, cluster, etcdutil.HealthOptions{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(health.Findings())

	err = upgrade.Run(ctx,
		etcdutil.Snapshot{Cluster: cluster, Path: "/var/backups/etcd.db", Replace: true},
		etcdutil.Remove{Cluster: cluster, Member: "cp3"},
	)
	if err != nil {
		log.Fatal(err)
	}
}

func ExampleJudgeRemove() {
	health := etcdutil.Health{Leader: 0xa, Members: []etcdutil.Member{
		{ID: 0xa, Name: "cp1", State: etcdutil.MemberServing},
		{ID: 0xb, Name: "cp2", State: etcdutil.MemberServing},
		{ID: 0xc, Name: "cp3", State: etcdutil.MemberUnreachable},
	}}
	fmt.Println(etcdutil.JudgeRemove(health, 0xb))
	fmt.Println(etcdutil.JudgeRemove(health, 0xc))
	// Output:
	// removing cp2 (b) would leave 1 of 2 voters serving, and a quorum is 2 [EtcdQuorumAtRisk]
	// <nil>
}

func ExampleJudgeStop() {
	health := etcdutil.Health{Leader: 0xa, Members: []etcdutil.Member{{ID: 0xa, Name: "cp1", State: etcdutil.MemberServing}}}
	switch verdict, err := etcdutil.JudgeStop(health, 0xa); verdict {
	case etcdutil.StopSafe:
		fmt.Println("the member can be stopped")
	case etcdutil.StopOutage:
		fmt.Println("the cluster is unavailable until the member restarts")
	default:
		fmt.Println("wait:", err)
	}
	// Output: the cluster is unavailable until the member restarts
}

func ExampleNew() {
	cluster, err := etcdutil.New(etcdutil.Config{Endpoints: []string{"cp1, cp2:22379"}})
	fmt.Println(cluster, err)
	// Output: http://cp1:2379,http://cp2:22379 <nil>
}

func ExampleHealth_Findings() {
	health := etcdutil.Health{Leader: 0xa, Members: []etcdutil.Member{
		{ID: 0xa, Name: "cp1", State: etcdutil.MemberServing, Leader: 0xa},
		{ID: 0xb, Name: "cp2", State: etcdutil.MemberServing, Leader: 0xa},
		{ID: 0xc, Name: "cp3", State: etcdutil.MemberUnreachable},
	}}
	for _, f := range health.Findings() {
		fmt.Printf("%s: %s\n", f.Subject, f.Message)
	}
	// Output:
	// etcd member cp3 (c): member is not serving
	// etcd: 2 of 3 voters serve; no more can fail
}
