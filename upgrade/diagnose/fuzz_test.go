package diagnose

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json"
	"strings"
	"testing"
)

// FuzzParsers passes one input to every parser of a file or of a server's response.
func FuzzParsers(f *testing.F) {
	f.Add("eyJhbGciOiJFUzI1NiJ9.e30.AAAA")
	f.Add(`{"keys": [{"kty": "RSA", "n": "AQAB", "e": "AQAB"}, {"crv": "P-256", "x": "AQ", "y": "AQ"}]}`)
	f.Add(`apiserver_requested_deprecated_apis{group="a",removed_release="1.35",resource="b",version="v1beta1"} 1`)
	f.Add("apiServer: {extraArgs: [{name: a, value: b}]}\nusers: [{name: u, user: {client-certificate-data: AAAA}}]")
	f.Add("A=\"--b=c \\\n --d\" # e")
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var set jsonWebKeySet
		_ = json.Unmarshal([]byte(text), &set)
		for _, k := range append(set.parseKeys(), newPublicKeys(&key.PublicKey)...) {
			if parseToken("", text).isSignedBy(k) || parseToken("", "eyJhbGciOiJSUzI1NiJ9.e30.AAAA").isSignedBy(k) {
				t.Errorf("a forged token was verified with the input %q", text)
			}
		}
		apis, _ := parseDeprecatedAPIs(strings.NewReader(text))
		for _, api := range apis {
			if api.removedIn.IsZero() {
				t.Errorf("%q yields an API without a removal release", text)
			}
		}
		for _, name := range []string{"ca.crt", "sa.pub", "admin.conf"} {
			for _, c := range parseCertificateFile(name, name, []byte(text)) {
				if len(c.chain)+len(c.keys) == 0 && c.parseError == "" {
					t.Errorf("%q as %s yields neither content nor a parse error", text, name)
				}
			}
		}
		_ = parseClusterConfiguration(text)
		for _, name := range []string{"kubeletconfiguration.yaml", "kubeletconfiguration+json.yaml", "10-drop-in.conf"} {
			_, _ = applyPatches(document{data: []byte("featureGates: {A: true}")}, document{name, []byte(text)})
		}
		_ = extractServiceArgs(text, parseEnvironmentFile(text))
		if _, ok := mergeFlags(flagSource{args: joinVariables(parseEnvironmentFile(text + "\nA=--last"))})["last"]; !ok {
			t.Errorf("the assignment after %q was lost", text)
		}
	})
}
