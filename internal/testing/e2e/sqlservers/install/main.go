// Command install builds and caches the daemon, the image and PgBouncer for package sqlservers. It is idempotent.
package main

import (
	"context"
	"log"

	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
)

func main() {
	docker, err := sqlservers.Connect(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	docker.Close()
	if _, err := sqlservers.InstallPgBouncer(context.Background()); err != nil {
		log.Fatal(err)
	}
}
