// Provider links the library with Cluster API, and hands values from one to the other.
package main

import (
	clusterv1 "sigs.k8s.io/cluster-api/api/core/v1beta2"
	"sigs.k8s.io/cluster-api/util/conditions"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
)

func main() {
	machine := new(clusterv1.Machine)
	conditions.Set(machine, kubejournal.Condition("Replaced", machine.Generation, upgrade.Status{}))
}
