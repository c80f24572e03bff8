package kubeadm

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	// reloadTimeout covers an apiserver that misses the file event, and finds its certificate in its poll each minute.
	reloadTimeout = 3 * time.Minute
	// leaseTimeout covers the expiry of the old leader's lease.
	leaseTimeout = 3 * time.Minute
)

// verifyRenewal is done when new connections show that each server presents its renewed certificate, and that the
// apiserver accepts each renewed kubeconfig.
func (r Rolling) verifyRenewal(ctx context.Context, s upgrade.State, n Node) (upgrade.Decision, error) {
	pods, err := n.observeStaticPods(ctx)
	if err != nil || s.Planning {
		return upgrade.Done(""), err
	}
	_, credentials, err := r.newRenewal(n, pods).loadCredentials(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	addresses, connectionCount := pods.listServerAddresses(), 0
	for _, c := range credentials {
		for _, address := range addresses[c.Path] {
			served, err := fetchServedCertificate(ctx, n.host(), address)
			if err != nil {
				return upgrade.Decision{}, err
			}
			if connectionCount++; !served.Equal(c.Chain[0]) {
				return upgrade.Wait(upgrade.ReasonProgressing, "%s does not present the new %s yet", address, c.Path), nil
			}
		}
		if c.Kubeconfig != nil {
			if err := n.checkKubeconfigAccepted(ctx, pods.info, c); err != nil {
				return upgrade.Decision{}, err
			}
			connectionCount++
		}
	}
	n.reloadKubeletClient(ctx, pods.info)
	return upgrade.Done("%d new connections use the new certificates", connectionCount), nil
}

// reloadKubeletClient makes the apiserver load its new client certificate for the kubelets.
//
// client-go loads it during a handshake, and then closes every connection to a kubelet, including that one. This
// request takes the failure that the next "kubectl logs" would otherwise get, so its result is ignored. The upgrade
// headers force a new connection.
func (n Node) reloadKubeletClient(ctx context.Context, info nodeInfo) {
	if client, err := n.newClientset(ctx, info); err == nil {
		client.CoreV1().RESTClient().Get().Resource("nodes").Name(n.Name).SubResource("proxy").Suffix("healthz").
			SetHeader("Connection", "Upgrade").SetHeader("Upgrade", "websocket").MaxRetries(0).Do(ctx)
	}
}

// listServerAddresses maps the path of each serving certificate to an address at which a server presents it.
func (p controlPlanePods) listServerAddresses() map[string][]string {
	addresses := map[string][]string{podflags.Parse(p.server.Pod(), apiServer)["tls-cert-file"]: {p.info.Address}}
	file, err := p.dir.Find(etcd)
	if err != nil {
		return addresses // etcd is external.
	}
	flags := podflags.Parse(file.Manifest.Pod(), etcd)
	for fileFlag, urlFlag := range map[string]string{"cert-file": "advertise-client-urls", "peer-cert-file": "initial-advertise-peer-urls"} {
		first, _, _ := strings.Cut(flags[urlFlag], ",")
		if parsed, err := url.Parse(first); err == nil && parsed.Scheme == "https" {
			addresses[flags[fileFlag]] = append(addresses[flags[fileFlag]], parsed.Host)
		}
	}
	return addresses
}

// fetchServedCertificate returns the certificate that a server presents in a new handshake.
func fetchServedCertificate(ctx context.Context, h host.Host, address string) (served *x509.Certificate, err error) {
	ctx, cancel := context.WithTimeout(ctx, apiRequestTimeout)
	defer cancel()
	conn, err := h.Dial(ctx, "tcp", address)
	if err != nil {
		return nil, kubeutil.RemoveLocalPort(err)
	}
	defer conn.Close()
	err = tls.Client(conn, &tls.Config{
		InsecureSkipVerify: true, // Nothing is sent, and the caller compares the certificate with the file.
		VerifyConnection: func(state tls.ConnectionState) error {
			served = state.PeerCertificates[0]
			return nil
		},
	}).HandshakeContext(ctx)
	if served == nil { // An error after that is etcd's rejection of a client without a certificate.
		return nil, fmt.Errorf("TLS handshake with %s: %w", address, kubeutil.RemoveLocalPort(err))
	}
	return served, nil
}

// checkKubeconfigAccepted sends a request that every authenticated user may send, with the certificate of c.
func (n Node) checkKubeconfigAccepted(ctx context.Context, info nodeInfo, c *pki.Credential) error {
	config, err := n.loadRESTConfig(ctx, info)
	if err != nil {
		return err
	}
	user, _ := pki.SelectCurrentContext(c.Kubeconfig)
	if config.CertData, config.KeyData = user.ClientCertificateData, user.ClientKeyData; len(config.KeyData) == 0 {
		if config.KeyData, err = host.ReadFile(ctx, n.host(), resolveKubeconfigPath(c.Path, user.ClientKey), maxFileSize); err != nil {
			return err
		}
	}
	client, err := newSingleUseClientset(config)
	if err == nil {
		err = client.CoreV1().RESTClient().Get().AbsPath("/api").MaxRetries(0).Do(ctx).Error()
	}
	if err != nil {
		return fmt.Errorf("send a request with %s: %w", c.Path, err)
	}
	return nil
}

// awaitLeasesStep waits until the controller-manager and the scheduler each renew their leader lease.
// All their old processes have stopped before it, so a renewal proves that a new one is active.
type awaitLeasesStep struct{ rolling Rolling }

func (awaitLeasesStep) Name() string           { return leasesStepName }
func (awaitLeasesStep) Timeout() time.Duration { return leaseTimeout }

func (a awaitLeasesStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if s.Planning {
		return upgrade.Wait(upgrade.ReasonProgressing, "the controllers have not restarted yet"), nil
	}
	renewTimes, err := a.fetchRenewTimes(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	baseline, hasBaseline := s.Attempt(baselineAction)
	if !hasBaseline {
		return upgrade.Do(upgrade.Action{ID: baselineAction, Summary: "record the leases", Memo: renewTimes, Repeatable: true}), nil
	}
	for _, pod := range slices.Sorted(maps.Keys(renewTimes)) {
		if renewTimes[pod] == baseline.Memo[pod] {
			return upgrade.Wait(upgrade.ReasonProgressing, "no new %s holds the lease yet", pod).After(returnPollInterval), nil
		}
	}
	return upgrade.Done("the controllers are active; copy %s again wherever it is used", adminKubeconfigPath), nil
}

// fetchRenewTimes returns the renewTime of the lease of each controller that uses leader election.
func (a awaitLeasesStep) fetchRenewTimes(ctx context.Context) (map[string]string, error) {
	client, err := a.rolling.Connect(ctx)
	if err != nil {
		return nil, err
	}
	pods, err := a.rolling.newNode(a.rolling.ControlPlanes[0]).observeStaticPods(ctx)
	if err != nil {
		return nil, err
	}
	renewTimes := map[string]string{}
	for _, pod := range []string{controllerManager, scheduler} {
		file, err := pods.dir.Find(pod)
		if err != nil {
			return nil, err
		}
		flags := podflags.Parse(file.Manifest.Pod(), pod)
		if flags["leader-elect"] == "false" {
			continue
		}
		lease, err := client.CoordinationV1().Leases(cmp.Or(flags["leader-elect-resource-namespace"], metav1.NamespaceSystem)).
			Get(ctx, cmp.Or(flags["leader-elect-resource-name"], pod), metav1.GetOptions{})
		if lease, err = kubeutil.IgnoreNotFound(lease, err, "the lease of "+pod); err != nil {
			return nil, err
		}
		if lease != nil { // A scheduler's configuration file can rename the lease, or disable it.
			renewTimes[pod] = kubeutil.LeaseRenewTime(lease).Format(time.RFC3339Nano)
		}
	}
	return renewTimes, nil
}
