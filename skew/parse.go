package skew

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// maxInputLength bounds the input, which may be the whole output of --version.
const maxInputLength = 1024

var (
	// These match the first line of --version. They name the program, because other products have their own versions.
	kubernetesBannerPattern = regexp.MustCompile(`(?s)^(?:Kubernetes|(?:k3s|rke2)\S* version|Server Version:) +(\S+)(?:\s.*)?$`)
	etcdBannerPattern       = regexp.MustCompile(`(?s)^etcd(?:ctl|utl)? [Vv]ersion: +(\S+)(?:\s.*)?$`)

	numberPattern  = `(0|[1-9]\d{0,3})`
	versionPattern = regexp.MustCompile(`^[vV]?` + numberPattern + `\.` + numberPattern +
		`(?:\+|\.x|\.` + numberPattern + `(?:-((?:alpha|beta|rc)(?:\.?\d+(?:\.\d+)*)?))?([-+_][0-9A-Za-z][-+_.0-9A-Za-z]*)?)?$`)

	// An image tag cannot contain "+", so it has "_", or "-" before the name of a distribution.
	escapedPlusPattern = regexp.MustCompile(`^(?:_|-(k3s|rke2|k0s))`)
)

// ParseKubernetes parses a Kubernetes version in the formats of servers, packages, image tags
// and --version: "v1.34.3", "1.34", "v1.33.4+k3s1", "v1.20.7-eks-d88609".
// Only alpha, beta and rc are pre-releases. The version of a product that ships
// Kubernetes, such as OpenShift 4.15 or k3s v1.0.0, is an error.
func ParseKubernetes(text string) (Version, error) {
	v, err := parseVersion(text, kubernetesBannerPattern, "a Kubernetes version, such as v1.34.3")
	if err == nil && (v.Major != kubernetesMajor || v.Minor == 0) {
		return Version{}, newParseError("%q is not a Kubernetes version: it may be the version of a product that ships Kubernetes", text).
			WithHint("use the server version that `kubectl version` prints")
	}
	return v, err
}

// ParseEtcd parses an etcd version in the formats of servers, image tags and
// --version: "3.5.21", "v3.6.4", "3.6.5-0", or a cluster version such as "3.5".
func ParseEtcd(text string) (Version, error) {
	v, err := parseVersion(text, etcdBannerPattern, "an etcd version, such as 3.6.5")
	if err == nil && v.Major != etcdMajor {
		return Version{}, newParseError("%q is not a version of etcd 3", text)
	}
	return v, err
}

// ImageTag returns the tag of an image reference, to be parsed as a version.
// It is empty if the image has only a digest, or no tag.
func ImageTag(image string) string {
	image, _, _ = strings.Cut(image, "@")
	_, tag, _ := strings.Cut(image[strings.LastIndex(image, "/")+1:], ":")
	return tag
}

func parseVersion(text string, bannerPattern *regexp.Regexp, expected string) (Version, error) {
	if len(text) > maxInputLength {
		return Version{}, newParseError("expected %s, got %d bytes (the limit is %d)", expected, len(text), maxInputLength)
	}
	versionText := textutil.Trim(text)
	if match := bannerPattern.FindStringSubmatch(versionText); match != nil {
		versionText = match[1]
	}
	match := versionPattern.FindStringSubmatch(versionText)
	if match == nil {
		return Version{}, newParseError("%q is not %s", text, expected)
	}
	v := Version{MinorOnly: match[3] == "", Pre: match[4], Suffix: escapedPlusPattern.ReplaceAllString(match[5], "+$1")}
	// Atoi fails only for a missing patch, which yields 0: numberPattern has at most four digits.
	v.Major, _ = strconv.Atoi(match[1])
	v.Minor, _ = strconv.Atoi(match[2])
	v.Patch, _ = strconv.Atoi(match[3])
	return v, nil
}

func newParseError(format string, args ...any) *upgrade.Error {
	return upgrade.Invalidf(ReasonVersionUnreadable, format, args...)
}
