package manifests

import (
	"cmp"
	"maps"
	"math/rand/v2"
	"net"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/skew"
)

const (
	// sentinelPath does not exist, and not even root can create it.
	sentinelPath = "/proc/quorate-startup-check"
	// unreachableServer refuses every connection, because nothing can listen on port 0.
	unreachableServer = "https://127.0.0.1:0"
)

// commandLine is a container's command and environment, with $(VAR) references expanded.
type commandLine struct {
	args        []string
	environment map[string]string
	// incomplete means that an argument or variable was omitted, because it refers to an unknown value.
	incomplete bool
}

// trial is a command line that exits once its settings are validated.
type trial struct {
	commandLine
	// flagsOnly means that it exits with status 0 after parsing its flags, and not at sentinelPath.
	flagsOnly bool
	// ignoredError is part of an error that only the appended flags can cause.
	ignoredError string
}

// trialBuilders has, by the name of the binary, the function that returns its trials.
var trialBuilders = map[string]func(commandLine) []trial{
	"etcd":                    buildEtcdTrials,
	"kube-apiserver":          buildAPIServerTrials,
	"kube-controller-manager": buildControllerManagerTrials,
	"kube-scheduler":          buildSchedulerTrials,
}

var variableReference = regexp.MustCompile(`\$\$|\$\([^)]*\)`)

// expandCommandLine expands references as the kubelet does. A variable with
// valueFrom takes its value from current, the running container's environment.
func expandCommandLine(spec corev1.Container, current map[string]string) commandLine {
	line := commandLine{environment: map[string]string{}}
	unknown := map[string]bool{}
	expand := func(text string) (expanded string, known bool) {
		known = true
		expanded = variableReference.ReplaceAllStringFunc(text, func(reference string) string {
			if reference == "$$" {
				return "$"
			}
			name := reference[2 : len(reference)-1]
			if value, ok := line.environment[name]; ok {
				return value
			}
			known = known && !unknown[name]
			return reference
		})
		line.incomplete = line.incomplete || !known
		return expanded, known
	}
	for _, variable := range spec.Env {
		value, known := current[variable.Name]
		if variable.ValueFrom == nil {
			value, known = expand(variable.Value)
		}
		if unknown[variable.Name] = !known; known {
			line.environment[variable.Name] = value
		} else {
			delete(line.environment, variable.Name)
		}
	}
	for _, arg := range slices.Concat(spec.Command, spec.Args) {
		switch expanded, known := expand(arg); {
		case known:
			line.args = append(line.args, expanded)
		case !strings.HasPrefix(arg, "-") && len(line.args) > 1: // The value of the previous flag.
			line.args = line.args[:len(line.args)-1]
		}
	}
	return line
}

func (c commandLine) findFlag(name string) string { return skew.ParseFlags(c.args)[name] }

func (c commandLine) binaryName() string { return path.Base(c.args[0]) }

func (c commandLine) appendArgs(args ...string) commandLine {
	c.args = slices.Concat(c.args, args)
	return c
}

// buildTrials returns the trials of c. Each appends its terminating flag twice: if the manifest's last flag lacks
// its value, it consumes the first appended argument.
func (c commandLine) buildTrials() []trial {
	if c.incomplete || c.binaryName() == "etcd" && c.findEtcdSetting("config-file") != "" {
		return []trial{{commandLine: c.appendArgs("--version", "--version"), flagsOnly: true}}
	}
	return trialBuilders[c.binaryName()](c)
}

func formatEtcdVariable(flag string) string {
	return "ETCD_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

func (c commandLine) findEtcdSetting(flag string) string {
	return cmp.Or(c.findFlag(flag), c.environment[formatEtcdVariable(flag)])
}

// buildEtcdTrials makes etcd exit where it creates its data directory: after it has
// validated its settings and loaded its peer certificates, and before it contacts a peer.
func buildEtcdTrials(c commandLine) []trial {
	original := c
	c.environment = maps.Clone(c.environment)
	override := func(flag, value string) {
		// etcd rejects a setting that is both a flag and a variable.
		if variable := formatEtcdVariable(flag); c.environment[variable] != "" {
			c.environment[variable] = value
		} else {
			c = c.appendArgs("--" + flag + "=" + value)
		}
	}
	overrideURLs := func(flag, address string) {
		if strings.Contains(original.findEtcdSetting(flag), "https://") {
			override(flag, "https://"+address)
		} else {
			override(flag, "http://"+address)
		}
	}
	override("data-dir", sentinelPath)
	overrideURLs("listen-peer-urls", "127.0.0.1:0")
	overrideURLs("listen-client-urls", "127.0.0.1:0")
	if original.findEtcdSetting("listen-client-http-urls") != "" {
		overrideURLs("listen-client-http-urls", "127.0.0.2:0")
	}
	if original.findEtcdSetting("listen-client-urls")+original.findEtcdSetting("advertise-client-urls") == "" {
		override("advertise-client-urls", unreachableServer)
	}
	override("log-outputs", "stderr")
	override("enable-log-rotation", "false")
	override("data-dir", sentinelPath)
	// A member that has data ignores the initial cluster.
	return []trial{{commandLine: c, ignoredError: "error setting up initial cluster"}}
}

// buildAPIServerTrials makes kube-apiserver exit where it creates its first etcd client.
func buildAPIServerTrials(c commandLine) []trial {
	const sentinel = "--etcd-cafile=" + sentinelPath
	base := c.appendArgs(sentinel)
	if c.findFlag("audit-log-path") != "" {
		base = base.appendArgs("--audit-log-path=-")
	}
	trials := []trial{{commandLine: base.appendListenerArgs().appendArgs(sentinel)}}
	plugins := c.findFlag("enable-admission-plugins")
	if c.findFlag("admission-control-config-file") == "" && (plugins == "" || plugins == "NodeRestriction") {
		return trials
	}
	// With this gate, on by default from 1.36, that client precedes the admission plugins.
	// The first trial keeps the gate, so that its dependencies are validated.
	const peerGate = "UnknownVersionInteroperabilityProxy"
	gate := peerGate + "=false"
	if strings.Contains(c.findFlag("feature-gates"), "kube:") {
		gate = "kube:" + gate
	}
	withoutPeers := base.appendListenerArgs().appendArgs("--feature-gates="+gate,
		"--peer-ca-file=", "--peer-advertise-ip=", "--peer-advertise-port=", sentinel)
	return append(trials, trial{commandLine: withoutPeers, ignoredError: peerGate})
}

// buildControllerManagerTrials makes kube-controller-manager exit where it loads a kubeconfig.
func buildControllerManagerTrials(c commandLine) []trial {
	sentinel := "--kubeconfig=" + sentinelPath
	if c.hasTLSFlags() {
		sentinel = "--authentication-kubeconfig=" + sentinelPath
	}
	return []trial{{commandLine: c.appendArgs(sentinel).appendControllerArgs().appendArgs(sentinel)}}
}

// buildSchedulerTrials makes kube-scheduler exit after it has built its profiles and plugins.
func buildSchedulerTrials(c commandLine) []trial {
	const sentinel = "--write-config-to=" + sentinelPath
	c = c.appendArgs(sentinel).appendControllerArgs()
	return []trial{{commandLine: c.appendArgs("--authentication-kubeconfig=", "--authorization-kubeconfig=", sentinel)}}
}

func (c commandLine) hasTLSFlags() bool {
	return slices.ContainsFunc(c.args, func(arg string) bool { return strings.HasPrefix(arg, "--tls-") })
}

// appendControllerArgs disconnects a controller from the apiserver. Its listener,
// which costs a self-signed certificate, is kept only to validate TLS flags.
func (c commandLine) appendControllerArgs() commandLine {
	if c = c.appendArgs("--master=" + unreachableServer); c.hasTLSFlags() {
		return c.appendListenerArgs()
	}
	return c.appendArgs("--secure-port=0")
}

// appendListenerArgs moves the listener, which never accepts a connection, to a
// random port below the NodePort range, and from a wildcard address to loopback.
func (c commandLine) appendListenerArgs() commandLine {
	const firstPort, portCount = 20000, 10000
	switch address := net.ParseIP(cmp.Or(c.findFlag("bind-address"), "0.0.0.0")); {
	case address.Equal(net.IPv4zero):
		c = c.appendArgs("--bind-address=127.0.0.1")
	case address.IsUnspecified():
		c = c.appendArgs("--bind-address=::1")
	}
	return c.appendArgs("--cert-dir=", "--secure-port="+strconv.Itoa(firstPort+rand.IntN(portCount)))
}
