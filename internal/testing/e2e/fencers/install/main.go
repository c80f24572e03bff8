// Command install installs the programs of package fencers. It is idempotent.
package main

import (
	"context"
	"log"

	"github.com/quorate-go/quorate/internal/testing/e2e/fencers"
)

func main() {
	if _, err := fencers.Install(context.Background()); err != nil {
		log.Fatal(err)
	}
}
