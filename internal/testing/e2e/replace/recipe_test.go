package replace

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
)

func TestThreeMachines(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	if !t.Run("the leader is replaced while many other pipelines run", func(t *testing.T) {
		testutil.NoError(t, upgrade.Run(t.Context(), etcdutil.MoveLeader{Cluster: connectEtcd(t, c, c.Node("cp1")), To: "cp1"}))
		testManyPipelines(t, c)
		expectMachines(t, c, "cp2", "cp3", "cp4")
	}) {
		return
	}
	t.Run("the member of a dead machine is removed before the join", func(t *testing.T) {
		c.Node("cp2").PowerOff(t)
		actions := runReplacement(t, c, c.Node("cp2"))
		expectInOrder(t, actions, "remove cp2", "start cp5", "deletion of machine cp2", "delete node cp2")
		expectMachines(t, c, "cp3", "cp4", "cp5")
	})
}

// runReplacement replaces old with a new machine, and returns the summaries of the actions.
func runReplacement(t *testing.T, c *lab.Cluster, old *lab.Node) (actions []string) {
	newNode, waitForJoin := c.AddNode(t, lab.NodeOptions{ControlPlane: true}), func() {}
	defer func() { waitForJoin() }()
	// The recipe dials the new apiserver's own address, so the client must dial inside the lab.
	config := newNode.RESTConfig()
	config.Host = "https://" + lab.Endpoint
	steps := replace.Replacement{
		Client: kubernetes.NewForConfigOrDie(config), Etcd: connectEtcd(t, c, c.Node("cp3")), Old: old.Name, New: newNode.Name,
		Join: etcdutil.Newcomer{Name: newNode.Name, PeerURL: "https://" + newNode.IP + ":2380", SelfJoin: true,
			Start: func(context.Context, etcdutil.Join) error {
				waitForJoin = startKubeadmJoin(t, newNode)
				return nil
			},
			Stop: func(context.Context) error {
				waitForJoin()
				return nil
			}},
		TakeOut: func(ctx context.Context) error { return deregisterServer(ctx, c, old) },
		PutBack: func(ctx context.Context) error { return c.EnableServer(ctx, old.Name) },
		Delete: func(context.Context) error {
			old.PowerOff(t)
			return nil
		},
		Gone: func(context.Context) (bool, error) {
			return !old.IsOn() && slices.Contains(actions, "request the deletion of machine "+old.Name), nil
		},
	}.Steps()
	pipeline, start := upgrade.Pipeline{Steps: steps}, time.Now()
	pipeline.OnEvent = func(e upgrade.Event) {
		if t.Logf("%5.1fs %s", time.Since(start).Seconds(), e); e.Kind == upgrade.EventActing {
			actions = append(actions, e.Message)
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), replacementTimeout)
	defer cancel()
	testutil.NoError(t, pipeline.Run(ctx))
	return actions
}

// deregisterServer removes n from the load balancer, and closes its open connections.
func deregisterServer(ctx context.Context, c *lab.Cluster, n *lab.Node) error {
	if err := c.DrainServer(ctx, n.Name); err != nil {
		return err
	}
	_, err := c.SendBalancerCommand(ctx, "shutdown sessions server api/"+n.Name)
	return err
}

// expectInOrder checks that actions contains the expected substrings, in order.
func expectInOrder(t *testing.T, actions []string, expected ...string) {
	t.Helper()
	remaining := actions
	for _, part := range expected {
		i := slices.IndexFunc(remaining, func(action string) bool { return strings.Contains(action, part) })
		if i < 0 {
			t.Fatalf("expected %q at this position in %q", part, actions)
		}
		remaining = remaining[i+1:]
	}
}
