package datastore_test

import (
	"fmt"
	"net"
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestCheck_PostgresStandbyAndPromotion(t *testing.T) {
	t.Parallel()
	primary := newServerDatabase(t, startServer(t, sqlservers.PostgreSQL,
		sqlservers.Options{Args: []string{"--max-connections=23"}})).initialize()
	standby := openServerDatabase(t, startServer(t, sqlservers.PostgreSQL, sqlservers.Options{StandbyOf: primary.server}), primary.name)
	primary.waitForInt(`SELECT COUNT(*) FROM pg_stat_replication WHERE state = 'streaming'`, 1)
	standby.assertFindings(lenientOptions, datastore.ReasonReplica)
	primary.assertFindings(lenientOptions)
	testutil.Must(datastore.WriteBackup(t.Context(), standby.Store, filepath.Join(t.TempDir(), "backup"), datastore.BackupOptions{}))

	standby.exec(`SELECT pg_promote()`)
	primary.initialize()
	last, opts := testutil.Must(datastore.ObserveHealth(t.Context(), primary.Store, lenientOptions)), lenientOptions
	opts.Previous = &last
	standby.assertFindings(opts, datastore.ReasonRevisionWentBack)

	standby.execOnServer(`ALTER DATABASE ` + standby.name + ` SET default_transaction_read_only = on`)
	standby.assertFindings(lenientOptions, datastore.ReasonReadOnly)

	standby.Store = openStoreWithTLS(standby.endpoint, datastore.TLSFiles{CA: filepath.Join(certificateDirectory, "ca.crt")})
	standby.assertFindings(lenientOptions, datastore.ReasonTLS) // This server has no TLS.

	for range 15 {
		holdSession(t, primary.db)
	}
	primary.assertFindings(lenientOptions, datastore.ReasonConnections)
}

func TestCheck_MySQLWritableReplica(t *testing.T) {
	t.Parallel()
	for kind, replicationStatement := range map[sqlservers.Kind]string{
		sqlservers.MySQL: `CHANGE REPLICATION SOURCE TO SOURCE_HOST = '%s', SOURCE_PORT = %s,
			SOURCE_USER = 'root', SOURCE_PASSWORD = '%s', SOURCE_SSL = 1`,
		sqlservers.MariaDB: `CHANGE MASTER TO MASTER_HOST = '%s', MASTER_PORT = %s, MASTER_USER = 'root', MASTER_PASSWORD = '%s'`,
	} {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			source := newServerDatabase(t, startServer(t, kind, sqlservers.Options{Args: []string{"--log-bin=log"}})).initialize()
			replica := openServerDatabase(t, startServer(t, kind, sqlservers.Options{}), source.name)
			host, port, _ := net.SplitHostPort(source.server.Address)
			replica.execOnServer(fmt.Sprintf(replicationStatement, host, port, sqlservers.Password), "START REPLICA")
			replica.waitForInt("SELECT MAX(id) FROM kine", source.queryInt("SELECT MAX(id) FROM kine"))
			replica.assertFindings(lenientOptions, datastore.ReasonReplica)
			source.assertFindings(lenientOptions)
		})
	}
}

// With innodb_read_only, every write fails although read_only is off.
func TestCheck_InnoDBReadOnly(t *testing.T) {
	t.Parallel()
	server := startServer(t, sqlservers.MariaDB, sqlservers.Options{
		PreStartScript: `echo 'CREATE DATABASE k3s;' | mariadbd --no-defaults --datadir=/tmp/data --bootstrap`,
		Args:           []string{"--innodb-read-only"},
	})
	openServerDatabase(t, server, "k3s").assertFindings(lenientOptions, datastore.ReasonReadOnly, datastore.ReasonNoTable)
}

func TestCheck_Galera(t *testing.T) {
	t.Parallel()
	address := testutil.ReserveAddress(t)
	server := startServer(t, sqlservers.MariaDB, sqlservers.Options{Args: []string{
		"--wsrep-on", "--wsrep-provider=/usr/lib/galera/libgalera_smm.so", "--wsrep-cluster-address=gcomm://", "--binlog-format=ROW",
		"--wsrep-node-address=" + address, "--wsrep-provider-options=gcache.size=8M;gmcast.listen_addr=tcp://" + address,
	}})
	newServerDatabase(t, server).initialize().assertFindings(lenientOptions, datastore.ReasonMultiMaster)
}
