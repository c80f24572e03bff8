package diagnose

import (
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/upgrade"
)

func TestReport_With(t *testing.T) {
	newFinding := func(severity upgrade.Severity, subject string) upgrade.Finding {
		return upgrade.Finding{Severity: severity, Subject: subject}
	}
	report := Report{Findings: []Finding{
		{Finding: newFinding(upgrade.Critical, "consequence"), CausedBy: 2}, {Finding: newFinding(upgrade.Unknown, "cause")},
		{Finding: newFinding(upgrade.Info, "note")},
	}}.With(upgrade.Findings{newFinding(upgrade.Warning, "warning"), newFinding(upgrade.Critical, "edit")})
	var actual []string
	for _, f := range report.Findings {
		actual = append(actual, fmt.Sprint(f.Subject, " ", f.CausedBy))
	}
	if diff := cmp.Diff([]string{"edit 0", "consequence 3", "cause 0", "warning 0", "note 0"}, actual); diff != "" {
		t.Error(diff)
	}
}
