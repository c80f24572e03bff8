package mysql

import (
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/upgrade"
)

// Package datastore must not import the driver, so it has its own parser, whose results must match the driver's.
func FuzzParseEndpoint_MatchesDriverParser(f *testing.F) {
	for _, dsn := range []string{
		"/", "u:p@/s:s@tcp(db.test:3307)/K3s%2Ddb?timeout=1s", "u@unix(/run/my.sock)/", "u@unix/d", "u@tcp([::1]:1)/d", "tcp(::1)/d",
	} {
		f.Add(dsn)
	}
	f.Fuzz(func(t *testing.T, dsn string) {
		e, err := datastore.ParseEndpoint("mysql://"+dsn, datastore.EndpointOptions{})
		if err != nil {
			return
		}
		if config, ok := parseDSN(e.DSN()); ok {
			if diff := cmp.Diff([]string{config.User, config.Addr, config.DBName}, []string{e.User, e.Address, e.Database}); diff != "" {
				t.Errorf("(-driver +endpoint):\n%s", diff)
			}
		}
	})
}

func TestConnector_RejectsInvalidParametersAndFiles(t *testing.T) {
	for _, c := range []struct {
		parameters string
		files      datastore.TLSFiles
		expected   upgrade.Reason
	}{
		{parameters: "strict=true", expected: upgrade.ReasonBadInput},
		{parameters: "tls=hunter2", expected: upgrade.ReasonBadInput},
		{files: datastore.TLSFiles{CA: "missing.pem"}, expected: datastore.ReasonTLS},
		{files: datastore.TLSFiles{CA: "mysql.go"}, expected: datastore.ReasonTLS},
		{files: datastore.TLSFiles{Key: "mysql.go"}, expected: datastore.ReasonTLS},
	} {
		e, err := datastore.ParseEndpoint("mysql://u:hunter2@tcp(db.test)/d?"+c.parameters, datastore.EndpointOptions{TLS: c.files})
		if err != nil {
			t.Fatal(err)
		}
		_, err = (Driver{}).Connector(t.Context(), e, datastore.AccessInspect)
		if !errors.Is(err, c.expected) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}
