package kubeutil_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestNewClient_BoundsCredentialPlugin(t *testing.T) {
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, r.Header.Get("Authorization"))
	}))
	defer server.Close()
	// The plugin blocks while the marker file exists.
	marker := filepath.Join(t.TempDir(), "marker")
	testutil.NoError(t, os.WriteFile(marker, nil, 0o600))
	const script = `while [ -e "$0" ]; do sleep 0.1; done
echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "abc"}}'`
	client, err := kubeutil.NewClient(&rest.Config{
		Host: server.URL, TLSClientConfig: rest.TLSClientConfig{Insecure: true},
		ExecProvider: &clientcmdapi.ExecConfig{
			APIVersion: "client.authentication.k8s.io/v1", InteractiveMode: clientcmdapi.NeverExecInteractiveMode,
			Command: "sh", Args: []string{"-c", script, marker},
		},
	})
	testutil.NoError(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := client.Discovery().RESTClient().Get().DoRaw(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a request while the plugin blocks returned %v, expected a deadline error", err)
	}

	testutil.NoError(t, os.Remove(marker))
	body, err := client.Discovery().RESTClient().Get().DoRaw(t.Context())
	if err != nil || string(body) != "Bearer abc" {
		t.Errorf("a request after the plugin exited returned %q, %v; expected the plugin's token", body, err)
	}
}
