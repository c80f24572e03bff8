package diagnose

import (
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// BenchmarkFiveNodes measures doctor and Preflight on one cluster, and kubeadm upgrade plan for comparison.
func BenchmarkFiveNodes(b *testing.B) {
	c := startFiveNodeCluster(b)
	waitForReport(b, newClusterWithAllMachines(c), defaultOptions, "")
	n := c.Node("cp1")
	run := newDoctorRunner(b, n)
	timeDoctor := func(name string, healthy bool, args ...string) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				if r, err := run(b.Context(), args...); err != nil || r.Plain().Healthy() != healthy {
					b.Fatal(err, r)
				}
			}
		})
	}
	timeDoctor("doctor", true)
	timeDoctor("doctor --to", true, "--to", lab.New)
	b.Run("preflight step", func(b *testing.B) {
		step := diagnose.Preflight{Cluster: newCluster(c, "cp1"), Upgrade: diagnose.Upgrade{To: mustParseVersion(lab.New),
			Kubeadm: mustParseVersion(lab.New), ControlPlaneOnly: true}}
		for b.Loop() {
			if err := upgrade.Run(b.Context(), step); err != nil {
				b.Fatal(err)
			}
		}
	})
	b.Run("kubeadm upgrade plan", func(b *testing.B) {
		for b.Loop() {
			n.Run(b, lab.Binary(b, lab.New, "kubeadm"), "upgrade", "plan", lab.New, "--ignore-preflight-errors=SystemVerification")
		}
	})
	c.Node("cp2").PowerOff(b)
	c.Node("cp3").PowerOff(b)
	timeDoctor("doctor without quorum and with a timeout of 3s", false, "--timeout", "3s")
}
