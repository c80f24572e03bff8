package diagnose

import (
	"crypto/rand"
	"crypto/rsa"
	"database/sql"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/keyutil"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/sqlite"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// TestObserve_TwoServersOnKine simulates a k3s upgrade with several simultaneous failures.
func TestObserve_TwoServersOnKine(t *testing.T) {
	t.Parallel()
	ctx, dir := t.Context(), t.TempDir()
	file := filepath.Join(dir, "state.db")
	kine := kinetest.Start(t, kinetest.SQLite(file))
	first := lab.StartAPIServer(t, lab.APIServerOptions{
		Version: lab.Old, EtcdServers: []string{kine.URL}, Args: []string{"--runtime-config=storage.k8s.io/v1beta1=true"},
	})
	cluster := diagnose.Cluster{
		Config: first.RESTConfig(), APIServers: []string{parseAddress(first)},
		Datastore: testutil.Must(datastore.Open(testutil.Must(datastore.ParseEndpoint(kinetest.SQLite(file),
			datastore.EndpointOptions{})), sqlite.Driver{})),
	}
	core := first.Client().CoreV1()
	testutil.Must(core.ServiceAccounts("default").Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "ci"}},
		metav1.CreateOptions{}))
	createTokenSecret := func(name string, signer *lab.APIServer) string {
		token := testutil.Must(signer.Client().CoreV1().ServiceAccounts("default").CreateToken(ctx, "ci",
			&authenticationv1.TokenRequest{}, metav1.CreateOptions{})).Status.Token
		testutil.Must(core.Secrets("default").Create(ctx, &corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{corev1.ServiceAccountNameKey: "ci"}},
			Type:       corev1.SecretTypeServiceAccountToken, StringData: map[string]string{"token": token},
		}, metav1.CreateOptions{}))
		return token
	}
	token := createTokenSecret("current", first)
	waitForReport(t, cluster, defaultOptions, "")

	testDocumentedRole(t, first, cluster, token)

	// The upgraded server starts with a different CA and signing key.
	key := filepath.Join(dir, "sa.key")
	testutil.NoError(t, keyutil.WriteKey(key,
		testutil.Must(keyutil.MarshalPrivateKeyToPEM(testutil.Must(rsa.GenerateKey(rand.Reader, 2048))))))
	second := lab.StartAPIServer(t, lab.APIServerOptions{
		EtcdServers: first.EtcdServers, Args: []string{"--service-account-key-file=" + key, "--service-account-signing-key-file=" + key},
	})
	stale := createTokenSecret("stale", second)
	cordoned := newReadyNode("s2", lab.Old+"+k3s1")
	cordoned.Spec.Unschedulable = true
	testutil.Must(core.Nodes().Create(ctx, cordoned, metav1.CreateOptions{}))
	cluster.APIServers = append(cluster.APIServers, parseAddress(second))
	untrusted := "CertificateUntrusted kube-apiserver at " + parseAddress(second)
	r := waitForReport(t, cluster, defaultOptions, untrusted,
		"TokenSecretStale token Secrets: no apiserver has the key that signed default/stale", "NodeCordoned node s2")
	if text := r.String(); strings.Contains(text, "default/current") || strings.Contains(text, stale) {
		t.Errorf("the report names a valid Secret, or contains a token:\n%s", text)
	}

	// With both servers trusted, their keys can be compared, and the second one's token verifies.
	trusting := cluster
	trusting.Config = first.RESTConfig()
	trusting.Config.CAData = append(trusting.Config.CAData, second.RESTConfig().CAData...)
	trusting.Config.Wrap(newAdminTokenWrapper(second))
	if r := waitForReport(t, trusting, defaultOptions, "SigningKeyDiffers"); r.Plain().Has(diagnose.ReasonTokenStale) {
		t.Errorf("expected no stale token, got\n%v", r)
	}
	second.Stop()
	cluster.APIServers = cluster.APIServers[:1]

	// A locked database is in the lowest layer, so it precedes the other findings.
	db := testutil.Must(sql.Open("sqlite", file+"?_pragma=busy_timeout(60000)"))
	defer db.Close()
	conn := testutil.Must(db.Conn(ctx))
	defer conn.Close()
	testutil.Must(conn.ExecContext(ctx, "BEGIN IMMEDIATE"))
	cluster.DatastoreOptions.WriteProbe = true
	waitForReport(t, cluster, defaultOptions, "DatastoreLocked")

	first.Stop()
	cmd := exec.CommandContext(ctx, testbin.Example(t, "doctor"), "--remote", "--kubeconfig", first.Kubeconfig,
		"--datastore-endpoint", "sqlite://"+file+".lost")
	out, _ := cmd.CombinedOutput()
	text := string(out)
	if cmd.ProcessState.ExitCode() != 1 || !strings.Contains(text, "1. datastore") ||
		!strings.Contains(text, "[APIUnavailable] (caused by 1)") {
		t.Errorf("exit %d with\n%s", cmd.ProcessState.ExitCode(), out)
	}
}

func parseAddress(server *lab.APIServer) string { return strings.TrimPrefix(server.URL, "https://") }

// testDocumentedRole checks that forbidden reads are reported, and that the ClusterRole in the docs is sufficient.
// token belongs to the service account default/ci.
func testDocumentedRole(t *testing.T, server *lab.APIServer, cluster diagnose.Cluster, token string) {
	limited, upgradeOptions := cluster, diagnose.Options{Upgrade: diagnose.Upgrade{To: mustParseVersion(lab.New)}}
	limited.Config = server.RESTConfig()
	limited.Config.BearerToken = token
	waitForReport(t, limited, defaultOptions, "NotChecked the API at "+parseAddress(server)+": could not read nodes")
	_, manual, _ := strings.Cut(string(testutil.Must(os.ReadFile(filepath.Join(testutil.Must(testbin.Root()),
		"docs/diagnose.md")))), "```yaml")
	manual, _, _ = strings.Cut(manual, "```")
	var role rbacv1.ClusterRole
	testutil.NoError(t, yaml.UnmarshalStrict([]byte(manual), &role))
	testutil.Must(server.Client().RbacV1().ClusterRoles().Create(t.Context(), &role, metav1.CreateOptions{}))
	testutil.Must(server.Client().RbacV1().ClusterRoleBindings().Create(t.Context(), &rbacv1.ClusterRoleBinding{
		ObjectMeta: role.ObjectMeta, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: role.Name},
		Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Namespace: "default", Name: "ci"}},
	}, metav1.CreateOptions{}))
	waitForReport(t, limited, upgradeOptions, "")

	testutil.Must(server.Client().StorageV1beta1().VolumeAttributesClasses().List(t.Context(), metav1.ListOptions{}))
	waitForReport(t, limited, upgradeOptions, "RemovedAPIRequested storage.k8s.io/v1beta1 volumeattributesclasses")
}

func newAdminTokenWrapper(s *lab.APIServer) func(http.RoundTripper) http.RoundTripper {
	return func(next http.RoundTripper) http.RoundTripper {
		return roundTripperFunc(func(r *http.Request) (*http.Response, error) {
			if "https://"+r.URL.Host == s.URL {
				r = r.Clone(r.Context())
				r.Header.Set("Authorization", "Bearer "+s.RESTConfig().BearerToken)
			}
			return next.RoundTrip(r)
		})
	}
}
