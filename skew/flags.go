package skew

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// RemovedFlag is a flag with which a component does not start from one minor on.
type RemovedFlag struct {
	Component Component
	// Name has no leading dashes. A trailing * matches any suffix.
	Name   string
	In     Version
	Source string
}

// listEarlyFlagRemovals returns Kubernetes's removals up to the first snapshot, and all of etcd's.
func listEarlyFlagRemovals() []RemovedFlag {
	var flags []RemovedFlag
	add := func(minor int, component Component, names string) {
		f := RemovedFlag{
			Component: component, In: newKubernetesSeries(minor),
			Source: "kubernetes/kubernetes: the flags under cmd, and CHANGELOG",
		}
		if component == Etcd {
			f.In.Major, f.Source = etcdMajor, "etcd-io/website: upgrades"
		}
		for _, f.Name = range strings.Fields(names) {
			flags = append(flags, f)
		}
	}
	add(24, APIServer, "address insecure-bind-address port insecure-port")
	add(24, ControllerManager, "address port")
	add(24, Scheduler, "address port")
	for _, component := range []Component{APIServer, ControllerManager, Scheduler, Kubelet} {
		add(26, component, "logtostderr alsologtostderr log-dir log-file log-file-max-size stderrthreshold")
	}
	add(27, APIServer, "master-service-namespace")
	add(27, ControllerManager, "enable-taint-manager pod-eviction-timeout")
	add(27, Kubelet, "container-runtime")
	add(30, Kubelet, "azure-container-registry-config")
	add(31, APIServer, "cloud-provider-gce-lb-src-cidrs cloud-provider-gce-l7lb-src-cidrs")
	add(31, ControllerManager, `cloud-provider-gce-lb-src-cidrs horizontal-pod-autoscaler-upscale-delay
		horizontal-pod-autoscaler-downscale-delay volume-host-cidr-denylist volume-host-allow-local-loopback`)
	add(31, Kubelet, "keep-terminated-pod-volumes iptables-masquerade-bit iptables-drop-bit")
	add(31, KubeProxy, "proxy-port-range")
	add(33, APIServer, "cloud-provider cloud-config")
	add(34, Kubelet, "cloud-config register-schedulable")
	add(6, Etcd, `enable-v2 experimental-enable-v2v3 proxy proxy-failure-wait proxy-refresh-interval
		proxy-dial-timeout proxy-write-timeout proxy-read-timeout`)
	add(7, Etcd, "experimental-*")
	return flags
}

// Flags is a parsed command line. It maps each flag's name, without leading dashes,
// to its last value. The values of a repeated list flag that [Policy.CheckFlags]
// reads, such as --feature-gates, are joined with commas.
type Flags map[string]string

// listFlags are the flags whose repeated values [ParseFlags] joins.
var listFlags = []string{
	"feature-gates", "runtime-config", "emulated-version", "min-compatibility-version",
	"enable-admission-plugins", "disable-admission-plugins", "admission-control",
}

// shellCommandPattern matches the start of a command line that runs the component through a shell.
var shellCommandPattern = regexp.MustCompile(`^(\S*/)?(ba|da)?sh -[a-z]*c$`)

// ParseFlags parses a command line, with or without the program name, including
// one inside "sh -c". Whitespace and quotes around a flag or its value are trimmed.
// A flag with no value has the value "".
func ParseFlags(args []string) Flags {
	if len(args) > 2 && shellCommandPattern.MatchString(args[0]+" "+args[1]) {
		args = slices.Concat(strings.Fields(strings.ReplaceAll(args[2], "\\\n", " ")), args[3:])
	}
	flags := Flags{}
	for i, arg := range args {
		name, value, hasEquals := strings.Cut(textutil.Trim(arg), "=")
		if !strings.HasPrefix(name, "-") || strings.Trim(name, "-") == "" {
			continue
		}
		if !hasEquals && i+1 < len(args) && !strings.HasPrefix(textutil.Trim(args[i+1]), "-") {
			value = args[i+1]
		}
		name, value = strings.TrimLeft(name, "-"), textutil.Trim(value)
		name = strings.ReplaceAll(name, "_", "-")
		if previous := flags[name]; previous != "" && slices.Contains(listFlags, name) {
			value = previous + "," + value
		}
		flags[name] = value
	}
	return flags
}

// splitList returns the entries of a comma-separated flag, without surrounding space.
func (f Flags) splitList(name string) []string {
	var entries []string
	for entry := range strings.SplitSeq(f[name], ",") {
		if entry = strings.TrimSpace(entry); entry != "" {
			entries = append(entries, entry)
		}
	}
	return entries
}

// parseGates returns the feature gates that the flags set.
func (f Flags) parseGates() map[string]bool {
	gates := map[string]bool{}
	for _, setting := range f.splitList("feature-gates") {
		name, value, _ := strings.Cut(setting, "=")
		if enabled, err := strconv.ParseBool(strings.TrimSpace(value)); err == nil {
			gates[strings.TrimPrefix(strings.TrimSpace(name), "kube:")] = enabled
		}
	}
	return gates
}

// CheckFlags reports each flag, feature gate, admission plugin, API version and
// emulated version with which the instance would not start at the version to.
// It quotes no other value. A name that no release in the tables has is not
// reported: only the target's binary can confirm that a command line is valid.
func (p Policy) CheckFlags(i Instance, flags Flags, to Version) upgrade.Findings {
	if i.Version = to; !i.hasKnownVersion() {
		return rejectTarget(string(i.Component), to)
	}
	var findings upgrade.Findings
	subject := Instance{Component: i.Component, Node: i.Node}.String()
	removed := slices.Concat(loadRemovals().Flags, p.Extra.Flags)
	for name := range maps.Keys(flags) {
		index := slices.IndexFunc(removed, func(r RemovedFlag) bool {
			prefix, isWildcard := strings.CutSuffix(r.Name, "*")
			return r.Component == i.Component && r.In.Major == to.Major && r.In.Minor <= to.Minor &&
				(name == r.Name || isWildcard && strings.HasPrefix(name, prefix))
		})
		if index >= 0 {
			findings = append(findings, newRejection(ReasonFlagRemoved, subject,
				fmt.Sprintf("--%s was removed in %s, and prevents the component from starting", name, removed[index].In),
				"remove the flag; see the release notes for its replacement"))
		}
	}
	if i.Component == APIServer {
		findings = append(findings, p.checkAPIServerFlags(subject, flags, to)...)
	}
	if i.Component != Etcd {
		findings = slices.Concat(findings, checkEmulationRange(subject, flags, to), p.checkGates(subject, flags, to))
	}
	return findings.Sorted()
}
