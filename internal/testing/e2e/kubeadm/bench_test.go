package kubeadm_test

import (
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
)

// BenchmarkUpgradeNode upgrades two identical one-node clusters in sequence, with kubeadm and with
// examples/upgrade-node, and compares the resulting manifests.
func BenchmarkUpgradeNode(b *testing.B) {
	testbin.Example(b, "upgrade-node")
	var results []map[string]string
	runCase := func(name string, newCommand func(*testing.B, *lab.Node) *lab.Cmd) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				c := lab.Start(b, customizedOptions)
				c.WaitSystemPods(b)
				cmd, stopWriting := newCommand(b, c.Node("cp1")), startWriter(b, c)
				started := time.Now()
				b.StartTimer()
				out, err := cmd.CombinedOutput()
				if err != nil {
					b.Fatalf("%v\n%s", err, out)
				}
				b.StopTimer()
				b.ReportMetric(time.Since(started).Seconds(), "s")
				b.ReportMetric(stopWriting().Seconds(), "s-down")
				if testing.Verbose() {
					b.Logf("%s", out)
				}
				results = append(results, readManifests(b, c.Node("cp1")))
				expectEqual(b, "the manifests of the two clusters", results[0], results[len(results)-1])
				b.StartTimer()
			}
		})
	}
	runCase("kubeadm", func(b *testing.B, n *lab.Node) *lab.Cmd {
		return n.Command(b.Context(), lab.Binary(b, lab.New, "kubeadm"), "upgrade", "apply", "--config", lab.UpgradeConfig)
	})
	runCase("quorate", func(b *testing.B, n *lab.Node) *lab.Cmd { return newUpgradeCommand(b, n) })
}
