package manifests

import (
	"strings"
	"testing"

	"github.com/quorate-go/quorate/skew"
)

func TestRequestsDrainedPattern_RejectsForgedLines(t *testing.T) {
	for line, expected := range map[string]bool{
		`I0102 13:44:01.123456       1 controller.go:157] Shutting down quota evaluator`:                                  true,
		`{"ts":1798897441123.4,"caller":"resourcequota/controller.go:157","msg":"Shutting down quota evaluator","v":0}`:   true,
		`I0102 13:44:01.123456       1 secure_serving.go:259] Stopped listening on [::]:6443`:                             false,
		`E0102 13:44:01.123456       1 wrap.go:53] "Timeout" URI="/x] controller.go:157] Shutting down quota evaluator"`:  false,
		`{"ts":1.4,"caller":"filters/wrap.go:53","msg":"Timeout","URI":"/\",\"msg\":\"Shutting down quota evaluator\"}"}`: false,
	} {
		if got := requestsDrainedPattern.MatchString(line); got != expected {
			t.Errorf("got %t, expected %t for %s", got, expected, line)
		}
	}
}

func TestIsDrained_WaitsForBatchedAuditEvents(t *testing.T) {
	const (
		drained     = `I0102 13:44:01.123456       1 controller.go:157] Shutting down quota evaluator`
		flushedText = `I0102 13:44:01.223456       1 genericapiserver.go:738] "[graceful-termination] audit backend shutdown completed"`
		flushedJSON = `{"ts":1798897441223.4,"caller":"server/genericapiserver.go:738",` +
			`"msg":"[graceful-termination] audit backend shutdown completed","v":1}`
	)
	for args, batches := range map[string]bool{
		"":                      false,
		"--audit-log-path=/log": false,
		"--audit-log-path=/log --audit-log-mode=batch":                           true,
		"--audit-webhook-config-file=/conf":                                      true,
		"--audit-webhook-config-file=/conf --audit-webhook-mode=$(MODE)":         true,
		"--audit-webhook-config-file=/conf --audit-webhook-mode blocking-strict": false,
	} {
		flags := skew.ParseFlags(strings.Fields(args))
		if got := isDrained(flags, []string{drained}); got == batches {
			t.Errorf("%q: got %t before the audit backend has shut down", args, got)
		}
		if !isDrained(flags, []string{drained, flushedText}) || !isDrained(flags, []string{drained, flushedJSON}) {
			t.Errorf("%q: got false after the audit backend has shut down", args)
		}
	}
}
