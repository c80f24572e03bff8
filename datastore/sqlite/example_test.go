package sqlite_test

import (
	"fmt"
	"log"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/sqlite"
)

func Example() {
	endpoint, err := datastore.ParseEndpoint("sqlite:///var/lib/rancher/k3s/server/db/state.db", datastore.EndpointOptions{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(datastore.Open(endpoint, sqlite.Driver{}))
	// Output: sqlite:///var/lib/rancher/k3s/server/db/state.db <nil>
}
