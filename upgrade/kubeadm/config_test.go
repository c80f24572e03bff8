package kubeadm

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

const validConfig = `apiVersion: kubeadm.k8s.io/v1beta4
kind: UpgradeConfiguration
apply:
  kubernetesVersion: v1.34.3
  skipPhases: [addon]
  patches: {directory: /etc/patches}
node: {imagePullPolicy: Never}
timeouts: {upgradeManifests: 5m}
`

var target = skew.Version{Major: 1, Minor: 34, Patch: 3}

func TestParseUpgradeConfig_AcceptsEquivalentEncodings(t *testing.T) {
	expected, err := parseUpgradeConfig([]byte(validConfig), target)
	if err != nil || expected.Apply.Patches.Directory != "/etc/patches" ||
		!expected.Apply.skips("addon/coredns") || expected.Node.skips("addon") {
		t.Fatalf("got %+v, %v", expected, err)
	}
	for _, text := range []string{
		"\ufeff" + validConfig, strings.ReplaceAll(validConfig, "\n", "\r\n"), "# ours\n---\n" + validConfig + "---\n\n",
		"\ufeff---\r\n" + validConfig, strings.TrimSpace(validConfig),
	} {
		got, err := parseUpgradeConfig([]byte(text), target)
		if diff := cmp.Diff(expected, got); err != nil || diff != "" {
			t.Errorf("%q: %v\n%s", text, err, diff)
		}
	}
}

func TestParseUpgradeConfig_DerivesAbsentSection(t *testing.T) {
	text := strings.NewReplacer("node: {imagePullPolicy: Never}\n", "", "[addon]", "[addon, upload-config]").Replace(validConfig)
	config, err := parseUpgradeConfig([]byte(text), target)
	expected := upgradeOptions{SkipPhases: []string{"addon"}, Patches: &patchOptions{"/etc/patches"}}
	if diff := cmp.Diff(expected, config.Node); err != nil || diff != "" {
		t.Errorf("%v\n%s", err, diff)
	}
}

func TestParseUpgradeConfig_ErrorNamesTheField(t *testing.T) {
	replace := func(from, to string) string { return strings.Replace(validConfig, from, to, 1) }
	for expected, text := range map[string]string{
		"apply.patchs":         replace("patches:", "patchs:"),
		"ClusterConfiguration": replace("UpgradeConfiguration", "ClusterConfiguration"),
		"v1.34.2":              replace("v1.34.3", "v1.34.2"),
		`"control-plane"`:      replace("[addon]", "[control-plane]"),
		"node.dryRun":          replace("imagePullPolicy: Never", "dryRun: true"),
		`"never"`:              replace("Never", "never"),
		`"apply" already set`:  validConfig + "apply: {etcdUpgrade: no}\n",
		"got 2":                validConfig + "---\n" + validConfig,
		"got 0":                "# nothing\n",
		"line":                 replace("  skip", "\tskip"),
		"limit":                strings.Repeat(" ", maxConfigSize+1),
	} {
		_, err := parseUpgradeConfig([]byte(text), target)
		if upgrade.ClassOf(err) != upgrade.Invalid || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected a validation error that contains %s", err, expected)
		}
	}
}

func FuzzParseUpgradeConfig(f *testing.F) {
	f.Add([]byte(validConfig))
	f.Fuzz(func(t *testing.T, text []byte) {
		if config, err := parseUpgradeConfig(text, target); err == nil && (config.Apply.DryRun || config.Kind != "UpgradeConfiguration") {
			t.Errorf("accepted %+v", config)
		}
	})
}
