package rotate

import (
	"context"
	"encoding/json"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
)

// configMapEntry identifies one key of a ConfigMap.
type configMapEntry struct{ namespace, name, key string }

// clusterInfo is the kubeconfig from which "kubeadm join" takes the cluster's CAs.
var clusterInfo = configMapEntry{metav1.NamespacePublic, "cluster-info", "kubeconfig"}

// authenticationEntries holds the bundles with which aggregated API servers verify their clients. The apiservers add
// CAs to them, but remove one only when it has expired.
var authenticationEntries = map[Credential]configMapEntry{
	ClusterCA:    {metav1.NamespaceSystem, "extension-apiserver-authentication", "client-ca-file"},
	FrontProxyCA: {metav1.NamespaceSystem, "extension-apiserver-authentication", "requestheader-client-ca-file"},
}

// uploadedCAsSecret holds the encrypted CAs that "kubeadm join --certificate-key" downloads.
const uploadedCAsSecret = "kubeadm-certs"

// fetchConfigMap returns nil if the ConfigMap does not exist.
func fetchConfigMap(ctx context.Context, client kubernetes.Interface, namespace, name string) (*corev1.ConfigMap, error) {
	configMap, err := client.CoreV1().ConfigMaps(namespace).Get(ctx, name, metav1.GetOptions{})
	return kubeutil.IgnoreNotFound(configMap, err, "ConfigMap "+name)
}

// listConfigMapChanges returns the change that applies edit to entry. It returns none if entry does not exist.
func (r Rotation) listConfigMapChanges(
	ctx context.Context, entry configMapEntry, edit func(name string, content []byte) ([]byte, error),
) ([]change, error) {
	client, err := r.Connect(ctx)
	if err != nil {
		return nil, err
	}
	configMap, err := fetchConfigMap(ctx, client, entry.namespace, entry.name)
	if configMap == nil || configMap.Data[entry.key] == "" {
		return nil, err
	}
	subject := "ConfigMap " + entry.name + " (" + entry.key + ")"
	previous := configMap.Data[entry.key]
	edited, err := edit(subject, []byte(previous))
	if err != nil || string(edited) == previous {
		return nil, err
	}
	// The test makes the patch conditional on this key alone, because a run can change several keys of one ConfigMap.
	patch, err := json.Marshal([]map[string]string{
		{"op": "test", "path": "/data/" + entry.key, "value": previous},
		{"op": "replace", "path": "/data/" + entry.key, "value": string(edited)},
	})
	return []change{{subject, func(ctx context.Context) error {
		_, err := client.CoreV1().ConfigMaps(entry.namespace).Patch(ctx, entry.name, types.JSONPatchType, patch, metav1.PatchOptions{})
		return err
	}}}, err
}

// listRemainsChanges returns the changes that can be made only when no server uses the retiring CA.
func (r Rotation) listRemainsChanges(ctx context.Context, a authority) ([]change, error) {
	var bundle, signers []change
	var bundleErr, signersErr error
	if entry, ok := authenticationEntries[a.credential]; ok {
		bundle, bundleErr = r.listConfigMapChanges(ctx, entry, bundleEdit(a.removeRetiring).applyToPEM)
	}
	if a.credential == ClusterCA {
		signers, signersErr = r.listSignerRemovalChanges(ctx)
	}
	upload, err := r.listUploadChanges(ctx)
	return slices.Concat(bundle, signers, upload), errors.Join(bundleErr, signersErr, err)
}

// listUploadChanges returns the change that deletes the uploaded CAs, which would give a new node the retiring CA.
func (r Rotation) listUploadChanges(ctx context.Context) ([]change, error) {
	client, err := r.Connect(ctx)
	if err != nil {
		return nil, err
	}
	secrets := client.CoreV1().Secrets(metav1.NamespaceSystem)
	secret, err := secrets.Get(ctx, uploadedCAsSecret, metav1.GetOptions{})
	if secret, err = kubeutil.IgnoreNotFound(secret, err, "Secret "+uploadedCAsSecret); secret == nil {
		return nil, err
	}
	return []change{{"Secret " + uploadedCAsSecret, func(ctx context.Context) error {
		if err := secrets.Delete(ctx, uploadedCAsSecret, metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
			return err
		}
		return nil
	}}}, nil
}

// verifyAuthenticationBundle returns an error unless edit would leave the CA's bundle for aggregated servers unchanged.
func (r Rotation) verifyAuthenticationBundle(ctx context.Context, credential Credential, edit bundleEdit) error {
	entry, ok := authenticationEntries[credential]
	if !ok {
		return nil
	}
	changes, err := r.listConfigMapChanges(ctx, entry, edit.applyToPEM)
	if err != nil || len(changes) == 0 {
		return err
	}
	return newPendingError("%s does not have the expected CAs", changes[0].subject)
}

// verifyPodBundles returns an error unless edit would leave unchanged the bundles that the controller-manager
// publishes for pods: that of each namespace, and that of each service-account token Secret.
func (r Rotation) verifyPodBundles(ctx context.Context, edit bundleEdit) error {
	client, err := r.Connect(ctx)
	if err != nil {
		return err
	}
	var outdated []string
	check := func(name string, content []byte) {
		if edited, err := edit.applyToPEM(name, content); err == nil && !slices.Equal(edited, content) {
			outdated = append(outdated, name)
		}
	}
	_, configMapsErr := kubeutil.ForEachItem(ctx, "ConfigMaps", client.CoreV1().ConfigMaps(metav1.NamespaceAll).List,
		metav1.ListOptions{FieldSelector: "metadata.name=" + rootCAConfigMap}, func(c *corev1.ConfigMap) {
			check("ConfigMap "+kubeutil.ObjectKey(c), []byte(c.Data[corev1.ServiceAccountRootCAKey]))
		})
	_, err = kubeutil.ForEachItem(ctx, "Secrets", client.CoreV1().Secrets(metav1.NamespaceAll).List,
		metav1.ListOptions{FieldSelector: "type=" + string(corev1.SecretTypeServiceAccountToken)}, func(s *corev1.Secret) {
			check("Secret "+kubeutil.ObjectKey(s), s.Data[corev1.ServiceAccountRootCAKey])
		})
	if err := errors.Join(configMapsErr, err); err != nil || len(outdated) == 0 {
		return err
	}
	return newPendingError("the controller-manager has not updated %s", kubeutil.JoinNames(outdated, maxListedNames))
}

// rootCAConfigMap is the name of the ConfigMap from which the pods of a namespace get the cluster's CAs.
const rootCAConfigMap = "kube-root-ca.crt"
