package mysql_test

import (
	"fmt"
	"log"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/mysql"
)

func Example() {
	endpoint, err := datastore.ParseEndpoint("mysql://kine:secret@tcp(db.example.com:3306)/k3s", datastore.EndpointOptions{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(datastore.Open(endpoint, mysql.Driver{}))
	// Output: mysql://kine@db.example.com:3306/k3s <nil>
}
