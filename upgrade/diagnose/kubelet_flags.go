package diagnose

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	kubeadmFlagsFile     = "/var/lib/kubelet/kubeadm-flags.env"
	kubeadmFlagsVariable = "KUBELET_KUBEADM_ARGS"
	// podInfraImageFlag is removed by the kubelet in 1.35, and from kubeadmFlagsFile only by kubeadm 1.35.
	podInfraImageFlag = "pod-infra-container-image"
	serviceSource     = "the running kubelet's command line (change its service unit, and restart it)"
)

// flagSource is a part of the kubelet's command line, and the name of its origin.
type flagSource struct {
	name string
	args []string
}

// mergeFlags parses the sources as one command line.
func mergeFlags(sources ...flagSource) skew.Flags {
	var args []string
	for _, source := range sources {
		args = append(append(args, "--"), source.args...)
	}
	return skew.ParseFlags(args)
}

// readKubeletFlags returns the command line of the kubelet's next start, lowest
// precedence first: the current environment files, and the running kubelet's
// arguments that came from its service unit.
func (m *machineState) readKubeletFlags(ctx context.Context, h host.Host) []flagSource {
	var sources []flagSource
	fileVariables := map[string][]string{}
	serviceIndex := 0
	for _, name := range []string{kubeadmFlagsFile, "/etc/default/kubelet", "/etc/sysconfig/kubelet"} {
		if data, ok := m.readConfigFile(ctx, h, name); ok {
			variables := parseEnvironmentFile(string(data))
			maps.Copy(fileVariables, variables)
			sources = append(sources, flagSource{name, joinVariables(variables)})
			if name == kubeadmFlagsFile {
				serviceIndex = 1
			}
		}
	}
	if m.err != nil || !m.hasKubelet {
		return sources
	}
	output, err := h.Run(ctx, host.Command{Path: "sh", Args: []string{"-c", kubeletProcessScript}})
	if err != nil && !host.Answered(err) {
		m.err = err
	}
	if err != nil { // The machine has no shell, so only the files are known.
		return sources
	}
	return slices.Insert(sources, serviceIndex, flagSource{serviceSource, extractServiceArgs(string(output), fileVariables)})
}

// kubeletProcessScript prints the running kubelet's arguments, a NUL, and its KUBELET_*
// variables, one on each line. It skips kubelets in containers, and "kubelet --version".
// One command costs one round trip, where reading /proc would cost one for each process.
const kubeletProcessScript = `for comm in $(grep -lsx kubelet /proc/[0-9]*/comm); do
	process=${comm%/comm}
	[ "$process/ns/pid" -ef /proc/1/ns/pid ] || continue
	args=$(tr '\0' '\n' <"$process/cmdline")
	case $args in *--config* | *--kubeconfig*)
		printf '%s\n\0' "$args"
		tr '\0' '\n' <"$process/environ" | grep ^KUBELET_
		break
	esac
done
exit 0`

// extractServiceArgs returns the arguments in the output of kubeletProcessScript
// that did not come from a variable in fileVariables. A file may have changed since
// the kubelet started, so the process's own value of the variable is subtracted.
func extractServiceArgs(output string, fileVariables map[string][]string) []string {
	commandLine, environment, _ := strings.Cut(output, "\x00")
	args := strings.Split(strings.TrimSpace(commandLine), "\n")[1:]
	processVariables := parseEnvironmentFile(environment)
	for name, words := range fileVariables {
		if startWords, exported := processVariables[name]; exported {
			words = startWords
		} else if name == kubeadmFlagsVariable {
			// Its value at the kubelet's start is unknown, and kubeadm may have removed this flag since.
			args = slices.DeleteFunc(args, func(arg string) bool { return strings.HasPrefix(arg, "--"+podInfraImageFlag+"=") })
		}
		for _, word := range words {
			index := slices.IndexFunc(args, func(arg string) bool { return quoteRemover.Replace(arg) == quoteRemover.Replace(word) })
			if index >= 0 {
				args = slices.Delete(args, index, index+1)
			}
		}
	}
	return args
}

var (
	quoteRemover      = strings.NewReplacer(`"`, "", `'`, "", `\`, "")
	assignmentPattern = regexp.MustCompile(`^(?:export\s+)?([A-Z_][A-Z0-9_]*)\s*=`)
)

// parseEnvironmentFile returns the words of each variable in a file of lines such as
// KUBELET_EXTRA_ARGS="--a=b --c". A line without an assignment continues the previous one.
// A variable's last assignment wins.
func parseEnvironmentFile(text string) map[string][]string {
	values, name := map[string][]string{}, ""
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		line = strings.TrimSpace(line)
		if strings.HasPrefix(line, "#") || strings.HasPrefix(line, ";") {
			continue
		}
		if match := assignmentPattern.FindStringSubmatch(line); match != nil {
			name, line = match[1], line[len(match[0]):]
			values[name] = nil
		}
		words := strings.Fields(strings.TrimSuffix(line, `\`))
		if commentIndex := slices.IndexFunc(words, func(word string) bool { return word[0] == '#' }); commentIndex >= 0 {
			words = words[:commentIndex]
		}
		values[name] = append(values[name], words...)
	}
	return values
}

// joinVariables returns the words of all variables. A "--" before each keeps a
// flag without a value from taking the next variable's first word.
func joinVariables(variables map[string][]string) []string {
	var args []string
	for _, name := range slices.Sorted(maps.Keys(variables)) {
		args = append(append(args, "--"), variables[name]...)
	}
	return args
}
