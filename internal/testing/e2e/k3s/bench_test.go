package k3s

import (
	"fmt"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/k3s/standin"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// BenchmarkOperations upgrades two servers and their agents to the next minor version. The time includes the apiservers' startup.
func BenchmarkOperations(b *testing.B) {
	for _, agentCount := range []int{1, 28} {
		b.Run(fmt.Sprint("machines=", 2+agentCount), func(b *testing.B) {
			c := startCluster(b, agentCount)
			for _, via := range measure.Interfaces {
				b.Run(via.Name, func(b *testing.B) {
					for _, name := range c.nodeNames {
						if readBinaryVersion(b, c.nodes[name].Path) != lab.Old {
							c.nodes[name].InstallBinary(standin.Release{Version: lab.Old})
							testutil.NoError(b, c.restartService(b, c.nodes[name]))
						}
					}
					for _, name := range c.nodeNames {
						c.waitForKubeletVersion(b, name, lab.Old)
					}
					u, requests := c.newUpgrade(b, lab.New), new(measure.Transport)
					u.Config.Wrap(requests.Wrap)
					via.Measure(b, requests.Load, u.Steps()...)
				})
			}
		})
	}
}
