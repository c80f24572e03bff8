// Command cmd runs every schedule of every campaign and reports the coverage. It also removes each guard
// from the source, and fails unless a schedule detects the removal.
//
//	go run ./internal/testing/soak/cmd campaigns [package ...]
//	go run ./internal/testing/soak/cmd guards [substring of a name, file or package]
package main

import (
	"errors"
	"log"
	"os"

	"github.com/quorate-go/quorate/internal/testing/testbin"
)

func main() {
	log.SetFlags(0)
	log.SetOutput(os.Stdout)
	root, err := testbin.Root()
	if err == nil {
		err = os.Chdir(root)
	}
	switch {
	case err != nil:
	case len(os.Args) > 1 && os.Args[1] == "campaigns":
		err = runCampaigns(os.Args[2:])
	case len(os.Args) > 1 && os.Args[1] == "guards":
		err = checkGuards(root, append(os.Args, "")[2])
	default:
		err = errors.New("usage: campaigns [package ...] | guards [substring of a name, file or package]")
	}
	if err != nil {
		log.Fatal(err)
	}
}
