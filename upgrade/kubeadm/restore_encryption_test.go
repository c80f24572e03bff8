package kubeadm

import (
	"encoding/base64"
	"fmt"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const testEncryptionSecret = "0123456789abcdef0123456789abcdef"

// testCiphertexts are the output of k8s.io/apiserver 0.37's transformers, for the key /registry/secrets/default/PROVIDER.
var testCiphertexts = map[string]string{
	"aescbc":    "AygU5FJ+YqhnN1yL2knsGG6JSvIvYw9648eOfbnGB0Y=",
	"aesgcm":    "TnQ6gJcKTbs3pgyFhTMjzjojr2zlIITKGW0Ox3XftkIFFwvL",
	"secretbox": "oLxToYTWZR+LJWB+O8U/BhqtrGGtbGxF9qyi6dnkWELFvTOuMVUI9Ttt1EdR0R5l",
}

func TestEncryptionUsage_ListsKeysOfCurrentObjects(t *testing.T) {
	var usage encryptionUsage
	for _, change := range [][2]string{
		{"rewritten", "k8s:enc:aescbc:v1:retired:data"}, {"rewritten", "k8s:enc:aescbc:v1:current:da:ta"},
		{"deleted", "k8s:enc:aescbc:v1:retired:data"}, {"deleted", ""},
		{"kms", "k8s:enc:kms:v2:vault:data"}, {"other", "k8s:enc:secretbox:v1:current:data"}, {"plain", "k8s\x00"},
	} {
		usage.visit([]byte(change[0]), []byte(change[1]))
	}
	testutil.ExpectEqual(t, "without a configuration", []string{"aescbc:current", "kms:vault", "secretbox:current"}, usage.listMissingKeys(nil))
	testutil.ExpectEqual(t, "with a KMS provider", []string{"aescbc:current", "secretbox:current"},
		usage.listMissingKeys([]byte("resources: [{providers: [{kms: {name: vault}}, {identity: {}}]}]")))
}

func TestEncryptionUsage_RequiresTheSecretThatDecrypts(t *testing.T) {
	for provider, ciphertext := range testCiphertexts {
		for _, name := range []string{"key1", "2027-01-09T10:00"} {
			listMissing := func(data []byte, secret string) []string {
				var usage encryptionUsage
				usage.visit([]byte("/registry/secrets/default/"+provider), fmt.Appendf(nil, "k8s:enc:%s:v1:%s:%s", provider, name, data))
				return usage.listMissingKeys(fmt.Appendf(nil, "resources: [{providers: [{%s: {keys: [{name: %q, secret: %q}]}}]}]",
					provider, name, base64.StdEncoding.EncodeToString([]byte(secret))))
			}
			data, keyID := testutil.Must(base64.StdEncoding.DecodeString(ciphertext)), formatKeyID(provider, name)
			testutil.ExpectEqual(t, keyID+" with its secret", nil, listMissing(data, testEncryptionSecret))
			for _, secret := range []string{"x" + testEncryptionSecret[1:], testEncryptionSecret[:16], ""} {
				testutil.ExpectEqual(t, keyID+" with the secret "+secret, []string{keyID}, listMissing(data, secret))
			}
			testutil.ExpectEqual(t, keyID+" with a truncated value", []string{keyID}, listMissing(data[:5], testEncryptionSecret))
		}
	}
}
