package rotate

import (
	"context"
	"crypto/x509"
	"errors"
	"io/fs"
	"path"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/rotationstate"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// A process's memory cannot be inspected, so these checks assume that a container has read its files only at its start.

// adminKubeconfigPaths are the kubeconfigs that pods such as kube-vip mount.
var adminKubeconfigPaths = []string{kubernetesDir + "/admin.conf", kubernetesDir + "/super-admin.conf"}

// checkEarlierPods proves that the pods which may trust only the old CA can verify every apiserver without its key.
// They do so through the cross certificate, which kubeadm's own renewal removes, so the result names them.
func (r Rotation) checkEarlierPods(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	names, err := r.listEarlierPods(ctx)
	if err != nil || len(names) == 0 {
		return upgrade.Done("none"), err
	}
	var expiry time.Time
	err = r.forEachAuthority(ctx, func(ctx context.Context, a authority) error {
		if a.credential != ClusterCA {
			return nil
		}
		expiry = a.cross.NotAfter
		return r.forEachEndpoint(ctx, ClusterCA, func(e endpoint) error {
			if e.name != apiServer {
				return nil
			}
			return a.checkCrossCertificate(ctx, e, names)
		})
	})
	return upgrade.Done("warning: these pods may verify the apiservers through the cross certificate; restart them before "+
		"it expires on %s, and before a plain \"kubeadm upgrade\" or \"kubeadm certs renew\" removes it: %s",
		expiry.Format(time.DateOnly), kubeutil.JoinNames(names, maxListedNames)), err
}

// checkCrossCertificate rejects a server whose chain is invalid for podNames, which trust only the retiring CA.
// It ignores a serving certificate from a third CA, which the rotation has not changed.
func (a authority) checkCrossCertificate(ctx context.Context, e endpoint, podNames []string) error {
	result, err := e.probe(ctx, a.target)
	if err != nil {
		return err
	}
	options := x509.VerifyOptions{Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool()}
	options.Roots.AddCert(a.retiring.Certificate)
	for _, intermediate := range result.serverChain[1:] {
		options.Intermediates.AddCert(intermediate)
	}
	if _, err := result.serverChain[0].Verify(options); err != nil && a.target.HasIssued(result.serverChain[0]) {
		return upgrade.Invalidf(ReasonCredentialInUse, "%s sends no valid cross certificate, and these pods may trust only the old CA: %s",
			e.name, kubeutil.JoinNames(podNames, maxListedNames)).WithHint("restart them")
	}
	return nil
}

// listEarlierPods returns the pods that mount the cluster's CAs, and have run since before the end of Start.
func (r Rotation) listEarlierPods(ctx context.Context) (names []string, err error) {
	record, err := r.ControlPlanes[0].Host.Stat(ctx, rotationstate.RecordPath(string(ClusterCA))) // Start wrote it last.
	if err != nil {
		return nil, err
	}
	client, err := r.Connect(ctx)
	if err != nil {
		return nil, err
	}
	_, err = kubeutil.ForEachItem(ctx, "pods", client.CoreV1().Pods(metav1.NamespaceAll).List, metav1.ListOptions{}, func(pod *corev1.Pod) {
		if mountsRootCA(pod) && hasStartedBetween(pod, time.Time{}, record.ModTime) {
			names = append(names, kubeutil.ObjectKey(pod))
		}
	})
	return names, err
}

// checkKubeconfigPods rejects the drop while a pod may hold an administrator's certificate from the retiring CA.
func (r Rotation) checkKubeconfigPods(ctx context.Context, a authority) error {
	if a.credential != ClusterCA {
		return nil
	}
	client, err := r.Connect(ctx)
	if err != nil {
		return err
	}
	var mu sync.Mutex
	var names []string
	err = forEachMachine(r.listMachines(), func(m kubeadm.Machine) error {
		pods, _, err := kubeutil.ListPods(ctx, client, m.Name)
		for _, pod := range pods {
			isDependent, podErr := r.mayHoldRetiringKubeconfig(ctx, m.Host, pod, a)
			if err = errors.Join(err, podErr); isDependent {
				mu.Lock()
				names = append(names, kubeutil.ObjectKey(pod))
				mu.Unlock()
			}
		}
		return err
	})
	if err != nil || len(names) == 0 {
		return err
	}
	return upgrade.Invalidf(ReasonCredentialInUse, "these pods have mounted an admin.conf of the CA %q: %s",
		a.retiring.Certificate.Subject.CommonName, kubeutil.JoinNames(names, maxListedNames)).
		WithHint("restart them, one at a time, and run the phase again")
}

// mayHoldRetiringKubeconfig reports whether pod mounts one of adminKubeconfigPaths on h, and has started after the
// retiring CA was created and before that file was last replaced.
func (r Rotation) mayHoldRetiringKubeconfig(ctx context.Context, h host.Host, pod *corev1.Pod, a authority) (bool, error) {
	var earliest time.Time
	if r.Phase == Revert { // NotBefore is backdated by the maximum clock skew.
		earliest = a.retiring.Certificate.NotBefore
	}
	for _, volume := range pod.Spec.Volumes {
		if volume.HostPath == nil || !slices.Contains(adminKubeconfigPaths, path.Clean(volume.HostPath.Path)) {
			continue
		}
		file, err := h.Stat(ctx, volume.HostPath.Path)
		if errors.Is(err, fs.ErrNotExist) { // The mount keeps the deleted file.
			file.ModTime = time.Now().Add(pki.BackdateDuration)
		} else if err != nil {
			return false, err
		}
		if !hasStartedBetween(pod, earliest, file.ModTime) {
			continue
		}
		// If the file no longer trusts the retiring CA, an earlier Revert has passed this check and replaced it again.
		content, err := readOptionalFile(ctx, h, volume.HostPath.Path)
		isDropped := content != nil && !slices.ContainsFunc(findCertificates(string(content)), isSameCA(a.retiring.Certificate))
		if err != nil || r.Phase != Revert || !isDropped {
			return err == nil, err
		}
	}
	return false, nil
}

func mountsRootCA(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool {
		return v.Projected != nil && slices.ContainsFunc(v.Projected.Sources, func(source corev1.VolumeProjection) bool {
			return source.ConfigMap != nil && source.ConfigMap.Name == rootCAConfigMap
		})
	})
}

// hasStartedBetween reports whether a running container of pod started in the interval [earliest, latest].
func hasStartedBetween(pod *corev1.Pod, earliest, latest time.Time) bool {
	return slices.ContainsFunc(slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses), func(s corev1.ContainerStatus) bool {
		return s.State.Running != nil && !s.State.Running.StartedAt.Time.Before(earliest) && !s.State.Running.StartedAt.After(latest)
	})
}
