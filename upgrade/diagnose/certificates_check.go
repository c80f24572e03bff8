package diagnose

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	expiryWarningPeriod = 30 * 24 * time.Hour
	// maxClockSkew is how far the local clock may be behind that of a certificate's issuer.
	maxClockSkew = 5 * time.Minute
)

// fileRole describes the purpose of a certificate or key file. An unknown file has the zero role.
type fileRole struct {
	// required means that the cluster uses the file. Findings about any other file are at most warnings.
	required         bool
	renewedByKubeadm bool
	renewedByRestart bool
	// layer is the layer that fails if the file is invalid, or "".
	layer Layer
}

// fileRoles is keyed by [certificate.name]. It covers kubeadm, k3s and RKE2.
var fileRoles = map[string]fileRole{
	"etcd/server.crt":              {required: true, renewedByKubeadm: true, layer: LayerDatastore},
	"etcd/peer.crt":                {required: true, renewedByKubeadm: true, layer: LayerDatastore},
	"apiserver-etcd-client.crt":    {required: true, renewedByKubeadm: true, layer: LayerDatastore},
	"apiserver.crt":                {required: true, renewedByKubeadm: true, layer: LayerAPIServer},
	"controller-manager.conf":      {required: true, renewedByKubeadm: true, layer: LayerControllers},
	"scheduler.conf":               {required: true, renewedByKubeadm: true, layer: LayerControllers},
	"admin.conf":                   {required: true, renewedByKubeadm: true},
	"apiserver-kubelet-client.crt": {required: true, renewedByKubeadm: true},
	"front-proxy-client.crt":       {required: true, renewedByKubeadm: true},
	"etcd/healthcheck-client.crt":  {required: true, renewedByKubeadm: true},
	"kubelet.conf":                 {required: true, layer: LayerNodes},
	kubeletCertificateName:         {required: true, layer: LayerNodes},
	"ca.crt":                       {required: true, layer: LayerAPIServer},
	"server-ca.crt":                {required: true, layer: LayerAPIServer},
	"client-ca.crt":                {required: true, layer: LayerAPIServer},
	"etcd/ca.crt":                  {required: true, layer: LayerDatastore},
	"etcd/server-ca.crt":           {required: true, layer: LayerDatastore},
	"etcd/peer-ca.crt":             {required: true, layer: LayerDatastore},
	"front-proxy-ca.crt":           {required: true},
	"request-header-ca.crt":        {required: true},
	kubeadmSigningKeyName:          {required: true},
	k3sSigningKeyName:              {required: true},
}

func (o Observation) checkCertificates() []fault {
	faults := o.checkAPICertificates()
	keysByFile := map[string]map[string][]publicKey{}
	for _, m := range o.machines {
		faults = append(faults, o.checkCertificateUses(m)...)
		for _, c := range m.certificates {
			faults = append(faults, o.checkCertificateFile(m, c)...)
			if fileRoles[c.name].required && len(c.keys) > 0 {
				if keysByFile[c.name] == nil {
					keysByFile[c.name] = map[string][]publicKey{}
				}
				keysByFile[c.name][m.name] = c.keys
			}
		}
	}
	for name, keysByServer := range keysByFile {
		faults = append(faults, compareKeys(name, name, keysByServer)...)
	}
	for i := range faults {
		faults[i].Class = upgrade.Invalid // Waiting does not fix a certificate.
	}
	return faults
}

// checkAPICertificates checks what is known without a machine: the kubeconfig's client
// certificate, the serving certificates, and the signing keys that the apiservers publish.
func (o Observation) checkAPICertificates() []fault {
	var faults []fault
	if f, found := o.clientCertificate.checkValidity(o.clientCertificate.source, o.time, true); found {
		f.Hint = "generate a new kubeconfig; on a kubeadm node, run kubeadm certs renew admin.conf"
		faults = append(faults, newFault(LayerCertificates, "", f).withSymptomReasons(ReasonCredentialsRejected))
	}
	checkServing := func(s *apiServer, subject string) {
		if s.hasResponded() && s.servingCertificate != nil {
			if f, found := s.servingCertificate.checkValidity("the certificate served by "+subject, o.time, false); found {
				faults = append(faults, newFault(LayerCertificates, s.node, f))
			}
		}
	}
	keysByServer := map[string][]publicKey{}
	for _, s := range o.listProbedAPIServers() {
		if checkServing(s, s.subject()); len(s.signingKeys) > 0 {
			keysByServer[s.name()] = s.signingKeys
		}
	}
	if o.endpoint.hasResponded() && !o.hasDirectResponse() {
		checkServing(o.endpoint, o.endpointSubject())
	}
	return append(faults, compareKeys("the service-account keys in use", kubeadmSigningKeyName, keysByServer)...)
}

// checkValidity returns a finding if c is outside its validity period or expires soon. If shortLived
// is set, as for a certificate that is rotated automatically, "soon" is at most a twelfth of its lifetime.
func (c certificate) checkValidity(subject string, now time.Time, shortLived bool) (f upgrade.Finding, found bool) {
	if len(c.chain) == 0 {
		return f, false
	}
	f = upgrade.Finding{
		Severity: upgrade.Critical, Reason: ReasonCertificateExpired, Subject: subject,
		Hint: "renew the certificate with kubeadm certs renew, and restart the processes that use it; on k3s, only restart the service",
	}
	cert := c.chain[0]
	if c.isCA() { // A bundle is valid until its last CA expires.
		cert = slices.MaxFunc(c.chain, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
		f.Hint = "rotate the CA; renewing the certificates that it issued does not extend it"
	}
	warningPeriod := expiryWarningPeriod
	if shortLived {
		warningPeriod = min(warningPeriod, cert.NotAfter.Sub(cert.NotBefore)/12)
	}
	switch {
	case now.After(cert.NotAfter):
		f.Message = "the certificate expired on " + formatTime(cert.NotAfter)
	case now.Add(maxClockSkew).Before(cert.NotBefore):
		f.Message, f.Hint = "the certificate is not valid before "+formatTime(cert.NotBefore), "check the clocks"
	case now.Add(warningPeriod).After(cert.NotAfter):
		f.Severity, f.Reason = upgrade.Warning, ReasonCertificateExpiring
		f.Message = "the certificate expires on " + formatTime(cert.NotAfter)
	}
	return f, f.Message != ""
}

// checkCertificateFile returns at most one fault. A parse error or a bad signature takes precedence over the validity period.
func (o Observation) checkCertificateFile(m *machineState, c certificate) []fault {
	subject, role := c.source+" on "+m.name, m.findFileRole(c)
	f, found := c.checkValidity(subject, o.time, c.name == kubeletCertificateName)
	switch {
	case c.parseError != "":
		f = upgrade.Finding{
			Severity: upgrade.Critical, Reason: ReasonCertificateUnreadable, Subject: subject,
			Message: c.parseError, Hint: "restore the file from a backup or from another server",
		}
	case len(c.chain) > 0 && !c.isCA() && m.hasIssuerKeyMismatch(c.chain[0]):
		f = upgrade.Finding{
			Severity: upgrade.Critical, Reason: ReasonCertificateUntrusted, Subject: subject,
			Message: fmt.Sprintf("the certificate was signed by a CA named %q whose key differs from that of this machine's CA",
				c.chain[0].Issuer.CommonName),
			Hint: "determine which CA is the cluster's, and reissue the certificate from that CA",
		}
	case !found:
		return nil
	}
	result := newFault(LayerCertificates, m.name, f).withAffectedLayers(listAffectedLayers(role.layer)...)
	if c.name == "apiserver.crt" || c.name == "serving-kube-apiserver.crt" || c.isCA() && path.Dir(c.name) == "." {
		result = result.withSymptomReasons(f.Reason) // The apiserver's probe then fails with the same reason.
	}
	if f.Reason == ReasonCertificateUntrusted {
		result = result.asSymptom(scopeInstance) // The cause may be a CA that differs from the other servers'.
	}
	isExpiry := f.Reason == ReasonCertificateExpired || f.Reason == ReasonCertificateExpiring
	willBeRenewed := isExpiry && role.renewedByKubeadm && m.hasCAKey && !o.upgrade.Kubeadm.IsZero()
	if isExpiry && role.renewedByRestart {
		result.Hint = "restart the k3s or RKE2 service, which renews the certificate"
		willBeRenewed = o.upgrade.hasTarget()
	}
	if willBeRenewed {
		result.Hint = "the upgrade renews this certificate"
	}
	if willBeRenewed || !role.required {
		result = result.withMaxSeverity(upgrade.Warning)
	}
	return []fault{result}
}

// compareKeys reports each server whose keys for the file fileName differ from the most common set.
// Overlapping sets indicate a rotation in progress, and are only a warning. subject names the keys in a finding.
func compareKeys(subject, fileName string, keysByServer map[string][]publicKey) []fault {
	serversBySet := map[string][]string{}
	for server, keys := range keysByServer {
		set := joinFingerprints(keys)
		serversBySet[set] = append(serversBySet[set], server)
	}
	if len(serversBySet) < 2 {
		return nil
	}
	sets := slices.SortedFunc(maps.Keys(serversBySet), func(a, b string) int {
		return cmp.Or(len(serversBySet[b])-len(serversBySet[a]), cmp.Compare(slices.Min(serversBySet[a]), slices.Min(serversBySet[b])))
	})
	reason, hint := ReasonCADiffers, "determine which CA the nodes trust, copy it to the other servers, and reissue their certificates"
	affectedLayers := listAffectedLayers(fileRoles[fileName].layer)
	symptomReasons := []upgrade.Reason{ReasonCertificateUntrusted, ReasonCredentialsRejected}
	if isSigningKey(fileName) {
		reason, hint = ReasonSigningKeyDiffers, "copy the same service-account keys to every server, and restart the servers"
		affectedLayers, symptomReasons = []Layer{LayerPods}, nil
	}
	var faults []fault
	commonSet := sets[0]
	for _, set := range sets[1:] {
		severity := upgrade.Critical
		if slices.ContainsFunc(strings.Fields(set), func(fingerprint string) bool { return strings.Contains(commonSet, fingerprint) }) {
			severity = upgrade.Warning
		}
		for _, server := range serversBySet[set] {
			faults = append(faults, newFault(LayerCertificates, server, upgrade.Finding{
				Severity: severity, Reason: reason, Subject: subject + " on " + server, Hint: hint,
				Message: fmt.Sprintf("the fingerprint is %s here, but %s on %s", set, commonSet,
					kubeutil.JoinNames(serversBySet[commonSet], 3)),
			}).withAffectedLayers(affectedLayers...).withSymptomReasons(symptomReasons...))
		}
	}
	return faults
}

// joinFingerprints returns the distinct fingerprints of keys, sorted and separated by spaces.
func joinFingerprints(keys []publicKey) string {
	var fingerprints []string
	for _, key := range keys {
		fingerprints = append(fingerprints, key.fingerprint)
	}
	slices.Sort(fingerprints)
	return strings.Join(slices.Compact(fingerprints), " ")
}
