package kinetest

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// PutBootstrap stores bootstrap data encrypted with password, as a k3s server does, and returns its key.
func (k *Kine) PutBootstrap(tb testing.TB, password string) string {
	tb.Helper()
	const salt = "5eed5eed5eed5eed"
	encryptionKey, err := pbkdf2.Key(sha1.New, password, []byte(salt), 4096, 32)
	testutil.NoError(tb, err)
	block, err := aes.NewCipher(encryptionKey)
	testutil.NoError(tb, err)
	gcm, err := cipher.NewGCM(block)
	testutil.NoError(tb, err)
	nonce := []byte(rand.Text()[:gcm.NonceSize()])
	ciphertext := gcm.Seal(nonce, nonce, []byte(`{"ServerCA":{}}`), nil)
	key := fmt.Sprintf("/bootstrap/%.6x", sha256.Sum256([]byte(password)))
	k.MustPut(tb, key, salt+":"+base64.StdEncoding.EncodeToString(ciphertext))
	return key
}
