package diagnose

import (
	"cmp"
	"context"
	"errors"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

type kubeadmCase struct {
	kubeadm, to string
	// kubelet is the version of an extra Node.
	kubelet string
	// extraRejection is the reason with which only package skew rejects the case. docs/skew.md lists these differences.
	extraRejection upgrade.Reason
}

func testAgreesWithKubeadm(t *testing.T, c *lab.Cluster) {
	accepted := 0
	for _, tc := range []kubeadmCase{
		{kubeadm: lab.New, to: lab.New},
		{kubeadm: lab.New, to: "v1.37.0"},
		{kubeadm: lab.Old, to: lab.Old},
		{kubeadm: lab.New, to: lab.New, kubelet: "v1.34.0"},
		{kubeadm: lab.New, to: lab.New, kubelet: "v1.34.3-eks-bbe087e"},
		{kubeadm: lab.New, to: lab.New, kubelet: "v1.38.0"},
		{kubeadm: lab.New, to: lab.New, kubelet: "v1.33.13"},
		{kubeadm: lab.Old, to: lab.Old, kubelet: "v1.32.0"},
		{kubeadm: lab.New, to: "v1.37.5"},
		{kubeadm: lab.New, to: "v1.37.0-rc.1"},
		{kubeadm: lab.New, to: "v1.38.0"},
		{kubeadm: lab.New, to: "v1.36.9"},
		{kubeadm: lab.Old, to: lab.New},
		{kubeadm: lab.Old, to: "v1.35.3"},
		{kubeadm: lab.Old, to: "v1.36.1", extraRejection: skew.ReasonVersionDowngrade},
	} {
		if compareWithKubeadm(t, c, tc) {
			accepted++
		}
	}
	if accepted != 7 {
		t.Errorf("kubeadm accepted %d cases, expected 7", accepted)
	}
}

// compareWithKubeadm runs kubeadm and package skew on the live cluster, and returns whether kubeadm accepts.
func compareWithKubeadm(t *testing.T, c *lab.Cluster, tc kubeadmCase) bool {
	t.Helper()
	if nodes := c.Client().CoreV1().Nodes(); tc.kubelet != "" {
		testutil.Must(nodes.Create(t.Context(), &corev1.Node{
			ObjectMeta: metav1.ObjectMeta{Name: "extra"},
			Status:     corev1.NodeStatus{NodeInfo: corev1.NodeSystemInfo{KubeletVersion: tc.kubelet}},
		}, metav1.CreateOptions{}))
		defer func() {
			if err := nodes.Delete(t.Context(), "extra", metav1.DeleteOptions{}); err != nil {
				t.Error(err)
			}
		}()
	}
	var findings upgrade.Findings
	lab.WaitUntil(t, "an inventory", func(ctx context.Context) error {
		observation, err := diagnose.Observe(ctx, newCluster(c), defaultOptions)
		if oldest, _ := observation.Inventory().Span(skew.Kubelet); err != nil || oldest.IsZero() {
			return cmp.Or(err, errors.New(observation.Report().String()))
		}
		findings = skew.Policy{}.CheckUpgrade(observation.Inventory(), mustParseVersion(tc.to), mustParseVersion(tc.kubeadm))
		return nil
	})

	// kubeadm checks only the apiserver that responds, so it must bypass the load balancer.
	n := c.Node("cp1")
	n.WriteFile(t, "/var/tmp/own.conf", strings.ReplaceAll(n.ReadFile(t, "/etc/kubernetes/admin.conf"), lab.Endpoint, n.IP+":6443"))
	out, err := n.Command(t.Context(), lab.Binary(t, tc.kubeadm, "kubeadm"), "upgrade", "apply", tc.to, "--dry-run", "--yes",
		"--kubeconfig=/var/tmp/own.conf", "--ignore-preflight-errors=CreateJob,SystemVerification,ControlPlaneNodesReady",
		"--skip-phases=control-plane,upload-config,kubelet-config,bootstrap-token,addon,post-upgrade").CombinedOutput()
	if err != nil && !regexp.MustCompile(`the (--)?version argument is invalid`).Match(out) {
		t.Fatalf("%+v: kubeadm failed for a reason other than the version: %v\n%s", tc, err, out)
	}
	accepts := err == nil
	if tc.extraRejection == "" && accepts != findings.Healthy() ||
		tc.extraRejection != "" && (!accepts || !errors.Is(findings.Err(), tc.extraRejection)) {
		t.Errorf("%+v: package skew returned\n%v\nkubeadm returned %v\n%s", tc, findings, err, out[max(0, len(out)-600):])
	}
	return accepts
}
