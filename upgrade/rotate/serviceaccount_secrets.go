package rotate

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// lastUsedLabel is set by the apiserver on a token Secret whose token has authenticated a request.
const lastUsedLabel = "kubernetes.io/legacy-token-last-used"

// retiredSecret is a Secret of type service-account-token whose token was signed with the retired key.
// The apiserver accepts only the token that the Secret holds now, so signing it again revokes the old one at once.
type retiredSecret struct {
	*corev1.Secret
	// use is why the Secret must not be signed again without the operator, or "".
	use string
}

type retiredSecrets []retiredSecret

func (secrets retiredSecrets) listInUse() (names []string) {
	for _, secret := range secrets {
		if secret.use != "" {
			names = append(names, kubeutil.ObjectKey(secret)+" ("+secret.use+")")
		}
	}
	return names
}

func forEachTokenSecret(ctx context.Context, client kubernetes.Interface, visit func(*corev1.Secret)) error {
	opts := metav1.ListOptions{FieldSelector: "type=" + string(corev1.SecretTypeServiceAccountToken)}
	_, err := kubeutil.ForEachItem(ctx, "token Secrets", client.CoreV1().Secrets("").List, opts, visit)
	return err
}

func (r Rotation) listRetiredSecrets(ctx context.Context) (secrets retiredSecrets, err error) {
	keys, keysErr := r.loadSigningKeys(ctx)
	client, err := r.Connect(ctx)
	if err := errors.Join(keysErr, err); err != nil {
		return nil, err
	}
	err = forEachTokenSecret(ctx, client, func(secret *corev1.Secret) {
		token := secret.Data[corev1.ServiceAccountTokenKey]
		// A token without a key ID predates Kubernetes 1.16, and so the new key.
		if id := parseTokenKeyID(token); id == keys.retired.id || id == "" && len(token) > 0 && r.Phase != Revert {
			secrets = append(secrets, retiredSecret{Secret: secret})
		}
	})
	if err != nil || len(secrets) == 0 {
		return nil, err
	}
	podBySecret := map[string]string{}
	_, err = kubeutil.ForEachItem(ctx, "pods", client.CoreV1().Pods("").List, metav1.ListOptions{}, func(pod *corev1.Pod) {
		for _, name := range listSecretNames(pod) {
			podBySecret[pod.Namespace+"/"+name] = pod.Name
		}
	})
	for i, secret := range secrets {
		switch pod := podBySecret[kubeutil.ObjectKey(secret)]; {
		case pod != "":
			secrets[i].use = "used by pod " + pod
		case secret.Labels[lastUsedLabel] != "":
			secrets[i].use = "last used on " + secret.Labels[lastUsedLabel]
		case secret.Immutable != nil && *secret.Immutable:
			secrets[i].use = "immutable"
		}
	}
	return secrets, err
}

// listSecretNames returns the Secrets that a pod has in its volumes or its environment, unless it has terminated.
func listSecretNames(pod *corev1.Pod) (names []string) {
	if kubeutil.IsPodTerminated(pod) {
		return nil
	}
	for _, volume := range pod.Spec.Volumes {
		if volume.Secret != nil {
			names = append(names, volume.Secret.SecretName)
		} else if volume.Projected != nil {
			for _, source := range volume.Projected.Sources {
				if source.Secret != nil {
					names = append(names, source.Secret.Name)
				}
			}
		}
	}
	for _, container := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, source := range container.EnvFrom {
			if source.SecretRef != nil {
				names = append(names, source.SecretRef.Name)
			}
		}
		for _, variable := range container.Env {
			if from := variable.ValueFrom; from != nil && from.SecretKeyRef != nil {
				names = append(names, from.SecretKeyRef.Name)
			}
		}
	}
	return names
}

// newResignSecretsSteps returns the steps that have the controller-manager sign each retired Secret again.
func (r Rotation) newResignSecretsSteps() []upgrade.Step {
	clearTokens := newConvergeStep(clearSecretsStepName, func(ctx context.Context) (changes []change, err error) {
		secrets, listErr := r.listRetiredSecrets(ctx)
		client, err := r.Connect(ctx)
		for _, secret := range secrets {
			patch := fmt.Appendf(nil, `{"metadata": {"resourceVersion": %q}, "data": {"token": null}}`, secret.ResourceVersion)
			changes = append(changes, change{"Secret " + kubeutil.ObjectKey(secret), func(ctx context.Context) error {
				_, err := client.CoreV1().Secrets(secret.Namespace).Patch(ctx, secret.Name, types.MergePatchType, patch, metav1.PatchOptions{})
				return err
			}})
		}
		return changes, errors.Join(listErr, err)
	})
	verify := newVerifyStep(verifySecretsStepName, func(ctx context.Context) error {
		client, err := r.Connect(ctx)
		if err != nil {
			return err
		}
		var empty []string
		err = forEachTokenSecret(ctx, client, func(secret *corev1.Secret) {
			isImmutable := secret.Immutable != nil && *secret.Immutable
			if len(secret.Data[corev1.ServiceAccountTokenKey]) == 0 && secret.DeletionTimestamp == nil && !isImmutable {
				empty = append(empty, kubeutil.ObjectKey(secret))
			}
		})
		if err == nil && len(empty) > 0 {
			return fmt.Errorf("the controller-manager has not yet signed %s", kubeutil.JoinNames(empty, maxListedNames))
		}
		return err
	})
	return []upgrade.Step{clearTokens, verify}
}
