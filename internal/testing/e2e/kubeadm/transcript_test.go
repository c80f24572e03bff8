package kubeadm_test

import (
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/journaltest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/internal/testing/transcript"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// newRecorder attaches a recorder to pipeline. It omits the actions that only some runs need.
func newRecorder(t *testing.T, pipeline *upgrade.Pipeline) *transcript.Recorder {
	recorder := transcript.New()
	// These depend on how fast a pod stops, on which member etcd elects, and on whether kubeadm is retried.
	recorder.Omit(`force-stop the old|delay the restart of|move the leadership|restore the Node's CRI socket`)
	// The controllers are replaced independently, so their actions interleave in no defined order.
	recorder.Omit(`: stop kube-(controller-manager|scheduler)$`)
	recorder.Sort(`: start kube-(controller-manager|scheduler) from`)
	pipeline.OnEvent = func(e upgrade.Event) {
		t.Log(e)
		recorder.RecordEvent(e)
	}
	return recorder
}

func runAndCompareTranscript(t *testing.T, name string, steps []upgrade.Step) {
	t.Helper()
	pipeline := upgrade.Pipeline{Name: "upgrade", Steps: steps, Journal: new(upgrade.MemoryJournal)}
	recorder := newRecorder(t, &pipeline)
	err := pipeline.Run(t.Context())
	testutil.NoError(t, err)
	recorder.RecordResult(err)
	recorder.Compare(t, name)
}

// endAndCompareTranscript rolls back or resumes an interrupted run, and compares the events from that point.
func endAndCompareTranscript(t *testing.T, recipeName string, run *journaltest.Run, outcome journaltest.Outcome) {
	t.Helper()
	recorder := newRecorder(t, &run.Pipeline)
	recorder.RecordComment("the runner was killed during the swap of the apiserver and etcd, and the run is " + string(outcome))
	run.End(outcome)
	recorder.Compare(t, recipeName+journaltest.Select(outcome, "-rollback", "-resume"))
}

func TestCluster_SuccessTranscript(t *testing.T) {
	t.Parallel()
	c := lab.Start(t, lab.Options{Workers: 1, ClusterConfiguration: ecdsaKeysConfig})
	n := c.Node("cp1")
	c.WaitSystemPods(t)
	runAndCompareTranscript(t, "cluster-success", kubeadm.Cluster{
		Client: c.Client(), Options: newRecipeOptions(t, n), InstallKubelet: kubeadm.ShellOnNode(lab.SwitchKubeletScript(t, lab.New)),
		ControlPlanes: []kubeadm.Machine{{Name: n.Name, Host: n.Host()}},
		Workers:       []kubeadm.Machine{{Name: "w1", Host: c.Node("w1").Host()}},
	}.Steps())
	expectNodeVersions(t, n, lab.New, testbin.Etcd37)
}
