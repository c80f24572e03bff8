package kubeadm_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// newSingleUseClient returns a client that opens a new HTTP/1.1 connection to the load balancer for each request.
func newSingleUseClient(tb testing.TB, c *lab.Cluster) *http.Client {
	tb.Helper()
	tlsConfig, err := rest.TLSConfigFor(c.RESTConfig())
	testutil.NoError(tb, err)
	tlsConfig.NextProtos = nil
	return &http.Client{Transport: &http.Transport{
		DialContext: c.Dial, TLSClientConfig: tlsConfig, DisableKeepAlives: true, DisableCompression: true,
		TLSNextProto: map[string]func(string, *tls.Conn) http.RoundTripper{},
	}}
}

// startWriter creates ten ConfigMaps a second. The returned function stops it, checks that every acknowledged write is
// stored, and returns the total time during which writes failed.
func startWriter(tb testing.TB, c *lab.Cluster) (stop func() time.Duration) {
	tb.Helper()
	writer, err := kubernetes.NewForConfigAndClient(&rest.Config{Host: "https://" + lab.Endpoint, QPS: -1}, newSingleUseClient(tb, c))
	testutil.NoError(tb, err)
	ctx, cancel := context.WithTimeout(tb.Context(), 20*time.Minute)
	var acknowledged []string
	var downtime time.Duration
	var writerGroup sync.WaitGroup
	writerGroup.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			started, name := time.Now(), fmt.Sprint("write-", i)
			requestCtx, cancel := context.WithTimeout(ctx, time.Second)
			err := writer.CoreV1().RESTClient().Post().Namespace("default").Resource("configmaps").MaxRetries(0).
				Body(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}).Do(requestCtx).Error()
			cancel()
			time.Sleep(100 * time.Millisecond)
			if err == nil {
				acknowledged = append(acknowledged, name)
			} else if ctx.Err() == nil {
				downtime += time.Since(started)
			}
		}
	})
	tb.Cleanup(func() { cancel(); writerGroup.Wait() })
	return func() time.Duration {
		tb.Helper()
		waitForLoadBalancer(tb, c)
		cancel()
		writerGroup.Wait()
		list, err := c.Client().CoreV1().ConfigMaps("default").List(tb.Context(), metav1.ListOptions{})
		if err != nil || len(acknowledged) == 0 {
			tb.Fatalf("%d writes were acknowledged; listing them: %v", len(acknowledged), err)
		}
		stored := map[string]bool{}
		for _, item := range list.Items {
			stored[item.Name] = true
		}
		for _, name := range acknowledged {
			if !stored[name] {
				tb.Errorf("the acknowledged write %s is lost", name)
			}
		}
		tb.Logf("%d writes acknowledged and stored; writes failed for %s", len(acknowledged), downtime)
		return downtime
	}
}

// prepareSlowList returns a function that starts a large LIST request, and reads the response slowly over duration.
func prepareSlowList(t *testing.T, c *lab.Cluster, duration time.Duration) (start func() <-chan error) {
	t.Helper()
	const itemCount, itemSize = 30, 900 << 10
	for i := range itemCount {
		big := &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("big-", i), Labels: map[string]string{"big": ""}},
			Data:       map[string]string{"x": strings.Repeat("x", itemSize)},
		}
		if _, err := c.Client().CoreV1().ConfigMaps("kube-public").Create(t.Context(), big, metav1.CreateOptions{}); err != nil {
			t.Fatal(err)
		}
	}
	return func() <-chan error {
		const url = "https://" + lab.Endpoint + "/api/v1/namespaces/kube-public/configmaps?labelSelector=big"
		response, err := newSingleUseClient(t, c).Get(url) //nolint:bodyclose // The goroutine closes it.
		testutil.NoError(t, err)
		result := make(chan error, 1)
		go func() {
			defer response.Body.Close()
			var body strings.Builder
			const chunkCount = 100
			for range chunkCount {
				time.Sleep(duration / chunkCount)
				_, _ = io.CopyN(&body, response.Body, itemCount*itemSize/chunkCount) // A truncated body fails to decode.
			}
			_, err := io.Copy(&body, response.Body)
			var list corev1.ConfigMapList
			if err == nil {
				err = json.Unmarshal([]byte(body.String()), &list)
			}
			if err == nil && len(list.Items) != itemCount {
				err = fmt.Errorf("%d items, expected %d", len(list.Items), itemCount)
			}
			result <- err
		}()
		return result
	}
}

// prepareDelayedWrite returns a function that starts a write, which an admission webhook delays by delay.
func prepareDelayedWrite(t *testing.T, c *lab.Cluster, n *lab.Node, delay time.Duration) (start func() <-chan error) {
	t.Helper()
	admissionStarted := make(chan struct{}, 1)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			t.Error(err)
			return
		}
		allowed := !*review.Request.DryRun // A denied dry run shows that the webhook is active.
		if allowed {
			admissionStarted <- struct{}{}
			time.Sleep(delay)
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: allowed}
		_ = json.NewEncoder(w).Encode(review) // A failure here fails the write.
	}))
	listener, err := n.Listen("tcp", "127.0.0.1:0")
	testutil.NoError(t, err)
	_, server.Listener = server.Listener.Close(), listener
	server.StartTLS()
	t.Cleanup(server.Close)

	metadata := metav1.ObjectMeta{Name: "delayed", Labels: map[string]string{"delayed": "yes"}}
	ca := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	webhooks := c.Client().AdmissionregistrationV1().ValidatingWebhookConfigurations()
	if _, err := webhooks.Create(t.Context(), &registrationv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: "slow"},
		Webhooks: []registrationv1.ValidatingWebhook{{
			Name: "slow.example.test", AdmissionReviewVersions: []string{"v1"},
			SideEffects: new(registrationv1.SideEffectClassNone), TimeoutSeconds: new(int32(30)),
			ClientConfig:   registrationv1.WebhookClientConfig{URL: &server.URL, CABundle: ca},
			ObjectSelector: &metav1.LabelSelector{MatchLabels: metadata.Labels},
			Rules: []registrationv1.RuleWithOperations{{
				Operations: []registrationv1.OperationType{registrationv1.Create},
				Rule:       registrationv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"secrets"}},
			}},
		}},
	}, metav1.CreateOptions{}); err != nil {
		t.Fatal(err)
	}
	secrets := c.Client().CoreV1().Secrets("default")
	lab.WaitUntil(t, "the webhook", func(ctx context.Context) error {
		_, err := secrets.Create(ctx, &corev1.Secret{ObjectMeta: metadata}, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if err == nil || !strings.Contains(err.Error(), "denied the request") {
			return fmt.Errorf("the webhook is not active: %w", err)
		}
		return nil
	})
	return func() <-chan error {
		result := make(chan error, 1)
		go func() {
			_, err := secrets.Create(t.Context(), &corev1.Secret{ObjectMeta: metadata}, metav1.CreateOptions{})
			result <- err
		}()
		<-admissionStarted
		return result
	}
}
