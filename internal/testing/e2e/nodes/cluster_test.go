package nodes

import (
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
)

// newFastLabOptions shortens the heartbeats, and keeps the controller manager running through an outage.
func newFastLabOptions() lab.Options {
	return lab.Options{
		Workers:              4,
		KubeletConfiguration: "nodeLeaseDurationSeconds: 12",
		ClusterConfiguration: `
controllerManager:
  extraArgs:
    - {name: node-monitor-grace-period, value: 20s}
    - {name: node-monitor-period, value: 1s}
    - {name: leader-elect, value: "false"}
scheduler:
  extraArgs:
    - {name: leader-elect, value: "false"}
`,
	}
}

// TestExamples_LabCluster shares one cluster. The examples run with the permissions in their rbac.yaml.
func TestExamples_LabCluster(t *testing.T) {
	t.Parallel()
	c := startCluster(t, newFastLabOptions())
	programs := examplePrograms{c.installExample(t, "drain"), c.installExample(t, "nodes"), c.installExample(t, "failover")}
	if t.Run("drain", func(t *testing.T) { testDrains(t, c, programs) }) {
		t.Run("failover", func(t *testing.T) { testFailover(t, c, programs) })
	}
}

type examplePrograms struct{ drain, nodes, failover example }
