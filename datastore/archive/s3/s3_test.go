package s3_test

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/quorate-go/quorate/datastore/archive/s3"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// The other tests that send requests run against SeaweedFS, in internal/testing/e2e/archive.
func TestStore_RejectsUntrustedCertificate(t *testing.T) {
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	config := s3.Config{Endpoint: server.URL, Credentials: credentials.NewStaticV4("access", "secret", "")}
	_, err := testutil.Must(s3.New("s3://backups", config)).Open(t.Context(), "name")
	if upgrade.ClassOf(err) != upgrade.Failed || !strings.Contains(upgrade.AsError(err).Hint, "trust the CA") {
		t.Errorf("expected a permanent error about the certificate, got %v", err)
	}
}

func TestNew(t *testing.T) {
	const endpoint = "http://127.0.0.1:9"
	keys := credentials.NewStaticV4("access", "secret", "")
	for _, test := range []struct{ location, endpoint, expected string }{
		{"s3://backups", endpoint, "s3://backups"},
		{"s3://backups/a/b c/", endpoint + "/", "s3://backups/a/b c"},
		{"backups/a", endpoint, `must be s3://BUCKET/PREFIX, got "backups/a"`},
		{"s3://", endpoint, "must be s3://BUCKET/PREFIX"},
		{"s3://backups/../a", endpoint, "must be s3://BUCKET/PREFIX"},
		{"s3://backups//a", endpoint, "must be s3://BUCKET/PREFIX"},
		{"s3://access:hun/ter2@backups/a", endpoint, "without credentials or a query"},
		{"s3://backups/a?key=hunter2", endpoint, "without credentials or a query"},
		{"s3://backups", "127.0.0.1:9", `Endpoint must be an http:// or https:// URL without a path, got "127.0.0.1:9"`},
		{"s3://backups", endpoint + "/backups", "without a path"},
		{"s3://backups", "http://access:hunter2@127.0.0.1", "must not contain credentials"},
	} {
		store, err := s3.New(test.location, s3.Config{Endpoint: test.endpoint, Credentials: keys})
		if err == nil && store.String() != test.expected {
			t.Errorf("%+v: got %s", test, store)
		}
		if err != nil && (!errors.Is(err, upgrade.ReasonBadInput) || strings.HasPrefix(test.expected, "s3:") ||
			!strings.Contains(err.Error(), test.expected) || strings.Contains(err.Error(), "ter2")) {
			t.Errorf("%+v: got %v", test, err)
		}
	}
	if _, err := s3.New("s3://backups", s3.Config{Endpoint: endpoint}); !errors.Is(err, upgrade.ReasonBadInput) {
		t.Errorf("expected an error without credentials, got %v", err)
	}
}
