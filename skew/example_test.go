package skew_test

import (
	"fmt"
	"log"

	"github.com/quorate-go/quorate/skew"
)

func ExampleParseKubernetes() {
	eks, err := skew.ParseKubernetes("v1.34.6-eks-bbe087e")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(eks.Release(), eks.AtLeast(skew.Version{Major: 1, Minor: 34, Patch: 6}))
	// Output: v1.34.6 true
}

func ExamplePolicy_CheckUpgrade() {
	cluster := skew.Cluster{
		{Component: skew.APIServer, Node: "cp1", Version: skew.Version{Major: 1, Minor: 33, Patch: 4}},
		{Component: skew.Kubelet, Node: "w1", Version: skew.Version{Major: 1, Minor: 30, Patch: 3}},
	}
	to := skew.Version{Major: 1, Minor: 34, Patch: 3}
	fmt.Println(skew.Policy{}.CheckUpgrade(cluster, to, skew.Version{}))
	// Output:
	// critical kubelet v1.30.3 on w1: 4 minors behind kube-apiserver v1.34.3; the limit is 3 [ComponentTooOld]
	//          hint: first upgrade kubelet to v1.31 or later
}

func ExamplePolicy_Plan() {
	cluster := skew.Cluster{
		{Component: skew.Etcd, Node: "cp1", Version: skew.Version{Major: 3, Minor: 5, Patch: 21}},
		{Component: skew.APIServer, Node: "cp1", Version: skew.Version{Major: 1, Minor: 32, Patch: 3}},
		{Component: skew.Kubelet, Node: "w1", Version: skew.Version{Major: 1, Minor: 30, Patch: 3}},
	}
	plan, err := skew.Policy{}.Plan(cluster, skew.Target{Kubernetes: skew.Version{Major: 1, Minor: 34, Patch: 3}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(plan)
	// Output:
	//  1. kube-apiserver           v1.32.3 -> v1.33 on cp1
	//  2. kubelet                  v1.30.3 -> v1.33 on w1, draining each node (too far behind for v1.34)
	//  3. etcd                     3.5.21 -> 3.5.32 on cp1 (every member needs this patch or a later one before 3.6)
	//  4. etcd                     3.5.32 -> 3.6 on cp1
	//  5. kube-apiserver           v1.33 -> v1.34.3 on cp1
	//  6. kubelet                  v1.33 -> v1.34.3 on w1, draining each node
	//
	// Where no patch is given, take the latest.
}
