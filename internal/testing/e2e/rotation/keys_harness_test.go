package rotation_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/rotate"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

const (
	signingKeyPath       = "/etc/kubernetes/pki/sa.key"
	verificationKeysPath = "/etc/kubernetes/pki/sa.pub"
	firstConfigPath      = "/etc/kubernetes/pki/encryption-config.yaml"
	secretValue          = "plain-value-of-a-secret"
	// fastKeysConfig saves the time of generating RSA keys, and of leader elections on a single node.
	fastKeysConfig = ecdsaKeysConfig + `
controllerManager: {extraArgs: [{name: leader-elect, value: "false"}]}
scheduler: {extraArgs: [{name: leader-elect, value: "false"}]}
`
)

var (
	serviceAccountKey = []rotate.Credential{rotate.ServiceAccountKey}
	encryptionKey     = []rotate.Credential{rotate.EncryptionKey}
	bothKeys          = []rotate.Credential{rotate.ServiceAccountKey, rotate.EncryptionKey}
)

// keyCluster is a lab cluster whose keys are rotated.
type keyCluster struct{ *lab.Cluster }

func (c keyCluster) newSteps(credentials []rotate.Credential, phase rotate.Phase) []upgrade.Step {
	return newRotation(c.Cluster, phase, credentials...).Steps()
}

// runPhase runs one phase, and checks that its events and its journal hold no key.
func (c keyCluster) runPhase(tb testing.TB, credentials []rotate.Credential, phase rotate.Phase) error {
	tb.Helper()
	var output strings.Builder
	journalPath, start, keys := filepath.Join(tb.TempDir(), "journal"), time.Now(), c.listKeyMaterial(tb)
	err := upgrade.Pipeline{
		Name: "rotate", Steps: c.newSteps(credentials, phase), Journal: upgrade.FileJournal(journalPath), StepTimeout: stepTimeout,
		OnEvent: func(e upgrade.Event) {
			fmt.Fprintln(&output, e)
			if _, isBenchmark := tb.(*testing.B); !isBenchmark {
				tb.Logf("%s %5.1fs %s", phase, time.Since(start).Seconds(), e)
			}
		},
	}.Run(tb.Context())
	journal, _ := os.ReadFile(journalPath) // A rejected run saves nothing.
	for _, key := range append(keys, c.listKeyMaterial(tb)...) {
		if strings.Contains(fmt.Sprint(output.String(), string(journal), err), key) {
			tb.Errorf("the events, the journal or the error of phase %s contain a key", phase)
		}
	}
	return err
}

// listKeyMaterial returns a line of the signing key, and the encryption key of a rotation in progress.
func (c keyCluster) listKeyMaterial(tb testing.TB) []string {
	n := c.Node("cp1")
	keys := []string{strings.Split(n.ReadFile(tb, signingKeyPath), "\n")[1]}
	const recordPath = "/etc/kubernetes/rotation/encryption-key.json"
	if c.hasFile(tb, recordPath) {
		var record struct{ Data struct{ KeySecret string } }
		testutil.NoError(tb, json.Unmarshal([]byte(n.ReadFile(tb, recordPath)), &record))
		keys = append(keys, record.Data.KeySecret)
	}
	return keys
}

func (c keyCluster) hasFile(tb testing.TB, path string) bool {
	_, err := c.Node("cp1").Host().Stat(tb.Context(), path)
	if !errors.Is(err, fs.ErrNotExist) {
		testutil.NoError(tb, err)
	}
	return err == nil
}

// runWithCrashes runs one phase, and crashes the runner before and after every action.
func (c keyCluster) runWithCrashes(t *testing.T, credentials []rotate.Credential, phase rotate.Phase) {
	t.Helper()
	start := time.Now()
	steptest.Forward(t, steptest.World{
		Steps: func() []upgrade.Step { return c.newSteps(credentials, phase) }, Timeout: 10 * time.Minute,
		Done: func(t *testing.T) { t.Logf("%s with crashes took %s", phase, time.Since(start)) },
	})
}

func (c keyCluster) expectRefusal(t *testing.T, credentials []rotate.Credential, phase rotate.Phase, reason upgrade.Reason, text string) {
	t.Helper()
	before := c.snapshotFiles(t)
	if err := c.runPhase(t, credentials, phase); !errors.Is(err, reason) || !strings.Contains(err.Error(), text) {
		t.Fatalf("%s: got %v, expected %s with %q", phase, err, reason, text)
	}
	testutil.ExpectEqual(t, "the files after a refusal", before, c.snapshotFiles(t))
}

// snapshotFiles returns the digests of the keys and the rotation records of the first node.
func (c keyCluster) snapshotFiles(t *testing.T) string {
	return c.Node("cp1").Run(t, "sh", "-c", "cd /etc/kubernetes; find . -path './pki/*' -type f -o -path './rotation/*' | sort | xargs sha256sum")
}

func (c keyCluster) waitForAPI(tb testing.TB) {
	tb.Helper()
	lab.WaitUntil(tb, "the apiserver", func(ctx context.Context) error {
		_, err := c.Client().CoreV1().ServiceAccounts("default").Get(ctx, "default", metav1.GetOptions{})
		return err
	})
}

func (c keyCluster) createToken(tb testing.TB) string {
	c.waitForAPI(tb)
	return strings.TrimSpace(c.Kubectl(tb, "create", "token", "default"))
}

// sendWithToken returns nil if the node's apiserver authenticates token.
func sendWithToken(ctx context.Context, n *lab.Node, token string) error {
	config := rest.AnonymousClientConfig(n.RESTConfig())
	config.BearerToken = token
	return kubernetes.NewForConfigOrDie(config).CoreV1().RESTClient().Get().AbsPath("/api").Do(ctx).Error()
}

func (c keyCluster) expectToken(tb testing.TB, subject, token string, isValid bool) {
	tb.Helper()
	for _, n := range c.ControlPlanes() {
		if err := sendWithToken(tb.Context(), n, token); isValid && err != nil || !isValid && !apierrors.IsUnauthorized(err) {
			tb.Errorf("%s on %s: got %v, expected valid = %t", subject, n.Name, err, isValid)
		}
	}
}

// createSecrets creates the Secrets s-0 and following in the namespace default.
func (c keyCluster) createSecrets(tb testing.TB, count int) {
	tb.Helper()
	var group errgroup.Group
	group.SetLimit(32)
	for i := range count {
		group.Go(func() error {
			secret := &corev1.Secret{Name: fmt.Sprint("s-", i), StringData: map[string]string{"key": secretValue}}
			_, err := c.Client().CoreV1().Secrets("default").Create(tb.Context(), secret, metav1.CreateOptions{})
			return err
		})
	}
	testutil.NoError(tb, group.Wait())
}

// expectSecrets checks that every apiserver decrypts the Secrets of createSecrets.
func (c keyCluster) expectSecrets(tb testing.TB, count int) {
	tb.Helper()
	for _, n := range c.ControlPlanes() {
		list, err := kubernetes.NewForConfigOrDie(n.RESTConfig()).CoreV1().Secrets("default").List(tb.Context(), metav1.ListOptions{})
		testutil.NoError(tb, err)
		readCount := 0
		for _, secret := range list.Items {
			if string(secret.Data["key"]) == secretValue {
				readCount++
			}
		}
		testutil.ExpectEqual(tb, "the number of Secrets that "+n.Name+" reads", count, readCount)
	}
}

func (c keyCluster) runEtcdctl(tb testing.TB, script string) string {
	tb.Helper()
	const directory = "/etc/kubernetes/pki/etcd/"
	return c.Node("cp1").Run(tb, "env", "ETCDCTL_CACERT="+directory+"ca.crt", "ETCDCTL_CERT="+directory+"healthcheck-client.crt",
		"ETCDCTL_KEY="+directory+"healthcheck-client.key", "ETCDCTL_ENDPOINTS=https://127.0.0.1:2379",
		"etcdctl="+testbin.Etcdctl(testbin.Etcd36).Path(tb), "sh", "-c", script)
}

// readStoredPrefix returns "k8s:enc:PROVIDER:v1:KEY:" or "plain". It fails unless all values under keyPrefix agree.
func (c keyCluster) readStoredPrefix(tb testing.TB, keyPrefix string) (prefix string) {
	tb.Helper()
	var response struct{ Kvs []struct{ Key, Value []byte } }
	testutil.NoError(tb, json.Unmarshal([]byte(c.runEtcdctl(tb, "$etcdctl get -w json --prefix /registry/"+keyPrefix)), &response))
	if len(response.Kvs) == 0 {
		tb.Fatalf("etcd has no key under %s", keyPrefix)
	}
	for _, entry := range response.Kvs {
		current := "plain"
		if fields := strings.SplitAfterN(string(entry.Value), ":", 6); len(fields) == 6 && fields[0]+fields[1] == "k8s:enc:" {
			current = strings.Join(fields[:5], "")
		}
		if prefix != "" && current != prefix {
			tb.Fatalf("%s is stored as %s, but the previous value as %s", entry.Key, current, prefix)
		}
		prefix = current
	}
	return prefix
}

func (c keyCluster) expectNewEncryptionKey(tb testing.TB) {
	tb.Helper()
	if prefix := c.readStoredPrefix(tb, "secrets/"); !strings.HasPrefix(prefix, "k8s:enc:secretbox:v1:quorate-") {
		tb.Errorf("the Secrets are stored as %s", prefix)
	}
}

// copyStoredValue returns a function that writes the current bytes of key back to etcd, as a partial restore would.
func (c keyCluster) copyStoredValue(tb testing.TB, key string) (restore func()) {
	var response struct{ Kvs []struct{ Value []byte } }
	testutil.NoError(tb, json.Unmarshal([]byte(c.runEtcdctl(tb, "$etcdctl get -w json /registry/"+key)), &response))
	path := filepath.Join(tb.TempDir(), "value") // The nodes share the temporary directory.
	testutil.NoError(tb, os.WriteFile(path, response.Kvs[0].Value, 0o600))
	return func() { c.runEtcdctl(tb, "$etcdctl put /registry/"+key+" <'"+path+"'") }
}
