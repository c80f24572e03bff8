package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/examples/internal/calltest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
)

// The tests in internal/testing/e2e/nodes run the program against real clusters.
func TestMain_Arguments(t *testing.T) {
	calltest.Run(t, "drain", []calltest.Call{
		{Args: "-h", ExpectedCode: 0, ExpectedOutput: "Usage: drain"},
		{Args: "", ExpectedCode: 2, ExpectedOutput: "one node"},
		{Args: "w1 w2", ExpectedCode: 2, ExpectedOutput: "one node"},
		{Args: "w1 --timeout soon", ExpectedCode: 2, ExpectedOutput: "soon"},
		{Args: "--timeout 0s w1", ExpectedCode: 2, ExpectedOutput: "positive"},
		{Args: "W1/x", ExpectedCode: 2, ExpectedOutput: "invalid node name"},
		{Args: "w1 --pod-selector =", ExpectedCode: 2, ExpectedOutput: "PodSelector"},
		{Args: "w1 --grace-period -1s", ExpectedCode: 2, ExpectedOutput: "negative"},
		{Args: "'node/W1' --timeout '1m' --pod-selector app='web' --dry-run", ExpectedCode: 1, ExpectedOutput: "read node w1"},
		{Args: "w1 --timeout 1d", ExpectedCode: 2, ExpectedOutput: "90s, 10m or 36h"},
		{Args: "w1 --timeout 300", ExpectedCode: 2, ExpectedOutput: `invalid argument "300"`},
		{Args: "w1 --dry-run", ExpectedCode: 1, ExpectedOutput: "out of order"},
		{Args: "w1 --timeout 100ms", ExpectedCode: 1, ExpectedOutput: "out of order"},
		{Args: "w1 --kubeconfig missing", ExpectedCode: 1, ExpectedOutput: "missing"},
	})
}

// newCommand returns a command that runs the program against a server with the given handler.
func newCommand(t *testing.T, apiserver http.HandlerFunc, args ...string) *exec.Cmd {
	t.Helper()
	server := httptest.NewServer(apiserver)
	t.Cleanup(server.Close)
	path := filepath.Join(t.TempDir(), "config")
	text := fmt.Sprintf(`clusters: [{name: c, cluster: {server: %q}}]
contexts: [{name: c, context: {cluster: c}}]
current-context: c
`, server.URL)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return exec.CommandContext(t.Context(), testbin.Example(t, "drain"), append(args, "--kubeconfig", path)...)
}

func TestMain_UncordonRejectsUnknownNode(t *testing.T) {
	cmd := newCommand(t, http.NotFound, "--uncordon", "w11")
	out, _ := cmd.CombinedOutput()
	if code := cmd.ProcessState.ExitCode(); code != 1 || !strings.Contains(string(out), "node w11 does not exist") {
		t.Errorf("got exit code %d and:\n%s", code, out)
	}
}

func TestMain_InterruptSuggestsUncordon(t *testing.T) {
	requested := make(chan struct{})
	signalRequest := sync.OnceFunc(func() { close(requested) })
	cmd := newCommand(t, func(_ http.ResponseWriter, r *http.Request) {
		signalRequest()
		<-r.Context().Done()
	}, "w1")
	var out strings.Builder
	cmd.Stderr = &out
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	select {
	case <-requested:
	case <-time.After(time.Minute):
		t.Error("the program made no request")
	}
	if err := cmd.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	_ = cmd.Wait() // The exit code is checked below.
	if code := cmd.ProcessState.ExitCode(); code != 1 || !strings.Contains(out.String(), "--uncordon") {
		t.Errorf("got exit code %d and:\n%s", code, &out)
	}
}
