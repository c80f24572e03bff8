package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"

	"k8s.io/client-go/util/keyutil"
)

// minRSABits is the size of kubeadm's default keys.
const minRSABits = 2048

// GenerateKey returns a new private key and its PEM encoding. It has the algorithm and size of model, if kubeadm
// supports those, and is otherwise ECDSA P-256. model may be nil.
func GenerateKey(model crypto.PublicKey) (key crypto.Signer, keyPEM []byte, err error) {
	switch model := model.(type) {
	case *rsa.PublicKey:
		key, err = rsa.GenerateKey(rand.Reader, max(model.N.BitLen(), minRSABits))
	case *ecdsa.PublicKey:
		key, err = ecdsa.GenerateKey(model.Curve, rand.Reader)
	default:
		key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	}
	if err != nil {
		return nil, nil, err
	}
	keyPEM, err = keyutil.MarshalPrivateKeyToPEM(key)
	return key, keyPEM, err
}

// HasIssued reports whether the CA has signed certificate.
func (i Issuer) HasIssued(certificate *x509.Certificate) bool {
	return certificate.CheckSignatureFrom(i.Certificate) == nil
}
