package kubeadm

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"maps"
	"slices"
	"strings"

	"golang.org/x/crypto/nacl/secretbox"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/textutil/textfile"
	"github.com/quorate-go/quorate/upgrade"
)

// encryptionUsage records which encryption keys a snapshot's current objects need. A key's ID is "PROVIDER:NAME".
type encryptionUsage struct {
	// keyByObject maps an etcd key to the ID of an encryption key.
	keyByObject map[string]string
	// samples has the last value that was written with each key.
	samples map[string]encryptedValue
}

// encryptedValue is a value as the apiserver stores it: "k8s:enc:PROVIDER:VERSION:NAME:" and the ciphertext.
type encryptedValue struct {
	etcdKey string
	value   []byte
}

func (u *encryptionUsage) visit(key, value []byte) {
	var fields [][]byte
	if rest, isEncrypted := bytes.CutPrefix(value, []byte("k8s:enc:")); isEncrypted {
		fields = bytes.SplitN(rest, []byte(":"), 4)
	}
	if len(fields) < 4 {
		delete(u.keyByObject, string(key))
		return
	}
	if u.samples == nil {
		u.keyByObject, u.samples = map[string]string{}, map[string]encryptedValue{}
	}
	etcdKey, keyID := string(key), string(fields[0])+":"+string(fields[2])
	u.keyByObject[etcdKey] = keyID
	u.samples[keyID] = encryptedValue{etcdKey, append(u.samples[keyID].value[:0], value...)}
}

// checkEncryptionKeys rejects a node whose encryption configuration lacks a key that the snapshot needs.
func (r Restore) checkEncryptionKeys(ctx context.Context, plan restorePlan, n restoreNode, usage encryptionUsage) error {
	files := n.host()
	if n.IsWiped && !plan.seed().IsWiped {
		return nil // It gets the seed's files.
	} else if n.IsWiped {
		b, _ := decodeBundle(r.Bundle) // Validate has checked it.
		files = bundleHost{bundle: &b}
	}
	text, err := readOptionalFile(ctx, files, n.EncryptionConfig)
	if err != nil {
		return err
	}
	if missing := usage.listMissingKeys(text); len(missing) > 0 {
		return upgrade.Invalidf(ReasonSourceUnusable, "the snapshot has objects that are encrypted with %s, "+
			"which the apiserver's encryption configuration %q lacks or has with another secret",
			kubeutil.JoinNames(missing, 5), n.EncryptionConfig).
			WithHint("add each key to that file on every control-plane node; a bundle from the time of the snapshot has them")
	}
	return nil
}

// listMissingKeys returns the IDs of the keys in use that an EncryptionConfiguration does not have. An invalid one has
// none. A local key must decrypt its sample. A KMS provider is known only by its name.
func (u encryptionUsage) listMissingKeys(configuration []byte) []string {
	var config struct {
		Resources []struct {
			Providers []map[string]struct {
				Name string
				Keys []struct {
					Name   string
					Secret []byte
				}
			}
		}
	}
	_ = yaml.Unmarshal(textfile.Decode(configuration), &config)
	missing := map[string]bool{}
	for _, keyID := range u.keyByObject {
		missing[keyID] = true
	}
	for _, resource := range config.Resources {
		for _, providers := range resource.Providers {
			for providerType, provider := range providers {
				if providerType == "kms" {
					delete(missing, formatKeyID(providerType, provider.Name))
				}
				for _, key := range provider.Keys {
					if keyID := formatKeyID(providerType, key.Name); u.samples[keyID].isDecryptedBy(providerType, key.Name, key.Secret) {
						delete(missing, keyID)
					}
				}
			}
		}
	}
	return slices.Sorted(maps.Keys(missing))
}

// formatKeyID drops what follows a colon in name, because a stored value does not show where its key's name ends.
func formatKeyID(providerType, name string) string {
	name, _, _ = strings.Cut(name, ":")
	return providerType + ":" + name
}

// isDecryptedBy follows the formats in k8s.io/apiserver/pkg/storage/value/encrypt.
func (v encryptedValue) isDecryptedBy(providerType, name string, secret []byte) bool {
	data, hasPrefix := bytes.CutPrefix(v.value, []byte("k8s:enc:"+providerType+":v1:"+name+":"))
	block, err := aes.NewCipher(secret)
	if !hasPrefix || err != nil {
		return false
	}
	const secretboxKeySize, secretboxNonceSize = 32, 24
	switch {
	case providerType == "aesgcm":
		if gcm, err := cipher.NewGCMWithRandomNonce(block); err == nil {
			_, err = gcm.Open(nil, nil, data, []byte(v.etcdKey))
			return err == nil
		}
	case providerType == "secretbox" && len(secret) == secretboxKeySize && len(data) >= secretboxNonceSize:
		_, ok := secretbox.Open(nil, data[secretboxNonceSize:], (*[secretboxNonceSize]byte)(data), (*[secretboxKeySize]byte)(secret))
		return ok
	case providerType == "aescbc" && len(data) >= 2*aes.BlockSize:
		// CBC is not authenticated, so the evidence is the start of an object in protobuf, JSON or CBOR.
		start := make([]byte, aes.BlockSize)
		cipher.NewCBCDecrypter(block, data[:aes.BlockSize]).CryptBlocks(start, data[aes.BlockSize:2*aes.BlockSize])
		return slices.ContainsFunc([]string{"k8s\x00", `{"`, "\xd9\xd9\xf7"}, func(magic string) bool {
			return bytes.HasPrefix(start, []byte(magic))
		})
	}
	return false
}
