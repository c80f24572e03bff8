// Package diagnose checks whether a cluster can be upgraded, and finds the root
// cause when a cluster is unhealthy. It only reads.
//
// Put the clients that you have in a [Cluster]: a kubeconfig, machines, etcd or a
// SQL datastore. Any subset is enough, and the apiserver may be down.
//
//	observation, err := diagnose.Observe(ctx, diagnose.Cluster{Config: config}, diagnose.Options{})
//	fmt.Println(observation.Report())
//
// A [Report] lists the failures of the lowest [Layer] first, and links each symptom
// to its probable cause. With [Options.Upgrade] it also lists what blocks that upgrade.
// [Preflight] runs the same checks as a pipeline step. [Observation.Inventory]
// returns the running versions in the form that [skew.Policy.Plan] takes.
package diagnose
