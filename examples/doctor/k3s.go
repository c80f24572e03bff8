package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"

	"github.com/quorate-go/quorate/datastore/mysql"
	"github.com/quorate-go/quorate/datastore/postgres"
	"github.com/quorate-go/quorate/datastore/sqlite"
	"github.com/quorate-go/quorate/examples/internal/kubeconfig"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/k3s"
)

// addLocalServer completes cluster from the configuration of this machine's k3s or RKE2 server, unless the kubeconfig
// is that of another cluster. It clears *configErr if the server's own kubeconfig replaces a missing one.
// It returns the check of the server's next start, or nil if there is no such server.
func addLocalServer(ctx context.Context, cluster *diagnose.Cluster, configErr *error) func(context.Context) upgrade.Findings {
	// diagnose.Observe reports a configuration that cannot be read.
	server, err := k3s.FindLocalServer(ctx, mysql.Driver{}, postgres.Driver{}, sqlite.Driver{})
	if server == nil {
		return nil
	}
	own := server.Cluster.Config
	if own != nil && errors.Is(*configErr, kubeconfig.ErrNotFound) {
		cluster.Config, *configErr = own, nil
	}
	if own != nil && cluster.Config != nil && len(cluster.Config.CAData) > 0 && !bytes.Equal(own.CAData, cluster.Config.CAData) {
		return nil
	}
	if err != nil {
		return func(context.Context) upgrade.Findings {
			return upgrade.Findings{upgrade.FindingOf(upgrade.Critical, err)}
		}
	}
	cluster.Etcd, cluster.DatastoreOptions = server.Cluster.Etcd, server.Cluster.DatastoreOptions
	cluster.Datastore = cmp.Or(cluster.Datastore, server.Cluster.Datastore)
	return server.CheckRestart
}
