package lab

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// StartControllers runs a controller manager, with the given flags, and a
// scheduler until the test ends. It does not wait for them.
func (s *APIServer) StartControllers(tb testing.TB, managerArgs ...string) {
	tb.Helper()
	for name, args := range map[string][]string{"kube-controller-manager": managerArgs, "kube-scheduler": nil} {
		common := []string{"--kubeconfig=" + s.Kubeconfig, "--leader-elect=false", "--secure-port=0", "--kube-api-qps=500",
			"--kube-api-burst=500"}
		d, err := startDaemon(filepath.Join(s.dir, name+".log"), Binary(tb, New, name), append(common, args...)...)
		testutil.NoError(tb, err)
		tb.Cleanup(func() {
			d.kill()
			if log, _ := os.ReadFile(d.log); tb.Failed() {
				tb.Logf("%s:\n%s", name, lastLines(string(log), 8))
			}
		})
	}
}
