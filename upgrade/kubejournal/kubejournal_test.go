package kubejournal_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
)

// The tests against a real apiserver are in internal/testing/e2e/kubejournal.

func ExampleCondition() {
	for _, status := range []upgrade.Status{
		{},
		{Phase: upgrade.PhaseRunning, Reason: upgrade.ReasonProgressing},
		{Phase: upgrade.PhaseFailed, Reason: upgrade.ReasonDeadlineExceeded},
		{Phase: upgrade.PhaseSucceeded, Reason: upgrade.ReasonSucceeded},
	} {
		c := kubejournal.Condition("Upgraded", 1, status)
		fmt.Println(c.Type, c.Status, c.Reason)
	}
	// Output:
	// Upgraded Unknown Unclassified
	// Upgraded False Progressing
	// Upgraded False DeadlineExceeded
	// Upgraded True Succeeded
}

func FuzzCondition_PassesValidation(f *testing.F) {
	f.Add("", "")
	f.Add("not camel case", "\xff")
	f.Add(strings.Repeat("A", 2000), "x"+strings.Repeat("é", 20000))
	f.Fuzz(func(t *testing.T, reason, message string) {
		var conditions []metav1.Condition
		meta.SetStatusCondition(&conditions, kubejournal.Condition("Upgraded", 1, upgrade.Status{
			Reason: upgrade.Reason(reason), Message: message,
		}))
		if errs := validation.ValidateConditions(conditions, nil); len(errs) > 0 {
			t.Error(errs)
		}
	})
}

func TestConfigMap_ValidatesBeforeAnyRequest(t *testing.T) {
	client := new(kubernetes.Clientset)
	owner := metav1.OwnerReference{APIVersion: "v1", Kind: "Secret", Name: "a", UID: "1"}
	for expectedText, journal := range map[string]kubejournal.ConfigMap{
		"ConfigMap.Client":       {},
		`ConfigMap.Name "a/b"`:   {Client: client, Namespace: "default", Name: "a/b", Owner: owner},
		`ConfigMap.Namespace ""`: {Client: client, Name: "a", Owner: owner},
		"ConfigMap.Owner":        {Client: client, Namespace: "default", Name: "a"},
		`got "upgrade"`:          {Client: client, Namespace: "default", Name: "a", Owner: owner, Finalizer: "upgrade"},
	} {
		_, _, loadErr := journal.Load(t.Context())
		_, saveErr := journal.Save(t.Context(), nil, "")
		for _, err := range []error{
			loadErr, saveErr, journal.Tick(t.Context(), upgrade.Pipeline{}).Err,
			journal.WindDown(t.Context(), upgrade.Pipeline{}).Err,
		} {
			if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), expectedText) {
				t.Errorf("expected reason BadInput and %s, got %v", expectedText, err)
			}
		}
	}
}
