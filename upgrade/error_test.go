package upgrade_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/upgrade"
)

func TestAsError_SelectsMostSevereClass(t *testing.T) {
	blocked := upgrade.Errorf(upgrade.Blocked, "Busy", "%w", fs.ErrExist)
	failed := upgrade.Errorf(upgrade.Failed, "Broken", "broken").WithHint("fix it")
	err := fmt.Errorf("outer: %w", errors.Join(errors.New("plain"), blocked, fmt.Errorf("inner: %w", failed)))
	expectEqual(t, "hint", "fix it", upgrade.AsError(err).Hint)
	expectError(t, err, upgrade.Failed, "Busy")
	if !errors.Is(err, fs.ErrExist) || errors.Is(err, reasonTest) {
		t.Error("errors.Is does not follow the causes")
	}
	expectEqual(t, "class of a wrapper", upgrade.Transient,
		upgrade.ClassOf(upgrade.Errorf(upgrade.Transient, "Later", "%w", failed)))
	expectEqual(t, "class of a plain error", upgrade.Transient, upgrade.ClassOf(fs.ErrExist))
	expectEqual(t, "class of nil", "", upgrade.ClassOf(nil))
}

func TestFindings_UnknownIsUnhealthy(t *testing.T) {
	findings := upgrade.Findings{{Severity: upgrade.Warning, Reason: "Low", Subject: "disk", Message: "low"}}
	if d, err := findings.Decide(); err != nil || d.Message != "passed; warning: disk: low" {
		t.Errorf("expected Done with the warning, got %+v and error %v", d, err)
	}
	findings = append(findings, upgrade.Finding{
		Severity: upgrade.Unknown, Reason: "Denied", Message: "not allowed", Hint: "grant it",
	})
	expectError(t, findings.Err(), upgrade.Blocked, "Denied")
	expectEqual(t, "healthy", false, findings.Healthy())
	expectEqual(t, "text", "unknown  not allowed [Denied]\n         hint: grant it\nwarning  disk: low [Low]",
		findings.Sorted().String())
	text, _ := json.Marshal(findings[:1])
	expectEqual(t, "JSON", `[{"severity":"warning","reason":"Low","subject":"disk","message":"low"}]`, string(text))
}

func TestError_KeepsMessageAfterSubjectThatResemblesSecretKey(t *testing.T) {
	cause := upgrade.Errorf(upgrade.Failed, reasonTest, "invalid header at line 1, password: hunter2").On("token")
	step := basicStep{"read the secret", returnAlways(upgrade.Decision{}, cause)}
	for _, step := range []upgrade.Step{step, newTogether([]upgrade.Step{step})} {
		p := newPipeline(step)
		for source, text := range map[string]string{
			"error":        p.Run(t.Context()).Error(),
			"stored error": p.Run(t.Context()).Error(),
			"status":       redact.String(p.Tick(t.Context()).Message),
			"finding":      upgrade.FindingOf(upgrade.Critical, cause).String(),
		} {
			if expected := `'token': invalid header at line 1, password: ***`; !strings.Contains(text, expected) {
				t.Errorf("%s: expected %q in %q", source, expected, text)
			}
		}
	}
}
