package manifests

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/upgrade"
)

// A trial is a short-lived container that runs a target's command with extra flags, to validate its settings.

// maxTrialAttempts bounds the retries of a trial whose random port was in use.
const maxTrialAttempts = 3

// CheckStartup returns an error if a target manifest's own binary rejects its
// settings, or if the kubelet could not mount one of its hostPath volumes.
// It changes nothing, and needs the images on the node.
//
// Each container whose command is kube-apiserver, kube-controller-manager,
// kube-scheduler or etcd runs briefly in the sandbox of a running static pod,
// with read-only mounts and without etcd's data. Appended flags make it exit
// after it has loaded its configuration and before it reaches the cluster.
// Only the flags are checked if etcd has a configuration file, or if the command
// refers to a variable whose value is not known yet. Any other command, such as
// a shell, is not run.
//
// The error joins one [ReasonStartupRejected] for each rejected pod. If the
// node or its runtime fails, the error is transient.
func CheckStartup(ctx context.Context, node Node, targets ...Manifest) error {
	if index := slices.IndexFunc(targets, func(m Manifest) bool { return m.data == nil }); index >= 0 {
		return upgrade.BadInput("CheckStartup: targets[%d] is the zero Manifest; use Parse", index)
	}
	if len(targets) == 0 {
		return nil
	}
	return useRuntime(node, func(r runtimeClient) error {
		running, err := r.listPods(ctx, "")
		if err != nil {
			return err
		}
		return errors.Join(runConcurrently(targets, func(target Manifest) error { return r.checkPodStartup(ctx, target, running) })...)
	})
}

// runConcurrently returns the result of run for each item, in the order of items.
func runConcurrently[T any](items []T, run func(T) error) []error {
	errs := make([]error, len(items))
	var group sync.WaitGroup
	for index, item := range items {
		group.Go(func() { errs[index] = run(item) })
	}
	group.Wait()
	return errs
}

func (r runtimeClient) checkPodStartup(ctx context.Context, target Manifest, running []Pod) error {
	pod := applyDefaults(target.Pod())
	if err := checkHostPaths(ctx, r.node.Host, pod); err != nil {
		return err
	}
	for _, spec := range pod.Spec.Containers {
		if len(spec.Command) == 0 || trialBuilders[path.Base(spec.Command[0])] == nil {
			continue
		}
		if err := r.checkContainerStartup(ctx, pod, spec, running); err != nil {
			return err
		}
	}
	return nil
}

func (r runtimeClient) checkContainerStartup(ctx context.Context, pod *corev1.Pod, spec corev1.Container, running []Pod) error {
	sandbox, err := r.findTrialSandbox(ctx, pod, spec.Name, running)
	if err != nil {
		return err
	}
	line := expandCommandLine(spec, sandbox.environment)
	config, unavailable, err := r.buildTrialConfig(ctx, pod, spec, line, sandbox)
	if err != nil {
		return err
	}
	for attempt := 1; ; attempt++ {
		err := cmp.Or(runConcurrently(line.buildTrials(), func(t trial) error {
			exited, log, err := r.runTrial(ctx, sandbox, config, t.commandLine)
			if err != nil {
				return err
			}
			return t.evaluateExit(pod.Name, spec.Image, exited, log, unavailable)
		})...)
		if !errors.Is(err, errPortInUse) || attempt == maxTrialAttempts {
			return err
		}
	}
}

var (
	errPortInUse = errors.New("the startup check's random port is in use")
	// sentinelErrorPattern matches the failure that the appended flags cause, and not a logged flag that
	// names sentinelPath.
	sentinelErrorPattern = regexp.MustCompile(regexp.QuoteMeta(sentinelPath) + `[\w/.]*: no such file or directory`)
	// execErrorPattern is a runtime's message for an image that cannot run the command.
	execErrorPattern = regexp.MustCompile(
		`executable file .*not found|exec: .*(no such file or directory|permission denied)|exec format error`)
)

// evaluateExit returns nil if the trial's process did not reject a setting.
// unavailable lists the mount paths whose content the real pod may have and the trial does not.
func (t trial) evaluateExit(pod, image string, exited Container, log, unavailable []string) error {
	// 128 means that the runtime failed to start the process, and 128+N is signal N. klog's Fatal exits with 255.
	const firstKilledStatus, lastKilledStatus = 128, 192
	cause := findExitCause(log)
	switch {
	case t.flagsOnly && exited.Exited && exited.ExitCode == 0, slices.ContainsFunc(log, sentinelErrorPattern.MatchString):
		return nil
	case execErrorPattern.MatchString(exited.Message):
		return newStartupRejectedError(pod, "%s cannot run its command: %s", image, exited.Message)
	case exited.ExitCode < 0, exited.ExitCode >= firstKilledStatus && exited.ExitCode <= lastKilledStatus:
		return newStartupUncheckedError(pod, "the process terminated with status %d: %s", exited.ExitCode, cmp.Or(exited.Message, cause))
	case strings.Contains(cause, "address already in use"):
		return newStartupUncheckedError(pod, "%w", errPortInUse)
	case t.ignoredError != "" && strings.Contains(cause, t.ignoredError):
		return nil
	case strings.Contains(cause, "no such file or directory") &&
		slices.ContainsFunc(unavailable, func(mountPath string) bool { return strings.Contains(cause, mountPath) }):
		return nil
	}
	return newStartupRejectedError(pod, "%s exits with status %d at startup: %s",
		image, exited.ExitCode, cmp.Or(cause, "its log shows no cause"))
}

func newStartupRejectedError(pod, format string, args ...any) error {
	return upgrade.Invalidf(ReasonStartupRejected, format, args...).On(pod).
		WithHint("correct or remove the named setting in the source of the manifest, then run again")
}

func newStartupUncheckedError(pod, format string, args ...any) error {
	return upgrade.Errorf(upgrade.Transient, ReasonStartupUnchecked, "the startup check is inconclusive: %w", fmt.Errorf(format, args...)).
		On(pod).Unapplied()
}
