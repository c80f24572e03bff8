package rotate

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	// probeUser has no permissions, so a server that authenticates it responds with 403, and otherwise with 401.
	probeUser     = "quorate:rotation-probe"
	probePath     = "/metrics"
	probeTimeout  = 10 * time.Second
	probeValidity = 10 * time.Minute
	// http2Preface is the client's connection preface with an empty SETTINGS frame. Every HTTP/2 server responds to it.
	http2Preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\x00\x00\x00\x04\x00\x00\x00\x00\x00"
)

// endpoint is a port on which a server verifies client certificates with one CA.
type endpoint struct {
	name, address string
	host          host.Host
	// commonName is the subject of the probe's certificate, and userHeader the header that a front proxy sets, if any.
	commonName, userHeader string
	// verifiesInHandshake is true for etcd. Kubernetes' servers verify the certificate in each request.
	verifiesInHandshake bool
}

// probeResult is a server's definitive response to a probe.
type probeResult struct {
	isAccepted bool
	// serverChain is not empty.
	serverChain []*x509.Certificate
}

// forEachEndpoint calls visit for each port that verifies the CA's certificates.
func (r Rotation) forEachEndpoint(ctx context.Context, credential Credential, visit func(endpoint) error) error {
	return r.forEachLayout(ctx, credential, func(l caLayout) (err error) {
		for _, e := range l.listEndpoints(credential) {
			e.host, e.commonName = l.Host, cmp.Or(e.commonName, probeUser)
			err = errors.Join(err, visit(e))
		}
		return err
	})
}

func (l caLayout) listEndpoints(credential Credential) (endpoints []endpoint) {
	firstValue := func(pod, flag string) string {
		value, _, _ := strings.Cut(l.flags[pod][flag], ",")
		return value
	}
	switch credential {
	case FrontProxyCA:
		return []endpoint{{
			name: apiServer, address: l.address, commonName: firstValue(apiServer, "requestheader-allowed-names"),
			userHeader: cmp.Or(firstValue(apiServer, "requestheader-username-headers"), "X-Remote-User"),
		}}
	case EtcdCA:
		for _, port := range []struct{ name, urlsFlag, commonNameFlag string }{
			{"etcd's client port", "advertise-client-urls", ""},
			{"etcd's peer port", "initial-advertise-peer-urls", "peer-cert-allowed-cn"},
		} {
			if parsed, err := url.Parse(firstValue(etcd, port.urlsFlag)); err != nil || parsed.Scheme != "http" {
				address := strings.TrimSuffix(strings.TrimPrefix(firstValue(etcd, port.urlsFlag), "https://"), "/")
				endpoints = append(endpoints, endpoint{
					name: port.name, address: address, commonName: firstValue(etcd, port.commonNameFlag), verifiesInHandshake: true,
				})
			}
		}
	default:
		if l.isControlPlane() {
			endpoints = append(endpoints, endpoint{name: apiServer, address: l.address})
		}
		if l.kubeletAddress != "" {
			endpoints = append(endpoints, endpoint{name: "the kubelet", address: l.kubeletAddress})
		}
	}
	return endpoints
}

// expectAccepted returns nil if the server's response to a certificate of issuer is the expected one.
func (e endpoint) expectAccepted(ctx context.Context, issuer pki.Issuer, expected bool) error {
	result, err := e.probe(ctx, issuer)
	if err != nil || result.isAccepted == expected {
		return err
	}
	verb := map[bool]string{true: "accepts", false: "rejects"}[result.isAccepted]
	return newPendingError("%s still %s the CA %q", e.name, verb, issuer.Certificate.Subject.CommonName)
}

// probe presents a new certificate of issuer on a new connection. An error means that the result is unknown.
func (e endpoint) probe(ctx context.Context, issuer pki.Issuer) (probeResult, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	config, err := e.newTLSConfig(ctx, issuer)
	if err != nil {
		return probeResult{}, err
	}
	raw, err := e.host.Dial(ctx, "tcp", e.address)
	if err != nil {
		return probeResult{}, fmt.Errorf("probe %s: %w", e.name, kubeutil.RemoveLocalPort(err))
	}
	defer raw.Close()
	defer context.AfterFunc(ctx, func() { raw.Close() })() // A connection through SSH has no deadlines.

	var result probeResult
	config.VerifyConnection = func(state tls.ConnectionState) error {
		result.serverChain = state.PeerCertificates
		return nil
	}
	result.isAccepted, err = e.sendRequest(tls.Client(raw, config))
	if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" && result.serverChain != nil {
		return result, nil
	} else if err != nil {
		return result, fmt.Errorf("probe %s: %w", e.name, kubeutil.RemoveLocalPort(cmp.Or(ctx.Err(), err)))
	}
	return result, nil
}

func (e endpoint) newTLSConfig(ctx context.Context, issuer pki.Issuer) (*tls.Config, error) {
	now, clockErr := pki.ReadClock(ctx, e.host)
	key, _, err := pki.GenerateKey(nil)
	if err := errors.Join(clockErr, err); err != nil {
		return nil, err
	}
	subject, err := asn1.Marshal(pkix.Name{CommonName: e.commonName}.ToRDNSequence())
	if err != nil {
		return nil, err
	}
	model := &x509.Certificate{RawSubject: subject, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth}}
	leaf, err := issuer.Issue(model, key.Public(), now, probeValidity)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{
		// The probe sends no secret, and its caller checks the server's certificate. A kubelet's is usually self-signed.
		InsecureSkipVerify: true,
		// Config.Certificates would omit a certificate whose issuer the server does not list.
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) {
			return &tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: key}, nil
		},
	}
	if e.verifiesInHandshake { // etcd's client port may serve only gRPC.
		config.NextProtos = []string{"h2", "http/1.1"}
	}
	return config, nil
}

// sendRequest reads a response, because in TLS 1.3 the client's handshake ends before the server has verified it.
func (e endpoint) sendRequest(conn *tls.Conn) (isAccepted bool, err error) {
	if err := conn.Handshake(); err != nil {
		return false, err
	}
	request := "GET " + probePath + " HTTP/1.1\r\nHost: " + e.address + "\r\nConnection: close\r\n"
	if e.userHeader != "" {
		request += e.userHeader + ": " + probeUser + "\r\n"
	}
	if request += "\r\n"; conn.ConnectionState().NegotiatedProtocol == "h2" {
		request = http2Preface
	}
	_, _ = io.WriteString(conn, request) // If the server has closed the connection, the read returns its alert.
	reader := bufio.NewReader(conn)
	if _, err := reader.Peek(1); err != nil || e.verifiesInHandshake {
		return err == nil, err
	}
	response, err := http.ReadResponse(reader, nil) //nolint:bodyclose // The caller closes the connection.
	switch {
	case err != nil:
		return false, err
	case !slices.Contains([]int{http.StatusOK, http.StatusUnauthorized, http.StatusForbidden}, response.StatusCode):
		return false, fmt.Errorf("%s returned %s", probePath, response.Status)
	}
	return response.StatusCode != http.StatusUnauthorized, nil
}
