package kubeadm

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	kubeletFlagsFile = kubeletDirectory + "/kubeadm-flags.env"
	// unsupportedPluginsCheck is the only kubeadm preflight check that the caller's ignorePreflightErrors can disable.
	unsupportedPluginsCheck = "CoreDNSUnsupportedPlugins"
)

var (
	// replacedChecks are the kubeadm preflight checks for which package diagnose has an equivalent.
	replacedChecks = []string{"SystemVerification", "CreateJob", "ControlPlaneNodesReady", "StaticPodManifest"}
	// printedKubeletConfig matches config.yaml in the output of a dry run. kubeadm's next message starts with a bracket.
	printedKubeletConfig = regexp.MustCompile(`(?ms)^\[dryrun\] Would write file "` + kubeletConfigFile + `" with content:\n(.*?)^\[`)
	// unreachableAPI matches kubeadm's errors when the load balancer has no ready apiserver.
	unreachableAPI = regexp.MustCompile(`connection refused|connection reset|no route to host|: EOF|i/o timeout|deadline exceeded|` +
		`Client\.Timeout|handshake timeout|GOAWAY|etcdserver: |unable to handle the request|apiserver is shutting down`)
	// migratedKubeletFlags maps a minor version to the flag that its kubeadm removes from kubeletFlagsFile.
	migratedKubeletFlags = map[int]string{34: "--container-runtime-endpoint", 35: "--pod-infra-container-image"}
)

// dryRunResult holds the effects on the kubelet that "kubeadm upgrade --dry-run" predicts.
type dryRunResult struct {
	kubeletEdits    []edit
	restartsKubelet bool
}

// dryRunFinish dry-runs all phases that [Finish] will run. It uses verbApply on every control-plane node, because only
// the preflight of that verb checks that CoreDNS can be migrated.
func (n Node) dryRunFinish(ctx context.Context, s upgrade.State, in renderInputs) (dryRunResult, error) {
	options := in.options().convertTo(verbApply).withSkipped("control-plane")
	options.KubernetesVersion, options.ForceUpgrade = n.targetVersion(), true
	options.SkipPhases = slices.DeleteFunc(options.SkipPhases, func(phase string) bool { return phase == "preflight" })
	ignored := slices.DeleteFunc(slices.Clone(options.IgnorePreflightErrors), func(check string) bool {
		return !strings.EqualFold(check, unsupportedPluginsCheck)
	})
	options.IgnorePreflightErrors = slices.Concat(replacedChecks, ignored)
	if !slices.Contains(in.addons, coreDNS) {
		options = options.withSkipped("preflight", "addon/"+coreDNS)
	}
	result, err := n.dryRunUpgrade(ctx, s, kubeadmUpgrade{
		cli: in.kubeadm, config: upgradeConfig{Apply: options}, verb: verbApply, kubeconfig: adminKubeconfigPath,
	})
	switch {
	case !errors.Is(err, ReasonKubeadmFailed):
	case strings.Contains(err.Error(), `"kubeadm-config" in the "kube-system" namespace was not found`):
		// kubeadm reports this for any missing object. The ConfigMap has just been read, so the Node is missing.
		err = upgrade.Invalidf(ReasonKubeadmFailed, "no Node has the name in the client certificate of %s", kubeletKubeconfigPath).
			WithHint("issue the kubelet a certificate for system:node:" + in.node.Name)
	case strings.Contains(err.Error(), "[ERROR CoreDNS"):
		err = upgrade.AsError(err).WithHint("correct the Corefile or the CoreDNS version, or add addon/coredns to skipPhases and " +
			"upgrade CoreDNS yourself; for plugins that you have verified, add " + unsupportedPluginsCheck + " to ignorePreflightErrors")
	}
	return result, err
}

// dryRunKubeletConfig dry-runs only the phases of u that configure the kubelet, which are all that a worker needs.
func (n Node) dryRunKubeletConfig(ctx context.Context, s upgrade.State, u kubeadmUpgrade) (dryRunResult, error) {
	options := u.config.getOptions(u.verb).convertTo(verbNode).withSkipped("preflight", "control-plane", "addon")
	u.config, u.verb = upgradeConfig{Node: options}, verbNode
	return n.dryRunUpgrade(ctx, s, u)
}

// dryRunUpgrade runs u with --dry-run, and compares the printed kubelet configuration with the node's.
func (n Node) dryRunUpgrade(ctx context.Context, s upgrade.State, u kubeadmUpgrade) (result dryRunResult, err error) {
	output, err := n.runDryRunCommand(ctx, s, u)
	if err != nil {
		return result, err
	}
	result.restartsKubelet = bytes.Contains(output, []byte("try to restart kubelet"))
	if u.config.getOptions(u.verb).skips("kubelet-config") {
		return result, nil
	}
	if err := n.checkKubeletFlagsFile(ctx); err != nil {
		return result, err
	}
	match := printedKubeletConfig.FindSubmatch(output)
	if match == nil {
		return result, upgrade.Invalidf(ReasonKubeadmFailed, "the dry run of kubeadm upgrade %s did not print %s", u.verb,
			kubeletConfigFile)
	}
	result.kubeletEdits, err = n.findKubeletEdits(ctx, match[1])
	return result, err
}

// runDryRunCommand returns kubeadm's output. A failure is [upgrade.Invalid], unless the apiserver was unreachable.
func (n Node) runDryRunCommand(ctx context.Context, s upgrade.State, u kubeadmUpgrade) (output []byte, err error) {
	u.config.APIVersion, u.config.Kind = upgradeConfigVersion, upgradeConfigKind
	// By default kubeadm retries a failed read for one minute, which is the whole timeout of a step's Next.
	u.config.Timeouts = json.RawMessage(`{"kubernetesAPICall":"10s"}`)
	text, err := json.Marshal(u.config)
	if err != nil {
		return nil, err
	}
	scratch := n.newScratchPath(s)
	err = n.withScratchDirectory(ctx, scratch, map[string][]byte{upgradeConfigFile: text}, func() (err error) {
		output, err = u.cli.run(ctx, upgrade.Invalid, []string{"KUBEADM_UPGRADE_DRYRUN_DIR=" + scratch},
			"upgrade", u.verb, "--dry-run", "--config="+path.Join(scratch, upgradeConfigFile), "--kubeconfig="+u.kubeconfig)
		return err
	})
	if !errors.Is(err, ReasonKubeadmFailed) {
		return output, err
	}
	failure := upgrade.AsError(err).On("dry run of kubeadm upgrade " + u.verb)
	if unreachableAPI.MatchString(failure.Error()) {
		failure.Class = upgrade.Transient
	}
	return nil, failure
}

// checkKubeletFlagsFile rejects a kubeletFlagsFile that kubeadm would fail on or corrupt. The dry run does not read it.
func (n Node) checkKubeletFlagsFile(ctx context.Context) error {
	migratedFlag, ok := migratedKubeletFlags[n.To.Minor]
	if !ok {
		return nil
	}
	text, err := host.ReadFile(ctx, n.host(), kubeletFlagsFile, maxFileSize)
	if host.Answered(err) {
		return upgrade.Invalidf(ReasonKubeadmFailed, "kubeadm %s requires the kubelet's kubeadm-flags.env: %w", n.targetVersion(), err)
	} else if err != nil {
		return err
	}
	return validateKubeletFlags(string(text), migratedFlag)
}

// validateKubeletFlags mirrors kubeadm's parser, which treats the argument after a flag without "=" as its value.
func validateKubeletFlags(text, migratedFlag string) error {
	const assignment = "KUBELET_KUBEADM_ARGS="
	value, ok := strings.CutPrefix(strings.TrimSpace(text), assignment)
	if !ok {
		return upgrade.Invalidf(ReasonKubeadmFailed, "kubeadm requires the file to start with %s", assignment).On(kubeletFlagsFile)
	}
	arguments := strings.Fields(strings.Trim(value, `"`))
	for i, argument := range arguments {
		hasValue := strings.Contains(argument, "=") || i+1 < len(arguments) && !strings.HasPrefix(arguments[i+1], "--")
		if strings.HasPrefix(argument, "--") && !hasValue && strings.Contains(value, migratedFlag) {
			return upgrade.Invalidf(ReasonKubeadmFailed, "kubeadm would corrupt %s when it removes %s", argument, migratedFlag).
				On(kubeletFlagsFile).WithHint("write the flag as " + argument + "=true")
		}
	}
	return nil
}
