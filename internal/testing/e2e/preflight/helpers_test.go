package preflight

import (
	"slices"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// observeUpgrade returns the findings of the upgrade layer that are warnings or
// worse, except end of life, which depends on the current date.
func observeUpgrade(t *testing.T, cluster diagnose.Cluster, u diagnose.Upgrade) upgrade.Findings {
	t.Helper()
	report := testutil.Must(diagnose.Observe(t.Context(), cluster, diagnose.Options{Upgrade: u, Timeout: time.Minute})).Report()
	report.Findings = slices.DeleteFunc(report.Findings, func(f diagnose.Finding) bool {
		return f.Layer != diagnose.LayerUpgrade || f.Severity == upgrade.Info || f.Reason == skew.ReasonEndOfLife
	})
	return report.Plain()
}
