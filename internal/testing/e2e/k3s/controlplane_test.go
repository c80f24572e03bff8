package k3s

import (
	"context"
	"errors"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/k3s/standin"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
)

// s1 has the only apiserver, and s2 and s3 run only etcd.
func TestControlPlane_RemovesServer_Long(t *testing.T) {
	t.Parallel()
	c := startEtcdCluster(t, "k3s", standin.Release{Version: oldBuild}, 2)
	controlPlane := replace.ControlPlane{Client: c.client, Etcd: c.connectEtcd(t), Machines: []replace.Machine{
		{Name: "a", NodeName: "s1"}, {Name: "b", NodeName: "s2"}, {Name: "c", NodeName: "s3"},
	}}
	var observation replace.Observation
	lab.WaitUntil(t, "a safe remediation of s3", func(ctx context.Context) (err error) {
		observation, err = controlPlane.Observe(ctx)
		return errors.Join(err, observation.JudgeRemediation("c"))
	})
	if err := observation.JudgeRemediation("a"); !errors.Is(err, replace.ReasonControlPlaneAtRisk) {
		t.Errorf("JudgeRemediation of the only apiserver = %v, expected ControlPlaneAtRisk", err)
	}

	c.moveLeader(t, "s3")
	controlPlane.Machines[2].IsDeleting = true
	testutil.NoError(t, upgrade.Pipeline{Steps: controlPlane.RemovalSteps("c"), OnEvent: func(e upgrade.Event) { t.Log(e) }}.Run(t.Context()))
	testutil.ExpectEqual(t, "member count after the hook", 2, len(c.observeEtcd(t).Members))

	// Cluster API then deletes the machine and its Node, whose finalizer must find nothing more to remove.
	c.nodes["s3"].PowerOff()
	nodes := c.client.CoreV1().Nodes()
	lab.WaitUntil(t, "the deletion of Node s3", func(ctx context.Context) error {
		if err := nodes.Delete(ctx, "s3", metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
			return errors.Join(errors.New("the Node still exists"), err)
		}
		return nil
	})
	testutil.ExpectEqual(t, "member count after the Node's deletion", 2, len(c.observeEtcd(t).Members))
}
