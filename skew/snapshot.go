package skew

import (
	"embed"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"sync"
)

// snapshotFiles has one file for each minor, generated from its binaries by
// the tests in internal/testing/e2e/skewtables. docs/skew.md gives the command.
//
//go:embed releases/*.txt
var snapshotFiles embed.FS

// backdatedGates has extra lines for a snapshot file: the gates that the binaries of its minor
// lack, but that a later release accepts when it emulates that minor.
var backdatedGates = map[string]string{"releases/v1.35.txt": "gate ImageVolumeWithDigest alpha false unlocked ImageVolume\n"}

// snapshot lists the flags, gates, plugins and APIs that the binaries of one Kubernetes minor accept.
type snapshot struct {
	version          Version
	flags            map[Component][]string
	gates            map[string]gateSpec
	admissionPlugins []string
	// apis are the registered group versions, served or not.
	apis []string
}

// gateSpec is a feature gate in one release.
type gateSpec struct {
	// stage is alpha, beta, ga or deprecated.
	stage                    string
	enabledByDefault, locked bool
	// dependencies must be enabled if this gate is. Those locked to true are not listed.
	dependencies []string
}

// loadSnapshots returns the snapshots in ascending order of version.
var loadSnapshots = sync.OnceValue(func() []snapshot {
	// Neither call can fail: the pattern is valid, and the files are embedded.
	names, _ := fs.Glob(snapshotFiles, "releases/*.txt")
	var snapshots []snapshot
	for _, name := range names {
		data, _ := snapshotFiles.ReadFile(name)
		snapshots = append(snapshots, parseSnapshot(string(data)+backdatedGates[name]))
	}
	slices.SortFunc(snapshots, func(a, b snapshot) int { return a.version.Compare(b.version) })
	return snapshots
})

// parseSnapshot reads lines of the form "KIND NAME [VALUE...]", and ignores all others.
func parseSnapshot(text string) snapshot {
	s := snapshot{flags: map[Component][]string{}, gates: map[string]gateSpec{}}
	for line := range strings.Lines(text) {
		fields := strings.Fields(line)
		if len(fields) < 2 {
			continue
		}
		switch name, values := fields[1], fields[2:]; {
		case fields[0] == "release":
			s.version, _ = ParseKubernetes(name)
		case fields[0] == "admission":
			s.admissionPlugins = append(s.admissionPlugins, name)
		case fields[0] == "api":
			s.apis = append(s.apis, name)
		case fields[0] == "flag":
			s.flags[Component(name)] = append(s.flags[Component(name)], values...)
		case fields[0] == "gate" && len(values) >= 3:
			s.gates[name] = gateSpec{
				stage: values[0], enabledByDefault: values[1] == "true", locked: values[2] == "locked", dependencies: values[3:],
			}
		}
	}
	return s
}

// findSnapshot returns the snapshot of v's minor, and false if there is none.
func findSnapshot(v Version) (snapshot, bool) {
	for _, s := range loadSnapshots() {
		if s.version.Series() == v.Series() {
			return s, true
		}
	}
	return snapshot{}, false
}

func newestSnapshotVersion() Version {
	snapshots := loadSnapshots()
	return snapshots[len(snapshots)-1].version.Series()
}

// loadRemovals returns the built-in Flags, Gates, AdmissionPlugins and APIs: the
// static rows up to the first snapshot, then the differences between
// consecutive snapshots. Callers must not modify the slices.
var loadRemovals = sync.OnceValue(func() Tables {
	tables := Tables{
		Flags: listEarlyFlagRemovals(), Gates: listEarlyGateChanges(),
		AdmissionPlugins: listEarlyAdmissionRemovals(), APIs: listEarlyAPIRemovals(),
	}
	snapshots := loadSnapshots()
	for i, current := range snapshots[1:] {
		previous := snapshots[i]
		in, source := current.version.Series(), "the binaries of "+previous.version.String()+" and "+current.version.String()
		for _, component := range slices.Sorted(maps.Keys(previous.flags)) {
			for _, name := range subtractNames(previous.flags[component], current.flags[component]) {
				tables.Flags = append(tables.Flags, RemovedFlag{component, name, in, source})
			}
		}
		for _, name := range subtractNames(previous.admissionPlugins, current.admissionPlugins) {
			tables.AdmissionPlugins = append(tables.AdmissionPlugins, Removal{name, in, source})
		}
		for _, name := range subtractNames(previous.apis, current.apis) {
			tables.APIs = append(tables.APIs, Removal{name, in, source})
		}
		gateNames := slices.Sorted(maps.Keys(current.gates))
		for _, name := range subtractNames(slices.Sorted(maps.Keys(previous.gates)), gateNames) {
			tables.Gates = append(tables.Gates, FeatureGate{name, in, GateRemoved, source})
		}
		for _, name := range gateNames {
			switch gate := current.gates[name]; {
			case !gate.locked || previous.gates[name].locked:
			case gate.enabledByDefault:
				tables.Gates = append(tables.Gates, FeatureGate{name, in, GateLockedOn, source})
			default:
				tables.Gates = append(tables.Gates, FeatureGate{name, in, GateLockedOff, source})
			}
		}
	}
	return tables
})

func subtractNames(names, excluded []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return slices.Contains(excluded, name) })
}
