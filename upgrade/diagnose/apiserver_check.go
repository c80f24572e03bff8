package diagnose

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net/url"
	"slices"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

func (s *apiServer) name() string { return cmp.Or(s.node, s.address) }

func (s *apiServer) subject() string {
	if s.node == "" {
		return "kube-apiserver at " + s.address
	}
	return fmt.Sprintf("kube-apiserver on %s (%s)", s.node, s.address)
}

func (o Observation) endpointSubject() string {
	if u, err := url.Parse(o.endpoint.address); err == nil && u.Host != "" {
		return "the API at " + u.Host
	}
	return "the API"
}

func (o Observation) hasDirectResponse() bool {
	return slices.ContainsFunc(o.apiServers, (*apiServer).hasResponded)
}

// listProbedAPIServers returns the apiservers whose probe result is evidence of their health. If no
// address responds, the discovered ones are assumed to be unroutable, as on a managed cluster, and are omitted.
func (o Observation) listProbedAPIServers() []*apiServer {
	routable := o.hasDirectResponse()
	return slices.DeleteFunc(slices.Clone(o.apiServers), func(s *apiServer) bool {
		return !s.probed || !routable && !s.fromCaller && !s.fromManifest
	})
}

// checkAPIServers checks each apiserver, and then the kubeconfig's endpoint.
func (o Observation) checkAPIServers() []fault {
	var faults []fault
	var readyNames []string
	for _, s := range o.listProbedAPIServers() {
		if s.hasResponded() && len(s.failedChecks) == 0 {
			readyNames = append(readyNames, s.name())
		}
		faults = append(faults, s.checkProbe(s.name(), scopeInstance, upgrade.Finding{
			Reason: ReasonAPIServerDown, Subject: s.subject(), Hint: "check the kube-apiserver process and its log on that machine",
		})...)
	}
	if o.endpoint == nil {
		return faults
	}
	unavailable := upgrade.Finding{
		Reason: ReasonAPIUnavailable, Subject: o.endpointSubject(),
		Hint: "check the server address in the kubeconfig; then run this check on a control-plane machine",
	}
	if len(readyNames) > 0 {
		unavailable.Hint = "check the load balancer; these apiservers are ready: " + kubeutil.JoinNames(readyNames, 5)
	}
	endpoint := *o.endpoint
	if o.hasDirectResponse() {
		// The endpoint's readiness duplicates that of whichever apiserver the load balancer chose.
		endpoint.failedChecks, endpoint.readyzErr = nil, nil
	}
	for _, f := range endpoint.checkProbe("", scopeCluster, unavailable) {
		// While one apiserver is ready, the failure of another does not explain an unavailable endpoint.
		f.mayBeSymptom = f.mayBeSymptom && (len(readyNames) == 0 || f.Layer == LayerCertificates)
		faults = append(faults, f)
	}
	return faults
}

// checkProbe returns at most one fault for the probe result. unreachable has the
// subject of that fault, and the reason and hint to use if the server did not respond.
func (s *apiServer) checkProbe(node string, faultScope scope, unreachable upgrade.Finding) []fault {
	f, layer := unreachable, LayerCertificates
	f.Severity = upgrade.Critical
	invalidErr, isInvalid := errors.AsType[x509.CertificateInvalidError](s.err)
	verificationErr, isUnverified := errors.AsType[*tls.CertificateVerificationError](s.err)
	switch {
	case isInvalid && invalidErr.Reason == x509.Expired:
		f.Reason, f.Hint = ReasonCertificateExpired, "check the clocks; renew the certificate, and restart the server"
		f.Message = fmt.Sprintf("the serving certificate is valid only from %s to %s",
			formatTime(invalidErr.Cert.NotBefore), formatTime(invalidErr.Cert.NotAfter))
	case isUnverified:
		f.Reason, f.Message = ReasonCertificateUntrusted, verificationErr.Err.Error()
		f.Hint = "compare the server's CA with the CA in the kubeconfig and on the other servers"
	case apierrors.IsUnauthorized(s.err):
		f.Reason, f.Message = ReasonCredentialsRejected, "the server rejects the kubeconfig's credentials (401 Unauthorized)"
		f.Hint = "generate a new kubeconfig; if only one server rejects it, check that server's client CA"
	case s.err != nil:
		layer, f.Message = LayerAPIServer, summarizeError(s.err)
	case len(s.failedChecks) > 0:
		layer, f.Reason = LayerAPIServer, ReasonAPIServerNotReady
		f.Message = "readiness check failed: " + kubeutil.JoinNames(s.failedChecks, 5)
		f.Hint = "if the etcd check failed, check the datastore; otherwise read the apiserver's log"
	case s.readyzErr != nil:
		return newFaults(LayerAPIServer, node, upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonNotChecked, Subject: f.Subject,
			Message: "readiness is unknown: " + summarizeError(s.readyzErr),
			Hint:    "grant get on the non-resource URL /readyz",
		})
	default:
		return nil
	}
	return []fault{
		newFault(layer, node, f).asSymptom(faultScope).withAffectedLayers(listAffectedLayers(layer)...).withSymptomReasons(f.Reason),
	}
}
