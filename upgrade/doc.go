// Package upgrade runs changes to a cluster as a sequence of steps that can be killed at any moment and resumed.
//
// A [Step] only observes and decides: it is [Done], it must [Wait], or it proposes to [Do] one [Action]. The runner
// saves the intent in a [Journal], runs the action, saves the outcome and calls the step again. If a step fails, the
// runner undoes the steps in reverse order.
//
// # Running a pipeline
//
// This program advances a pipeline until it ends. If the process is killed, starting it again resumes the run.
//
//	func main() {
//		ctx := context.Background()
//		pipeline := upgrade.Pipeline{
//			Name:    "greeting",
//			Journal: upgrade.FileJournal("greeting.journal"),
//			OnEvent: func(e upgrade.Event) { fmt.Println(e) },
//			Steps: []upgrade.Step{
//				upgrade.Func("write the file", func(context.Context) error {
//					return os.WriteFile("greeting.txt", []byte("hello\n"), 0o644)
//				}),
//			},
//		}
//		for {
//			status := pipeline.Tick(ctx)
//			if status.Phase.Ended() || upgrade.ClassOf(status.Err) == upgrade.NeedsOperator {
//				fmt.Println(status.Phase, status.Err)
//				return
//			}
//			time.Sleep(status.RequeueAfter)
//		}
//	}
//
// A controller calls [Pipeline.Tick] once for each reconciliation, and requeues where this loop sleeps. An installer
// calls [Pipeline.Run], which blocks in place of the loop. A script calls [Run], which needs no journal.
// [Pipeline.Plan] reports what a run would do, and changes nothing.
//
// # Layers
//
// A package imports only packages of its own layer or a lower one.
//
//   - Layer 1, the core: this package; upgrade/host and upgrade/host/sshhost, which reach a machine;
//     upgrade/kubejournal, a journal in a ConfigMap; and upgrade/steptest, which crash-tests steps.
//   - Layer 2, one subject each: skew, etcdutil, datastore, manifests, nodehealth and eviction.
//   - Layer 3, complete procedures: upgrade/kubeadm, upgrade/k3s, upgrade/replace, upgrade/workload and
//     upgrade/diagnose.
//
// Every package reports problems as an [Error] or a [Finding]. This package links only the standard library.
package upgrade
