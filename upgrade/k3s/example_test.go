package k3s_test

import (
	"context"
	"fmt"
	"log"

	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/mysql"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/k3s"
)

// A single server upgrades itself. Run the steps in a pipeline that has a journal.
func ExampleUpgrade_Steps() {
	endpoint, err := datastore.ParseEndpoint("mysql://k3s@tcp(db.example.test:3306)/k3s", datastore.EndpointOptions{})
	if err != nil {
		log.Fatal(err)
	}
	store, err := datastore.Open(endpoint, mysql.Driver{})
	if err != nil {
		log.Fatal(err)
	}
	steps := k3s.Upgrade{
		To:         skew.Version{Major: 1, Minor: 34, Patch: 3},
		Binaries:   []k3s.Binary{{Path: "k3s", SHA256: "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"}},
		Config:     &rest.Config{Host: "https://127.0.0.1:6443"},
		Servers:    []k3s.Machine{{Name: "s1", Host: host.Local(), Address: "127.0.0.1:6443"}},
		Datastore:  store,
		BackupPath: "before-1.34.backup",
		Restart: func(ctx context.Context, m k3s.Machine) error {
			_, err := m.Host.Run(ctx, host.Command{Path: "systemctl", Args: []string{"restart", "k3s"}})
			return err
		},
	}.Steps()
	for _, step := range steps[len(steps)-5:] { // These follow the checks, the backup and the lock.
		fmt.Println(step.(upgrade.DisplayNamer).DisplayName())
	}
	// Output:
	// inspect s1
	// drain node s1
	// install v1.34.3 on s1
	// wait for node s1 at v1.34.3
	// verify and uncordon s1
}
