// Package nodehealth reports the state of each node, and why Kubernetes has not
// rescheduled the pods of a node that is down.
//
// [Observe] reads a cluster into an [Observation]; a caller with informers
// fills one from its listers instead. [Judge] evaluates it into a [Report]:
//
//	observation, err := nodehealth.Observe(ctx, client, nodehealth.Options{})
//	if err != nil {
//		return err
//	}
//	report := nodehealth.Judge(observation)
//	fmt.Println(report.Findings())
//
// No state depends on comparing the clocks of two machines. A single observation
// relies on the Ready condition. A caller that polls keeps a [History], which
// detects missed heartbeats sooner and also detects flapping.
//
// [WaitReady] is the step that waits for a restarted node.
package nodehealth
