package kubeadm

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"io"
	"net"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// A member's database can lag behind its WAL, and a member that has restarted without a quorum serves no client. So
// each survivor is started alone, on a copy of its data, with --force-new-cluster. It applies its WAL, and serves an
// ordinary snapshot. The original data is never started with that flag.

// recoveryStartTimeout bounds the time from writing the recovery pod's manifest until it serves.
const recoveryStartTimeout = 5 * time.Minute

func hasData(n restoreNode) bool { return n.HasData }

func (r Restore) newSurvivorStep() upgrade.Step {
	describe := func(plan restorePlan) []upgrade.Action {
		return previewIf(true, "take a snapshot of a copy of the data on "+strings.Join(listRestoreNames(plan.selectNodes(hasData)), ", "))
	}
	return r.newStep(restoreStepSpec{
		name: readSurvivorsStepName, timeout: databaseTimeout, preview: describe, undo: removeCopies, cleanup: removeCopies,
		next: func(ctx context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
			if s.Returned(applyAction) {
				n, err := selectSurvivor(ctx, s, plan)
				return upgrade.Done("%s has the highest revision", n.Name), err
			}
			return upgrade.Do(upgrade.Action{
				ID: applyAction, Summary: describe(plan)[0].Summary, Repeatable: true, Timeout: databaseTimeout,
				Run: func(ctx context.Context) error {
					return upgrade.AfterChange(forEachNode(plan.selectNodes(hasData), func(_ int, n restoreNode) error {
						return n.readSurvivor(ctx, s)
					}))
				},
			}), nil
		},
	})
}

// selectSurvivor returns the node with the highest revision. Committed entries are totally ordered, so that member has
// every write that another survivor has.
func selectSurvivor(ctx context.Context, s upgrade.State, plan restorePlan) (best restoreNode, err error) {
	var highest int64
	for _, n := range plan.selectNodes(hasData) {
		text, err := host.ReadFile(ctx, n.host(), n.workPath(s, revisionFile), maxFileSize)
		if err != nil {
			return best, wrapWithName(n.Name, classifyWorkError(err))
		}
		if revision, _ := strconv.ParseInt(string(text), 10, 64); revision > highest {
			best, highest = n, revision
		}
	}
	if highest == 0 {
		return best, upgrade.Invalidf(ReasonSourceUnusable, "no surviving member has reported a revision")
	}
	return best, nil
}

// readSurvivor saves the member's revision and a snapshot in the work directory. The member must be stopped.
func (n restoreNode) readSurvivor(ctx context.Context, s upgrade.State) error {
	podName := recoveryPod + "-" + strings.ToLower(rand.Text()[:5]) // The kubelet delays a pod that reuses a name.
	if err := n.startRecoveryPod(ctx, s, podName); err != nil {
		return err
	}
	client, err := n.connectToEtcd(ctx)
	if err != nil {
		return err
	}
	// The revision is read at once, because it grows when the member starts to expire leases.
	revision, err := n.waitForRecoveryPod(ctx, client, podName)
	if err != nil {
		return err
	}
	if err := n.saveSnapshot(ctx, s, func(ctx context.Context, output io.Writer) error {
		_, err := etcdutil.WriteSnapshot(ctx, client, output)
		return err
	}); err != nil {
		return err
	}
	if err := n.writeFiles(ctx, n.workPath(s, ""), map[string][]byte{revisionFile: strconv.AppendInt(nil, revision, 10)}); err != nil {
		return classifyWorkError(err)
	}
	if err := n.removeRecoveryPod(ctx); err != nil {
		return err
	}
	return n.host().RemoveAll(ctx, n.workPath(s, memberDirectory))
}

// startRecoveryPod copies the member's data into an empty work directory, and writes the recovery pod's manifest.
func (n restoreNode) startRecoveryPod(ctx context.Context, s upgrade.State, podName string) error {
	dir, _, err := n.observeManifests(ctx)
	if err != nil {
		return err
	}
	member, err := dir.Find(etcd)
	if err != nil {
		return err
	}
	work := n.workPath(s, "")
	recovery, err := member.Manifest.Edit(func(pod *corev1.Pod) { convertToRecoveryPod(pod, podName, work, n.PeerURL) })
	if err != nil {
		return err
	}
	if err := n.removeRecoveryPod(ctx); err != nil {
		return err
	}
	if err := cmp.Or(n.host().RemoveAll(ctx, work), n.host().MkdirAll(ctx, work)); err != nil {
		return classifyWorkError(err)
	}
	copyData := host.Command{Path: "cp", Args: []string{"-RpL", path.Join(n.DataDir, memberDirectory), work}}
	if _, err := n.host().Run(ctx, copyData); err != nil {
		return classifyWorkError(err)
	}
	return classifyWorkError(n.host().WriteFile(ctx, n.recoveryManifestPath(), bytes.NewReader(recovery.Bytes()), host.WriteOptions{}))
}

// convertToRecoveryPod makes etcd's pod start alone on the data in dataDirectory. Its peer port is on the loopback
// address, because the other survivors' recovery pods would otherwise tell it that it has been removed.
func convertToRecoveryPod(pod *corev1.Pod, name, dataDirectory, peerURL string) {
	const mountPath = "/" + recoveryPod
	container := findComponentContainer(pod)
	container.LivenessProbe, container.ReadinessProbe, container.StartupProbe, container.Ports = nil, nil, nil, nil
	container.SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(0))} // The work directory is root's.
	container.VolumeMounts = append(container.VolumeMounts, corev1.VolumeMount{Name: recoveryPod, MountPath: mountPath})
	_, peerAddress := parseURLAddress(peerURL)
	_, peerPort, _ := net.SplitHostPort(peerAddress)
	scheme, _, _ := strings.Cut(peerURL, "://")
	setContainerFlag(container, "data-dir", mountPath)
	setContainerFlag(container, "listen-peer-urls", scheme+"://127.0.0.1:"+peerPort)
	setContainerFlag(container, "force-new-cluster", "true")
	container.Env = slices.DeleteFunc(container.Env, func(v corev1.EnvVar) bool { return v.Name == "ETCD_DATA_DIR" })
	// The initial corruption check compares the data with that of the peers, and would wait for each of them.
	disableCheck := strings.NewReplacer("InitialCorruptCheck=true", "InitialCorruptCheck=false",
		"initial-corrupt-check=true", "initial-corrupt-check=false")
	for i, argument := range container.Command {
		container.Command[i] = disableCheck.Replace(argument)
	}

	pod.Name, pod.Labels, pod.Annotations = name, nil, nil
	pod.Spec.Containers, pod.Spec.RestartPolicy = []corev1.Container{*container}, corev1.RestartPolicyNever
	pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{
		Name: recoveryPod, VolumeSource: corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: dataDirectory}},
	})
}

// waitForRecoveryPod returns the member's revision as soon as it serves. It fails if the member exits.
func (n restoreNode) waitForRecoveryPod(ctx context.Context, client *etcdutil.Cluster, podName string) (int64, error) {
	const hint = "if this member's data is damaged, wipe its node with kubeadm reset to use the other survivors, or restore from a backup"
	for deadline := time.Now().Add(recoveryStartTimeout); time.Now().Before(deadline); {
		pods, err := manifests.ObservePods(ctx, n.staticPods(n.Info))
		if err != nil {
			return 0, err
		}
		var container manifests.Container
		if index := slices.IndexFunc(pods, func(p manifests.Pod) bool { return p.Name == podName+"-"+n.Name }); index >= 0 {
			container, _ = pods[index].Latest(etcd)
		}
		if container.Exited {
			log, _ := manifests.LogTail(ctx, n.staticPods(n.Info), container, 3)
			return 0, upgrade.Errorf(upgrade.Failed, ReasonSourceUnusable, "etcd exited with status %d on a copy of its data: %s",
				container.ExitCode, cmp.Or(log, container.Message)).WithHint(hint)
		}
		if container.Running {
			if health, _ := etcdutil.ObserveHealth(ctx, client, etcdutil.HealthOptions{SkipHTTP: true}); health.HasQuorum() {
				return getHighestRevision(health), nil
			}
		}
		if err := syncutil.Sleep(ctx, podPollInterval); err != nil {
			return 0, err
		}
	}
	return 0, upgrade.Errorf(upgrade.Failed, ReasonSourceUnusable, "pod %s did not serve within %s", podName, recoveryStartTimeout).
		WithHint("check the kubelet's and the pod's logs; " + hint)
}

func (n restoreNode) recoveryManifestPath() string {
	return path.Join(n.Info.ManifestDir, recoveryPod+".yaml")
}

// removeRecoveryPod removes the manifest and stops the pod. Its restart policy keeps the kubelet from starting it again.
func (n restoreNode) removeRecoveryPod(ctx context.Context) error {
	if err := n.host().RemoveAll(ctx, n.recoveryManifestPath()); err != nil {
		return err
	}
	return n.stopSandboxes(ctx, recoveryPod)
}

// findComponentContainer returns the container that is named after its pod, or else the first one.
func findComponentContainer(pod *corev1.Pod) *corev1.Container {
	index := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == pod.Name })
	return &pod.Spec.Containers[max(0, index)]
}

// setContainerFlag sets a flag that has the form --name=value, in place if the container has it.
func setContainerFlag(container *corev1.Container, name, value string) {
	prefix, isSet := "--"+name+"=", false
	for _, arguments := range [][]string{container.Command, container.Args} {
		for i, argument := range arguments {
			if strings.HasPrefix(argument, prefix) {
				arguments[i], isSet = prefix+value, true
			}
		}
	}
	switch {
	case isSet:
	case len(container.Args) > 0:
		container.Args = append(container.Args, prefix+value)
	default:
		container.Command = append(container.Command, prefix+value)
	}
}
