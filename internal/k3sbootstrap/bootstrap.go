// Package k3sbootstrap decrypts the bootstrap data that a k3s or RKE2 server stores in its datastore.
package k3sbootstrap

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/pbkdf2"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"strings"
)

// Prefix starts the key of the bootstrap data.
const Prefix = "/bootstrap/"

// ExtractPassword returns the text after "K10<CA hash>::<user>:", or the entire token in its short form.
func ExtractPassword(token string) string {
	credentials, isFullForm := strings.CutPrefix(token, "K10")
	if !isFullForm {
		return token
	}
	if _, afterHash, ok := strings.Cut(credentials, "::"); ok {
		credentials = afterHash
	}
	_, password, _ := strings.Cut(credentials, ":")
	return password
}

// ComputeKey returns the key of the bootstrap data that passphrase encrypts.
func ComputeKey(passphrase string) string {
	digest := sha256.Sum256([]byte(passphrase))
	return Prefix + hex.EncodeToString(digest[:6])
}

// Decrypt returns the plaintext of value, which has the format salt:base64(nonce, ciphertext).
func Decrypt(passphrase, value string) ([]byte, error) {
	salt, encoded, _ := strings.Cut(value, ":")
	ciphertext, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return nil, err
	}
	key, err := pbkdf2.Key(sha1.New, passphrase, []byte(salt), 4096, 32)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	gcm, err := cipher.NewGCMWithRandomNonce(block)
	if err != nil {
		return nil, err
	}
	return gcm.Open(nil, nil, ciphertext, nil)
}
