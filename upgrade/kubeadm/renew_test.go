package kubeadm

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestCheckKubeletIdentity_AcceptsOnlyTheNodesOwnCertificate(t *testing.T) {
	f := pkiFixture{t: t}
	ca, _, _ := f.issuePair("ca", pki.Issuer{})
	otherCA, _, _ := f.issuePair("ca", pki.Issuer{})
	for name, c := range map[string]struct {
		issuer            pki.Issuer
		commonName, group string
		isAccepted        bool
	}{
		"own":           {ca, "system:node:w1", "system:nodes", true},
		"another CA":    {otherCA, "system:node:w1", "system:nodes", false},
		"another node":  {ca, "system:node:w2", "system:nodes", false},
		"another group": {ca, "system:node:w1", "system:masters", false},
	} {
		subject := testutil.Must(asn1.Marshal(pkix.Name{CommonName: c.commonName, Organization: []string{c.group}}.ToRDNSequence()))
		leaf := testutil.Must(c.issuer.Issue(&x509.Certificate{RawSubject: subject}, ca.Certificate.PublicKey, time.Now(), time.Hour))
		err := checkKubeletIdentity(&pki.Credential{Chain: []*x509.Certificate{leaf}}, "w1", ca)
		testutil.ExpectEqual(t, name, c.isAccepted, err == nil)
	}
}

func TestPKICheck_ComparesNodes(t *testing.T) {
	f := pkiFixture{t: t}
	ca, _, _ := f.issuePair("ca", pki.Issuer{}) // It expires in an hour.
	otherCA, _, _ := f.issuePair("ca", pki.Issuer{})
	for name, c := range map[string]struct {
		firstOffset, secondOffset time.Duration
		secondCA                  pki.Issuer
		isAccepted                bool
	}{
		"equal":                  {0, 0, ca, true},
		"only the caller is off": {30 * time.Minute, 30 * time.Minute, ca, true},
		"clock skew":             {0, -time.Hour, ca, false},
		"expired CA":             {2 * time.Hour, 2 * time.Hour, ca, false},
		"another cluster":        {0, 0, otherCA, false},
	} {
		check := pkiCheck{authorities: map[string]*x509.Certificate{}}
		addNode := func(offset time.Duration, issuer pki.Issuer) error {
			now := time.Now()
			return check.addNode(nodeCertificates{now: now.Add(offset), issuers: map[string]pki.Issuer{"ca": issuer}}, now)
		}
		err := errors.Join(addNode(c.firstOffset, ca), addNode(c.secondOffset, c.secondCA))
		testutil.ExpectEqual(t, name, c.isAccepted, !errors.Is(err, ReasonCannotSign))
	}
}
