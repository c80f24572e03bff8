package kubeadm

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

func TestCheckAttemptLimit_AppliesOnlyToKubeadmFailures(t *testing.T) {
	for lastErr, expectsFailure := range map[*upgrade.Error]bool{
		nil: false, {Reason: "SSHUnreachable"}: false, {Reason: ReasonKubeadmFailed}: true,
	} {
		if err := checkAttemptLimit(upgrade.Attempt{Failures: maxKubeadmAttempts, Err: lastErr}); (err != nil) != expectsFailure {
			t.Errorf("after error %v: got %v, expected a failure: %t", lastErr, err, expectsFailure)
		}
	}
}

// fakeWorkerHost has a kubeadm that, like the real one, fails if its backup directory for the current second exists.
// It discards writes, and has no other file than the kubelet's configuration.
type fakeWorkerHost struct {
	host.Host
	// failureCount is the number of upgrades that will fail after they have created their backup directory.
	failureCount           int
	lastBackup             int64
	envCount, upgradeCount int
}

func (h *fakeWorkerHost) Run(_ context.Context, command host.Command) ([]byte, error) {
	fail := func(stderr string) ([]byte, error) {
		return nil, &host.ExitError{Path: "kubeadm", Code: 1, Stderr: stderr}
	}
	switch {
	case command.Path == "env":
		h.envCount++
		return []byte("HOME=/root\nhttps_proxy=proxy.test\n"), nil
	case !slices.Contains(command.Env, "https_proxy="):
		return fail("https_proxy is inherited")
	case slices.Contains(command.Args, "--dry-run"):
		return []byte(`[dryrun] Would write file "` + kubeletConfigFile + "\" with content:\nmaxPods: 110\n[upgrade] Done\n"), nil
	case h.lastBackup == time.Now().Unix():
		return fail("error: error execution phase kubelet-config: could not create timestamp directory: " +
			"mkdir /etc/kubernetes/tmp/kubeadm-kubelet-config-2027-01-01-00-00-00: file exists")
	}
	h.lastBackup = time.Now().Unix()
	if h.upgradeCount++; h.upgradeCount <= h.failureCount {
		return fail("error: the apiserver is unavailable")
	}
	return nil, nil
}

func (*fakeWorkerHost) Open(_ context.Context, name string) (io.ReadCloser, error) {
	if name != kubeletConfigFile {
		return nil, &fs.PathError{Op: "open", Path: name, Err: fs.ErrNotExist}
	}
	return io.NopCloser(strings.NewReader("maxPods: 110\n")), nil
}

func (*fakeWorkerHost) Stat(context.Context, string) (host.File, error) { return host.File{}, nil }
func (*fakeWorkerHost) MkdirAll(context.Context, string) error          { return nil }
func (*fakeWorkerHost) RemoveAll(context.Context, string) error         { return nil }

func (*fakeWorkerHost) WriteFile(context.Context, string, io.Reader, host.WriteOptions) error {
	return nil
}

func TestConfigureWorkerStep_BackupCollisionUsesNoAttempt(t *testing.T) {
	for failureCount, expectedError := range map[int]error{maxKubeadmAttempts - 1: nil, maxKubeadmAttempts: ReasonKubeadmFailed} {
		synctest.Test(t, func(t *testing.T) {
			worker := &fakeWorkerHost{failureCount: failureCount}
			cluster := Cluster{
				Client:  fake.NewClientset(&corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "w1"}}),
				Options: Options{To: newRelease(37), StateDir: "/state"},
			}
			err := upgrade.Run(t.Context(), configureWorkerStep{cluster, Machine{Name: "w1", Host: worker}})
			if !errors.Is(err, expectedError) || worker.upgradeCount != maxKubeadmAttempts {
				t.Errorf("got error %v after %d upgrades, expected %v after %d", err, worker.upgradeCount, expectedError,
					maxKubeadmAttempts)
			}
			if worker.envCount != maxKubeadmAttempts {
				t.Errorf("env ran %d times, expected once in each of %d attempts", worker.envCount, maxKubeadmAttempts)
			}
		})
	}
}
