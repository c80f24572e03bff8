// Command bucket links the S3 store. It sends no request.
package main

import (
	"fmt"
	"log"

	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/quorate-go/quorate/datastore/archive/s3"
)

func main() {
	config := s3.Config{Endpoint: "http://127.0.0.1", Credentials: credentials.NewStaticV4("access", "secret", "")}
	store, err := s3.New("s3://backups/cluster", config)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(store)
}
