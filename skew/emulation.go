package skew

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// EmulatedVersion returns the Kubernetes minor in --emulated-version, or zero if there is none.
func (f Flags) EmulatedVersion() Version { return f.parseKubeVersion("emulated-version") }

// parseKubeVersion reads the entry "1.N" or "kube=1.N" of a list of component versions.
func (f Flags) parseKubeVersion(flag string) Version {
	for _, entry := range f.splitList(flag) {
		component, value, qualified := strings.Cut(entry, "=")
		if !qualified {
			component, value = "kube", entry
		}
		if v, err := ParseKubernetes(value); err == nil && strings.TrimSpace(component) == "kube" {
			return v.Series()
		}
	}
	return Version{}
}

// effectiveVersion returns the version whose APIs and features the instance has.
func (i Instance) effectiveVersion() Version { return cmp.Or(i.Emulated, i.Version) }

// checkEmulationRange reports an --emulated-version or --min-compatibility-version
// outside the range that the binary of version to accepts.
func checkEmulationRange(subject string, flags Flags, to Version) upgrade.Findings {
	const firstEmulatedMinor, maxEmulationDistance = 31, 3
	if to.Minor <= firstEmulatedMinor {
		return nil
	}
	minimum := newKubernetesSeries(max(firstEmulatedMinor, to.Minor-maxEmulationDistance))
	var findings upgrade.Findings
	check := func(flag string, maximum Version) {
		if v := flags.parseKubeVersion(flag); !v.IsZero() && (v.Minor < minimum.Minor || v.Minor > maximum.Minor) {
			findings = append(findings, newRejection(ReasonFlagRemoved, subject,
				fmt.Sprintf("%s does not start unless --%s is in [%s, %s], got %s", to, flag, minimum, maximum, v),
				"change the value, or remove the flag"))
		}
	}
	check("emulated-version", to.Series())
	if len(findings) == 0 {
		check("min-compatibility-version", cmp.Or(flags.EmulatedVersion(), to.Series()))
	}
	return findings
}
