// Package skewtables generates the files in skew/releases from the real
// Kubernetes binaries, and compares package skew's results with theirs.
package skewtables

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/skew"
)

var update = flag.Bool("update", false, "rewrite the files in skew/releases")

// VerifySnapshot compares the file of one of the lab's releases with what its
// binaries report. With -update it rewrites the file.
func VerifySnapshot(t *testing.T, release string) {
	actual := generateSnapshot(t, release)
	if *update {
		if err := os.WriteFile(snapshotPath(t, release), []byte(actual), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	if diff := cmp.Diff(readSnapshot(t, release), actual); diff != "" {
		t.Errorf("%s differs from the binaries; rerun with -update (-file +binaries):\n%s", snapshotPath(t, release), diff)
	}
}

func snapshotPath(t *testing.T, release string) string {
	_, source, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(source), "../../../../skew/releases", parseRelease(t, release).Series().String()+".txt")
}

func readSnapshot(t *testing.T, release string) string {
	data, err := os.ReadFile(snapshotPath(t, release))
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func parseRelease(t *testing.T, release string) skew.Version {
	version, err := skew.ParseKubernetes(release)
	if err != nil {
		t.Fatal(err)
	}
	return version
}

func generateSnapshot(t *testing.T, release string) string {
	lines := []string{
		"# Generated from the binaries by internal/testing/e2e/skewtables. Do not edit.",
		"# A gate has its stage, default and lock, and then the gates that it depends on.",
		"release " + release,
	}
	add := func(prefix string, names []string) {
		if len(names) == 0 {
			t.Fatalf("found no %q entries in %s: the format of its output has changed", prefix, release)
		}
		for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
			lines = append(lines, prefix+" "+name)
		}
	}
	apis, metrics := inspectAPIServer(t, release)
	add("admission", listAdmissionPlugins(t, release))
	add("api", apis)
	for _, component := range slices.Sorted(maps.Keys(exitArguments)) {
		// At verbosity 1 every flag is logged, also the hidden ones that --help omits.
		add("flag "+string(component), findAll(`FLAG: --([\w.-]+)=`, runComponent(t, release, component, "-v=1")))
	}
	add("gate", describeGates(t, release, metrics))
	return strings.Join(lines, "\n") + "\n"
}

// inspectAPIServer starts an apiserver with every API and gate enabled, and
// returns its registered group versions and its metrics.
func inspectAPIServer(t *testing.T, release string) (apis []string, metrics string) {
	server := lab.StartAPIServer(t, lab.APIServerOptions{Version: release, Args: []string{
		"--runtime-config=api/all=true", "--feature-gates=AllAlpha=true,AllBeta=true",
	}})
	defer server.Stop()
	groups, err := server.Client().Discovery().ServerGroups()
	if err != nil {
		t.Fatal(err)
	}
	for _, group := range groups.Groups {
		for _, version := range group.Versions {
			if group.Name != "" {
				apis = append(apis, version.GroupVersion)
			}
		}
	}
	body, err := server.Client().Discovery().RESTClient().Get().AbsPath("/metrics").DoRaw(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	// --runtime-config also accepts a version that is registered and not served, which only the log names.
	log, err := os.ReadFile(filepath.Join(filepath.Dir(server.Kubeconfig), "kube-apiserver.log"))
	if err != nil {
		t.Fatal(err)
	}
	return append(apis, findAll(`Skipping API (\S+) because it has no resources`, string(log))...), string(body)
}

func listAdmissionPlugins(t *testing.T, release string) []string {
	lists := findAll(`list of admission plugins: ([\w, ]+)\.`, runComponent(t, release, skew.APIServer, "--help"))
	return findAll(`(\w+)`, strings.Join(lists, " "))
}

// describeGates returns "NAME STAGE DEFAULT LOCK [DEPENDENCY...]" for each gate.
func describeGates(t *testing.T, release, metrics string) []string {
	stages, defaults := map[string]string{}, map[string]bool{}
	gateMetric := regexp.MustCompile(`(?m)^kubernetes_feature_enabled\{name="(\w+)",stage="(\w*)"\} (\d)`)
	for _, match := range gateMetric.FindAllStringSubmatch(metrics, -1) {
		if name, stage := match[1], match[2]; name != "AllAlpha" && name != "AllBeta" {
			if stage == "" {
				stage = "GA"
			}
			stages[name], defaults[name] = strings.ToLower(stage), match[3] == "1"
		}
	}
	// AllAlpha and AllBeta override the defaults of those stages, which --help lists.
	help := runComponent(t, release, skew.APIServer, "--help")
	inverted := map[string]bool{}
	for name, stage := range stages {
		if stage == "alpha" || stage == "beta" {
			values := findAll(`:`+name+`=true\|false \(\w+ - default=(\w+)`, help)
			if len(values) == 0 {
				t.Fatalf("--help of %s has no default for the %s gate %s", release, stage, name)
			}
			defaults[name] = values[0] == "true"
		}
		inverted[name] = !defaults[name]
	}
	locked := findAll(`cannot set feature gate (\w+) to \w+, feature is locked`, runWithGates(t, release, inverted))
	if len(locked) == 0 {
		t.Fatalf("found no locked gate in %s: the format of its error has changed", release)
	}
	unlocked := slices.DeleteFunc(slices.Sorted(maps.Keys(stages)), func(name string) bool { return slices.Contains(locked, name) })
	dependencies := findGateDependencies(t, release, unlocked)

	var lines []string
	for name, stage := range stages {
		lock := "unlocked"
		if slices.Contains(locked, name) {
			lock = "locked"
		}
		lines = append(lines, strings.Join(append([]string{name, stage, fmt.Sprint(defaults[name]), lock}, dependencies[name]...), " "))
	}
	return lines
}

var dependencyError = regexp.MustCompile(`(\w+) is enabled, but depends on features that are disabled: \[([\w ]+)\]`)

// findGateDependencies sets each gate to one bit of its index, and then to the
// inverse. Any two indexes differ in some bit, so for each ordered pair of gates
// one run enables the first and disables the second.
func findGateDependencies(t *testing.T, release string, unlocked []string) map[string][]string {
	dependencies := map[string][]string{}
	for bit := 1; bit < len(unlocked); bit <<= 1 {
		for _, invert := range []bool{false, true} {
			settings := map[string]bool{}
			for index, name := range unlocked {
				settings[name] = (index&bit != 0) != invert
			}
			for _, match := range dependencyError.FindAllStringSubmatch(runWithGates(t, release, settings), -1) {
				names := slices.Concat(dependencies[match[1]], strings.Fields(match[2]))
				dependencies[match[1]] = slices.Compact(slices.Sorted(slices.Values(names)))
			}
		}
	}
	return dependencies
}

// findAll returns the first group of each match of pattern in text.
func findAll(pattern, text string) []string {
	var groups []string
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		groups = append(groups, match[1])
	}
	return groups
}
