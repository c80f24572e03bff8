package kubeadm

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// maxKubeadmAttempts is the number of consecutive kubeadm failures after which an action fails its step.
const maxKubeadmAttempts = 3

var (
	// kubeadmLogLine matches the lines of kubeadm's standard error that do not explain a failure.
	kubeadmLogLine = regexp.MustCompile(
		`(?m)^([IWE]\d{4} |\s*\[WARNING |To see the stack trace|\[preflight\] If you know what you are doing).*\n?`)
	// backupCollision matches the failure of a kubelet-config phase that starts in the same second as the previous one:
	// kubeadm names its backup directory after the current second, and does not accept an existing directory.
	backupCollision = regexp.MustCompile(`could not create timestamp directory.*file exists`)
)

// kubeadmCLI runs the target release's kubeadm on a node.
type kubeadmCLI struct {
	host host.Host
	path string
	// env overrides the inherited variables that would otherwise affect the result.
	env []string
}

// newKubeadmCLI returns a kubeadmCLI that ignores the inherited KUBECONFIG and proxy variables.
// It runs a command on the node, so create one for each inspection or action and reuse it.
func (n Node) newKubeadmCLI(ctx context.Context) (kubeadmCLI, error) {
	cli := kubeadmCLI{host: n.host(), path: n.kubeadmPath(), env: []string{"KUBECONFIG=" + adminKubeconfigPath}}
	environment, err := cli.host.Run(ctx, host.Command{Path: "env"})
	if err != nil {
		return cli, fmt.Errorf("list the environment variables: %w", err)
	}
	for line := range strings.Lines(string(environment)) {
		if name, _, ok := strings.Cut(line, "="); ok && isProxyVariable(name) && !strings.ContainsAny(name, " \t") {
			cli.env = append(cli.env, name+"=")
		}
	}
	return cli, nil
}

func (o Options) kubeadmPath() string { return cmp.Or(o.Kubeadm, "kubeadm") }

// isProxyVariable reports whether kubeadm copies the variable from its own environment into the manifests and the
// kube-proxy DaemonSet. It does not copy an empty value.
func isProxyVariable(name string) bool { return strings.HasSuffix(strings.ToLower(name), "_proxy") }

// run returns kubeadm's standard output. If kubeadm cannot be started or exits with an error, the error has
// failureClass and [ReasonKubeadmFailed]. A connection error is returned unchanged.
func (k kubeadmCLI) run(ctx context.Context, failureClass upgrade.Class, extraEnv []string, args ...string) ([]byte, error) {
	output, err := k.host.Run(ctx, host.Command{Path: k.path, Args: args, Env: slices.Concat(k.env, extraEnv)})
	if !host.Answered(err) {
		return output, err
	}
	if exit, ok := errors.AsType[*host.ExitError](err); ok {
		exit.Stderr = kubeadmLogLine.ReplaceAllString(exit.Stderr, "")
	}
	subcommand := strings.Join(args[:min(len(args), 2)], " ")
	failure := upgrade.Errorf(failureClass, ReasonKubeadmFailed, "%w", err).On("kubeadm " + subcommand)
	failure.NotApplied = failureClass == upgrade.Invalid
	return output, failure
}

// runUpgrade runs a kubeadm command that changes the node. After a backupCollision it repeats the command in the next
// second. The runner's retries start sooner than that, so they would spend maxKubeadmAttempts on collisions.
func (k kubeadmCLI) runUpgrade(ctx context.Context, args ...string) error {
	_, err := k.run(ctx, upgrade.Transient, nil, args...)
	if err == nil || !backupCollision.MatchString(err.Error()) {
		return err
	}
	if err := syncutil.Sleep(ctx, time.Second); err != nil {
		return err
	}
	_, err = k.run(ctx, upgrade.Transient, nil, args...)
	return err
}

// checkAttemptLimit returns a [upgrade.Failed] error once an action has failed maxKubeadmAttempts times in a row, and
// kubeadm caused the last failure. Other errors, such as a lost connection, are retried until the step's timeout.
func checkAttemptLimit(last upgrade.Attempt) error {
	if last.Failures < maxKubeadmAttempts || last.Err == nil || last.Err.Reason != ReasonKubeadmFailed {
		return nil
	}
	return upgrade.Errorf(upgrade.Failed, ReasonKubeadmFailed, "%w", last.Err)
}

// kubeadmUpgrade holds the parameters of a "kubeadm upgrade" that changes the node.
type kubeadmUpgrade struct {
	cli              kubeadmCLI
	config           upgradeConfig
	verb, kubeconfig string
	// patches maps file names to the patches with the kept edits. A nil patch is ignored.
	patches map[string][]byte
}

// runKubeadmUpgrade runs the phases that the configuration does not skip.
//
// kubeadm's client has a burst of 10 requests for each API group and then sends 5 a second, and the phases send about
// 40 requests for RBAC. The independent phases therefore run concurrently, each in its own process.
func (n Node) runKubeadmUpgrade(ctx context.Context, s upgrade.State, u kubeadmUpgrade) error {
	options := u.config.getOptions(u.verb)
	if err := n.addPatches(ctx, s, options, u.patches); err != nil {
		return err
	}
	text, err := json.Marshal(u.config)
	if err != nil {
		return err
	}
	if err := n.writeFiles(ctx, n.runDir(s), map[string][]byte{upgradeConfigFile: text}); err != nil {
		return err
	}
	independent := slices.DeleteFunc([]string{"bootstrap-token", "addon/" + coreDNS, "addon/" + kubeProxy}, func(phase string) bool {
		return !canSkip(u.verb, phase) || options.skips(phase)
	})
	phaseArgs := [][]string{{"--skip-phases=" + strings.Join(options.withSkipped(independent...).SkipPhases, ",")}}
	for _, phase := range independent {
		phaseArgs = append(phaseArgs, strings.Split("phase/"+phase, "/"))
	}
	flags := []string{"--config=" + path.Join(n.runDir(s), upgradeConfigFile), "--kubeconfig=" + u.kubeconfig}
	// A failure does not cancel the other processes, because one may be writing the kubelet's files.
	var group errgroup.Group
	for _, args := range phaseArgs {
		group.Go(func() error { return u.cli.runUpgrade(ctx, slices.Concat([]string{"upgrade", u.verb}, args, flags)...) })
	}
	return group.Wait()
}

func (n Node) queryKubeadmVersion(ctx context.Context) (skew.Version, error) {
	cli := kubeadmCLI{host: n.host(), path: n.kubeadmPath()} // The environment does not affect the version.
	output, err := cli.run(ctx, upgrade.Invalid, nil, "version", "--output=short")
	if err != nil {
		return skew.Version{}, err
	}
	version, err := skew.ParseKubernetes(string(output))
	if err != nil {
		return version, upgrade.Invalidf(ReasonKubeadmFailed, "Options.Kubeadm is %q, which is not kubeadm: its version output is %.40q",
			cli.path, strings.TrimSpace(string(output)))
	}
	return version, nil
}
