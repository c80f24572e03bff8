package replace_test

import (
	"context"
	"fmt"
	"log"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
)

// Steps does not contact the cluster, so a reconciler can call it for every tick.
func ExampleReplacement_Steps() {
	client := kubernetes.NewForConfigOrDie(&rest.Config{Host: "https://prod.example.test:6443"})
	etcd, err := etcdutil.New(etcdutil.Config{Endpoints: []string{"cp1.example.test", "cp2.example.test"}})
	if err != nil {
		log.Fatal(err)
	}
	replacement := replace.Replacement{
		Client: client, Etcd: etcd, Old: "cp1", New: "cp2",
		Join:   etcdutil.Newcomer{PeerURL: "https://10.0.0.12:2380", SelfJoin: true},
		Delete: func(context.Context) error { return nil },                // Request the deletion of cp1.
		Gone:   func(context.Context) (bool, error) { return false, nil }, // Report whether cp1 is deleted.
	}
	for _, step := range replacement.Steps() {
		name := step.Name()
		if namer, ok := step.(upgrade.DisplayNamer); ok {
			name = namer.DisplayName()
		}
		fmt.Println(name)
	}
	// Output:
	// identify the old machine
	// remove the etcd member of cp1 if it is down
	// add etcd member https://10.0.0.12:2380
	// wait for the control plane on cp2
	// transfer etcd leadership from cp1
	// drain node cp1
	// deregister the apiserver of cp1
	// remove the etcd member of cp1
	// delete machine cp1
	// delete node cp1
}
