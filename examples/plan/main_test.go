package main

import (
	"encoding/json"
	"os/exec"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/skew"
)

func TestPlan_OutputAndExitCodes(t *testing.T) {
	program := testbin.Example(t, "plan")
	for _, tc := range []struct {
		args                 string
		exitCode             int
		expected, unexpected string
	}{
		{"--from v1.30.3 --to 1.34.3", 0, "v1.30.3 -> v1.33, draining each node", "v1.30.3 -> v1.32"},
		{"--from 1.33.4 --to 1.34 --etcd 3.5.21-0", 0, "3.5.21-0 -> 3.5.32", "v1.34.0"},
		{"--from 1.33.4 --to 1.34.3 --etcd 3.5.36", 0, "3.5.36 -> 3.6", "3.5.32"},
		{"--from v1.33.4+k3s1 --to v1.34.3-k3s1", 0, "v1.33.4+k3s1 -> v1.34.3+k3s1", "etcd"},
		{"--from 1.33.4 --to 1.34.3 --kubelet 1.30.1 --etcd none", 0, "too far behind", "etcd"},
		{"--from 1.34.3 --to 1.34.3", 0, "nothing to upgrade", "->"},
		{"--from 1.37.3 --to 1.99.0", 1, "--allow-unknown-version", "->"},
		{"--from 1.37.3 --to 1.99.0 --allow-unknown-version", 0, "only the general rules", "error"},
		{"--from 1.34.3 --to 1.33.4", 1, "downgrade", "->"},
		{"--from 1.34.3 --to 1.34.1", 1, "downgrade", "->"},
		{"--from 1.33.4 --to latest", 1, `"latest" is not a Kubernetes version`, "->"},
		{"--from 4.15.0 --to 1.34.3", 1, "product", "->"},
		{"--from 1.33.4", 2, "--to", "->"},
		{"-h", 0, "Usage", "->"},
	} {
		cmd := exec.CommandContext(t.Context(), program, strings.Fields(tc.args)...)
		out, _ := cmd.CombinedOutput()
		code := cmd.ProcessState.ExitCode()
		if code != tc.exitCode || !strings.Contains(string(out), tc.expected) || strings.Contains(string(out), tc.unexpected) {
			t.Errorf("%+v: exit %d with\n%s", tc, code, out)
		}
	}

	out, err := exec.CommandContext(t.Context(), program, "--json", "--from", "1.32", "--to", "1.33.4").Output()
	if err != nil {
		t.Fatal(err)
	}
	var plan skew.Plan
	if err := json.Unmarshal(out, &plan); err != nil || len(plan.Hops) != 5 || plan.Hops[0].To.String() != "v1.33.4" {
		t.Errorf("%v in\n%s", err, out)
	}
}
