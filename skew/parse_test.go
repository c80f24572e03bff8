package skew_test

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// mustParse parses a Kubernetes or etcd version. "" is the zero Version.
func mustParse(text string) skew.Version {
	var version skew.Version
	if err := version.UnmarshalText([]byte(text)); err != nil {
		panic(err)
	}
	return version
}

func newVersion(major, minor, patch int, pre, suffix string) skew.Version {
	return skew.Version{Major: major, Minor: minor, Patch: patch, Pre: pre, Suffix: suffix}
}

var kubernetesFormats = map[string]skew.Version{
	"v1.24.9":                             newVersion(1, 24, 9, "", ""),
	"V1.24.9":                             newVersion(1, 24, 9, "", ""),
	"\ufeff \"1.24.9\"\r\n":               newVersion(1, 24, 9, "", ""),
	"1.34":                                {Major: 1, Minor: 34, MinorOnly: true},
	"1.34.x":                              {Major: 1, Minor: 34, MinorOnly: true},
	"1.28+":                               {Major: 1, Minor: 28, MinorOnly: true},
	"v1.20.7-eks-d88609":                  newVersion(1, 20, 7, "", "-eks-d88609"),
	"1.15.11-eks-065dce":                  newVersion(1, 15, 11, "", "-eks-065dce"),
	"1.27.11-gke.1018000":                 newVersion(1, 27, 11, "", "-gke.1018000"),
	"1.8.8-gke.0":                         newVersion(1, 8, 8, "", "-gke.0"),
	"v1.19.5+k3s2":                        newVersion(1, 19, 5, "", "+k3s2"),
	"v1.25.9-rc1+k3s1":                    newVersion(1, 25, 9, "rc1", "+k3s1"),
	"v1.32.5+k3s-7ce96aa0":                newVersion(1, 32, 5, "", "+k3s-7ce96aa0"),
	"v1.33.7+k3s-":                        newVersion(1, 33, 7, "", "+k3s-"),
	"v1.16.3-k3s.2":                       newVersion(1, 16, 3, "", "+k3s.2"),
	"v1.17.0-rc.4-k3s.1":                  newVersion(1, 17, 0, "rc.4", "+k3s.1"),
	"v1.36.3-k3s1":                        newVersion(1, 36, 3, "", "+k3s1"),
	"k3s version v1.29.1+k3s2 (57482a1c)": newVersion(1, 29, 1, "", "+k3s2"),
	"rke2 version v1.28.12+rke2r1 (27989ca)\ngo version go1.22.5\n": newVersion(1, 28, 12, "", "+rke2r1"),
	"Kubernetes v1.33.4\n":               newVersion(1, 33, 4, "", ""),
	"v1.21.1-alpha4+rke2r1":              newVersion(1, 21, 1, "alpha4", "+rke2r1"),
	"v1.20.7-rke2r2-dbd2e65e6257":        newVersion(1, 20, 7, "", "+rke2r2-dbd2e65e6257"),
	"v1.6.1+5115d708d7":                  newVersion(1, 6, 1, "", "+5115d708d7"),
	"v1.15.0-alpha.2.272+df3e59fedc89da": newVersion(1, 15, 0, "alpha.2.272", "+df3e59fedc89da"),
	"v1.15.0-alpha.2.272_df3e59fedc89da": newVersion(1, 15, 0, "alpha.2.272", "+df3e59fedc89da"),
	"v1.26.5+vmware.2-fips.1":            newVersion(1, 26, 5, "", "+vmware.2-fips.1"),
	"v1.27.11-rancher1-1":                newVersion(1, 27, 11, "", "-rancher1-1"),
	"v1.30.1-rcloud.2":                   newVersion(1, 30, 1, "", "-rcloud.2"),
	"1.33.4-1.1":                         newVersion(1, 33, 4, "", "-1.1"),
}

var etcdFormats = map[string]skew.Version{
	"3.5.21":              newVersion(3, 5, 21, "", ""),
	"v3.6.4":              newVersion(3, 6, 4, "", ""),
	"3.4.3-0":             newVersion(3, 4, 3, "", "-0"),
	"3.6.0-rc.1-0":        newVersion(3, 6, 0, "rc.1", "-0"),
	"3.1.0-rc.1+git":      newVersion(3, 1, 0, "rc.1", "+git"),
	"v3.4.13_fips":        newVersion(3, 4, 13, "", "+fips"),
	"v3.4.13_patch.0":     newVersion(3, 4, 13, "", "+patch.0"),
	"3.4.3-rev1":          newVersion(3, 4, 3, "", "-rev1"),
	"v3.3.10-rancher1":    newVersion(3, 3, 10, "", "-rancher1"),
	"v3.5.9-k3s1":         newVersion(3, 5, 9, "", "+k3s1"),
	"v3.4.13-bootstrap-1": newVersion(3, 4, 13, "", "-bootstrap-1"),
	"3.5.4-debian-10-r0":  newVersion(3, 5, 4, "", "-debian-10-r0"),
	"3.5":                 {Major: 3, Minor: 5, MinorOnly: true},
	"etcd Version: 3.5.21\r\nGit SHA: a17edfd\r\n": newVersion(3, 5, 21, "", ""),
}

func TestParse_VendorFormats(t *testing.T) {
	check := func(formats map[string]skew.Version, parse, other func(string) (skew.Version, error)) {
		for text, expected := range formats {
			actual, err := parse(text)
			if diff := cmp.Diff(expected, actual); diff != "" || err != nil {
				t.Errorf("%q: %v\n%s", text, err, diff)
			}
			if actual, err := other(text); err == nil {
				t.Errorf("%q was also parsed as the other project's version %v", text, actual)
			}
		}
	}
	check(kubernetesFormats, skew.ParseKubernetes, skew.ParseEtcd)
	check(etcdFormats, skew.ParseEtcd, skew.ParseKubernetes)
}

func TestParseKubernetes_RejectsInvalidInput(t *testing.T) {
	for _, text := range []string{
		"", "28+", "1", "latest", "stable-1.34", "v1.24.3.k3s1", "1.030.1", "1.30.1.2", "1.30.",
		"1,30", "1.30.1 1.31.0", "1.-3.0",
		"1.99999999999999999999.0", "v0.0.0-master+$Format:%H$", "1.30.1-" + strings.Repeat("a", 2000),
		// Versions of products that ship Kubernetes.
		"v1.0.0", "k3s version v1.0.0 (18bd921c)", "Talos v1.7.0", "4.15.0-0.okd-2024-03-10-010116",
		"v3.6.0-alpha.1+a666b7c-745-dirty", "v3.5.5.8-3",
	} {
		actual, err := skew.ParseKubernetes(text)
		if !errors.Is(err, skew.ReasonVersionUnreadable) || upgrade.ClassOf(err) != upgrade.Invalid {
			t.Errorf("%q: got %v, %v", text, actual, err)
		}
	}
}

func TestVersion_CompareIgnoresSuffix(t *testing.T) {
	for _, pair := range [][2]string{
		{"1.15.11-eks-065dce", "1.15.11"}, {"1.27.9-gke.300", "1.27.9"}, {"3.4.3-0", "3.4.3"}, {"v3.4.13_fips", "3.4.13"},
	} {
		if a, b := mustParse(pair[0]), mustParse(pair[1]); a.Compare(b) != 0 || a == b || a.Release() != b {
			t.Errorf("%v and %v are not two builds of one release", a, b)
		}
	}
}

func TestVersion_Compare(t *testing.T) {
	ordered := strings.Fields("1.9.11 1.10.0-alpha.2 1.10.0-alpha.2.272 1.10.0-alpha.10 1.10.0-beta.0 " +
		"1.10.0-rc.1 1.10.0-rc2 1.10.0 1.10.2 1.10.10-eks-1")
	for i, a := range ordered {
		for j, b := range ordered {
			if actual, expected := mustParse(a).Compare(mustParse(b)), min(max(i-j, -1), 1); actual != expected {
				t.Errorf("%s against %s: got %d, expected %d", a, b, actual, expected)
			}
		}
	}
}

func TestImageTag(t *testing.T) {
	for image, expected := range map[string]string{
		"example.test/etcd:3.6.5-0":                            "3.6.5-0",
		"example.test:5000/a/kube-apiserver:v1.34.3@sha256:ab": "v1.34.3",
		"example.test:5000/etcd":                               "",
		"etcd@sha256:ab":                                       "",
	} {
		if actual := skew.ImageTag(image); actual != expected {
			t.Errorf("%s: got %q, expected %q", image, actual, expected)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add("")
	for _, formats := range []map[string]skew.Version{kubernetesFormats, etcdFormats} {
		for text := range formats {
			f.Add(text)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, parse := range []func(string) (skew.Version, error){skew.ParseKubernetes, skew.ParseEtcd} {
			actual, err := parse(text)
			if (err != nil) != actual.IsZero() {
				t.Fatalf("%q: got %v with error %v", text, actual, err)
			}
			data, err := json.Marshal(actual)
			if err != nil {
				t.Fatal(err)
			}
			var decoded skew.Version
			if err := json.Unmarshal(data, &decoded); err != nil || decoded != actual {
				t.Fatalf("%q: %#v was decoded from JSON as %#v, %v", text, actual, decoded, err)
			}
		}
	})
}
