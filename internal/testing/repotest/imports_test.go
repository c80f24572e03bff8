// Package repotest_test checks the rules that apply to the repository as a whole.
package repotest_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const (
	module = "github.com/quorate-go/quorate/"
	root   = "../../.."
	// harnessPrefix starts the path of every package that only tests and examples may link.
	harnessPrefix = "./internal/testing/"
)

// layers holds the layer of every library package. A package may link only packages of its own or a lower layer.
var layers = map[string]int{
	"./internal/atomicfile":           0,
	"./internal/etcddb":               0,
	"./internal/k3sbootstrap":         0,
	"./internal/redact":               0,
	"./internal/syncutil":             0,
	"./internal/textutil":             0,
	"./internal/textutil/textfile":    0,
	"./upgrade":                       1,
	"./upgrade/host":                  1,
	"./upgrade/host/hosttest":         1,
	"./upgrade/host/internal/errtype": 1,
	"./upgrade/host/internal/process": 1,
	"./upgrade/host/sshhost":          1,
	"./upgrade/internal/journallog":   1,
	"./upgrade/kubejournal":           1,
	"./upgrade/steptest":              1,
	"./upgrade/telemetry":             1,
	"./internal/kubeutil":             1,
	"./internal/rotationstate":        1,
	"./internal/steputil":             1,
	"./datastore":                     2,
	"./datastore/archive":             2,
	"./datastore/mysql":               2,
	"./datastore/postgres":            2,
	"./datastore/sqlite":              2,
	"./etcdutil":                      2,
	"./eviction":                      2,
	"./eviction/fenceagent":           2,
	"./eviction/internal/power":       2,
	"./eviction/redfish":              2,
	"./manifests":                     2,
	"./nodehealth":                    2,
	"./skew":                          2,
	"./internal/k3sconfig":            3,
	"./internal/pki":                  3,
	"./internal/podflags":             3,
	"./upgrade/background":            3,
	"./upgrade/nodepod":               3,
	"./upgrade/backup":                3,
	"./upgrade/diagnose":              3,
	"./upgrade/k3s":                   3,
	"./upgrade/kubeadm":               3,
	"./upgrade/migrate":               3,
	"./upgrade/replace":               3,
	"./upgrade/workload":              3,
	"./upgrade/rotate":                4,
}

// listDependencies returns the transitive dependencies of each library package. Paths in the module start with "./".
func listDependencies(t *testing.T) map[string][]string {
	t.Helper()
	list := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, "./...")
	list.Dir = root
	output, err := list.Output()
	testutil.NoError(t, err)
	dependencies := map[string][]string{}
	for line := range strings.Lines(strings.ReplaceAll(string(output), module, "./")) {
		if fields := strings.Fields(line); !strings.HasPrefix(fields[0], harnessPrefix) {
			dependencies[fields[0]] = fields[1:]
		}
	}
	return dependencies
}

func TestImports_FollowLayers(t *testing.T) {
	all := listDependencies(t)
	for pkg := range layers {
		if _, exists := all[pkg]; !exists {
			t.Errorf("the table of layers has %s, which does not exist", pkg)
		}
	}
	for pkg, dependencies := range all {
		layer, listed := layers[pkg]
		if !listed {
			t.Errorf("%s is not in the table of layers", pkg)
			continue
		}
		for _, dependency := range dependencies {
			if strings.HasPrefix(dependency, harnessPrefix) {
				t.Errorf("%s links the test harness %s", pkg, dependency)
			} else if layers[dependency] > layer {
				t.Errorf("%s (layer %d) links %s (layer %d)", pkg, layer, dependency, layers[dependency])
			}
		}
	}
}

func TestImports_CorePackagesLinkOnlyStandardLibrary(t *testing.T) {
	all := listDependencies(t)
	for _, pkg := range []string{"./upgrade", "./upgrade/host", "./skew"} {
		if len(all[pkg]) == 0 {
			t.Fatalf("go list returned no dependencies for %s", pkg)
		}
		for _, dependency := range all[pkg] {
			if domain, _, _ := strings.Cut(dependency, "/"); domain != "." && strings.Contains(domain, ".") {
				t.Errorf("%s links %s, which is not in the standard library", pkg, dependency)
			}
		}
	}
}

func TestImports_LinkOnlyRequiredModules(t *testing.T) {
	driverOwners := map[string]string{
		"github.com/jackc/":         "./datastore/postgres",
		"github.com/go-sql-driver/": "./datastore/mysql",
		"go.opentelemetry.io/":      "./upgrade/telemetry",
		"modernc.org/":              "./datastore/sqlite",
	}
	forbiddenEverywhere := []string{
		"k8s.io/kubernetes", "sigs.k8s.io/controller-runtime", "go.etcd.io/etcd/server",
		"go.opentelemetry.io/otel/sdk",
	}
	forbiddenByPackage := map[string][]string{
		"./etcdutil":          {"k8s.io/"},
		"./datastore":         {"k8s.io/", "go.etcd.io/"},
		"./datastore/archive": {"k8s.io/", "go.etcd.io/", "database/sql"},
		"./manifests":         {"go.etcd.io/"},
		"./nodehealth":        {"go.etcd.io/"},
		"./eviction":          {"go.etcd.io/"},
	}
	for pkg, dependencies := range listDependencies(t) {
		forbidden := slices.Concat(forbiddenEverywhere, forbiddenByPackage[pkg])
		for driver, owner := range driverOwners {
			if pkg != owner {
				forbidden = append(forbidden, driver)
			}
		}
		for _, dependency := range dependencies {
			if slices.ContainsFunc(forbidden, func(prefix string) bool { return strings.HasPrefix(dependency, prefix) }) {
				t.Errorf("%s links %s", pkg, dependency)
			}
		}
	}
}
