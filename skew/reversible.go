package skew

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// CheckRevert checks that the apiservers of c can return to the minor of to without a restore: each must run or
// emulate that minor. An upgrade is reversible for as long as this check passes.
func (p Policy) CheckRevert(c Cluster, to Version) upgrade.Findings {
	if to.Major != kubernetesMajor {
		return rejectTarget("Kubernetes", to)
	}
	groups := c.Of(APIServer).groupByVersion()
	findings := reportUnknownVersions(groups, APIServer)
	for _, group := range groups {
		switch server := group[0]; {
		case !server.hasKnownVersion():
		case server.effectiveVersion().Minor > to.Minor:
			findings = append(findings, newRejection(ReasonNotReversible, group.describeGroup(),
				fmt.Sprintf("it does not emulate %s, so it may have stored objects that %[1]s cannot read", to.Series()),
				"finish the upgrade; to return to "+to.Series().String()+", restore a backup taken before it"))
		case server.effectiveVersion().Minor < to.Minor:
			findings = append(findings, newRejection(ReasonNotReversible, group.describeGroup(),
				fmt.Sprintf("it must run or emulate %s", to.Series()), "first finish the upgrade to "+to.Series().String()))
		}
	}
	return findings.Sorted()
}

// CheckReversibleFlags reports each flag with which an instance that emulates a minor can store objects that the
// binaries of that minor cannot read: alpha feature gates, alpha APIs and forward compatibility. The components accept
// these flags. It reports nothing if flags has no --emulated-version.
func (p Policy) CheckReversibleFlags(i Instance, flags Flags) upgrade.Findings {
	emulated := flags.EmulatedVersion()
	if emulated.IsZero() {
		return nil
	}
	var findings upgrade.Findings
	reject := func(format string, args ...any) {
		findings = append(findings, newRejection(ReasonNotReversible, Instance{Component: i.Component, Node: i.Node}.String(),
			fmt.Sprintf(format, args...)+", so a return to "+emulated.String()+" would be unsafe",
			"remove the setting, or upgrade without emulation"))
	}
	behavior, hasSnapshot := findSnapshot(emulated)
	gates := flags.parseGates()
	for _, name := range slices.Sorted(maps.Keys(gates)) {
		switch {
		case !gates[name] || name == "AllBeta":
		case name == "AllAlpha" || behavior.gates[name].stage == "alpha":
			reject("the alpha feature gate %s is enabled", name)
		case !hasSnapshot:
			reject("the feature gate %s is enabled, and the tables do not have its stage", name)
		}
	}
	for _, key := range flags.listEnabledAlphaAPIs() {
		reject("%s in --runtime-config enables alpha APIs", key)
	}
	for _, name := range []string{"emulation-forward-compatible", "runtime-config-emulation-forward-compatible"} {
		if value, isSet := flags[name]; isSet && isEnabled(value) {
			reject("--%s serves APIs of a later release", name)
		}
	}
	return findings.Sorted()
}

// listEnabledAlphaAPIs returns the keys of --runtime-config that enable an alpha API, in alphabetical order.
func (f Flags) listEnabledAlphaAPIs() (keys []string) {
	settings := map[string]bool{}
	for _, entry := range f.splitList("runtime-config") {
		key, value, _ := strings.Cut(entry, "=")
		settings[strings.TrimSpace(key)] = isEnabled(value)
	}
	_, overridesAll := settings["api/alpha"]
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		_, versionAndResource, _ := strings.Cut(key, "/")
		version, _, _ := strings.Cut(versionAndResource, "/")
		if settings[key] && (strings.Contains(version, "alpha") || key == "api/all" && !overridesAll) {
			keys = append(keys, key)
		}
	}
	return keys
}

// isEnabled parses the value of a Boolean flag or setting, which is true if it is empty.
func isEnabled(value string) bool {
	enabled, _ := strconv.ParseBool(cmp.Or(strings.TrimSpace(value), "true"))
	return enabled
}
