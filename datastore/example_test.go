package datastore_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/postgres"
	"github.com/quorate-go/quorate/datastore/sqlite"
	"github.com/quorate-go/quorate/upgrade"
)

func ExampleParseEndpoint() {
	endpoint, _ := datastore.ParseEndpoint("mysql://k3s:secret@tcp(db.example.com)/", datastore.EndpointOptions{})
	fmt.Println(endpoint)

	_, err := datastore.ParseEndpoint("https://etcd.example.com:2379", datastore.EndpointOptions{})
	fmt.Println(errors.Is(err, datastore.ReasonNotSQL))
	// Output:
	// mysql://k3s@db.example.com:3306/kubernetes
	// true
}

func ExampleRestoreBackup() {
	ctx := context.Background()
	dir, _ := os.MkdirTemp("", "example")
	defer os.RemoveAll(dir)
	endpoint, _ := datastore.ParseEndpoint("sqlite://"+filepath.Join(dir, "state.db"), datastore.EndpointOptions{})
	store, _ := datastore.Open(endpoint, sqlite.Driver{})

	fmt.Println(datastore.Check(ctx, store, datastore.HealthOptions{})[0].Reason)
	info, err := datastore.RestoreBackup(ctx, store, "testdata/format1.kine")
	fmt.Println(info.Revision, err)
	fmt.Println(datastore.Check(ctx, store, datastore.HealthOptions{}).Healthy())
	// Output:
	// DatastoreMissing
	// 6 <nil>
	// true
}

func ExampleVerifyBackup() {
	info, err := datastore.VerifyBackup(context.Background(), "testdata/format1.kine")
	fmt.Println(info.Engine, info.Revision, info.Rows, err)
	// Output: sqlite 6 6 <nil>
}

// This example moves a single k3s server from its built-in SQLite database to PostgreSQL.
func ExampleMove() {
	open := func(text string) *datastore.Store {
		endpoint, err := datastore.ParseEndpoint(text, datastore.EndpointOptions{Dir: "/var/lib/rancher/k3s/server"})
		if err != nil {
			log.Fatal(err)
		}
		store, err := datastore.Open(endpoint, sqlite.Driver{}, postgres.Driver{})
		if err != nil {
			log.Fatal(err)
		}
		return store
	}
	from, to := open(""), open(os.Getenv("NEW_ENDPOINT"))

	err := upgrade.Run(context.Background(),
		datastore.Gate{Store: from},
		datastore.Move{From: from, To: to, Path: "/var/backups/k3s.kine", StopServers: func(ctx context.Context) error {
			return exec.CommandContext(ctx, "systemctl", "stop", "k3s").Run()
		}},
		datastore.WaitHealthy{Store: to, Options: datastore.HealthOptions{K3s: true}},
	)
	if err != nil {
		log.Fatal(err)
	}
}
