// Command install caches the programs of package s3server. It is idempotent.
package main

import (
	"context"
	"log"

	"github.com/quorate-go/quorate/internal/testing/e2e/s3server"
)

func main() {
	if _, err := s3server.Install(context.Background()); err != nil {
		log.Fatal(err)
	}
}
