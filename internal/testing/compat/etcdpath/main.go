// Etcdpath prints the path of the etcd that the tests use, building it if need be.
package main

import (
	"context"
	"log"
	"os"

	"github.com/quorate-go/quorate/internal/testing/testbin"
)

func main() {
	path, err := testbin.Etcd(testbin.Etcd36).Build(context.Background())
	if err == nil {
		_, err = os.Stdout.WriteString(path)
	}
	if err != nil {
		log.Fatal(err)
	}
}
