package eviction

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// drainLabel is Cluster API's label, with the values "skip" and "wait-completed".
const drainLabel = "cluster.x-k8s.io/drain"

const maxSelectorBytes = 4096

// DrainOptions configures a [Drain]. The zero value loses no data and violates no budget.
type DrainOptions struct {
	// PodSelector, a label selector such as "app=web", limits the drain to the pods that it matches.
	PodSelector string
	// Rules order and skip pods. The first matching rule applies.
	Rules []Rule
	// GracePeriod, if set, overrides each pod's terminationGracePeriodSeconds. It is rounded up to seconds.
	GracePeriod time.Duration
	// AbandonAfter, if set, stops waiting for a pod this long after its termination grace period has ended.
	AbandonAfter time.Duration
	// SkipVolumeWait ends the drain without waiting for volumes to detach.
	SkipVolumeWait bool
	// WaitForBudgets cordons and waits even if a budget is unmet or never allows a disruption.
	// Some database operators relax their budget only when they observe the cordon.
	WaitForBudgets bool
	// Surge evicts a Deployment's pod only after its replacement is available, up to maxSurge pods at a time.
	// It changes neither the Deployment nor its autoscaler. Other pods are evicted as usual.
	Surge bool

	// DeleteBarePods evicts pods that no controller will recreate.
	DeleteBarePods bool
	// DeleteEmptyDirData evicts pods whose emptyDir volumes are then lost.
	DeleteEmptyDirData bool
	// IgnoreEvictionResponders evicts pods that have spec.evictionResponders, which are then not notified.
	IgnoreEvictionResponders bool
	// BreakBudgets deletes pods instead of evicting them, which bypasses their budgets.
	BreakBudgets bool
}

// Behavior is what a [Rule] does with its pods.
type Behavior string

// The values of Behavior, as in Cluster API's MachineDrainRule.
const (
	// BehaviorDrain evicts the pods. It is the default.
	BehaviorDrain Behavior = "Drain"
	// BehaviorSkip leaves the pods on the node.
	BehaviorSkip Behavior = "Skip"
	// BehaviorWaitCompleted waits for the pods to complete, without evicting them.
	BehaviorWaitCompleted Behavior = "WaitCompleted"
)

// Rule orders or skips some pods. It does not apply to DaemonSet and mirror
// pods, nor to pods with the label cluster.x-k8s.io/drain.
type Rule struct {
	// Namespace and Selector, a label selector, select the pods. An empty field matches all.
	Namespace, Selector string
	Behavior            Behavior
	// Order delays these pods until all pods of a lower order are removed. Pods without a rule have order 0.
	Order int
}

// drainRules is a validated DrainOptions with its selectors parsed.
type drainRules struct {
	DrainOptions
	podSelector labels.Selector
	// ruleSelectors has one entry for each of Rules.
	ruleSelectors []labels.Selector
}

// Validate returns an error that names the first invalid field.
func (o DrainOptions) Validate() error {
	_, err := o.compile()
	return err
}

func (o DrainOptions) compile() (drainRules, error) {
	switch {
	case o.GracePeriod < 0:
		return drainRules{}, upgrade.BadInput("DrainOptions.GracePeriod must not be negative, got %v", o.GracePeriod)
	case o.AbandonAfter < 0:
		return drainRules{}, upgrade.BadInput("DrainOptions.AbandonAfter must not be negative, got %v", o.AbandonAfter)
	}
	podSelector, err := parseSelector(o.PodSelector)
	if err != nil {
		return drainRules{}, upgrade.BadInput("DrainOptions.PodSelector %.200q %w", o.PodSelector, err)
	}
	rules := drainRules{DrainOptions: o, podSelector: podSelector}
	for i, rule := range o.Rules {
		selector, err := rule.compile(fmt.Sprintf("DrainOptions.Rules[%d]", i))
		if err != nil {
			return drainRules{}, err
		}
		rules.ruleSelectors = append(rules.ruleSelectors, selector)
	}
	return rules, nil
}

// compile validates the rule and returns its selector. path names the rule in errors.
func (r Rule) compile(path string) (labels.Selector, error) {
	if !slices.Contains([]Behavior{"", BehaviorDrain, BehaviorSkip, BehaviorWaitCompleted}, r.Behavior) {
		return nil, upgrade.BadInput("%s.Behavior must be Drain, Skip or WaitCompleted, got %.80q", path, r.Behavior)
	}
	if r.Namespace != "" && len(validation.IsDNS1123Label(r.Namespace)) > 0 {
		return nil, upgrade.BadInput("%s.Namespace must be up to 63 lower-case letters, digits and dashes, got %.80q", path, r.Namespace)
	}
	selector, err := parseSelector(r.Selector)
	if err != nil {
		return nil, upgrade.BadInput("%s.Selector %.200q %w", path, r.Selector, err)
	}
	return selector, nil
}

// parseSelector parses a label selector. It removes all quotation marks, because no label can contain one.
func parseSelector(text string) (labels.Selector, error) {
	if len(text) > maxSelectorBytes {
		return nil, fmt.Errorf("must be at most %d bytes, got %d", maxSelectorBytes, len(text))
	}
	unquoted := strings.Map(func(r rune) rune {
		if unicode.Is(unicode.Quotation_Mark, r) {
			return -1
		}
		return r
	}, textutil.Trim(text))
	switch {
	case strings.TrimSpace(unquoted) == "" && text != "":
		return nil, errors.New("must not be blank; leave it unset to match every pod")
	case strings.ContainsAny(unquoted, "\r\n\x00"): // Kubernetes' parser would ignore everything after a NUL.
		return nil, errors.New("must be one line of text, with commas between its requirements")
	}
	selector, err := labels.Parse(unquoted)
	if err != nil {
		return nil, fmt.Errorf("must be a label selector of the form app=web,tier!=db: %w", err)
	}
	return selector, nil
}

// findRule returns the rule that applies to the pod, and a description of the rule's source.
func (r drainRules) findRule(pod *corev1.Pod) (rule Rule, source string) {
	podLabels := labels.Set(pod.Labels)
	switch value := strings.ToLower(podLabels[drainLabel]); {
	case kubeutil.IsMirrorPod(pod):
		return Rule{Behavior: BehaviorSkip}, "mirror pod"
	case kubeutil.IsDaemonSetOrMirrorPod(pod) && !kubeutil.IsPodTerminated(pod):
		return Rule{Behavior: BehaviorSkip}, "DaemonSet pod"
	case !r.podSelector.Matches(podLabels):
		return Rule{Behavior: BehaviorSkip}, "not matched by PodSelector"
	case value == "skip":
		return Rule{Behavior: BehaviorSkip}, "label " + drainLabel + "=" + value
	case value == "wait-completed":
		return Rule{Behavior: BehaviorWaitCompleted}, "label " + drainLabel + "=" + value
	}
	for i, rule := range r.Rules {
		if cmp.Or(rule.Namespace, pod.Namespace) == pod.Namespace && r.ruleSelectors[i].Matches(podLabels) {
			return rule, fmt.Sprintf("matched by Rules[%d]", i)
		}
	}
	return Rule{}, ""
}
