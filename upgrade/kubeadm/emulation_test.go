package kubeadm

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
)

func TestAddEmulation_RevertsToOriginalAndCommitsToKubeadm(t *testing.T) {
	for i := 2; i < len(renderedReleases); i++ { // 1.34 adds a port name, which remains after a revert to 1.33.
		from, to := renderedReleases[i-1], renderedReleases[i]
		emulated := testutil.Must(skew.ParseKubernetes(from)).Series()
		for _, pod := range emulatingPods {
			original, rendered := loadManifest(t, from, pod), loadManifest(t, to, pod)
			uncommitted := testutil.Must(addEmulation(pod, original, rendered, emulated))
			actual := []any{
				parseImageVersion(uncommitted, pod).String(), podflags.Parse(uncommitted.Pod(), pod).EmulatedVersion(),
				podflags.ParseRevertVersion(uncommitted.Pod()).String(),
			}
			if diff := cmp.Diff([]any{to, emulated, from}, actual); diff != "" {
				t.Errorf("%s to %s: versions (-expected +actual):\n%s", pod, to, diff)
			}
			if repeated := testutil.Must(addEmulation(pod, uncommitted, rendered, emulated)); !repeated.Equivalent(uncommitted) {
				t.Errorf("%s to %s: a repeated run changes the manifest to\n%s", pod, to, repeated.Bytes())
			}
			reverted := testutil.Must(removeEmulation(pod, uncommitted))
			if diff := cmp.Diff(readPodSettings(t, original), readPodSettings(t, reverted)); diff != "" {
				t.Errorf("%s to %s: reverted (-expected +actual):\n%s", pod, to, diff)
			}
			if committed, edits := mergeInto(t, Options{}, uncommitted, to); len(edits) > 0 || committed.SHA256() != rendered.SHA256() {
				t.Errorf("%s to %s: the commit has the edits %v, and writes\n%s", pod, to, listRejected(edits), committed.Bytes())
			}
		}
	}
}

func readPodSettings(t *testing.T, m manifests.Manifest) settings {
	t.Helper()
	return testutil.Must(parsePodDocument(m, m.Pod().Name)).readSettings()
}

func TestRemoveEmulation_KeepsLaterEdit(t *testing.T) {
	const flag, edited = "    - --leader-elect=true\n", "    - --leader-elect=true\n    - --v=4\n"
	uncommitted := testutil.Must(addEmulation(scheduler, loadManifest(t, "v1.36.8", scheduler), loadManifest(t, "v1.37.4", scheduler),
		testutil.Must(skew.ParseKubernetes("1.36"))))
	uncommitted = testutil.Must(manifests.Parse([]byte(strings.Replace(string(uncommitted.Bytes()), flag, edited, 1))))
	expected := string(loadManifest(t, "v1.36.8", scheduler, flag, edited).Bytes())
	if diff := cmp.Diff(expected, string(testutil.Must(removeEmulation(scheduler, uncommitted)).Bytes())); diff != "" {
		t.Errorf("reverted manifest (-expected +actual):\n%s", diff)
	}
	if _, edits := mergeInto(t, Options{}, uncommitted, "v1.37.4"); !cmp.Equal([]string{"kube-scheduler:--v"}, listRejected(edits)) {
		t.Errorf("expected the commit to reject only --v, got %v", listRejected(edits))
	}
}

func TestAddEmulation_RejectsManifest(t *testing.T) {
	const program = "    - kube-scheduler\n"
	for expected, tc := range map[string]struct{ from, command string }{
		"the version before the upgrade is v1.37.4": {"v1.37.4", program},
		"already sets --emulated-version":           {"v1.36.8", program + "    - --emulated-version=1.35\n"},
		"is a wrapper":                              {"v1.36.8", "    - /go-runner\n" + program},
	} {
		_, err := addEmulation(scheduler, loadManifest(t, tc.from, scheduler), loadManifest(t, "v1.37.4", scheduler, program, tc.command),
			testutil.Must(skew.ParseKubernetes("1.36")))
		if !errors.Is(err, skew.ReasonNotReversible) || !strings.Contains(err.Error(), expected) {
			t.Errorf("expected NotReversible with %q, got %v", expected, err)
		}
	}
}

func TestCheckRecordedVersion(t *testing.T) {
	for recorded, isRejected := range map[string]bool{"v1.36.8": false, "v1.37.4": true} {
		err := checkRecordedVersion(object{"kubernetesVersion": recorded}, testutil.Must(skew.ParseKubernetes("1.36")))
		if errors.Is(err, skew.ReasonNotReversible) != isRejected {
			t.Errorf("%s: expected rejected = %t, got %v", recorded, isRejected, err)
		}
	}
}
