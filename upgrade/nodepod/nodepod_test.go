package nodepod

import (
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// The tests in internal/testing/e2e/inplace use a real apiserver, real namespaces and real nodes.

func TestEncodeResult_FitsTerminationMessage(t *testing.T) {
	decode := func(err error) (*upgrade.Error, bool) {
		message := string(encodeResult(err))
		// The kubelet keeps only the end of a longer message.
		terminated := &corev1.ContainerStateTerminated{Message: message[max(0, len(message)-maxResultSize):]}
		return decodeResult(corev1.ContainerState{Terminated: terminated})
	}
	if failure, isReported := decode(nil); failure != nil || !isReported {
		t.Errorf("a success is decoded as %v, %t", failure, isReported)
	}
	text := "dial postgres://user:hunter2@db: " + strings.Repeat("<é", maxResultSize)
	failure, isReported := decode(upgrade.Errorf(upgrade.NeedsOperator, "DiskLow", "%s", text).WithHint(text))
	if !isReported || !errors.Is(failure, upgrade.Reason("DiskLow")) || failure.Class != upgrade.NeedsOperator {
		t.Fatalf("a failure is decoded as %+v, %t", failure, isReported)
	}
	for _, field := range []string{failure.Message, failure.Hint} {
		if !strings.HasPrefix(field, "dial postgres://") || strings.Contains(field, "hunter2") {
			t.Errorf("expected the masked start of the text, got %.60q", field)
		}
	}
}

func TestRun_NewPod(t *testing.T) {
	pod := Run{Node: strings.Repeat("n", validation.DNS1123SubdomainMaxLength), Args: []string{"echo $(PATH) $$"}}.newPod("run/step")
	testutil.ExpectEqual(t, "errors of the name", nil, validation.IsDNS1123Subdomain(pod.Name))
	testutil.ExpectEqual(t, "arguments", []string{"echo $$(PATH) $$$$"}, pod.Spec.Containers[0].Args)
}
