// Package calltest runs a built example program with command lines that need no cluster, and checks the results.
package calltest

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// Call is a command line, with its expected exit code and an expected substring of its output.
type Call struct {
	Args           string
	ExpectedCode   int
	ExpectedOutput string
}

// Run runs each call with a KUBECONFIG whose apiserver responds to every request with status 500 and "out of order".
func Run(t *testing.T, example string, calls []Call) {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, "out of order", http.StatusInternalServerError)
	}))
	defer server.Close()
	kubeconfig := filepath.Join(t.TempDir(), "config")
	text := fmt.Sprintf(`apiVersion: v1
kind: Config
clusters: [{name: c, cluster: {server: %q}}]
contexts: [{name: c, context: {cluster: c}}]
current-context: c
`, server.URL)
	testutil.NoError(t, os.WriteFile(kubeconfig, []byte(text), 0o600))
	program := testbin.Example(t, example)
	for _, call := range calls {
		cmd := exec.CommandContext(t.Context(), program, strings.Fields(call.Args)...)
		cmd.Env = append(os.Environ(), "KUBECONFIG="+kubeconfig)
		output, _ := cmd.CombinedOutput()
		if code := cmd.ProcessState.ExitCode(); code != call.ExpectedCode || !strings.Contains(string(output), call.ExpectedOutput) {
			t.Errorf("%s %s: expected exit code %d and %q, got %d and:\n%s", example, call.Args, call.ExpectedCode,
				call.ExpectedOutput, code, output)
		}
	}
}
