package rotate

import (
	"context"
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/internal/rotationstate"
	"github.com/quorate-go/quorate/upgrade"
)

// kubeadm's default certificateValidityPeriod and caCertificateValidityPeriod.
const (
	defaultLeafValidity = 365 * 24 * time.Hour
	defaultCAValidity   = 10 * defaultLeafValidity
)

// caFiles holds the path of each CA's files in the certificates directory, without the extension.
var caFiles = map[Credential]string{ClusterCA: pki.ClusterCA, EtcdCA: pki.EtcdCA, FrontProxyCA: pki.FrontProxyCA}

// authority is the record of one CA's rotation, as the current phase uses it.
type authority struct {
	credential Credential
	// The phase moves the cluster from retiring to target.
	target, retiring pki.Issuer
	// targetPEM and retiringPEM each hold a CA's certificate and key. targetKeyPEM holds only the key.
	targetPEM, retiringPEM, targetKeyPEM []byte
	// cross certifies the new CA's key with the old CA, for clients that trust only the old one.
	cross        *x509.Certificate
	leafValidity time.Duration
}

// forEachAuthority calls visit for each CA of the run, in order, and joins the errors.
func (r Rotation) forEachAuthority(ctx context.Context, visit func(context.Context, authority) error) error {
	var errs []error
	for _, credential := range r.Credentials {
		record, err := r.loadRecord(ctx, credential)
		if err != nil {
			return err
		}
		a, err := parseAuthority(credential, record.Data, r.Phase)
		if err == nil {
			err = visit(ctx, a)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", credential, err))
		}
	}
	return errors.Join(errs...)
}

func parseAuthority(credential Credential, data map[string]string, phase Phase) (authority, error) {
	target, retiring := newCAName, oldCAName
	if phase == Revert {
		target, retiring = retiring, target
	}
	a := authority{credential: credential, targetKeyPEM: []byte(data[target+".key"])}
	a.targetPEM, a.retiringPEM = []byte(data[target+".crt"]+data[target+".key"]), []byte(data[retiring+".crt"]+data[retiring+".key"])
	var targetErr, retiringErr, validityErr error
	a.target, targetErr = pki.ParseIssuer(target, a.targetPEM, a.targetPEM)
	a.retiring, retiringErr = pki.ParseIssuer(retiring, a.retiringPEM, a.retiringPEM)
	a.leafValidity, validityErr = time.ParseDuration(data[leafValidityKey])
	cross, crossErr := certutil.ParseCertsPEM([]byte(data[crossCertificateKey]))
	if errors.Join(targetErr, retiringErr, validityErr, crossErr) != nil {
		return a, upgrade.BadInput("the record is missing or has no valid CAs").On(rotationstate.RecordPath(string(credential)))
	}
	a.cross = cross[0]
	return a, nil
}

// generateCA returns the record of a new rotation: the current CA, a new one, and the cross certificate.
func generateCA(ctx context.Context, r Rotation, credential Credential) (map[string]string, error) {
	n, err := observeNode(ctx, r.ControlPlanes[0])
	if err != nil {
		return nil, err
	}
	old, oldErr := pki.LoadIssuer(ctx, n.Host, path.Join(n.certificatesDir, caFiles[credential]))
	now, clockErr := pki.ReadClock(ctx, n.Host)
	periods, err := r.fetchValidityPeriods(ctx)
	if err := errors.Join(oldErr, clockErr, err); err != nil {
		return nil, err
	}
	return newCARecordData(credential, old, now, periods)
}

func newCARecordData(credential Credential, old pki.Issuer, now time.Time, periods validityPeriods) (map[string]string, error) {
	key, keyPEM, keyErr := pki.GenerateKey(old.Certificate.PublicKey)
	oldKeyPEM, err := keyutil.MarshalPrivateKeyToPEM(old.Key)
	if err := errors.Join(keyErr, err); err != nil {
		return nil, err
	}
	// The subject differs from the old CA's, because some TLS libraries select a root by its subject alone.
	subject := old.Certificate.Subject
	baseName, _, _ := strings.Cut(subject.CommonName, "@")
	subject.CommonName = fmt.Sprintf("%s@%d", baseName, now.Unix())
	template := &x509.Certificate{
		Subject: subject, DNSNames: old.Certificate.DNSNames, IsCA: true, BasicConstraintsValid: true,
		NotBefore: now.Add(-pki.BackdateDuration), NotAfter: now.Add(periods.CA.Duration),
		KeyUsage: x509.KeyUsageKeyEncipherment | x509.KeyUsageDigitalSignature | x509.KeyUsageCertSign,
	}
	certificatePEM, err := signCertificate(template, key.Public(), pki.Issuer{Certificate: template, Key: key})
	if err != nil {
		return nil, err
	}
	// The cross certificate is public. Without a usage it would keep the new CA's client certificates valid after a Revert.
	template.NotAfter, template.ExtKeyUsage = old.Certificate.NotAfter, []x509.ExtKeyUsage{selectCrossUsage(credential)}
	crossPEM, crossErr := signCertificate(template, key.Public(), old)
	oldPEM, err := certutil.EncodeCertificates(old.Certificate)
	return map[string]string{
		oldCAName + ".crt": string(oldPEM), oldCAName + ".key": string(oldKeyPEM),
		newCAName + ".crt": string(certificatePEM), newCAName + ".key": string(keyPEM),
		crossCertificateKey: string(crossPEM), leafValidityKey: periods.Leaf.Duration.String(),
	}, errors.Join(crossErr, err)
}

// selectCrossUsage returns the usage of the certificates that pods verify, and so are sent with the cross certificate.
func selectCrossUsage(credential Credential) x509.ExtKeyUsage {
	if credential == FrontProxyCA {
		return x509.ExtKeyUsageClientAuth
	}
	return x509.ExtKeyUsageServerAuth
}

func signCertificate(template *x509.Certificate, publicKey crypto.PublicKey, issuer pki.Issuer) ([]byte, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, issuer.Certificate, publicKey, issuer.Key)
	if err != nil {
		return nil, err
	}
	return certutil.EncodeCertificates(&x509.Certificate{Raw: der})
}

// reissue returns a chain like previous from the target CA, for a new key. It expires no earlier than previous.
func (a authority) reissue(previous []*x509.Certificate, now time.Time) (chainPEM, keyPEM []byte, err error) {
	model := previous[0]
	key, keyPEM, err := pki.GenerateKey(model.PublicKey)
	if err != nil {
		return nil, nil, err
	}
	validity := max(a.leafValidity, model.NotAfter.Sub(now))
	if strings.HasPrefix(model.Subject.CommonName, "system:node:") { // The signer's duration applies, not kubeadm's.
		validity = model.NotAfter.Sub(model.NotBefore)
	}
	leaf, err := a.target.Issue(model, key.Public(), now, validity)
	if err != nil {
		return nil, nil, err
	}
	chain := []*x509.Certificate{leaf}
	if slices.Contains(leaf.ExtKeyUsage, selectCrossUsage(a.credential)) {
		chain = append(chain, a.selectCrossCertificates(previous[1:], now)...)
	}
	chainPEM, err = certutil.EncodeCertificates(chain...)
	return chainPEM, keyPEM, err
}

// selectCrossCertificates returns the cross certificates of this rotation and of earlier ones, which are among
// intermediates. A pod that has run through two rotations still needs both.
func (a authority) selectCrossCertificates(intermediates []*x509.Certificate, now time.Time) []*x509.Certificate {
	earlier := slices.DeleteFunc(slices.Clone(intermediates), func(c *x509.Certificate) bool {
		return isSameCA(a.cross)(c) || len(c.ExtKeyUsage) == 0 || now.After(c.NotAfter)
	})
	if isSameCA(a.cross)(a.retiring.Certificate) { // A Revert drops the new CA.
		return earlier
	}
	return slices.Insert(earlier, 0, a.cross)
}

// validityPeriods holds the fields of kubeadm's ClusterConfiguration that determine when a new certificate expires.
type validityPeriods struct {
	Leaf metav1.Duration `json:"certificateValidityPeriod"`
	CA   metav1.Duration `json:"caCertificateValidityPeriod"`
}

func (r Rotation) fetchValidityPeriods(ctx context.Context) (validityPeriods, error) {
	periods := validityPeriods{metav1.Duration{Duration: defaultLeafValidity}, metav1.Duration{Duration: defaultCAValidity}}
	client, err := r.Connect(ctx)
	if err != nil {
		return periods, err
	}
	configMap, err := fetchConfigMap(ctx, client, metav1.NamespaceSystem, "kubeadm-config")
	if configMap == nil {
		return periods, err
	}
	if err := yaml.Unmarshal([]byte(configMap.Data["ClusterConfiguration"]), &periods); err != nil {
		return periods, upgrade.BadInput("parse the ClusterConfiguration: %w", err).On("ConfigMap kubeadm-config")
	}
	if periods.Leaf.Duration <= 0 || periods.CA.Duration <= 0 {
		return periods, upgrade.BadInput("certificateValidityPeriod and caCertificateValidityPeriod must be positive, got %s and %s",
			periods.Leaf.Duration, periods.CA.Duration).On("ConfigMap kubeadm-config")
	}
	return periods, nil
}
