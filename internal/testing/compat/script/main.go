// Script backs up the etcd at an endpoint and defragments it.
//
//	script ENDPOINT FILE
package main

import (
	"context"
	"log"
	"os"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: script ENDPOINT FILE")
	}
	cluster, err := etcdutil.New(etcdutil.Config{Endpoints: os.Args[1:2]})
	if err != nil {
		log.Fatal(err)
	}
	err = upgrade.Run(context.Background(), etcdutil.Snapshot{Cluster: cluster, Path: os.Args[2]}, etcdutil.Defragment{Cluster: cluster})
	if err != nil {
		log.Fatal(err)
	}
}
