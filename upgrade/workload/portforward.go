package workload

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"time"

	"github.com/moby/spdystream"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// dialPod opens a port-forward to a pod in kube-system, through the apiserver and the pod's
// kubelet. It does not use client-go's dialers, because they wait for both without a context.
func (c *Cluster) dialPod(ctx context.Context, pod, port string) (net.Conn, error) {
	conn, err := c.upgradeToSPDY(ctx, pod)
	if err != nil {
		return nil, err
	}
	session, err := spdystream.NewConnection(conn, false)
	if err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	t := &tunnel{sessionConn: conn}
	t.goroutines.Go(func() { session.Serve(func(incoming *spdystream.Stream) { _ = incoming.Refuse() }) })
	for _, streamType := range []string{corev1.StreamTypeError, corev1.StreamTypeData} { // The kubelet requires both.
		headers := http.Header{}
		headers.Set(corev1.StreamType, streamType)
		headers.Set(corev1.PortHeader, port)
		headers.Set(corev1.PortForwardRequestIDHeader, "0")
		if err := t.openStream(ctx, session, headers); err != nil {
			_ = t.Close()
			return nil, err
		}
	}
	errorStream, dataStream := t.streams[0], t.streams[1]
	t.Conn = dataStream
	t.goroutines.Go(func() { _, _ = io.Copy(io.Discard, errorStream) }) // Unread data would block the whole session.
	return t, nil
}

// upgradeToSPDY sends the pod's portforward request, and returns the upgraded connection.
func (c *Cluster) upgradeToSPDY(ctx context.Context, pod string) (net.Conn, error) {
	var rawConn net.Conn
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { rawConn = info.Conn }})
	url := c.Client.CoreV1().RESTClient().Post().
		Namespace(metav1.NamespaceSystem).Resource("pods").Name(pod).SubResource("portforward").URL()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url.String(), nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Connection", "Upgrade")
	req.Header.Set("Upgrade", "SPDY/3.1")
	req.Header.Set("X-Stream-Protocol-Version", "portforward.k8s.io")
	resp, err := c.upgradeClient.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode != http.StatusSwitchingProtocols || rawConn == nil {
		_ = resp.Body.Close()
		return nil, errors.New("apiserver returned " + resp.Status)
	}
	return upgradedConn{rawConn, resp.Body}, nil
}

// upgradedConn reads through the response's body, which may have buffered the first bytes of the SPDY session.
type upgradedConn struct {
	net.Conn
	body io.Reader
}

func (u upgradedConn) Read(p []byte) (int, error) { return u.body.Read(p) }

// tunnel is the data stream of a session that carries one port-forward.
type tunnel struct {
	net.Conn
	sessionConn net.Conn
	streams     []*spdystream.Stream
	goroutines  sync.WaitGroup
}

func (t *tunnel) openStream(ctx context.Context, session *spdystream.Connection, headers http.Header) error {
	stream, err := session.CreateStream(headers, nil, false)
	if err != nil {
		return err
	}
	t.streams = append(t.streams, stream)
	for { // Stream.Wait observes neither a context nor the end of the session, so poll.
		if err := stream.WaitTimeout(50 * time.Millisecond); !errors.Is(err, spdystream.ErrTimeout) {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-session.CloseChan():
			return io.ErrUnexpectedEOF
		default:
		}
	}
}

// Close closes the session's connection before it resets the streams, so that an unresponsive peer cannot block it.
func (t *tunnel) Close() error {
	err := t.sessionConn.Close()
	for _, stream := range t.streams {
		_ = stream.Reset()
	}
	t.goroutines.Wait()
	return err
}
