package kubeadm

import (
	"context"
	"crypto/x509"
	"errors"
	"io/fs"
	"path"
	"slices"
	"sync"
	"time"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade"
)

// caWarningPeriod is the remaining validity of a CA below which a renewal warns.
const caWarningPeriod = defaultValidity

// checkPKIStep rejects a renewal that could not sign every certificate. It needs no apiserver.
type checkPKIStep struct{ rolling Rolling }

func (checkPKIStep) Name() string { return checkPKIStepName }

func (p checkPKIStep) ObserveTimeout() time.Duration { return rollingPreflightStep(p).ObserveTimeout() }

func (p checkPKIStep) Next(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	r := p.rolling
	if err := r.checkReachable(ctx); err != nil {
		return upgrade.Decision{}, err
	}
	if err := checkNoRotation(ctx, r.ControlPlanes...); err != nil {
		return upgrade.Decision{}, err
	}
	check := pkiCheck{authorities: map[string]*x509.Certificate{}}
	err := forEachMachine(r.listMachines(), func(m Machine) error {
		started := time.Now()
		inventory, err := r.loadCertificates(ctx, m)
		if err != nil {
			return err
		}
		return check.addNode(inventory, started)
	})
	if err != nil {
		return upgrade.Decision{}, err
	}
	return check.findings.Decide()
}

// pkiCheck compares the CAs and the clocks of the nodes.
type pkiCheck struct {
	mu sync.Mutex
	// authorities holds the first certificate found for each CA name.
	authorities map[string]*x509.Certificate
	clocks      pki.ClockSkew
	findings    upgrade.Findings
}

// addNode checks the certificates of a node, whose clock was read after started.
func (c *pkiCheck) addNode(node nodeCertificates, started time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if skew := c.clocks.Add(node.now, started); skew > pki.BackdateDuration {
		return upgrade.Invalidf(ReasonCannotSign, "the nodes' clocks differ by %s, so a new certificate would not be valid on all of them",
			skew.Round(time.Second)).WithHint("synchronise the clocks")
	}
	for name, issuer := range node.issuers {
		ca, first := issuer.Certificate, c.authorities[name]
		switch {
		case first != nil && !slices.Equal(first.RawSubjectPublicKeyInfo, ca.RawSubjectPublicKeyInfo):
			return upgrade.Invalidf(ReasonCannotSign, "%s.crt differs from that of another control-plane node", name).
				WithHint("check that all machines belong to one cluster")
		case node.now.After(ca.NotAfter):
			return upgrade.Invalidf(ReasonCannotSign, "%s.crt expired on %s", name, ca.NotAfter.Format(time.DateOnly)).
				WithHint("check the node's clock, or replace the CA")
		case first == nil && ca.NotAfter.Sub(node.now) < caWarningPeriod:
			c.findings = append(c.findings, upgrade.Finding{
				Severity: upgrade.Warning, Reason: ReasonCannotSign, Subject: name + ".crt", Hint: "rotate the CA",
				Message: "the CA expires on " + ca.NotAfter.Format(time.DateOnly) + ", and its certificates stop working then",
			})
		}
		c.authorities[name] = ca
	}
	return nil
}

// nodeCertificates holds the certificates of one machine that a renewal can replace.
type nodeCertificates struct {
	// now is the time by the machine's clock.
	now time.Time
	// credentials have the name of their CA in CAPath. issuers holds each of those CAs.
	credentials []*pki.Credential
	issuers     map[string]pki.Issuer
}

// loadCertificates returns the kubeadm certificates of a control-plane node, and the expired certificates of the
// kubelet. A worker's issuer is that of the first control-plane node.
func (r Rolling) loadCertificates(ctx context.Context, m Machine) (result nodeCertificates, err error) {
	result.issuers = map[string]pki.Issuer{}
	if result.now, err = pki.ReadClock(ctx, m.Host); err != nil {
		return result, err
	}
	kubeletCredentials, err := loadKubeletCredentials(ctx, m.Host)
	result.credentials = slices.DeleteFunc(kubeletCredentials, func(c *pki.Credential) bool { return !result.hasExpired(c) })
	expiredCount, signer := len(result.credentials), m
	isControlPlane := slices.Contains(listNames(r.ControlPlanes), m.Name)
	if err != nil || !isControlPlane && expiredCount == 0 {
		return result, err
	}
	if !isControlPlane {
		signer = r.ControlPlanes[0]
	}
	pods, err := r.newNode(signer).observeStaticPods(ctx)
	if err == nil && isControlPlane {
		err = result.addKubeadmCredentials(ctx, m, pods)
	}
	if err != nil {
		return result, err
	}
	for _, c := range result.credentials {
		if _, isLoaded := result.issuers[c.CAPath]; !isLoaded {
			if result.issuers[c.CAPath], err = loadIssuer(ctx, signer, path.Join(pods.getCertificatesDirectory(), c.CAPath)); err != nil {
				return result, err
			}
		}
	}
	for _, c := range result.credentials[:expiredCount] {
		err = errors.Join(err, checkKubeletIdentity(c, m.Name, result.issuers[c.CAPath]))
	}
	return result, err
}

func (n nodeCertificates) hasExpired(c *pki.Credential) bool { return n.now.After(c.Chain[0].NotAfter) }

// addKubeadmCredentials omits the client certificate of an external etcd, whose CA is not kubeadm's.
func (n *nodeCertificates) addKubeadmCredentials(ctx context.Context, m Machine, pods controlPlanePods) error {
	for _, file := range pki.KubeadmFiles {
		if file.CA == pki.EtcdCA && !pods.hasPod(etcd) {
			continue
		}
		directory := pods.getCertificatesDirectory()
		if path.Ext(file.Name) == ".conf" {
			directory = path.Dir(adminKubeconfigPath)
		}
		c, err := pki.LoadCredential(ctx, m.Host, path.Join(directory, file.Name))
		if err != nil {
			return classifyRenewalError(err)
		}
		if c != nil {
			c.CAPath, n.credentials = file.CA, append(n.credentials, c)
		}
	}
	return nil
}

func loadIssuer(ctx context.Context, m Machine, caPath string) (pki.Issuer, error) {
	issuer, err := pki.LoadIssuer(ctx, m.Host, caPath)
	if errors.Is(err, fs.ErrNotExist) {
		return issuer, upgrade.Invalidf(ReasonCannotSign, "the CA's certificate or key is absent on %s: %w", m.Name, err).
			WithHint("copy it from another control-plane node; the certificates of an external CA must be renewed by that CA")
	}
	return issuer, classifyRenewalError(err)
}
