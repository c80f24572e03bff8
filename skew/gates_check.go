package skew

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// checkGates reports the settings of --feature-gates with which the version to does not start.
func (p Policy) checkGates(subject string, flags Flags, to Version) upgrade.Findings {
	settings := flags.parseGates()
	if len(settings) == 0 {
		return nil
	}
	emulated := cmp.Or(flags.EmulatedVersion(), to)
	states := p.resolveGateStates(to, emulated)
	binary, _ := findSnapshot(to)
	behavior, hasSnapshot := findSnapshot(emulated)
	var findings upgrade.Findings
	for name, enabled := range settings {
		_, existed := behavior.gates[name]
		switch gate, stage := states[name], binary.gates[name].stage; {
		case gate.State == GateRemoved || gate.State == GateLockedOn && !enabled || gate.State == GateLockedOff && enabled:
			findings = append(findings, newRejection(ReasonGateRejected, subject,
				fmt.Sprintf("the feature gate %s is %s in %s, so %s=%t prevents the component from starting", name, gate.State,
					gate.In, name, enabled),
				"remove the setting"))
		case hasSnapshot && !existed && (stage == "alpha" || stage == "beta"):
			findings = append(findings, newRejection(ReasonGateRejected, subject,
				fmt.Sprintf("the feature gate %s is newer than --emulated-version=%s, and prevents the component from starting",
					name, emulated.Series()),
				"remove the setting"))
		}
	}
	if len(findings) > 0 {
		return findings
	}
	if newest := p.findNewestGatesVersion(); to.Minor > newest.Minor {
		return upgrade.Findings{{
			Severity: upgrade.Warning, Reason: ReasonNewerThanTables, Subject: subject,
			Message: fmt.Sprintf("the feature gates %s are set, and the table of gates ends at %s",
				strings.Join(slices.Sorted(maps.Keys(settings)), ", "), newest),
			Hint: fmt.Sprintf("check in the release notes that %s accepts them", to.Series()),
		}}
	}
	return checkGateDependencies(subject, settings, binary, behavior)
}

// resolveGateStates returns the latest row of each gate that applies to a binary that emulates a version.
// A lock follows the emulated version, and a removal follows the binary.
func (p Policy) resolveGateStates(binary, emulated Version) map[string]FeatureGate {
	states := map[string]FeatureGate{}
	for _, gate := range slices.Concat(loadRemovals().Gates, p.Extra.Gates) {
		applies := gate.In.Minor <= emulated.Minor || gate.State == GateRemoved && gate.In.Minor <= binary.Minor
		if applies && gate.In.AtLeast(states[gate.Name].In) {
			states[gate.Name] = gate
		}
	}
	return states
}

// checkGateDependencies reports each enabled gate that depends on a disabled one.
// binary is the release that runs, and behavior the one that it emulates.
func checkGateDependencies(subject string, settings map[string]bool, binary, behavior snapshot) upgrade.Findings {
	var findings upgrade.Findings
	for name, gate := range binary.gates {
		if enabled, _ := behavior.resolveGate(name, settings); !enabled {
			continue
		}
		// binary omits a dependency that it has locked to true, which behavior may not have.
		dependencies := slices.Concat(gate.dependencies, subtractNames(behavior.gates[name].dependencies, gate.dependencies))
		for _, dependency := range dependencies {
			_, inBinary := binary.gates[dependency]
			if enabled, exists := behavior.resolveGate(dependency, settings); inBinary && exists && !enabled {
				findings = append(findings, newRejection(ReasonGateRejected, subject,
					fmt.Sprintf("the feature gate %s is enabled and depends on %s, which is disabled, so %s does not start",
						name, dependency, binary.version.Series()),
					fmt.Sprintf("enable %s, or disable %s", dependency, name)))
			}
		}
	}
	return findings
}

// resolveGate returns a gate's value: its own setting, else that of AllAlpha or AllBeta, else its default.
func (s snapshot) resolveGate(name string, settings map[string]bool) (enabled, exists bool) {
	gate, exists := s.gates[name]
	if !exists {
		return false, false
	}
	if enabled, ok := settings[name]; ok {
		return enabled, true
	}
	if enabled, ok := settings["AllAlpha"]; ok && gate.stage == "alpha" {
		return enabled, true
	}
	if enabled, ok := settings["AllBeta"]; ok && gate.stage == "beta" {
		return enabled, true
	}
	return gate.enabledByDefault, true
}

func (p Policy) findNewestGatesVersion() Version {
	return slices.MaxFunc([]Version{newestSnapshotVersion(), p.Extra.NewestGates}, Version.Compare).Series()
}
