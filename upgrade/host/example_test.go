package host_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// A write with IfSHA256 replaces a file only if it is still the one that was read.
func ExampleWriteOptions() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)
	ctx, machine, path := context.Background(), host.Local(), dir+"/release"

	fmt.Println(machine.WriteFile(ctx, path, strings.NewReader("v1"), host.WriteOptions{}))
	unchanged := host.WriteOptions{IfSHA256: fmt.Sprintf("%x", sha256.Sum256([]byte("v1")))}
	fmt.Println(machine.WriteFile(ctx, path, strings.NewReader("v2"), unchanged))
	fmt.Println(upgrade.AsError(machine.WriteFile(ctx, path, strings.NewReader("v3"), unchanged)).Reason)
	// Output:
	// <nil>
	// <nil>
	// FileChanged
}
