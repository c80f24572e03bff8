package diagnose

import (
	"crypto/x509"
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	reissueHint = "reissue the certificate (move the file away, then run kubeadm init phase certs or kubeconfig), " +
		"and restart the processes that use it"
	nodeUserPrefix = "system:node:"
)

// checkCertificateUses checks each certificate of m against the requirements of its consumer.
func (o Observation) checkCertificateUses(m *machineState) []fault {
	var faults []fault
	for _, use := range m.loadedUses {
		for _, f := range slices.Concat(use.checkFiles(m), o.checkSubject(m, use), o.checkReloaded(m, use), use.checkServer(m)) {
			f.Subject += " on " + m.name
			result := newFault(LayerCertificates, m.name, f).withMaxSeverity(use.maxSeverity)
			if f.Reason == ReasonCertificateUntrusted {
				result = result.asSymptom(scopeInstance) // The cause may be a CA that differs from the other servers'.
			}
			faults = append(faults, result.withAffectedLayers(use.affectedLayers...))
		}
	}
	return faults
}

// newReissueFinding returns a finding about the certificate of u, with the hint to reissue it.
func (u loadedUse) newReissueFinding(severity upgrade.Severity, reason upgrade.Reason, format string, args ...any) upgrade.Finding {
	return upgrade.Finding{Severity: severity, Reason: reason, Subject: u.source, Message: fmt.Sprintf(format, args...), Hint: reissueHint}
}

// checkFiles checks the key, the extended key usage, the names and the issuer.
func (u loadedUse) checkFiles(m *machineState) (findings upgrade.Findings) {
	if u.missingPath != "" {
		findings = append(findings, upgrade.Finding{
			Severity: upgrade.Critical, Reason: ReasonCertificateUnreadable, Subject: u.missingPath,
			Message: "the file does not exist, and is required for " + u.consumer,
			Hint:    "restore the file from a backup, or create it with kubeadm",
		})
	}
	if len(u.chain) == 0 {
		return findings
	}
	leaf := u.chain[0]
	if u.keyMismatch {
		findings = append(findings, u.newReissueFinding(upgrade.Critical, ReasonCertificateUnsuitable,
			"the private key of %s does not match the certificate", u.consumer))
	}
	unrestricted := len(leaf.ExtKeyUsage)+len(leaf.UnknownExtKeyUsage) == 0 || slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageAny)
	for _, usage := range u.usages {
		if !unrestricted && !slices.Contains(leaf.ExtKeyUsage, usage) {
			findings = append(findings, u.newReissueFinding(upgrade.Critical, ReasonCertificateUnsuitable,
				"the certificate lacks the extended key usage %s, which is required for %s", usage, u.consumer))
		}
	}
	for name, severity := range u.hosts {
		if leaf.VerifyHostname(name) != nil {
			findings = append(findings, u.newReissueFinding(severity, ReasonCertificateUntrusted,
				"the certificate lacks the subject alternative name %s, which is required for %s", name, u.consumer))
		}
	}
	// checkCertificateFile reports an issuer key mismatch.
	if !m.hasIssuerKeyMismatch(leaf) && !isTrusted(u.chain, u.trustedCAs) {
		findings = append(findings, u.newReissueFinding(upgrade.Critical, ReasonCertificateUntrusted,
			"the issuer %q is not in %s, which the peer of %s trusts", leaf.Issuer.CommonName, u.caPath, u.consumer))
	}
	return findings
}

// isTrusted reports whether the signatures of chain lead to one of roots, or roots is empty. It ignores validity periods.
func isTrusted(chain, roots []*x509.Certificate) bool {
	for i, c := range chain {
		if i > 0 && chain[i-1].CheckSignatureFrom(c) != nil {
			break
		}
		if slices.ContainsFunc(roots, func(root *x509.Certificate) bool { return c.Equal(root) || c.CheckSignatureFrom(root) == nil }) {
			return true
		}
	}
	return len(roots) == 0
}

// checkSubject checks that the certificate has the user or group that its consumer requires.
func (o Observation) checkSubject(m *machineState, u loadedUse) upgrade.Findings {
	if len(u.chain) == 0 {
		return nil
	}
	subject := u.chain[0].Subject
	if u.kubeconfigPath == kubeletKubeconfig {
		name, isNodeUser := strings.CutPrefix(subject.CommonName, nodeUserPrefix)
		if isNodeUser && name == m.name && slices.Contains(subject.Organization, "system:nodes") {
			return nil
		}
		// A kubelet works with an administrator's certificate, but kubeadm derives the node name from the subject.
		severity := upgrade.Warning
		if name != m.name && (isNodeUser || !o.upgrade.Kubeadm.IsZero()) {
			severity = upgrade.Critical
		}
		return upgrade.Findings{{
			Severity: severity, Reason: ReasonCertificateUnsuitable, Subject: u.source,
			Message: fmt.Sprintf("the subject is %q, but the kubelet and kubeadm upgrade require CN=%s%s,O=system:nodes",
				subject, nodeUserPrefix, m.name),
			Hint: "create kubelet.conf with kubeadm kubeconfig user --org system:nodes --client-name system:node:NAME, " +
				"and restart the kubelet",
		}}
	}
	if len(u.commonNames)+len(u.groups) == 0 || slices.Contains(u.commonNames, subject.CommonName) ||
		slices.ContainsFunc(u.groups, func(group string) bool { return slices.Contains(subject.Organization, group) }) {
		return nil
	}
	field, expected := "CN", u.commonNames
	if len(expected) == 0 {
		field, expected = "O", u.groups
	}
	return upgrade.Findings{u.newReissueFinding(u.subjectSeverity, ReasonCertificateUnsuitable,
		"the subject is %q, but %s requires %s=%s", subject, u.consumer, field, strings.Join(expected, " or "))}
}

// findServingCertificate returns the certificate that the machine's apiserver presents to every client, if that is known.
func (m *machineState) findServingCertificate() (loadedUse, bool) {
	for _, u := range m.loadedUses {
		if u.pod != nil && identifyComponent(u.pod.pod) == skew.APIServer && len(u.hosts) > 0 && len(u.chain) > 0 {
			return u, true
		}
	}
	return loadedUse{}, false
}

// checkServer verifies the certificate of the machine's apiserver as a client with the kubeconfig of u would.
func (u loadedUse) checkServer(m *machineState) (findings upgrade.Findings) {
	serving, ok := m.findServingCertificate()
	if !ok || u.server == nil {
		return nil
	}
	severity := upgrade.Warning // Any other address may be routed to other apiservers.
	if u.server.address == serving.pod.address {
		severity = upgrade.Critical
	}
	if serving.chain[0].VerifyHostname(u.server.name) != nil {
		findings = append(findings, serving.newReissueFinding(severity, ReasonCertificateUntrusted,
			"the certificate lacks the subject alternative name %s, which is the server in %s", u.server.name, u.kubeconfigPath))
	}
	if !m.hasIssuerKeyMismatch(serving.chain[0]) && !isTrusted(serving.chain, u.server.trustedCAs) {
		findings = append(findings, upgrade.Finding{
			Severity: severity, Reason: ReasonCertificateUntrusted, Subject: u.kubeconfigPath,
			Message: "certificate-authority-data does not verify " + serving.source,
			Hint:    "embed the cluster's CA in the kubeconfig, and restart the processes that use it",
		})
	}
	return findings
}

// checkReloaded reports a process that uses an older certificate than its file has.
// etcd reads its files at each handshake, and the apiserver reloads its client certificates.
func (o Observation) checkReloaded(m *machineState, u loadedUse) (findings upgrade.Findings) {
	if u.pod == nil || len(u.chain) == 0 {
		return nil
	}
	addFinding := func(format string, args ...any) {
		findings = append(findings, upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonCertificateNotLoaded, Subject: u.source,
			Message: fmt.Sprintf(format, args...), Hint: "restart " + u.pod.pod.Name + " before the older certificate expires",
		})
	}
	if container := u.pod.container; container.Running && container.Started.Before(u.embeddedAt) {
		addFinding("%s started on %s and does not reload this file, which was written on %s",
			u.consumer, formatTime(container.Started), formatTime(u.embeddedAt))
	}
	if serving, ok := m.findServingCertificate(); !ok || serving.consumer != u.consumer {
		return findings
	}
	for _, s := range o.apiServers {
		served := s.servingCertificate
		if s.address == u.pod.address && served != nil && len(served.chain) > 0 && served.chain[0].NotBefore.Before(u.chain[0].NotBefore) {
			addFinding("kube-apiserver serves an older certificate, which expires on %s", formatTime(served.chain[0].NotAfter))
		}
	}
	return findings
}
