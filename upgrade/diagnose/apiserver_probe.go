package diagnose

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"slices"
	"strconv"
	"sync"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/skew"
)

// apiServer is the result of probing one address.
type apiServer struct {
	address, node string
	// fromCaller means that address is in Cluster.APIServers, and fromManifest that it is in a machine's
	// manifest. Such an address must respond. One that was discovered through the API may be unroutable.
	fromCaller, fromManifest bool
	// k3sMachine is set if the server was probed at the local address of that machine.
	k3sMachine *machineState

	// probed is false if there was no safe way to connect. err is the error of GET /version.
	probed  bool
	err     error
	version skew.Version
	// emulated is zero unless the server emulates an older minor.
	emulated           skew.Version
	servingCertificate *certificate

	// failedChecks names the failed readiness checks, or else holds the error of GET /readyz.
	failedChecks []string
	// readyzErr is set if /readyz is forbidden or not served, so that readiness is unknown.
	readyzErr error

	// signingKeys are the public keys with which the server verifies service-account tokens.
	signingKeys    []publicKey
	signingKeysErr error

	deprecatedAPIs []deprecatedAPI
	metricsErr     error
}

func (s *apiServer) hasResponded() bool { return s != nil && s.probed && s.err == nil }

// discoverAPIServers probes the apiservers that have a mirror pod or are endpoints of the Service "kubernetes".
func (o *observer) discoverAPIServers(ctx context.Context, client kubernetes.Interface) error {
	var probes sync.WaitGroup
	defer probes.Wait()
	mirrorPods, err := client.CoreV1().Pods(metav1.NamespaceSystem).
		List(ctx, metav1.ListOptions{LabelSelector: "component=" + string(skew.APIServer)})
	if err != nil {
		return err
	}
	hasMirrorPod := map[string]bool{}
	for _, pod := range mirrorPods.Items {
		if address := parseAdvertisedAddress(&pod); address != "" {
			hasMirrorPod[address] = true
			probes.Go(func() { o.probeAPIServer(ctx, apiServer{address: address, node: pod.Spec.NodeName}, nil) })
		}
	}
	slice, err := client.DiscoveryV1().EndpointSlices(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
	if err != nil || len(slice.Ports) == 0 || slice.Ports[0].Port == nil {
		return ignoreNotFound(err)
	}
	for _, endpoint := range slice.Endpoints {
		for _, ip := range endpoint.Addresses {
			if address := net.JoinHostPort(ip, strconv.Itoa(int(*slice.Ports[0].Port))); !hasMirrorPod[address] {
				probes.Go(func() { o.probeAPIServer(ctx, apiServer{address: address}, nil) })
			}
		}
	}
	return nil
}

// parseAdvertisedAddress returns the host:port that an apiserver's pod advertises, or "".
func parseAdvertisedAddress(pod *corev1.Pod) string {
	flags := parsePodFlags(pod)
	if ip := flags["advertise-address"]; ip != "" && flags["secure-port"] != "" {
		return net.JoinHostPort(ip, flags["secure-port"])
	}
	return pod.Annotations["kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint"]
}

// probeAPIServer adds s to o.apiServers and probes it at its own address, through dial if that is not nil.
// If another task has already added the address, it only merges the node and origin of s into that entry.
func (o *observer) probeAPIServer(ctx context.Context, s apiServer, dial dialFunc) {
	o.mu.Lock()
	if index := slices.IndexFunc(o.apiServers, func(other *apiServer) bool { return other.address == s.address }); index >= 0 {
		existing := o.apiServers[index]
		existing.node = max(existing.node, s.node)
		existing.fromCaller, existing.fromManifest = existing.fromCaller || s.fromCaller, existing.fromManifest || s.fromManifest
		o.mu.Unlock()
		return
	}
	config := o.newDirectConfig(&s, dial)
	o.apiServers = append(o.apiServers, &s)
	o.mu.Unlock()
	if config == nil {
		return
	}
	conn, err := o.newConnection(config)
	if err != nil {
		s.probed, s.err = true, err
		return
	}
	defer conn.close()
	if s.fetchVersion(ctx, conn); s.hasResponded() {
		o.directProbeSucceeded.Store(true)
		var tasks sync.WaitGroup
		tasks.Go(func() { s.fetchDeprecatedAPIs(ctx, conn, o.upgrade.To) })
		tasks.Go(func() { s.fetchSigningKeys(ctx, conn) })
		s.fetchReadiness(ctx, conn)
		tasks.Wait()
	}
}

func (s *apiServer) fetchVersion(ctx context.Context, conn *connection) {
	s.probed = true
	info := new(version.Info)
	if request := conn.newGetRequest("/version"); request == nil {
		info, s.err = conn.client.Discovery().ServerVersion()
	} else {
		s.err = fetchJSON(ctx, request, info)
	}
	s.servingCertificate = conn.servingCertificate.Load()
	if verificationErr, ok := errors.AsType[*tls.CertificateVerificationError](s.err); ok {
		s.servingCertificate = &certificate{chain: verificationErr.UnverifiedCertificates}
	}
	if s.err == nil {
		s.version = parseVersion(skew.APIServer, info.GitVersion)
		s.emulated = normalizeEmulated(parseVersion(skew.APIServer, info.EmulationMajor+"."+info.EmulationMinor), s.version)
	}
}

func (s *apiServer) fetchReadiness(ctx context.Context, conn *connection) {
	err := kubeutil.CheckReadyz(ctx, conn.client.Discovery().RESTClient())
	switch readyzErr, ok := errors.AsType[*kubeutil.ReadyzError](err); {
	case err == nil, apierrors.IsForbidden(err), apierrors.IsNotFound(err):
		s.readyzErr = err
	case ok && len(readyzErr.FailedChecks) > 0:
		s.failedChecks = readyzErr.FailedChecks
	default:
		s.failedChecks = []string{summarizeError(err)}
	}
}

func (s *apiServer) fetchSigningKeys(ctx context.Context, conn *connection) {
	if request := conn.newGetRequest("/openid/v1/jwks"); request != nil {
		var keySet jsonWebKeySet
		s.signingKeysErr = fetchJSON(ctx, request, &keySet)
		s.signingKeys = keySet.parseKeys()
	}
}
