package pki

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	certutil "k8s.io/client-go/util/cert"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// BackdateDuration is the time between a certificate's notBefore and its issuance, as in kubeadm.
const BackdateDuration = 5 * time.Minute

// Issuer is a CA with its private key.
type Issuer struct {
	Certificate *x509.Certificate
	Key         crypto.PrivateKey
}

// HasCAKey reports whether a CA's key is on the node. Without it the CA is external.
func HasCAKey(ctx context.Context, h host.Host, caPath string) (bool, error) {
	_, err := h.Stat(ctx, caPath+".key")
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}

// LoadIssuer reads caPath.crt and caPath.key. Like kubeadm, it takes the first certificate of a bundle.
func LoadIssuer(ctx context.Context, h host.Host, caPath string) (Issuer, error) {
	certificatePEM, err := host.ReadFile(ctx, h, caPath+".crt", MaxFileSize)
	if err != nil {
		return Issuer{}, err
	}
	keyPEM, err := host.ReadFile(ctx, h, caPath+".key", MaxFileSize)
	if err != nil {
		return Issuer{}, err
	}
	return ParseIssuer(caPath, certificatePEM, keyPEM)
}

// ParseIssuer is like [LoadIssuer] for the content of the two files. caPath is used in errors.
func ParseIssuer(caPath string, certificatePEM, keyPEM []byte) (Issuer, error) {
	chain, err := certutil.ParseCertsPEM(certificatePEM)
	if err != nil || !chain[0].IsCA {
		return Issuer{}, NewUnreadableError(caPath+".crt", "CA certificate")
	}
	pair, err := tls.X509KeyPair(certificatePEM, keyPEM)
	if err != nil {
		return Issuer{}, upgrade.Errorf(upgrade.Failed, keyMismatchReason, "the first certificate does not match %s.key", caPath).
			On(caPath + ".crt").WithHint("restore the CA's files from another control-plane node, then run again")
	}
	return Issuer{chain[0], pair.PrivateKey}, nil
}

// Issue returns a certificate for publicKey with the subject, names and usages of model.
func (i Issuer) Issue(model *x509.Certificate, publicKey crypto.PublicKey, now time.Time, validity time.Duration) (*x509.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, &x509.Certificate{
		RawSubject: model.RawSubject, DNSNames: model.DNSNames, IPAddresses: model.IPAddresses,
		URIs: model.URIs, EmailAddresses: model.EmailAddresses,
		NotBefore: now.Add(-BackdateDuration), NotAfter: now.Add(validity), BasicConstraintsValid: true,
		KeyUsage:    x509.KeyUsageKeyEncipherment | x509.KeyUsageDigitalSignature,
		ExtKeyUsage: model.ExtKeyUsage, UnknownExtKeyUsage: model.UnknownExtKeyUsage,
	}, i.Certificate, publicKey, i.Key)
	if err != nil {
		return nil, err
	}
	return x509.ParseCertificate(der)
}

// Renew returns the new content of c's file. The certificate keeps its subject, names, usages and key.
func (i Issuer) Renew(c *Credential, now time.Time, validity time.Duration) ([]byte, error) {
	leaf, err := i.Issue(c.Chain[0], c.PublicKey, now, validity)
	if err != nil {
		return nil, err
	}
	chain := []*x509.Certificate{leaf}
	if c.Chain[0].CheckSignatureFrom(i.Certificate) == nil { // The issuer is unchanged, so its intermediates remain valid.
		chain = append(chain, c.Chain[1:]...)
	}
	chainPEM, err := certutil.EncodeCertificates(chain...)
	if err != nil || c.Kubeconfig == nil {
		return chainPEM, err
	}

	config := c.Kubeconfig.DeepCopy()
	user, cluster := SelectCurrentContext(config)
	user.ClientCertificateData = chainPEM
	// kubeadm also refreshes the embedded CA. A bundle that already contains the CA is kept, because a CA rotation needs it.
	if cluster != nil && len(cluster.CertificateAuthorityData) > 0 {
		if trusted, _ := certutil.ParseCertsPEM(cluster.CertificateAuthorityData); !slices.ContainsFunc(trusted, i.Certificate.Equal) {
			if cluster.CertificateAuthorityData, err = certutil.EncodeCertificates(i.Certificate); err != nil {
				return nil, err
			}
		}
	}
	return clientcmd.Write(*config)
}

// ReadClock returns the node's time. If the caller's clock were used and were ahead, the certificate would not be valid yet.
func ReadClock(ctx context.Context, h host.Host) (time.Time, error) {
	out, err := h.Run(ctx, host.Command{Path: "date", Args: []string{"+%s"}})
	if err != nil {
		return time.Time{}, err
	}
	seconds, err := strconv.ParseInt(strings.TrimSpace(string(out)), 10, 64)
	if err != nil {
		return time.Time{}, fmt.Errorf("parse the output of date: %w", err)
	}
	return time.Unix(seconds, 0), nil
}
