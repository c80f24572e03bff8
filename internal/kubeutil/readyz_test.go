package kubeutil

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/fake"
	"k8s.io/client-go/rest"
)

func TestCheckReadyz_Responses(t *testing.T) {
	for _, tc := range []struct {
		status         int
		body, expected string
	}{
		{http.StatusOK, "ok", "<nil>"},
		{http.StatusForbidden, "forbidden", "/readyz returned status 403"},
		{http.StatusTooManyRequests, "", "/readyz returned status 429"},
		{
			http.StatusInternalServerError, "[+]ping ok\n[-]informer-sync failed: reason withheld\n[-]etcd failed\n",
			"/readyz returned status 500 (failed checks: etcd, informer-sync)",
		},
	} {
		requestCount := 0
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			requestCount++
			w.Header().Set("Retry-After", "1")
			http.Error(w, tc.body, tc.status)
		}))
		err := CheckReadyz(t.Context(), kubernetes.NewForConfigOrDie(&rest.Config{Host: server.URL}).RESTClient())
		server.Close()
		if fmt.Sprint(err) != tc.expected || requestCount != 1 {
			t.Errorf("got %v after %d requests, expected %s after 1", err, requestCount, tc.expected)
		}
		if actual := apierrors.IsForbidden(err); actual != (tc.status == http.StatusForbidden) {
			t.Errorf("status %d: IsForbidden = %t", tc.status, actual)
		}
	}
}

func TestCheckReadyz_FakeClientset(t *testing.T) {
	client := fake.NewClientset()
	for _, restClient := range []rest.Interface{client.CoreV1().RESTClient(), client.Discovery().RESTClient()} {
		if err := CheckReadyz(t.Context(), restClient); err != nil {
			t.Errorf("CheckReadyz(%T) = %v, expected nil", restClient, err)
		}
	}
}
