package rotation_test

import (
	"context"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/keyutil"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/rotate"
)

// createTokenSecret creates a Secret of type service-account-token, and returns its token.
func (c keyCluster) createTokenSecret(t *testing.T, name string) string {
	t.Helper()
	_, err := c.Client().CoreV1().Secrets("default").Create(t.Context(), &corev1.Secret{
		Name: name, Annotations: map[string]string{corev1.ServiceAccountNameKey: "default"}, Type: corev1.SecretTypeServiceAccountToken,
	}, metav1.CreateOptions{})
	testutil.NoError(t, err)
	return c.readTokenSecret(t, name)
}

func (c keyCluster) readTokenSecret(t *testing.T, name string) (token string) {
	t.Helper()
	lab.WaitUntil(t, "the token of Secret "+name, func(ctx context.Context) error {
		secret, err := c.Client().CoreV1().Secrets("default").Get(ctx, name, metav1.GetOptions{})
		if token = string(secret.Data[corev1.ServiceAccountTokenKey]); err == nil && token == "" {
			return errors.New("it has none")
		}
		return err
	})
	return token
}

// startPodWithToken starts cp1's only pod with a projected token.
func (c keyCluster) startPodWithToken(t *testing.T) {
	t.Helper()
	pods := c.Client().CoreV1().Pods("default")
	_, err := pods.Create(t.Context(), &corev1.Pod{Name: "holder", Spec: corev1.PodSpec{
		NodeName: "cp1", Containers: []corev1.Container{{Name: "main", Image: lab.PauseImage}},
	}}, metav1.CreateOptions{})
	testutil.NoError(t, err)
	lab.WaitUntil(t, "the pod to be Ready", func(ctx context.Context) error {
		pod, err := pods.Get(ctx, "holder", metav1.GetOptions{})
		if err == nil && !kubeutil.IsPodReady(pod) {
			return errors.New(string(pod.Status.Phase))
		}
		return err
	})
}

const podTokenPattern = "/var/lib/kubelet/pods/*/volumes/kubernetes.io~projected/*/token"

func (c keyCluster) readPodToken(t *testing.T) string {
	return c.Node("cp1").Run(t, "sh", "-c", "cat "+podTokenPattern)
}

// ageToken returns a pod's token as it would be an hour after it was issued, signed with the cluster's current key.
func (c keyCluster) ageToken(t *testing.T, token string) string {
	encoding, parts := base64.RawURLEncoding, strings.Split(token, ".")
	var claims map[string]any
	testutil.NoError(t, json.Unmarshal(testutil.Must(encoding.DecodeString(parts[1])), &claims))
	claims["kubernetes.io"].(map[string]any)["warnafter"] = time.Now().Add(-time.Minute).Unix()
	signed := parts[0] + "." + encoding.EncodeToString(testutil.Must(json.Marshal(claims)))
	key := testutil.Must(keyutil.ParsePrivateKeyPEM([]byte(c.Node("cp1").ReadFile(t, signingKeyPath)))).(*ecdsa.PrivateKey)
	digest := sha256.Sum256([]byte(signed))
	r, s, err := ecdsa.Sign(rand.Reader, key, digest[:])
	testutil.NoError(t, err)
	return signed + "." + encoding.EncodeToString(append(r.FillBytes(make([]byte, 32)), s.FillBytes(make([]byte, 32))...))
}

// loadSigningKey restarts cp1's apiserver with key, as a restore of its files would.
func (c keyCluster) loadSigningKey(t *testing.T, key string) {
	t.Helper()
	c.Node("cp1").WriteFile(t, signingKeyPath, key)
	testutil.NoError(t, upgrade.Run(t.Context(), manifests.Swap{
		Node: manifests.Node{Host: c.Node("cp1").Host()}, BackupDir: "/var/lib/restore",
		Pods: []manifests.Replacement{{Name: "kube-apiserver", Restart: true}},
	}))
}

// TestServiceAccountKey_Dependents_Long checks the keys that prevent Start, and each kind of dependent that prevents Complete.
func TestServiceAccountKey_Dependents_Long(t *testing.T) {
	c := keyCluster{lab.Start(t, lab.Options{ClusterConfiguration: fastKeysConfig})}
	n := c.Node("cp1")
	c.waitForAPI(t)
	c.startPodWithToken(t)
	secretToken, oldPodToken := c.createTokenSecret(t, "used"), c.readPodToken(t)
	agedToken := c.ageToken(t, oldPodToken)
	c.expectToken(t, "the Secret's token", secretToken, true)

	oldKey, oldPublicKey := n.ReadFile(t, signingKeyPath), n.ReadFile(t, verificationKeysPath)
	otherKey := string(testutil.Must(keyutil.MakeEllipticPrivateKeyPEM()))
	n.WriteFile(t, signingKeyPath, otherKey)
	c.expectRefusal(t, serviceAccountKey, rotate.Start, upgrade.ReasonBadInput, "lacks the public key")
	n.WriteFile(t, verificationKeysPath, otherKey) // The apiserver also accepts a private key in this file.
	c.expectRefusal(t, serviceAccountKey, rotate.Start, upgrade.ReasonBadInput, "the apiserver signs with key")
	n.WriteFile(t, signingKeyPath, oldKey)
	n.WriteFile(t, verificationKeysPath, oldPublicKey)

	testutil.NoError(t, c.runPhase(t, serviceAccountKey, rotate.Start))
	c.expectToken(t, "the Secret's token after Start", secretToken, true)
	c.expectRefusal(t, serviceAccountKey, rotate.Complete, rotate.ReasonCredentialInUse, "default/used (last used on ")
	c.Kubectl(t, "delete", "secret", "used")

	// The kubelet would repair the file within a minute.
	n.Pause(t, "kubelet")
	newPodToken := c.readPodToken(t)
	writePodToken := func(token string) { n.Run(t, "sh", "-c", `printf %s "$0" > "$(ls `+podTokenPattern+`)"`, token) }
	writePodToken(oldPodToken)
	c.expectRefusal(t, serviceAccountKey, rotate.Complete, rotate.ReasonCredentialInUse, "default/holder")
	writePodToken(newPodToken)
	n.Resume(t, "kubelet")

	c.expectToken(t, "a token that is never reloaded", agedToken, true)
	ctx, stopRequests := context.WithCancel(t.Context())
	defer stopRequests()
	var requests wait.Group
	requests.Start(func() {
		wait.UntilWithContext(ctx, func(ctx context.Context) { _ = sendWithToken(ctx, n, agedToken) }, time.Second)
	})
	c.expectRefusal(t, serviceAccountKey, rotate.Complete, rotate.ReasonCredentialInUse, "does not reload its token file")
	stopRequests()
	requests.Wait()

	newKey := n.ReadFile(t, signingKeyPath)
	c.loadSigningKey(t, oldKey)
	c.expectRefusal(t, serviceAccountKey, rotate.Complete, rotate.ReasonCredentialInUse, "the service-account key has ID")
	c.loadSigningKey(t, newKey)

	testutil.NoError(t, c.runPhase(t, serviceAccountKey, rotate.Complete))
	c.expectToken(t, "the pod's old token", oldPodToken, false)
	c.expectToken(t, "the pod's new token", newPodToken, true)
}
