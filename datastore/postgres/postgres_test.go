package postgres

import (
	"errors"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/upgrade"
)

func TestConnector_ErrorsOmitPassword(t *testing.T) {
	for parameters, expected := range map[string]upgrade.Reason{
		"connect_timeout=soon": upgrade.ReasonBadInput,
		"sslmode=maybe":        datastore.ReasonTLS,
		"sslmode=verify-full&sslrootcert=missing.pem": datastore.ReasonTLS,
	} {
		e, err := datastore.ParseEndpoint("postgres://u:hunter2@db.test/d?sslpassword=hunter2&"+parameters, datastore.EndpointOptions{})
		if err != nil {
			t.Fatal(err)
		}
		if _, err = (Driver{}).Connector(t.Context(), e, datastore.AccessInspect); !errors.Is(err, expected) {
			t.Errorf("%s: got %v, expected %s", parameters, err, expected)
		}
		for ; err != nil; err = errors.Unwrap(err) {
			if strings.Contains(err.Error(), "hunter2") {
				t.Errorf("error contains the password: %v", err)
			}
		}
	}
}
