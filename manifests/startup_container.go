package manifests

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// trialTimeout allows for KMS plugins that do not respond.
	trialTimeout      = time.Minute
	trialPollInterval = 15 * time.Millisecond
	// trialCleanupTimeout bounds the removal of a trial after the caller's context has ended.
	trialCleanupTimeout = 5 * time.Second
)

// trialSandbox is the sandbox of a running static pod. A sandbox of the
// trial's own would be unknown to the kubelet, which would kill it.
type trialSandbox struct {
	id     string
	config *cri.PodSandboxConfig
	// environment and mounts are those of the container that the target replaces, if there is one.
	environment map[string]string
	mounts      []*cri.Mount
}

// verboseInfo is the part of a verbose status that the trials use. containerd
// reports both fields, and CRI-O only RuntimeSpec.
type verboseInfo struct {
	Config struct {
		Linux struct {
			CgroupParent    string `json:"cgroup_parent"`
			SecurityContext struct {
				Privileged bool `json:"privileged"`
			} `json:"security_context"`
		} `json:"linux"`
	} `json:"config"`
	RuntimeSpec struct {
		Process struct {
			Env []string `json:"env"`
		} `json:"process"`
	} `json:"runtimeSpec"`
}

func parseVerboseInfo(info map[string]string) (parsed verboseInfo) {
	_ = json.Unmarshal([]byte(info["info"]), &parsed) // The CRI does not specify the content, so every field is optional.
	return parsed
}

// findTrialSandbox prefers the sandbox of the pod that target replaces.
func (r runtimeClient) findTrialSandbox(ctx context.Context, target *corev1.Pod, container string, running []Pod) (trialSandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	candidates := slices.DeleteFunc(slices.Clone(running), func(p Pod) bool {
		return !p.Up || !slices.ContainsFunc(p.Containers, func(c Container) bool { return c.LogPath != "" })
	})
	if len(candidates) == 0 {
		return trialSandbox{}, newStartupUncheckedError(target.Name, "no static pod is running, and the check needs the sandbox of one")
	}
	index := slices.IndexFunc(candidates, func(p Pod) bool {
		_, hasContainer := p.Latest(container)
		return hasContainer && p.Namespace == target.Namespace && strings.HasPrefix(p.Name, target.Name+"-")
	})
	pod := candidates[max(index, 0)]
	response, err := r.service.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: pod.ID, Verbose: true})
	if err != nil {
		return trialSandbox{}, r.newUnreachableError(err)
	}
	// containerd takes the cgroup parent from each request, and its systemd driver fails without one. CRI-O uses the sandbox's.
	linux := parseVerboseInfo(response.GetInfo()).Config.Linux
	logged := pod.Containers[slices.IndexFunc(pod.Containers, func(c Container) bool { return c.LogPath != "" })]
	sandbox := trialSandbox{id: pod.ID, environment: map[string]string{}, config: &cri.PodSandboxConfig{
		Metadata: response.GetStatus().GetMetadata(), Labels: response.GetStatus().GetLabels(),
		LogDirectory: path.Dir(path.Dir(logged.LogPath)),
		Linux: &cri.LinuxPodSandboxConfig{CgroupParent: linux.CgroupParent, SecurityContext: &cri.LinuxSandboxSecurityContext{
			NamespaceOptions: response.GetStatus().GetLinux().GetNamespaces().GetOptions(), Privileged: linux.SecurityContext.Privileged,
		}},
	}}
	if index < 0 {
		return sandbox, nil
	}
	replaced, _ := pod.Latest(container)
	current, err := r.service.ContainerStatus(ctx, &cri.ContainerStatusRequest{ContainerId: replaced.ID, Verbose: true})
	if err != nil {
		return trialSandbox{}, r.newUnreachableError(err)
	}
	sandbox.mounts = current.GetStatus().GetMounts()
	for _, variable := range parseVerboseInfo(current.GetInfo()).RuntimeSpec.Process.Env {
		name, value, _ := strings.Cut(variable, "=")
		sandbox.environment[name] = value
	}
	return sandbox, nil
}

// buildTrialConfig returns what all trials of a container share, and the unavailable paths of [buildTrialMounts].
func (r runtimeClient) buildTrialConfig(
	ctx context.Context, pod *corev1.Pod, spec corev1.Container, line commandLine, sandbox trialSandbox,
) (*cri.ContainerConfig, []string, error) {
	ctx, cancel := context.WithTimeout(ctx, runtimeTimeout)
	defer cancel()
	response, err := r.images.ImageStatus(ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: spec.Image}})
	if err != nil {
		return nil, nil, r.newUnreachableError(err)
	}
	if response.GetImage() == nil {
		return nil, nil, upgrade.Invalidf(ReasonImageMissing, "the startup check needs %s, which is not on the node", spec.Image).
			On(pod.Name).WithHint("pull the image first")
	}
	mounts, unavailable, err := buildTrialMounts(ctx, r.node.Host, pod, spec, line, sandbox.mounts)
	return &cri.ContainerConfig{
		Image:      &cri.ImageSpec{Image: response.GetImage().GetId(), UserSpecifiedImage: spec.Image},
		WorkingDir: spec.WorkingDir, Mounts: mounts,
		Linux: &cri.LinuxContainerConfig{
			// If the pod's cgroup runs out of memory, the kernel kills the trial first.
			Resources:       &cri.LinuxContainerResources{OomScoreAdj: 1000},
			SecurityContext: buildSecurityContext(pod, spec, response.GetImage(), sandbox.config.GetLinux().GetSecurityContext()),
		},
	}, unavailable, err
}

// buildSecurityContext gives the trial the identity with which the real container reads its files.
func buildSecurityContext(
	pod *corev1.Pod, spec corev1.Container, image *cri.Image, sandbox *cri.LinuxSandboxSecurityContext,
) *cri.LinuxContainerSecurityContext {
	podContext, containerContext := pod.Spec.SecurityContext, cmp.Or(spec.SecurityContext, &corev1.SecurityContext{})
	result := &cri.LinuxContainerSecurityContext{
		NamespaceOptions: &cri.NamespaceOption{
			Network: sandbox.GetNamespaceOptions().GetNetwork(), Ipc: sandbox.GetNamespaceOptions().GetIpc(),
			Pid:           cri.NamespaceMode_CONTAINER,
			UsernsOptions: sandbox.GetNamespaceOptions().GetUsernsOptions(), // containerd 2 requires the two to be equal.
		},
		Privileged:         sandbox.GetPrivileged() && containerContext.Privileged != nil && *containerContext.Privileged,
		SupplementalGroups: podContext.SupplementalGroups,
	}
	switch user := cmp.Or(containerContext.RunAsUser, podContext.RunAsUser); {
	case user != nil:
		result.RunAsUser = &cri.Int64Value{Value: *user}
	case image.GetUsername() != "":
		result.RunAsUsername = image.GetUsername()
	default:
		result.RunAsUser = &cri.Int64Value{Value: image.GetUid().GetValue()}
	}
	if group := cmp.Or(containerContext.RunAsGroup, podContext.RunAsGroup); group != nil {
		result.RunAsGroup = &cri.Int64Value{Value: *group}
	}
	if podContext.FSGroup != nil {
		result.SupplementalGroups = slices.Concat(result.SupplementalGroups, []int64{*podContext.FSGroup})
	}
	if options := cmp.Or(containerContext.SELinuxOptions, podContext.SELinuxOptions); options != nil {
		result.SelinuxOptions = &cri.SELinuxOption{User: options.User, Role: options.Role, Type: options.Type, Level: options.Level}
	}
	if capabilities := containerContext.Capabilities; capabilities != nil {
		result.Capabilities = &cri.Capability{}
		for _, capability := range capabilities.Add {
			result.Capabilities.AddCapabilities = append(result.Capabilities.AddCapabilities, string(capability))
		}
	}
	return result
}

// runTrial runs line in a container, removes it, and returns its last status and its log.
func (r runtimeClient) runTrial(
	ctx context.Context, sandbox trialSandbox, shared *cri.ContainerConfig, line commandLine,
) (exited Container, log []string, err error) {
	pod := sandbox.config.GetMetadata()
	name := trialPrefix + strings.ToLower(rand.Text()[:12])
	config := &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: name}, LogPath: name + ".log", Command: line.args,
		Image: shared.GetImage(), WorkingDir: shared.GetWorkingDir(), Mounts: shared.GetMounts(), Linux: shared.GetLinux(),
		// The kubelet kills a container of no known pod, and ignores one whose name is not in the pod's spec.
		Labels: map[string]string{
			"io.kubernetes.pod.name": pod.GetName(), "io.kubernetes.pod.namespace": pod.GetNamespace(),
			"io.kubernetes.pod.uid": pod.GetUid(), "io.kubernetes.container.name": name, trialLabel: "true",
		},
	}
	for _, key := range slices.Sorted(maps.Keys(line.environment)) {
		config.Envs = append(config.Envs, &cri.KeyValue{Key: key, Value: []byte(line.environment[key])})
	}
	cleanupCtx, cancelCleanup := syncutil.WithGracePeriod(ctx, trialCleanupTimeout)
	defer cancelCleanup()
	defer func() { err = cmp.Or(err, r.removeTrials(cleanupCtx, name, exited.Finished)) }()
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	created, err := r.service.CreateContainer(ctx, &cri.CreateContainerRequest{
		PodSandboxId: sandbox.id, Config: config, SandboxConfig: sandbox.config,
	})
	if err == nil {
		_, err = r.service.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: created.GetContainerId()})
	}
	switch message := redact.String(status.Convert(err).Message()); {
	case err == nil:
	case status.Code(err) == codes.Unavailable:
		return Container{}, nil, r.newUnreachableError(err)
	case execErrorPattern.MatchString(message):
		return Container{Message: message}, nil, nil
	default:
		return Container{}, nil, newStartupUncheckedError(pod.GetName(), "the runtime did not start the trial container: %s", message)
	}
	for {
		switch exited, err = r.fetchContainer(ctx, created.GetContainerId()); {
		case err != nil:
			return exited, nil, r.newUnreachableError(err)
		case exited.ID == "":
			return exited, nil, newStartupUncheckedError(pod.GetName(), "the trial container was removed")
		case exited.Exited:
			log, err = readLog(ctx, r.node.Host, exited)
			return exited, log, err
		}
		if err := syncutil.Sleep(ctx, trialPollInterval); err != nil {
			return exited, nil, newStartupUncheckedError(pod.GetName(), "%s has not exited: %w", line.binaryName(), err)
		}
	}
}

// removeTrials removes the named trial with its log, and those that an interrupted
// check has left. now is the node's time; if it is zero, no other trial is removed.
func (r runtimeClient) removeTrials(ctx context.Context, name string, now time.Time) error {
	ctx, cancel := context.WithTimeout(ctx, trialTimeout)
	defer cancel()
	filter := &cri.ContainerFilter{LabelSelector: map[string]string{trialLabel: "true"}}
	list, err := r.service.ListContainers(ctx, &cri.ListContainersRequest{Filter: filter})
	if err != nil {
		return r.newUnreachableError(err)
	}
	for _, listed := range list.GetContainers() {
		c, err := r.fetchContainer(ctx, listed.GetId())
		if err != nil {
			return r.newUnreachableError(err)
		}
		// A concurrent check reads the log of its trial as soon as that has exited.
		abandoned := now.After(parseUnixNano(listed.GetCreatedAt()).Add(trialTimeout)) ||
			c.Exited && now.After(c.Finished.Add(trialCleanupTimeout))
		if c.ID == "" || c.Name != name && !abandoned {
			continue
		}
		if strings.HasPrefix(path.Base(c.LogPath), trialPrefix) {
			if err := r.node.Host.RemoveAll(ctx, c.LogPath); err != nil {
				return err
			}
		}
		if _, err := r.service.RemoveContainer(ctx, &cri.RemoveContainerRequest{ContainerId: c.ID}); err != nil && c.Name == name {
			return r.newUnreachableError(err)
		}
	}
	return nil
}
