package eviction

import (
	"context"
	"errors"
	"fmt"
	"slices"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
)

// readEvictionWebhooks maps each namespace to an admission webhook that receives its evictions and no other request.
// Strimzi and KubeVirt use such a webhook to move a pod whose budget allows no eviction.
// The map is empty if the client may not list webhook configurations and namespaces.
func readEvictionWebhooks(ctx context.Context, client kubernetes.Interface) (map[string]string, error) {
	byNamespace := map[string]string{}
	webhooks, err := listEvictionWebhooks(ctx, client)
	if err == nil && len(webhooks) > 0 {
		namespaces := client.CoreV1().Namespaces()
		_, err = kubeutil.ForEachItem(ctx, "namespaces", namespaces.List, metav1.ListOptions{}, func(namespace *corev1.Namespace) {
			matches := func(w evictionWebhook) bool { return w.namespaces.Matches(labels.Set(namespace.Labels)) }
			if i := slices.IndexFunc(webhooks, matches); i >= 0 {
				byNamespace[namespace.Name] = webhooks[i].name
			}
		})
	}
	if err != nil && !kubeutil.IsPermissionDenied(err) {
		return nil, fmt.Errorf("list the admission webhooks for pods/eviction: %w", err)
	}
	return byNamespace, nil
}

type evictionWebhook struct {
	name       string
	namespaces labels.Selector
}

func listEvictionWebhooks(ctx context.Context, client kubernetes.Interface) ([]evictionWebhook, error) {
	api := client.AdmissionregistrationV1()
	validating, validatingErr := api.ValidatingWebhookConfigurations().List(ctx, metav1.ListOptions{})
	mutating, mutatingErr := api.MutatingWebhookConfigurations().List(ctx, metav1.ListOptions{})
	if err := errors.Join(validatingErr, mutatingErr); err != nil {
		return nil, err
	}
	var webhooks []evictionWebhook
	add := func(name string, rules []admissionv1.RuleWithOperations, namespaces *metav1.LabelSelector) {
		// A policy engine lists pods/eviction among many resources, and moves no pod.
		matchesOtherResources := func(r admissionv1.RuleWithOperations) bool {
			return !slices.Equal(r.Resources, []string{"pods/eviction"})
		}
		selector, err := metav1.LabelSelectorAsSelector(namespaces)
		if err == nil && len(rules) > 0 && !slices.ContainsFunc(rules, matchesOtherResources) {
			webhooks = append(webhooks, evictionWebhook{name, selector})
		}
	}
	for _, configuration := range validating.Items {
		for _, w := range configuration.Webhooks {
			add(w.Name, w.Rules, w.NamespaceSelector)
		}
	}
	for _, configuration := range mutating.Items {
		for _, w := range configuration.Webhooks {
			add(w.Name, w.Rules, w.NamespaceSelector)
		}
	}
	return webhooks, nil
}
