package kubeutil

import (
	"cmp"
	"fmt"
	"net/http"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

// NewClient is [kubernetes.NewForConfig] with [BoundCredentialPlugin].
func NewClient(config *rest.Config) (kubernetes.Interface, error) {
	config = rest.CopyConfig(config)
	config.UserAgent = cmp.Or(config.UserAgent, rest.DefaultKubernetesUserAgent())
	httpClient, err := NewHTTPClient(config)
	if err != nil {
		return nil, err
	}
	return kubernetes.NewForConfigAndClient(config, httpClient)
}

// NewHTTPClient is [rest.HTTPClientFor] with [BoundCredentialPlugin].
func NewHTTPClient(config *rest.Config) (*http.Client, error) {
	transport, err := rest.TransportFor(config)
	if err != nil {
		return nil, err
	}
	return &http.Client{Transport: BoundCredentialPlugin(config, transport), Timeout: config.Timeout}, nil
}

// BoundCredentialPlugin makes a request through transport return when its context ends. client-go runs the credential
// plugin of config without a context and does not expose its process, so the plugin itself keeps running.
func BoundCredentialPlugin(config *rest.Config, transport http.RoundTripper) http.RoundTripper {
	if config.ExecProvider == nil {
		return transport
	}
	return boundedTransport{transport, config.ExecProvider.Command}
}

type boundedTransport struct {
	next   http.RoundTripper
	plugin string
}

// WrappedRoundTripper lets client-go find the underlying transport.
func (t boundedTransport) WrappedRoundTripper() http.RoundTripper { return t.next }

func (t boundedTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	type result struct {
		response *http.Response
		err      error
	}
	ctx, results := request.Context(), make(chan result)
	go func() {
		response, err := t.next.RoundTrip(request.Clone(ctx))
		select {
		case results <- result{response, err}:
		case <-ctx.Done():
			if err == nil {
				_ = response.Body.Close()
			}
		}
	}()
	select {
	case r := <-results:
		return r.response, r.err
	case <-ctx.Done():
		return nil, fmt.Errorf("no response from the server or the credential plugin %s: %w", t.plugin, ctx.Err())
	}
}
