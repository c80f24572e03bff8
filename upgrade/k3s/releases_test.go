package k3s

import (
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

func parseVersion(text string) skew.Version { return testutil.Must(skew.ParseKubernetes(text)) }

func TestParseVersionBanner_AcceptsAnyFileName(t *testing.T) {
	for _, name := range []string{"k3s", ".k3s.nextQQHJH3Z2", "my version of k3s"} {
		version, err := parseVersionBanner(name + " version v1.34.3+k3s1 (48ffa7b6)\ngo version go1.24.11\n")
		testutil.NoError(t, err)
		testutil.ExpectEqual(t, name, "v1.34.3+k3s1", version.String())
	}
	if version, err := parseVersionBanner("go version go1.24.11\n"); err == nil {
		t.Errorf("parseVersionBanner() = %s, expected an error", version)
	}
}

func TestCheckBundledEtcd(t *testing.T) {
	for _, c := range []struct {
		running, release string
		expected         upgrade.Reason
	}{
		{"3.5.21", "v1.33.10+k3s1", ""},
		{"3.5.26", "v1.33.11+k3s1", ""},
		{"3.5.25", "v1.33.11+k3s1", skew.ReasonEtcdPatchTooOld},
		{"3.6.7", "v1.37.4+rke2r1", skew.ReasonEtcdPatchTooOld},
		{"3.6.12", "v1.37.0-rc1+k3s1", ""},
		{"3.7.4", "v1.36.20+k3s1", ""},
	} {
		members := skew.Cluster{{Component: skew.Etcd, Node: "s1", Version: testutil.Must(skew.ParseEtcd(c.running))}}
		var actual upgrade.Reason
		if err := checkBundledEtcd(skew.Policy{}, members, parseVersion(c.release)).Err(); err != nil {
			actual = upgrade.AsError(err).Reason
		}
		testutil.ExpectEqual(t, c.running+" to "+c.release, c.expected, actual)
	}
}

func TestCheckBundledEtcd_RejectsDowngradeOfMinor(t *testing.T) {
	members := skew.Cluster{{Component: skew.Etcd, Node: "s1", Version: skew.Version{Major: 3, Minor: 6, Patch: 7}}}
	for release, expected := range map[string]bool{"v1.33.10+k3s1": true, "v1.33.11+k3s1": false} {
		findings := checkBundledEtcd(skew.Policy{AllowPatchDowngrade: true}, members, parseVersion(release))
		testutil.ExpectEqual(t, release, expected, findings.Has(skew.ReasonVersionDowngrade))
	}
}

func TestMarkForwardOnly_FollowsBundledEtcd(t *testing.T) {
	m := machine{recipe: &recipe{Upgrade: Upgrade{To: parseVersion("v1.33.11+k3s1")}}}
	for etcdVersion, expected := range map[string]bool{"": false, "3.5.26": true, "3.6.7": false} {
		action := m.markForwardOnly(upgrade.Action{}, parseVersion("v1.33.10+k3s1"), etcdVersion)
		testutil.ExpectEqual(t, "forward-only with etcd "+etcdVersion, expected, action.ForwardOnly)
	}
}
