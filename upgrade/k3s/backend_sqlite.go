package k3s

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"path"
	"path/filepath"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// sqliteBackend is the SQLite file of a single server, which may be remote. Keys are read through
// the server's kine. The health check needs the file, so it runs on the copy from which the backup is made.
type sqliteBackend struct{ sqlBackend }

// copySQLiteScript copies the database $1, and then its write-ahead log, to the directory $2, while kine writes.
// A checkpoint may change the database during the copy, but only to pages that the log has too, until the log
// restarts with a new header. The copy is therefore consistent if the header is unchanged. It prints "consistent" then.
const copySQLiteScript = `umask 077
database=$(readlink -f "$1")
read_header() { [ ! -s "$database-wal" ] || head -c 32 "$database-wal" | od -An -tx1; }
rm -rf "$2"; mkdir "$2"
header=$(read_header)
cp "$database" "$2/state.db"
if [ -n "$header" ]; then cp "$database-wal" "$2/state.db-wal"; else cmp -s "$database" "$2/state.db" || exit 0; fi
[ "$header" != "$(read_header)" ] || echo consistent`

func (b sqliteBackend) checkHealth(_ context.Context, _ upgrade.State, server machine) (upgrade.Decision, error) {
	if server.installation.IsEnabled("kine-tls") || server.installation.Program == k3sconfig.RKE2 {
		return upgrade.Decision{}, upgrade.BadInput("%s serves SQLite through kine with TLS, which is not supported", server.Name).
			WithHint("run the upgrade on that server, with Upgrade.Datastore")
	}
	endpoint, err := parseEndpoint(server.installation, datastore.EndpointOptions{})
	if err == nil {
		_, err = b.openStore(endpoint)
	}
	return upgrade.Done("passed"), err
}

func (b sqliteBackend) fetchValue(ctx context.Context, server machine, key string) ([]byte, error) {
	kine, err := etcdutil.New(etcdutil.Config{
		Endpoints: []string{"http://kine"}, Timeout: probeTimeout,
		Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return server.Host.Dial(ctx, "unix", server.installation.ServerPath("kine.sock"))
		},
	})
	if err != nil {
		return nil, err
	}
	return fetchMemberValue(ctx, kine, etcdutil.Member{Name: "kine on " + server.Name, Endpoint: "http://kine:2379"}, key)
}

func (b sqliteBackend) newBackupStep() backupStep {
	return sqliteBackup{sqlBackup{b.recipe, b.withCopy}}
}

// sqliteCopy locates the temporary copies of a server's database.
type sqliteCopy struct {
	server                                        machine
	databasePath, remoteDirectory, localDirectory string
}

func (r *recipe) locateSQLiteCopy(ctx context.Context, s upgrade.State) (sqliteCopy, error) {
	server, err := r.servers[0].discover(ctx)
	if err != nil {
		return sqliteCopy{}, err
	}
	endpoint, err := parseEndpoint(server.installation, datastore.EndpointOptions{})
	name := fmt.Sprintf(sqliteCopyFormat, s.RunID)
	return sqliteCopy{
		server: server, databasePath: endpoint.Address, remoteDirectory: path.Join(path.Dir(endpoint.Address), name),
		localDirectory: filepath.Join(filepath.Dir(r.BackupPath), name+"-local"),
	}, err
}

func (c sqliteCopy) remove(ctx context.Context) error {
	return errors.Join(c.server.Host.RemoveAll(ctx, c.remoteDirectory), host.Local().RemoveAll(ctx, c.localDirectory))
}

// download makes a consistent copy on the server, where that is fast, and transfers it to localDirectory.
func (c sqliteCopy) download(ctx context.Context) error {
	output, err := c.server.runScript(ctx, copySQLiteScript, c.databasePath, c.remoteDirectory)
	if host.Answered(err) {
		return upgrade.Errorf(upgrade.Failed, ReasonDataDirUnusable, "copy %s: %w", c.databasePath, err).On(c.server.Name)
	} else if err != nil {
		return err
	}
	if output != "consistent" {
		return fmt.Errorf("the write-ahead log of %s restarted during the copy", c.databasePath)
	}
	if err := errors.Join(host.Local().RemoveAll(ctx, c.localDirectory), host.Local().MkdirAll(ctx, c.localDirectory)); err != nil {
		return err
	}
	for _, name := range []string{"state.db", "state.db-wal"} {
		err := copyFile(ctx, c.server.Host, path.Join(c.remoteDirectory, name), host.Local(), filepath.Join(c.localDirectory, name), 0)
		if err != nil && (name == "state.db" || !errors.Is(err, fs.ErrNotExist)) {
			return err
		}
	}
	return nil
}

// withCopy calls use with a local copy of the database, if the copy is healthy and has every write made before the call.
func (b sqliteBackend) withCopy(ctx context.Context, s upgrade.State, _ machine, use func(*datastore.Store) error) error {
	copied, err := b.locateSQLiteCopy(ctx, s)
	if err != nil {
		return err
	}
	clusterRevision, err := b.fetchClusterRevision(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = copied.remove(ctx) }() // Cleanup removes what remains.
	if err := copied.download(ctx); err != nil {
		return err
	}
	endpoint, err := datastore.ParseEndpoint("sqlite://state.db", datastore.EndpointOptions{Dir: copied.localDirectory})
	if err != nil {
		return err
	}
	store, err := b.openStore(endpoint)
	if err != nil {
		return err
	}
	if decision, err := b.newGate(store).Next(ctx, s); err != nil {
		return err
	} else if !decision.IsDone() {
		return upgrade.Errorf(upgrade.Failed, decision.Reason, "the copy of %s: %s", copied.databasePath, decision.Message)
	}
	if err := verifyRevision(ctx, store, clusterRevision); err != nil {
		return err
	}
	return use(store)
}

type sqliteBackup struct{ sqlBackup }

// Cleanup removes the copies that an interrupted attempt has left.
func (b sqliteBackup) Cleanup(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	copied, err := b.locateSQLiteCopy(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	_, remoteErr := copied.server.Host.Stat(ctx, copied.remoteDirectory)
	_, localErr := host.Local().Stat(ctx, copied.localDirectory)
	if errors.Is(remoteErr, fs.ErrNotExist) && errors.Is(localErr, fs.ErrNotExist) {
		return b.sqlBackup.Cleanup(ctx, s)
	}
	return upgrade.Do(upgrade.Action{
		ID: actionRemoveCopies, Summary: "remove the temporary copies of " + copied.databasePath, Repeatable: true, Run: copied.remove,
	}), nil
}
