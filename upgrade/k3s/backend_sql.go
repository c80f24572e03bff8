package k3s

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strconv"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// sqlBackend is Upgrade.Datastore, or else the SQL server in each server's configuration.
type sqlBackend struct{ *recipe }

func listTLSFiles(installation *k3sconfig.Installation) datastore.TLSFiles {
	resolve := func(flagName string) string {
		filePath := installation.Setting(flagName)
		if filePath != "" && !path.IsAbs(filePath) {
			return installation.ServerPath(filePath)
		}
		return filePath
	}
	return datastore.TLSFiles{CA: resolve("datastore-cafile"), Cert: resolve("datastore-certfile"), Key: resolve("datastore-keyfile")}
}

func parseEndpoint(installation *k3sconfig.Installation, opts datastore.EndpointOptions) (datastore.Endpoint, error) {
	opts.Dir = installation.ServerPath("")
	return datastore.ParseEndpoint(installation.Setting("datastore-endpoint"), opts)
}

func (r *recipe) openStore(endpoint datastore.Endpoint) (*datastore.Store, error) {
	store, err := datastore.Open(endpoint, r.Drivers...)
	if err != nil {
		return nil, upgrade.BadInput("Upgrade.Drivers has no driver for %s, which the servers use", endpoint.Engine).
			WithHint("import datastore/" + string(endpoint.Engine) + " and add its Driver")
	}
	return store, nil
}

// withStore calls use with the server's database. It connects from the server, with temporary copies of its TLS files.
func (b sqlBackend) withStore(ctx context.Context, server machine, use func(*datastore.Store) error) error {
	if b.Datastore != nil {
		return use(b.Datastore)
	}
	opts := datastore.EndpointOptions{TLS: listTLSFiles(server.installation), Dialer: server.Host}
	if opts.TLS != (datastore.TLSFiles{}) {
		directory, err := os.MkdirTemp("", "quorate-tls-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(directory)
		for name, filePath := range map[string]*string{"ca": &opts.TLS.CA, "cert": &opts.TLS.Cert, "key": &opts.TLS.Key} {
			if *filePath == "" {
				continue
			}
			if err := copyFile(ctx, server.Host, *filePath, host.Local(), filepath.Join(directory, name), 0); err != nil {
				return fmt.Errorf("read the datastore's TLS files on %s: %w", server.Name, err)
			}
			*filePath = filepath.Join(directory, name)
		}
	}
	endpoint, err := parseEndpoint(server.installation, opts)
	if err != nil {
		return fmt.Errorf("datastore-endpoint of %s: %w", server.Name, err)
	}
	store, err := b.openStore(endpoint)
	if err != nil {
		return err
	}
	return use(store)
}

func (r *recipe) newGate(store *datastore.Store) datastore.Gate {
	gate := datastore.Gate{Store: store, Options: r.DatastoreOptions, AcceptRisks: r.AcceptRisks}
	gate.Options.K3s, gate.Options.Token = true, "" // checkBootstrapData checks each server's own token.
	return gate
}

func (b sqlBackend) checkHealth(ctx context.Context, s upgrade.State, server machine) (decision upgrade.Decision, err error) {
	err = b.withStore(ctx, server, func(store *datastore.Store) error {
		if decision, err = b.newGate(store).Next(ctx, s); err != nil || !decision.IsDone() {
			return err
		}
		return b.verifyStoreInUse(ctx, s, server, store)
	})
	return decision, err
}

// fetchClusterRevision returns the resource version of a consistent read through the API.
func (r *recipe) fetchClusterRevision(ctx context.Context) (int64, error) {
	nodes, err := r.client.CoreV1().Nodes().List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(nodes.ResourceVersion, 10, 64)
}

// verifyRevision rejects a copy of the database that the cluster has left behind.
func verifyRevision(ctx context.Context, store *datastore.Store, clusterRevision int64) error {
	revision, err := datastore.FetchRevision(ctx, store)
	if err == nil && revision < clusterRevision {
		return newStoreNotInUseError(store, fmt.Sprintf("its revision is %d, and the cluster's is %d", revision, clusterRevision))
	}
	return err
}

func newStoreNotInUseError(store *datastore.Store, evidence string) error {
	return upgrade.Invalidf(ReasonWrongDatastore, "the cluster does not write to this database: %s", evidence).On(store.String()).
		WithHint("check Upgrade.Datastore, and the datastore-endpoint of each server")
}

// verifyStoreInUse proves that the cluster writes to store. Once the run holds the lock, store must have the lock's row.
// That also rejects a clone whose revision is ahead.
func (b sqlBackend) verifyStoreInUse(ctx context.Context, s upgrade.State, server machine, store *datastore.Store) error {
	lock, err := clusterLock{b.client}.fetchConfigMap(ctx)
	if err != nil {
		return err
	}
	if !isHeldBy(lock, s.RunID) {
		clusterRevision, err := b.fetchClusterRevision(ctx)
		if err != nil {
			return err
		}
		return verifyRevision(ctx, store, clusterRevision)
	}
	prefix := cmp.Or(skew.ParseFlags(server.installation.ListComponentArgs("kube-apiserver-arg"))["etcd-prefix"], "/registry")
	_, revision, err := datastore.FetchKey(ctx, store, path.Join("/", prefix, "configmaps", lock.Namespace, lock.Name))
	if err == nil && strconv.FormatInt(revision, 10) != lock.ResourceVersion {
		return newStoreNotInUseError(store, "it lacks the cluster lock that this run has written")
	}
	return err
}

func (b sqlBackend) fetchValue(ctx context.Context, server machine, key string) (value []byte, err error) {
	err = b.withStore(ctx, server, func(store *datastore.Store) error {
		value, _, err = datastore.FetchKey(ctx, store, key)
		return err
	})
	return value, err
}

func (b sqlBackend) newLock() locker { return clusterLock{b.client} }

func (b sqlBackend) newBackupStep() backupStep {
	return sqlBackup{b.recipe, func(ctx context.Context, _ upgrade.State, server machine, use func(*datastore.Store) error) error {
		return b.withStore(ctx, server, use)
	}}
}

// sqlBackup runs a [datastore.Backup] of a store that is valid only during the action.
type sqlBackup struct {
	*recipe
	withStore func(ctx context.Context, s upgrade.State, server machine, use func(*datastore.Store) error) error
}

func (b sqlBackup) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	_, isAttempted := s.Attempt(actionBackUp)
	switch _, err := host.Local().Stat(ctx, b.BackupPath); {
	case err == nil && s.Returned(actionBackUp):
		return upgrade.Done("%s contains the backup", b.BackupPath), nil
	case err == nil && !isAttempted:
		return upgrade.Decision{}, newBackupExistsError("%s already exists", b.BackupPath)
	case err != nil && !errors.Is(err, fs.ErrNotExist):
		return upgrade.Decision{}, upgrade.BadInput("Upgrade.BackupPath: %w", err)
	}
	server, err := b.servers[0].discover(ctx)
	return upgrade.Do(upgrade.Action{
		ID: actionBackUp, Summary: "back up the datastore of " + server.Name, Repeatable: true, Timeout: backupTimeout,
		Run: func(ctx context.Context) error {
			return b.withStore(ctx, s, server, func(store *datastore.Store) error {
				decision, err := datastore.Backup{Store: store, Path: b.BackupPath}.Next(ctx, s)
				if err != nil || decision.IsDone() { // An earlier attempt of this run has written the file.
					return err
				}
				return decision.Action.Run(ctx)
			})
		},
	}), err
}

func (sqlBackup) Undo(context.Context, upgrade.State) (upgrade.Decision, error) {
	return upgrade.Done("a completed backup is kept"), nil
}

func (sqlBackup) Cleanup(context.Context, upgrade.State) (upgrade.Decision, error) {
	return upgrade.Done("no temporary file remains"), nil
}
