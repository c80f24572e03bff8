package redfish

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/quorate-go/quorate/eviction/internal/power"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	maxResponseSize  = 4 << 20
	maxRedirectCount = 3
	maxQuotedLength  = 200
)

// client sends the requests of one operation. It uses basic authentication, because a session that a crash leaves open
// would occupy one of the BMC's few.
type client struct {
	bmc     BMC
	address *url.URL
	http    *http.Client
}

// newHTTPClient returns a client that uses no proxy, and follows only a redirect that keeps the origin and the method.
func newHTTPClient(config *tls.Config) *http.Client {
	return &http.Client{
		Transport: &http.Transport{TLSClientConfig: config},
		CheckRedirect: func(next *http.Request, previous []*http.Request) error {
			first := previous[0]
			if len(previous) > maxRedirectCount || next.Method != first.Method || !hasSameOrigin(next.URL, first.URL) {
				return http.ErrUseLastResponse
			}
			return nil
		},
	}
}

func hasSameOrigin(a, b *url.URL) bool {
	return a.Scheme == b.Scheme && strings.EqualFold(a.Hostname(), b.Hostname()) && cmp.Or(a.Port(), "443") == cmp.Or(b.Port(), "443")
}

// resolveLink returns the URL of a link in a response. The credentials must not be sent to another origin.
func (c *client) resolveLink(target string) (*url.URL, error) {
	resolved, err := c.address.Parse(target)
	if err != nil || target == "" || resolved.User != nil || !hasSameOrigin(resolved, c.address) {
		return nil, power.Errorf(upgrade.NeedsOperator, "%s returned the link %q, which is not a path of this service",
			c.address, c.sanitize(target))
	}
	return resolved, nil
}

func (c *client) get(ctx context.Context, path string, result any) error {
	body, err := c.send(ctx, http.MethodGet, path, nil)
	if err == nil && json.Unmarshal(body, result) != nil {
		return power.Errorf(upgrade.Transient, "the response of %s for %s is not a Redfish resource", c.address.Host, c.sanitize(path))
	}
	return err
}

func (c *client) post(ctx context.Context, path string, parameters map[string]string) error {
	body, err := json.Marshal(parameters)
	if err == nil {
		_, err = c.send(ctx, http.MethodPost, path, body)
	}
	return err
}

// send returns the body of a successful response.
func (c *client) send(ctx context.Context, method, path string, body []byte) ([]byte, error) {
	address, err := c.resolveLink(path)
	if err != nil {
		return nil, err
	}
	request, err := http.NewRequestWithContext(ctx, method, address.String(), bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.SetBasicAuth(c.bmc.Username, c.bmc.Password)
	request.Header.Set("Accept", "application/json")
	request.Header.Set("OData-Version", "4.0")
	if body != nil {
		request.Header.Set("Content-Type", "application/json")
	}
	response, err := c.http.Do(request)
	if _, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err); isUntrusted {
		return nil, power.Errorf(upgrade.NeedsOperator, "%w", err).WithHint("configure the CA of the BMC's certificate")
	} else if err != nil {
		return nil, power.Errorf(upgrade.Transient, "%w", err).WithHint("check the BMC's address, and the network to it")
	}
	defer response.Body.Close()
	content, err := io.ReadAll(io.LimitReader(response.Body, maxResponseSize))
	if err != nil {
		return nil, power.Errorf(upgrade.Transient, "read the response of %s: %w", address, err)
	}
	if response.StatusCode/100 != 2 {
		return nil, c.newStatusError(request, response.StatusCode, content)
	}
	return content, nil
}

func (c *client) newStatusError(request *http.Request, status int, body []byte) error {
	var response struct {
		Error struct {
			Message string
			Details []struct{ Message string } `json:"@Message.ExtendedInfo"`
		}
	}
	_ = json.Unmarshal(body, &response) // The status suffices if the body is not a Redfish error.
	message := response.Error.Message
	if details := response.Error.Details; len(details) > 0 {
		message = cmp.Or(details[0].Message, message)
	}
	err := power.Errorf(upgrade.NeedsOperator, "%s %s returned status %d %s",
		request.Method, request.URL, status, c.sanitize(cmp.Or(message, http.StatusText(status))))
	switch {
	case status == http.StatusUnauthorized || status == http.StatusForbidden:
		return err.WithHint(fmt.Sprintf("check the credentials and the role of the BMC's user %q", c.bmc.Username))
	case status >= 500 || status == http.StatusTooManyRequests || status == http.StatusConflict:
		err.Class = upgrade.Transient
	}
	return err
}

// sanitize prepares text from the BMC for an error.
func (c *client) sanitize(text string) string {
	return fmt.Sprintf("%.*s", maxQuotedLength, power.MaskSecrets(text, c.bmc.Password))
}
