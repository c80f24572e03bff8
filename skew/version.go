package skew

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

const (
	kubernetesMajor = 1
	etcdMajor       = 3
)

// Version is a release of Kubernetes or etcd. The zero Version is "unknown".
//
// The operator == distinguishes builds of one release. To compare releases, as for
// an image tag and the server in that image, use [Version.Compare] or [Version.Matches].
type Version struct {
	Major, Minor, Patch int
	// MinorOnly means that no patch was given, as in "1.34". Patch is then 0.
	MinorOnly bool
	// Pre is an upstream pre-release, such as "rc.1".
	Pre string
	// Suffix is what a vendor or packager added, with its separator: "+k3s1",
	// "-eks-d88609", "-0". It does not affect the order.
	Suffix string
}

// IsZero reports whether the version is unknown.
func (v Version) IsZero() bool { return v == Version{} }

// Release returns v without its suffix.
func (v Version) Release() Version {
	v.Suffix = ""
	return v
}

// Series returns only v's major and minor, such as v1.34.
func (v Version) Series() Version {
	if v.IsZero() {
		return v
	}
	return Version{Major: v.Major, Minor: v.Minor, MinorOnly: true}
}

// Compare returns -1, 0 or +1 as v is an older, the same or a newer release
// than w. It ignores suffixes, and treats a missing patch as 0.
func (v Version) Compare(w Version) int {
	switch order := cmp.Or(cmp.Compare(v.Major, w.Major), cmp.Compare(v.Minor, w.Minor), cmp.Compare(v.Patch, w.Patch)); {
	case order != 0 || v.Pre == w.Pre:
		return order
	case v.Pre == "":
		return 1
	case w.Pre == "":
		return -1
	}
	// "alpha", "beta" and "rc" sort alphabetically. Numeric fields sort by length first, so that 2 precedes 10.
	a, b := preReleaseFieldPattern.FindAllString(v.Pre, -1), preReleaseFieldPattern.FindAllString(w.Pre, -1)
	return cmp.Or(cmp.Compare(v.Pre[0], w.Pre[0]), slices.CompareFunc(a, b, func(x, y string) int {
		return cmp.Or(cmp.Compare(len(x), len(y)), strings.Compare(x, y))
	}))
}

var preReleaseFieldPattern = regexp.MustCompile(`[a-z]+|\d+`)

// AtLeast reports whether v is the release w or a newer one.
func (v Version) AtLeast(w Version) bool { return v.Compare(w) >= 0 }

// Matches reports whether v, the version that a component reports, satisfies
// target. Whatever target leaves out is not compared: "1.34" matches every patch,
// and a target without a suffix matches every vendor's build. Suffixes are compared
// without their separator, because an image tag writes "+k3s1" as "-k3s1".
// The zero Version matches nothing.
//
// To ignore the target's suffix, as for the "-0" of an etcd image tag, pass target.Release().
func (v Version) Matches(target Version) bool {
	if v.IsZero() || v.Series() != target.Series() {
		return false
	}
	if target.MinorOnly {
		return true
	}
	const separators = "-+_."
	sameBuild := target.Suffix == "" || strings.TrimLeft(v.Suffix, separators) == strings.TrimLeft(target.Suffix, separators)
	return !v.MinorOnly && v.Compare(target) == 0 && sameBuild
}

// String formats v as its project does: "v1.34.3" for Kubernetes, "3.6.5" for etcd.
func (v Version) String() string {
	if v.IsZero() {
		return "unknown"
	}
	text := fmt.Sprintf("%d.%d", v.Major, v.Minor)
	if v.Major == kubernetesMajor {
		text = "v" + text
	}
	if !v.MinorOnly {
		text += "." + strconv.Itoa(v.Patch)
	}
	if v.Pre != "" {
		text += "-" + v.Pre
	}
	return text + v.Suffix
}

// MarshalText returns [Version.String], or empty text for the zero Version.
func (v Version) MarshalText() ([]byte, error) {
	if v.IsZero() {
		return []byte{}, nil
	}
	return []byte(v.String()), nil
}

// UnmarshalText parses a version of either project; empty text is the zero Version.
// Where the project is known, [ParseKubernetes] and [ParseEtcd] are stricter.
func (v *Version) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		*v = Version{}
		return nil
	}
	parsed, err := ParseEtcd(string(text))
	if err != nil {
		if parsed, err = ParseKubernetes(string(text)); err != nil {
			return err
		}
	}
	*v = parsed
	return nil
}

// isOlderThan reports whether v is an older release than w. If either has no patch, it compares only the minors.
func (v Version) isOlderThan(w Version) bool {
	if v.MinorOnly || w.MinorOnly {
		return v.Minor < w.Minor
	}
	return v.Compare(w) < 0
}

// addMinors returns the series that is n minors after v's.
func (v Version) addMinors(n int) Version {
	return Version{Major: v.Major, Minor: v.Minor + n, MinorOnly: true}
}

// newKubernetesSeries returns the series v1.minor.
func newKubernetesSeries(minor int) Version {
	return Version{Major: kubernetesMajor, Minor: minor, MinorOnly: true}
}
