package transcript

import (
	"crypto/rand"
	"fmt"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/upgrade"
)

func TestRecorder_ReplacesGeneratedValues(t *testing.T) {
	for input, expected := range map[string]string{
		"copy to " + t.TempDir() + "/.k3s.next" + rand.Text():       "copy to <tmp>/.k3s.next<run-id>",
		"member 8e9e05c52164694d and e9e05c52164694d":               "member <id> and <id>",
		"https://127.0.0.1:23790 since 2027-01-08T21:00:00Z":        "https://127.0.0.1:<port> since <time>",
		"1.5 MiB (20 bytes) at revision 42 in 1m2.5s (250ms)":       "<size> (<size>) at revision <n> in <duration> (<duration>)",
		"passed; warning: slow disk":                                "passed",
		"k3s v1.34.3+k3s1 on 3 servers, control plane 1/3, 3.6.5-0": "k3s v1.34.3+k3s1 on 3 servers, control plane 1/3, 3.6.5-0",
	} {
		recorder := New()
		recorder.RecordComment(input)
		if actual := recorder.String(); actual != "# "+expected+"\n" {
			t.Errorf("transcript of %q = %q, expected %q", input, actual, expected)
		}
	}
}

// recordExample records a run whose retryCount and laneOrder must not affect the transcript.
func recordExample(retryCount int, laneOrder ...string) *Recorder {
	recorder := New()
	recorder.Sort(`^acting +batch:`)
	recorder.Omit(`transfer leadership`)
	recorder.Replace(`\d+ keys`, "<n> keys")
	emit := func(kind upgrade.EventKind, step, message string) {
		recorder.RecordEvent(upgrade.Event{Kind: kind, Phase: upgrade.PhaseRunning, Step: step, Message: message})
	}
	emit(upgrade.EventActing, "restart", "restart cp1")
	recorder.RecordComment("the runner is killed")
	for i := range retryCount {
		emit(upgrade.EventActing, "restart", "restart cp1")
		emit(upgrade.EventWaiting, "restart", fmt.Sprint("attempt ", i))
		if i > 0 {
			emit(upgrade.EventActing, "restart", "transfer leadership")
		}
	}
	emit(upgrade.EventDone, "restart", fmt.Sprint(retryCount, " keys"))
	for _, lane := range laneOrder {
		emit(upgrade.EventActing, "batch", "drain "+lane)
	}
	recorder.RecordResult(upgrade.Errorf(upgrade.Failed, upgrade.ReasonStepFailed, "error"))
	return recorder
}

func TestRecorder_IsIndependentOfTiming(t *testing.T) {
	recordExample(1, "w1", "w2").Compare(t, "example")
	recordExample(3, "w2", "w1").Compare(t, "example")
}

// errorRecorder captures Errorf. It reports Failed, so that -update does not write a file.
type errorRecorder struct {
	testing.TB
	message string
}

func (*errorRecorder) Failed() bool { return true }

func (e *errorRecorder) Errorf(format string, args ...any) { e.message = fmt.Sprintf(format, args...) }

func TestRecorder_CompareReportsMismatch(t *testing.T) {
	for name, expected := range map[string]string{"example": "drain w3", "missing": "-update to create"} {
		tb := &errorRecorder{TB: t}
		recordExample(1, "w1", "w3").Compare(tb, name)
		if !strings.Contains(tb.message, expected) {
			t.Errorf("Compare(%q) reported %q, expected it to contain %q", name, tb.message, expected)
		}
	}
}
