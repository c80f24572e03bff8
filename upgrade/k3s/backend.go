package k3s

import (
	"cmp"
	"context"
	"strings"

	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// datastoreKind is the type of a server's datastore, as errors name it.
type datastoreKind string

const (
	kindSQL    datastoreKind = "an SQL server"
	kindSQLite datastoreKind = "SQLite"
	kindEtcd   datastoreKind = "embedded etcd"
)

// detectDatastoreKind returns the type of the datastore with which the server will start.
func detectDatastoreKind(ctx context.Context, h host.Host, installation *k3sconfig.Installation) (datastoreKind, error) {
	hasMember, err := installation.HasEtcdMember(ctx, h)
	endpoint, isEtcdDisabled := installation.Setting("datastore-endpoint"), installation.IsEnabled("disable-etcd")
	isJoining := installation.Setting("server") != ""
	switch {
	case err != nil:
		return "", err
	case hasMember, endpoint == "" && isEtcdDisabled && isJoining:
		return kindEtcd, nil
	case strings.HasPrefix(endpoint, "sqlite://"):
		return kindSQLite, nil
	case endpoint != "":
		return kindSQL, nil
	case !isEtcdDisabled && (isJoining || installation.IsEnabled("cluster-init") || installation.Program == k3sconfig.RKE2):
		return "", upgrade.Invalidf(ReasonWrongDatastore, "the server is configured for embedded etcd, but %s does not exist",
			installation.ServerPath("db/etcd/member/wal")).WithHint("restart the service at its current version first")
	}
	return kindSQLite, nil
}

// backend holds what differs between the types of datastore. Each server argument is a result of discover.
type backend interface {
	// checkHealth returns Done if the datastore is healthy and is the one to which the cluster writes.
	checkHealth(ctx context.Context, s upgrade.State, server machine) (upgrade.Decision, error)
	// fetchValue returns nil if key does not exist.
	fetchValue(ctx context.Context, server machine, key string) ([]byte, error)
	// newBackupStep returns a step whose Next, Undo and Cleanup back up the datastore to Upgrade.BackupPath.
	newBackupStep() backupStep
	newLock() locker
}

type backupStep interface {
	Next(context.Context, upgrade.State) (upgrade.Decision, error)
	Undo(context.Context, upgrade.State) (upgrade.Decision, error)
	Cleanup(context.Context, upgrade.State) (upgrade.Decision, error)
}

// selectBackend returns the backend of Upgrade.Datastore, or else of the first server that responds.
func (r *recipe) selectBackend(ctx context.Context) (backend, error) {
	if r.Datastore != nil {
		return sqlBackend{r}, nil
	}
	if selected := r.lastBackend.Load(); selected != nil {
		return *selected, nil
	}
	var firstErr error
	for _, server := range r.servers {
		selected, err := server.detectBackend(ctx)
		if err == nil {
			r.lastBackend.Store(&selected)
			return selected, nil
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return nil, firstErr
}

func (m machine) detectBackend(ctx context.Context) (backend, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*probeTimeout) // An unreachable server must leave time for the others.
	defer cancel()
	m, err := m.discover(ctx)
	if err != nil {
		return nil, err
	}
	switch kind, err := detectDatastoreKind(ctx, m.Host, m.installation); {
	case err != nil:
		return nil, err
	case kind == kindEtcd:
		return m.newEtcdBackend(ctx)
	case kind == kindSQLite:
		return sqliteBackend{sqlBackend{m.recipe}}, nil
	}
	return sqlBackend{m.recipe}, nil
}

// verifyDatastoreKind rejects a server that would start with another type of datastore than selected.
func (m machine) verifyDatastoreKind(ctx context.Context, selected backend) error {
	actual, err := detectDatastoreKind(ctx, m.Host, m.installation)
	expected := kindSQL
	switch selected.(type) {
	case etcdBackend:
		expected = kindEtcd
	case sqliteBackend:
		expected = kindSQLite
	}
	switch {
	case err != nil:
		return err
	case m.Datastore != nil && actual == kindEtcd:
		return upgrade.Invalidf(ReasonWrongDatastore, "the server uses embedded etcd, not Upgrade.Datastore, because it has %s",
			m.installation.ServerPath("db/etcd/member/wal")).On(m.Name).WithHint("leave Upgrade.Datastore nil")
	case m.Datastore == nil && actual != expected:
		return upgrade.Invalidf(ReasonWrongDatastore, "the server is configured for %s, but the cluster uses %s", actual, expected).
			On(m.Name).WithHint("correct the server's configuration")
	case m.Datastore == nil && actual == kindSQLite && len(m.servers) > 1:
		return upgrade.Invalidf(ReasonWrongDatastore, "the server is configured for SQLite, which %d servers cannot share",
			len(m.servers)).
			On(m.Name).WithHint("correct the server's configuration, or set Upgrade.Datastore")
	}
	return nil
}

// checkDatastore returns Done if the datastore is healthy, and the server would start on it with its current
// configuration and files.
func (m machine) checkDatastore(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	m, err := m.rediscover(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	selected, err := m.selectBackend(ctx)
	if err == nil {
		err = m.verifyDatastoreKind(ctx, selected)
	}
	if err != nil {
		return upgrade.Decision{}, err
	}
	decision, err := selected.checkHealth(ctx, s, m)
	if err != nil || !decision.IsDone() {
		return decision, err
	}
	findings, err := checkBootstrapData(ctx, m.Name, m.Host, m.installation, func(key string) ([]byte, error) {
		return selected.fetchValue(ctx, m, key)
	})
	return mergeFindings(decision, findings, err, m.AcceptRisks)
}
