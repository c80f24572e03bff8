package manifests

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// minProbeTimeout allows for the network latency to the node, which the kubelet's own probes do not have.
const minProbeTimeout = 3 * time.Second

// probePod returns nil if every container of m is running in pod and passes its probe. It checks after each probe that
// the same process is still running, because with host networking another process could have responded on the port.
func (r runtimeClient) probePod(ctx context.Context, m Manifest, pod Pod) error {
	ctx, cancel := context.WithTimeout(ctx, 2*runtimeTimeout)
	defer cancel()
	spec := applyDefaults(m.Pod()).Spec
	address := "127.0.0.1"
	if !spec.HostNetwork {
		response, err := r.service.PodSandboxStatus(ctx, &cri.PodSandboxStatusRequest{PodSandboxId: pod.ID})
		if err != nil {
			return r.newUnreachableError(err)
		}
		address = cmp.Or(response.GetStatus().GetNetwork().GetIp(), address)
	}
	for index, containerSpec := range spec.Containers {
		c, _ := pod.Latest(containerSpec.Name)
		if !c.Running {
			return fmt.Errorf("container %s is not running", containerSpec.Name)
		}
		if probes := listProbes(&containerSpec); len(probes) > 0 {
			if err := r.runProbe(ctx, probes[0], m.findProbeMode(index), containerSpec, c, address); err != nil {
				return err
			}
		}
		if running, err := r.isStillRunning(ctx, c); err != nil || !running {
			return cmp.Or(err, fmt.Errorf("container %s is not running", containerSpec.Name))
		}
	}
	return nil
}

// probeMode has the probe fields that are new in Kubernetes 1.37, which an older client-go does not know.
type probeMode struct {
	HTTPGet struct{ Protocol string }
	GRPC    struct{ Mode string }
}

// findProbeMode returns the mode of the first of [listProbes] for spec.containers[index].
func (m Manifest) findProbeMode(index int) probeMode {
	var pod struct {
		Spec struct {
			Containers []struct{ ReadinessProbe, StartupProbe, LivenessProbe *probeMode }
		}
	}
	if err := json.Unmarshal(m.json, &pod); err != nil || index >= len(pod.Spec.Containers) {
		return probeMode{}
	}
	c := pod.Spec.Containers[index]
	return *cmp.Or(c.ReadinessProbe, c.StartupProbe, c.LivenessProbe, &probeMode{})
}

// newProbeTLSConfig verifies no certificate, like the kubelet's probes.
func newProbeTLSConfig() *tls.Config { return &tls.Config{InsecureSkipVerify: true} }

// isConnectionError reports whether a probe failed because the node or its runtime is unreachable. Such an error
// carries no information about the pod's health.
func isConnectionError(err error) bool {
	_, isClassified := errors.AsType[*upgrade.Error](err)
	return isClassified && upgrade.ClassOf(err) != upgrade.Invalid
}

// runProbe runs probe once against c. address is the default host of a network probe.
func (r runtimeClient) runProbe(
	ctx context.Context, probe *corev1.Probe, mode probeMode, spec corev1.Container, c Container, address string,
) error {
	ctx, cancel := context.WithTimeout(ctx, max(time.Duration(probe.TimeoutSeconds)*time.Second, minProbeTimeout))
	defer cancel()
	h := r.node.Host
	switch {
	case probe.HTTPGet != nil:
		get := probe.HTTPGet
		return runHTTPProbe(ctx, h, get, mode, resolveProbeAddress(spec, cmp.Or(get.Host, address), get.Port))
	case probe.TCPSocket != nil:
		conn, err := h.Dial(ctx, "tcp", resolveProbeAddress(spec, cmp.Or(probe.TCPSocket.Host, address), probe.TCPSocket.Port))
		if err != nil {
			return err
		}
		return conn.Close()
	case probe.GRPC != nil:
		transportCredentials := insecure.NewCredentials()
		if mode.GRPC.Mode == "TLS" {
			transportCredentials = credentials.NewTLS(newProbeTLSConfig())
		}
		conn, err := dialGRPC(h, "tcp", resolveProbeAddress(spec, address, intstr.FromInt32(probe.GRPC.Port)), transportCredentials)
		if err != nil {
			return err
		}
		defer conn.Close()
		response, err := healthpb.NewHealthClient(conn).Check(ctx, &healthpb.HealthCheckRequest{Service: ptr.Deref(probe.GRPC.Service, "")})
		if err == nil && response.GetStatus() != healthpb.HealthCheckResponse_SERVING {
			return fmt.Errorf("the gRPC health check returned %s", response.GetStatus())
		}
		return err
	default:
		_, err := r.execInContainer(ctx, c, probe.Exec.Command)
		return err
	}
}

func resolveProbeAddress(spec corev1.Container, address string, port intstr.IntOrString) string {
	for _, named := range spec.Ports {
		if port.Type == intstr.String && named.Name == port.StrVal {
			return net.JoinHostPort(address, strconv.Itoa(int(named.ContainerPort)))
		}
	}
	return net.JoinHostPort(address, port.String())
}

func runHTTPProbe(ctx context.Context, h host.Host, get *corev1.HTTPGetAction, mode probeMode, address string) error {
	url := strings.ToLower(string(get.Scheme)) + "://" + address + "/" + strings.TrimPrefix(get.Path, "/")
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	for _, header := range get.HTTPHeaders {
		request.Header.Add(header.Name, header.Value)
	}
	request.Host = cmp.Or(request.Header.Get("Host"), request.Host)
	transport := http.Transport{DialContext: h.Dial, DisableKeepAlives: true, TLSClientConfig: newProbeTLSConfig()}
	if mode.HTTPGet.Protocol == "HTTP2" {
		transport.Protocols = new(http.Protocols)
		transport.Protocols.SetUnencryptedHTTP2(true)
	}
	response, err := transport.RoundTrip(request)
	if isConnectionError(err) {
		return err
	} else if err != nil {
		// err contains the local port, which would change the Wait message at every poll.
		return fmt.Errorf("GET %s got no response", url)
	}
	defer response.Body.Close()
	if response.StatusCode < http.StatusBadRequest {
		return nil
	}
	body, _ := io.ReadAll(io.LimitReader(response.Body, 64<<10)) // The body only adds detail.
	for line := range strings.Lines(string(body)) {
		if failedCheck, ok := strings.CutPrefix(line, "[-]"); ok {
			return fmt.Errorf("GET %s returned status %d: %.200s", url, response.StatusCode, strings.TrimSpace(failedCheck))
		}
	}
	return fmt.Errorf("GET %s returned status %d", url, response.StatusCode)
}
