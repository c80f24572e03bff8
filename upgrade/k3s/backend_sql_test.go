package k3s

import (
	"context"
	"database/sql/driver"
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/mysql"
	"github.com/quorate-go/quorate/datastore/postgres"
	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/host"
)

// remoteHost has the given files, and records the addresses that are dialed through it.
type remoteHost struct {
	host.Host
	files  map[string]string
	dialed chan string
}

func (h remoteHost) Open(_ context.Context, name string) (io.ReadCloser, error) {
	return io.NopCloser(strings.NewReader(h.files[name])), nil
}

func (remoteHost) ReadDir(context.Context, string) ([]host.File, error) { return nil, fs.ErrNotExist }

func (h remoteHost) Dial(_ context.Context, _, address string) (net.Conn, error) {
	h.dialed <- address
	return nil, errors.New("connection refused")
}

func withRemoteStore(t *testing.T, config string, use func(*datastore.Store), drivers ...datastore.Driver) remoteHost {
	h := remoteHost{dialed: make(chan string, 100), files: map[string]string{
		"/etc/rancher/k3s/config.yaml": config, "/var/lib/rancher/k3s/server/ca.crt": "the CA",
	}}
	server := machine{Machine: Machine{Host: h}, installation: testutil.Must(k3sconfig.LoadDefault(t.Context(), h, "k3s",
		k3sconfig.Server))}
	testutil.NoError(t, sqlBackend{&recipe{Upgrade: Upgrade{Drivers: drivers}}}.withStore(t.Context(), server,
		func(store *datastore.Store) error {
			use(store)
			return nil
		}))
	return h
}

func TestWithStore_DialsFromServer(t *testing.T) {
	for _, endpoint := range []string{"mysql://k3s@tcp(127.0.0.1:1)/k3s", "postgres://k3s@127.0.0.1:1/k3s"} {
		h := withRemoteStore(t, "datastore-endpoint: "+endpoint, func(store *datastore.Store) {
			_, _ = datastore.FetchRevision(t.Context(), store)
		}, mysql.Driver{}, postgres.Driver{})
		close(h.dialed)
		testutil.ExpectEqual(t, "address of "+endpoint, "127.0.0.1:1", <-h.dialed)
	}
}

// tlsRecorder is a driver that records the path and content of the CA file.
type tlsRecorder struct {
	mysql.Driver
	path, content string
}

func (r *tlsRecorder) Connector(_ context.Context, endpoint datastore.Endpoint, _ datastore.Access) (driver.Connector, error) {
	content, _ := os.ReadFile(endpoint.TLS().CA)
	r.path, r.content = endpoint.TLS().CA, string(content)
	return nil, errors.New("no connection")
}

func TestWithStore_CopiesTLSFilesTemporarily(t *testing.T) {
	recorder := new(tlsRecorder)
	withRemoteStore(t, "datastore-endpoint: mysql://k3s@tcp(127.0.0.1:1)/k3s\ndatastore-cafile: ca.crt", func(store *datastore.Store) {
		_, _ = datastore.FetchRevision(t.Context(), store)
	}, recorder)
	testutil.ExpectEqual(t, "CA", "the CA", recorder.content)
	if _, err := os.Stat(recorder.path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("stat %s: %v, expected the copy to be removed", recorder.path, err)
	}
}
