package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// This test uses a fake apiserver. The tests on real clusters are in internal/testing/e2e/diagnose.
func TestDoctor_OutputAndExitCodes(t *testing.T) {
	program, dir := testbin.Example(t, "doctor"), t.TempDir()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprint(w, `{"gitVersion": "v1.33.4-eks-bbe087e"}`)
	}))
	defer server.Close()
	config := filepath.Join(dir, "config")
	text := "{apiVersion: v1, kind: Config, current-context: c, contexts: [{name: c, context: {cluster: c}}], " +
		"clusters: [{name: c, cluster: {server: '" + server.URL + "'}}]}"
	if err := os.WriteFile(config, []byte("---\n"+text), 0o600); err != nil {
		t.Fatal(err)
	}
	run := func(exitCode int, expected string, args ...string) []byte {
		t.Helper()
		cmd := exec.CommandContext(t.Context(), program, append(args, "--remote")...)
		cmd.Env = []string{"KUBECONFIG=" + config, "HOME=" + dir}
		out, _ := cmd.CombinedOutput()
		if cmd.ProcessState.ExitCode() != exitCode || !strings.Contains(string(out), expected) || strings.Contains(string(out), "hunter2") {
			t.Errorf("%q: exit %d with\n%s", args, cmd.ProcessState.ExitCode(), out)
		}
		return out
	}
	run(0, "Usage", "-h")
	run(2, "no arguments", "now")
	run(2, "--timeout must be positive", "--timeout", "0s")
	run(0, "kube-apiserver v1.33.4-eks-bbe087e")
	run(0, "No check failed", "--to", "1.34")
	run(1, "upgrade to v1.34 first", "--to", "1.35.0")
	run(1, "not a Kubernetes version", "--to", "")
	run(1, "kubeconfig", "--kubeconfig", filepath.Join(dir, "absent"))
	run(1, "error:", "--datastore-endpoint", "mysql://u:hunter2@tcp192.0.2.5:3306)/k3s")

	server.Close()
	var report diagnose.Report
	output := run(1, "", "--json", "--datastore-endpoint", "sqlite://"+filepath.Join(dir, "state.db"))
	if err := json.Unmarshal(output, &report); err != nil {
		t.Fatal(err)
	}
	findings := report.Findings
	if len(findings) < 2 || findings[0].Layer != diagnose.LayerDatastore ||
		findings[1].Reason != diagnose.ReasonAPIUnavailable || findings[1].CausedBy != 1 {
		t.Errorf("expected the missing database to be the cause of APIUnavailable:\n%v", report)
	}
}
