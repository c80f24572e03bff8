package manifests

import (
	"fmt"
	"strings"
	"testing"
)

func TestDiffManifests(t *testing.T) {
	parse := func(tag, secret string) Manifest {
		m, err := Parse(fmt.Appendf(nil, `apiVersion: v1
kind: Pod
metadata: {name: server}
spec:
  containers:
  - name: server
    image: server:%s
    env: [{name: KEY, value: %[2]s}]
    livenessProbe: {httpGet: {port: 80, httpHeaders: [{name: X-Key, value: %[2]s}]}}
`, tag, secret))
		if err != nil {
			t.Fatal(err)
		}
		return m
	}
	diff := diffManifests(parse("1", "hunter1"), parse("2", "hunter2"))
	if !strings.Contains(diff, "\n+    image: server:2\n") || strings.Count(diff, "(hidden, changed)") != 2 ||
		strings.Contains(diff, "hunter") {
		t.Error(diff)
	}
	if diff := diffManifests(parse("1", "hunter1"), parse("1", "hunter1")); diff != "" {
		t.Errorf("equal manifests differ:\n%s", diff)
	}
}
