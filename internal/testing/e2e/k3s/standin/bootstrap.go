package standin

import (
	"bytes"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/pbkdf2"
	"crypto/rand"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// bootstrapPaths maps each field of the bootstrap data to its file in the server's directory.
var bootstrapPaths = map[string]string{
	"ETCDServerCA": "tls/etcd/server-ca.crt", "ETCDServerCAKey": "tls/etcd/server-ca.key",
	"ETCDPeerCA": "tls/etcd/peer-ca.crt", "ETCDPeerCAKey": "tls/etcd/peer-ca.key",
	"ServerCA": "tls/server-ca.crt", "ServerCAKey": "tls/server-ca.key",
	"ClientCA": "tls/client-ca.crt", "ClientCAKey": "tls/client-ca.key",
	"RequestHeaderCA": "tls/request-header-ca.crt", "RequestHeaderCAKey": "tls/request-header-ca.key",
	"ServiceKey": "tls/service.key", "PasswdFile": "cred/passwd", "IPSECKey": "cred/ipsec.psk",
}

type bootstrapFile struct {
	Timestamp time.Time
	Content   []byte
}

type bootstrapData map[string]bootstrapFile

func generateBootstrapData(password string) bootstrapData {
	now := time.Now()
	data := bootstrapData{
		"ServiceKey": {now, GenerateKey()}, "IPSECKey": {now, []byte(rand.Text())},
		"PasswdFile": {now, []byte(password + ",server,server,k3s:server\n")},
	}
	for field := range bootstrapPaths {
		if strings.HasSuffix(field, "CA") {
			certificate, key := GenerateCA(field)
			data[field], data[field+"Key"] = bootstrapFile{now, certificate}, bootstrapFile{now, key}
		}
	}
	return data
}

func computeStorageKey(password string) string {
	return fmt.Sprintf("/bootstrap/%.6x", sha256.Sum256([]byte(password)))
}

func newCipher(password, salt string) cipher.AEAD {
	key := testutil.Must(pbkdf2.Key(sha1.New, password, []byte(salt), 4096, 32))
	return testutil.Must(cipher.NewGCM(testutil.Must(aes.NewCipher(key))))
}

// loadBootstrapData returns nil if the datastore has none.
func loadBootstrapData(ctx context.Context, client *clientv3.Client, password string) (data bootstrapData, err error) {
	response, err := client.Get(ctx, "/bootstrap/", clientv3.WithPrefix())
	if err != nil || len(response.Kvs) == 0 {
		return nil, err
	}
	if string(response.Kvs[0].Key) != computeStorageKey(password) {
		return nil, errors.New("bootstrap data already found and encrypted with different token")
	}
	salt, encoded, _ := strings.Cut(string(response.Kvs[0].Value), ":")
	gcm, sealed := newCipher(password, salt), testutil.Must(base64.StdEncoding.DecodeString(encoded))
	plaintext, err := gcm.Open(nil, sealed[:gcm.NonceSize()], sealed[gcm.NonceSize():], nil)
	return data, errors.Join(err, json.Unmarshal(plaintext, &data))
}

// saveBootstrapData replaces any earlier data, with the transactions that kine supports.
func saveBootstrapData(ctx context.Context, client *clientv3.Client, password string, data bootstrapData) error {
	existing, err := client.Get(ctx, "/bootstrap/", clientv3.WithPrefix())
	if err != nil {
		return err
	}
	for _, kv := range existing.Kvs {
		key := string(kv.Key)
		if _, err := client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", kv.ModRevision)).
			Then(clientv3.OpDelete(key)).Else(clientv3.OpGet(key)).Commit(); err != nil {
			return err
		}
	}
	salt, key := rand.Text()[:16], computeStorageKey(password)
	gcm := newCipher(password, salt)
	nonce := []byte(rand.Text()[:gcm.NonceSize()])
	value := salt + ":" + base64.StdEncoding.EncodeToString(gcm.Seal(nonce, nonce, testutil.Must(json.Marshal(data)), nil))
	_, err = client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", 0)).Then(clientv3.OpPut(key, value)).Commit()
	return err
}

// reconcileFiles fails if a file differs from data and is at least three seconds newer. Otherwise it writes those that differ.
func (m *Machine) reconcileFiles(data bootstrapData) (err error) {
	outdated := bootstrapData{}
	for field, stored := range data {
		path := m.ServerPath(bootstrapPaths[field])
		if content, _ := os.ReadFile(path); bytes.Equal(content, stored.Content) {
			continue
		}
		if info, err := os.Stat(path); err == nil && info.ModTime().Unix()-stored.Timestamp.Unix() >= 3 {
			return fmt.Errorf("%s newer than datastore and could cause a cluster outage", path)
		}
		outdated[path] = stored
	}
	for path, stored := range outdated {
		err = errors.Join(err, writeFile(path, stored.Content, 0o600), os.Chtimes(path, stored.Timestamp, stored.Timestamp))
	}
	return err
}

func (m *Machine) writeToken(password string) error {
	ca, err := os.ReadFile(m.tlsPath("server-ca.crt"))
	return errors.Join(err, writeFile(m.ServerPath("token"), fmt.Appendf(nil, "K10%x::server:%s\n", sha256.Sum256(ca),
		password), 0o600))
}

// updateBootstrapData calls update with the password in server/token and the stored data, and saves both results.
func (m *Machine) updateBootstrapData(update func(password *string, data bootstrapData)) {
	tb := m.cluster.tb
	client, err := m.connectDatastore()
	testutil.NoError(tb, err)
	defer client.Close()
	password := testutil.Must(m.resolvePassword(nil))
	data, err := loadBootstrapData(tb.Context(), client, password)
	testutil.NoError(tb, err)
	update(&password, data)
	testutil.NoError(tb, errors.Join(saveBootstrapData(tb.Context(), client, password, data), m.writeToken(password)))
}

// RotateToken is "k3s token rotate". It changes the datastore and this server's token file, and no configuration.
func (m *Machine) RotateToken(newPassword string) {
	m.updateBootstrapData(func(password *string, _ bootstrapData) { *password = newPassword })
}

// RotateFiles is "k3s certificate rotate-ca". It changes only the datastore. The keys are paths in the server's directory.
func (m *Machine) RotateFiles(contents map[string][]byte) {
	m.updateBootstrapData(func(_ *string, data bootstrapData) {
		for field, path := range bootstrapPaths {
			if content, ok := contents[path]; ok {
				data[field] = bootstrapFile{time.Now(), content}
			}
		}
	})
}
