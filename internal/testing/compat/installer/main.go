// Installer writes a release's name to DIR/release by a step of its own, with a journal beside it.
//
//	installer DIR RELEASE
package main

import (
	"context"
	"log"
	"os"
	"os/signal"
	"path/filepath"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: installer DIR RELEASE")
	}
	if err := install(os.Args[1], os.Args[2]); err != nil {
		log.Fatal(err)
	}
}

func install(dir, release string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	pipeline := upgrade.Pipeline{
		Name:    "install",
		Steps:   []upgrade.Step{setRelease{host.Local(), filepath.Join(dir, "release"), release}},
		Journal: upgrade.FileJournal(filepath.Join(dir, "install.journal")),
		OnEvent: upgrade.Log(nil),
	}
	if err := pipeline.ClearEnded(ctx); err != nil {
		return err
	}
	return pipeline.Run(ctx)
}
