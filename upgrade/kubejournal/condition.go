package kubejournal

import (
	"regexp"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/upgrade"
)

// The limits that the apiserver enforces on a condition.
const (
	maxReasonLength  = 1024
	maxMessageLength = 32768
)

var validReason = regexp.MustCompile(`^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$`)

// Condition converts the status of a tick to a condition with the given type, such as "Upgraded", and observed
// generation. The condition is True once the run has succeeded, False during the run and after a failure, and Unknown
// if status has no phase. Equal statuses give equal conditions; meta.SetStatusCondition adds the transition time.
func Condition(conditionType string, generation int64, status upgrade.Status) metav1.Condition {
	c := metav1.Condition{
		Type: conditionType, ObservedGeneration: generation, Status: metav1.ConditionFalse, Reason: string(status.Reason),
	}
	switch status.Phase {
	case upgrade.PhaseSucceeded:
		c.Status = metav1.ConditionTrue
	case "":
		c.Status = metav1.ConditionUnknown
	}
	// A caller's step can return any reason, and an invalid one would make the apiserver reject the whole status.
	if len(c.Reason) > maxReasonLength || !validReason.MatchString(c.Reason) {
		c.Reason = string(upgrade.ReasonUnclassified)
	}
	message := redact.String(status.Message)
	c.Message = strings.ToValidUTF8(message[:min(len(message), maxMessageLength)], "")
	return c
}
