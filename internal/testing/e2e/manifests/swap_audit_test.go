package manifests_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

func TestSwap_DeliversBatchedAuditEvents(t *testing.T) {
	c := getSharedCluster(t)
	n := c.Node("cp1")
	var mutex sync.Mutex
	var delivered strings.Builder
	listener, err := n.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	// This webhook is slow, and discards a batch whose sender has disconnected.
	webhook := &httptest.Server{Listener: listener,
		Config: &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			batch, _ := io.ReadAll(r.Body)
			select {
			case <-r.Context().Done():
			case <-time.After(2500 * time.Millisecond):
				mutex.Lock()
				defer mutex.Unlock()
				delivered.Write(batch)
			}
		})}}
	webhook.Start()
	defer webhook.Close()
	n.WriteFile(t, "/etc/audit-test/webhook.conf", formatWebhookConfig(webhook.URL))
	n.WriteFile(t, "/etc/audit-test/policy.yaml",
		"apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, verbs: [create], resources: [{resources: [configmaps]}]}]\n")

	swapTo := func(text []byte) (killed bool) {
		err := upgrade.Pipeline{
			Steps: []upgrade.Step{manifests.Swap{
				Node: manifests.Node{Host: n.Host()}, BackupDir: "/var/backups", Pods: []manifests.Replacement{{Name: apiServer,
					New: manifests.Use(text)}},
			}},
			OnEvent: func(e upgrade.Event) { killed = killed || strings.Contains(e.Message, "force-stop the old "+apiServer) },
		}.Run(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		return killed
	}
	original := n.ReadFile(t, manifestDir+apiServer+".yaml")
	swapTo(editManifest(t, n, apiServer, addHostPath("audit", "/etc/audit-test", corev1.HostPathDirectory), addArgs("--v=1",
		"--audit-policy-file=/etc/audit-test/policy.yaml", "--audit-webhook-config-file=/etc/audit-test/webhook.conf",
		"--audit-webhook-batch-max-wait=1h")).Bytes())

	configMaps := kubernetes.NewForConfigOrDie(n.RESTConfig()).CoreV1().ConfigMaps("default")
	watch, err := configMaps.Watch(t.Context(), metav1.ListOptions{}) // It keeps the apiserver from exiting.
	if err != nil {
		t.Fatal(err)
	}
	defer watch.Stop()
	name := fmt.Sprint("audited-", time.Now().UnixNano())
	if _, err := configMaps.Create(t.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}},
		metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	if !swapTo([]byte(original)) {
		t.Error("the apiserver was not force-stopped, although it logs the end of its audit backend")
	}
	mutex.Lock()
	defer mutex.Unlock()
	if !strings.Contains(delivered.String(), name) {
		t.Errorf("the webhook has no event for ConfigMap %s in: %q", name, delivered.String())
	}
}
