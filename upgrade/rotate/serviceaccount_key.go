package rotate

import (
	"bytes"
	"crypto"
	"crypto/ecdsa"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"slices"

	"k8s.io/client-go/util/keyutil"
)

// signingKey is a private key that signs service-account tokens.
type signingKey struct {
	signer crypto.Signer
	// text is the key in PEM, and id the "kid" of its tokens.
	text []byte
	id   string
}

func parseSigningKey(text []byte) (signingKey, error) {
	parsed, _ := keyutil.ParsePrivateKeyPEM(text)
	switch parsed.(type) {
	case *rsa.PrivateKey, *ecdsa.PrivateKey:
		signer := parsed.(crypto.Signer)
		return signingKey{signer, text, computeKeyID(signer.Public())}, nil
	}
	return signingKey{}, errors.New("expected an RSA or ECDSA private key in PEM")
}

// computeKeyID derives a key's ID as the apiserver does. It returns "" for an unsupported key.
func computeKeyID(public crypto.PublicKey) string {
	der, err := x509.MarshalPKIXPublicKey(public)
	if err != nil {
		return ""
	}
	digest := sha256.Sum256(der)
	return base64.RawURLEncoding.EncodeToString(digest[:])
}

// generateSuccessor returns a new key of the same algorithm and size, in PEM.
func (k signingKey) generateSuccessor() (text []byte, err error) {
	var successor crypto.PrivateKey
	switch key := k.signer.(type) {
	case *rsa.PrivateKey:
		successor, err = rsa.GenerateKey(rand.Reader, max(key.N.BitLen(), 2048))
	case *ecdsa.PrivateKey:
		successor, err = ecdsa.GenerateKey(key.Curve, rand.Reader)
	}
	if err != nil {
		return nil, err
	}
	return keyutil.MarshalPrivateKeyToPEM(successor)
}

// isListedIn reports whether the content of a --service-account-key-file includes the key.
func (k signingKey) isListedIn(bundle []byte) bool {
	keys, _ := keyutil.ParsePublicKeysPEM(bundle) // An error means that there is no key.
	return slices.ContainsFunc(keys, func(public any) bool { return computeKeyID(public) == k.id })
}

// addTo returns bundle with the public key appended, unless it is already listed.
func (k signingKey) addTo(bundle []byte) []byte {
	if k.isListedIn(bundle) {
		return bundle
	}
	der, _ := x509.MarshalPKIXPublicKey(k.signer.Public()) // parseSigningKey accepts only supported keys.
	block := pem.EncodeToMemory(&pem.Block{Type: keyutil.PublicKeyBlockType, Bytes: der})
	return slices.Concat(bytes.TrimRight(bundle, "\n"), []byte("\n"), block)
}

// removeFrom returns the PEM blocks of bundle that do not hold the key.
func (k signingKey) removeFrom(bundle []byte) (remaining []byte) {
	if !k.isListedIn(bundle) {
		return bundle
	}
	for block, rest := pem.Decode(bundle); block != nil; block, rest = pem.Decode(rest) {
		if text := pem.EncodeToMemory(block); !k.isListedIn(text) {
			remaining = append(remaining, text...)
		}
	}
	return remaining
}

// parseTokenKeyID returns the "kid" in a token's header, or "" if it has none.
func parseTokenKeyID(token []byte) string {
	encoded, _, _ := bytes.Cut(bytes.TrimSpace(token), []byte("."))
	var header struct{ Kid string }
	if text, err := base64.RawURLEncoding.AppendDecode(nil, encoded); err != nil || json.Unmarshal(text, &header) != nil {
		return ""
	}
	return header.Kid
}
