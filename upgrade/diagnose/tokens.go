package diagnose

import (
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rsa"
	"crypto/sha256"
	_ "crypto/sha512" // For ES384 and ES512.
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"math/big"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
)

// publicKey is the key of a CA or of the service-account token issuer.
type publicKey struct {
	key crypto.PublicKey
	// fingerprint is the first 8 bytes of the key's SHA-256, in hexadecimal.
	fingerprint string
}

// newPublicKeys omits the keys of an unsupported type.
func newPublicKeys(keys ...any) []publicKey {
	var result []publicKey
	for _, key := range keys {
		if der, err := x509.MarshalPKIXPublicKey(key); err == nil {
			result = append(result, publicKey{key, fmt.Sprintf("%.8x", sha256.Sum256(der))})
		}
	}
	return result
}

// jsonWebKeySet is the response of /openid/v1/jwks: the keys with which an apiserver verifies tokens.
type jsonWebKeySet struct {
	Keys []struct{ Kty, N, E, Crv, X, Y string }
}

func (s jsonWebKeySet) parseKeys() []publicKey {
	decode := func(text string) []byte {
		data, _ := base64.RawURLEncoding.DecodeString(text) // A malformed key verifies no token.
		return data
	}
	decodeInt := func(text string) *big.Int { return new(big.Int).SetBytes(decode(text)) }
	curves := map[string]elliptic.Curve{"P-256": elliptic.P256(), "P-384": elliptic.P384(), "P-521": elliptic.P521()}
	var keys []any
	for _, k := range s.Keys {
		if k.Kty == "RSA" {
			keys = append(keys, &rsa.PublicKey{N: decodeInt(k.N), E: int(decodeInt(k.E).Int64())})
		} else if curve, ok := curves[k.Crv]; ok {
			// A JSON Web Key has each coordinate at the curve's full length.
			const uncompressedPrefix = 4
			point := slices.Concat([]byte{uncompressedPrefix}, decode(k.X), decode(k.Y))
			if key, err := ecdsa.ParseUncompressedPublicKey(curve, point); err == nil {
				keys = append(keys, key)
			}
		}
	}
	return newPublicKeys(keys...)
}

// tokenSignature holds what is required to verify a Secret's token. The token cannot be reconstructed from it.
type tokenSignature struct {
	secretName        string
	hash              crypto.Hash
	digest, signature []byte
}

var hashByAlgorithm = map[string]crypto.Hash{"RS256": crypto.SHA256, "ES256": crypto.SHA256, "ES384": crypto.SHA384, "ES512": crypto.SHA512}

// parseToken leaves the digest empty, which no key verifies, if text is not a signed JSON Web Token.
func parseToken(secretName, text string) tokenSignature {
	t := tokenSignature{secretName: secretName}
	parts := strings.Split(strings.TrimSpace(text), ".")
	if len(parts) != 3 {
		return t
	}
	var header struct{ Alg string }
	if data, err := base64.RawURLEncoding.DecodeString(parts[0]); err != nil || json.Unmarshal(data, &header) != nil {
		return t
	}
	hash, ok := hashByAlgorithm[header.Alg]
	if signature, err := base64.RawURLEncoding.DecodeString(parts[2]); ok && err == nil {
		digest := hash.New()
		digest.Write([]byte(parts[0] + "." + parts[1]))
		t.hash, t.digest, t.signature = hash, digest.Sum(nil), signature
	}
	return t
}

// isSignedBy verifies the signature locally, because a TokenReview would mark the Secret as used.
func (t tokenSignature) isSignedBy(k publicKey) bool {
	if t.digest == nil {
		return false
	}
	switch key := k.key.(type) {
	case *rsa.PublicKey:
		return rsa.VerifyPKCS1v15(key, t.hash, t.digest, t.signature) == nil
	case *ecdsa.PublicKey:
		half := len(t.signature) / 2
		return ecdsa.Verify(key, t.digest, new(big.Int).SetBytes(t.signature[:half]), new(big.Int).SetBytes(t.signature[half:]))
	}
	return false
}

func (o *observer) readTokens(ctx context.Context, client kubernetes.Interface) error {
	const tokenType = corev1.SecretTypeServiceAccountToken
	secrets, err := listAll[corev1.Secret](ctx, client.CoreV1().Secrets(metav1.NamespaceAll).List, "type="+string(tokenType))
	for _, secret := range secrets {
		// A new Secret has no token until the controller-manager fills it in.
		if token := secret.Data[corev1.ServiceAccountTokenKey]; secret.Type == tokenType && len(token) > 0 {
			o.tokens = append(o.tokens, parseToken(kubeutil.ObjectKey(secret), string(token)))
		}
	}
	return err
}

// checkTokens reports the token Secrets that no apiserver's key verifies.
func (o Observation) checkTokens() []fault {
	if len(o.tokens) == 0 {
		return nil
	}
	keys := slices.Clone(o.endpoint.signingKeys)
	for _, s := range o.listProbedAPIServers() {
		keys = append(keys, s.signingKeys...)
	}
	if len(keys) == 0 {
		cause := "the key set is empty"
		if err := o.endpoint.signingKeysErr; err != nil {
			cause = summarizeError(err)
		}
		return newFaults(LayerCertificates, "", upgrade.Finding{
			Severity: upgrade.Warning, Reason: ReasonNotChecked, Subject: "token Secrets",
			Message: "could not read the apiserver's service-account keys: " + cause,
			Hint:    "grant get on the non-resource URL /openid/v1/jwks",
		})
	}
	var staleSecrets []string
	for _, token := range o.tokens {
		if !slices.ContainsFunc(keys, token.isSignedBy) {
			staleSecrets = append(staleSecrets, token.secretName)
		}
	}
	if len(staleSecrets) == 0 {
		return nil
	}
	return newFaults(LayerCertificates, "", upgrade.Finding{
		Severity: upgrade.Warning, Reason: ReasonTokenStale, Subject: "token Secrets",
		Message: "no apiserver has the key that signed " + kubeutil.JoinNames(staleSecrets, 10),
		Hint:    "recreate each Secret and restart the pods that use it, or restore the signing key",
	})
}
