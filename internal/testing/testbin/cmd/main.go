// Command cmd builds a group of pinned programs and prints their paths:
// go run ./internal/testing/testbin/cmd datastores|linter
package main

import (
	"context"
	"fmt"
	"os"

	"github.com/quorate-go/quorate/internal/testing/testbin"
)

func main() {
	groups := map[string][]testbin.Program{
		"linter":     {testbin.GolangciLint()},
		"datastores": {testbin.Etcd(testbin.Etcd35Early), testbin.Etcd(testbin.Etcd36Early), testbin.Kine()},
	}
	for _, version := range []string{testbin.Etcd35, testbin.Etcd36, testbin.Etcd37} {
		groups["datastores"] = append(groups["datastores"], testbin.Etcd(version), testbin.Etcdctl(version), testbin.Etcdutl(version))
	}
	if len(os.Args) != 2 || groups[os.Args[1]] == nil {
		fmt.Fprintln(os.Stderr, "usage: go run ./internal/testing/testbin/cmd datastores|linter")
		os.Exit(2)
	}
	for _, program := range groups[os.Args[1]] {
		path, err := program.Build(context.Background())
		if err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		fmt.Fprintln(os.Stdout, path)
	}
}
