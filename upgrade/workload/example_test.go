package workload_test

import (
	"context"
	"fmt"
	"log"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade/workload"
)

// A controller checks the etcd health of the Cluster "prod".
func Example() {
	ctx := context.Background()
	management, err := rest.InClusterConfig()
	if err != nil {
		log.Fatal(err)
	}
	config, err := workload.LoadConfig(ctx, kubernetes.NewForConfigOrDie(management), "default", "prod")
	if err != nil {
		log.Fatal(err)
	}
	cluster, err := workload.Connect(ctx, config)
	if err != nil {
		log.Fatal(err)
	}
	defer cluster.Close()
	health, err := etcdutil.ObserveHealth(ctx, cluster.Etcd, etcdutil.HealthOptions{})
	fmt.Println(health.Findings(), err)
}
