package postgres_test

import (
	"fmt"
	"log"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/postgres"
)

func Example() {
	endpoint, err := datastore.ParseEndpoint("postgres://kine:secret@db.example.com:5432/k3s", datastore.EndpointOptions{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(datastore.Open(endpoint, postgres.Driver{}))
	// Output: postgres://kine@db.example.com:5432/k3s <nil>
}
