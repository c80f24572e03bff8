// Command cmd installs what the lab needs: go run ./internal/testing/e2e/lab/cmd install [all | RELEASE...]
package main

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
)

func main() {
	if len(os.Args) < 2 || os.Args[1] != "install" {
		fmt.Fprintln(os.Stderr, "usage: go run ./internal/testing/e2e/lab/cmd install [all | RELEASE...]")
		os.Exit(2)
	}
	releases := os.Args[2:]
	if slices.Equal(releases, []string{"all"}) {
		releases = lab.Releases
	}
	if err := lab.Install(context.Background(), releases...); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
