// Package sqlstore opens a datastore from flags and from k3s's environment variables.
package sqlstore

import (
	"cmp"
	"os"
	"strings"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/mysql"
	"github.com/quorate-go/quorate/datastore/postgres"
	"github.com/quorate-go/quorate/datastore/sqlite"
)

// Open defaults each empty argument to its K3S_DATASTORE_* variable. It returns nil if there is no endpoint.
func Open(endpoint string, files datastore.TLSFiles) (*datastore.Store, error) {
	endpoint = cmp.Or(endpoint, os.Getenv("K3S_DATASTORE_ENDPOINT"))
	if strings.Trim(endpoint, "\ufeff\"' \t\r\n") == "" { // ParseEndpoint would select ./db/state.db.
		return nil, nil
	}
	parsed, err := datastore.ParseEndpoint(endpoint, datastore.EndpointOptions{TLS: datastore.TLSFiles{
		CA:   cmp.Or(files.CA, os.Getenv("K3S_DATASTORE_CAFILE")),
		Cert: cmp.Or(files.Cert, os.Getenv("K3S_DATASTORE_CERTFILE")),
		Key:  cmp.Or(files.Key, os.Getenv("K3S_DATASTORE_KEYFILE")),
	}})
	if err != nil {
		return nil, err
	}
	return datastore.Open(parsed, postgres.Driver{}, mysql.Driver{}, sqlite.Driver{})
}
