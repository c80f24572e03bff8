package datastore_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/migrate"
)

const backlogKeyCount = 100

// insertBacklog inserts rowCount uncompacted updates of backlogKeyCount keys. Kine must be stopped.
func (d *database) insertBacklog(rowCount int, value string) {
	lastID := d.queryInt(`SELECT MAX(id) FROM kine`)
	var skipBinaryLog string
	if d.kind == sqlservers.MySQL {
		skipBinaryLog = "SET sql_log_bin = 0"
	}
	d.exec(skipBinaryLog, fmt.Sprintf(`INSERT INTO kine (id, name, created, deleted, create_revision, prev_revision, lease, value, old_value)
		SELECT %[1]d + i, concat('/registry/backlog/kube-node-lease/node-', i %% %[2]d), 0, 0, 3,
			CASE WHEN i > %[2]d THEN %[1]d + i - %[2]d ELSE 0 END, 0, %[3]s, %[3]s
		FROM %[4]s`, lastID, backlogKeyCount, value, d.buildSeries(rowCount)))
	if d.kind != sqliteKind {
		d.exec(d.selectByEngine(`SELECT setval('kine_id_seq', MAX(id)) FROM kine`, `ALTER TABLE kine AUTO_INCREMENT = 1`),
			d.selectByEngine("ANALYZE kine", "ANALYZE TABLE kine"))
	}
}

func (d *database) countBacklog() int64 {
	return d.queryInt(`SELECT COUNT(*) FROM kine WHERE name LIKE '/registry/backlog/%'`)
}

// downgradeSchema gives the table the columns of an old kine, and drops an index.
func (d *database) downgradeSchema() {
	switch d.kind {
	case sqliteKind:
		d.exec(`DROP INDEX kine_id_deleted_index`)
	case sqlservers.PostgreSQL:
		d.exec(`DROP INDEX kine_id_deleted_index`, `CREATE COLLATION words (provider = icu, locale = 'en-u-ka-shifted')`,
			`ALTER TABLE kine ALTER id TYPE int, ALTER create_revision TYPE int, ALTER prev_revision TYPE int,
				ALTER name TYPE varchar(630) COLLATE words`, `ALTER SEQUENCE kine_id_seq AS int`)
	default:
		d.exec(`DROP INDEX kine_id_deleted_index ON kine`,
			`ALTER TABLE kine MODIFY id int AUTO_INCREMENT, MODIFY create_revision int, MODIFY prev_revision int`)
	}
}

func TestRepairSchema_WhileKineRuns(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		kine := d.startKine()
		kine.MustPut(t, "/registry/pods/a", "1")
		expectedKeys := kine.List(t, 0)
		kine.Stop()
		d.downgradeSchema()
		kine = d.startKine()
		kine.MustPut(t, "/prepared", "1")
		d.exec("DROP INDEX kine_name_prev_revision_uindex"+d.selectByEngine("", " ON kine"),
			d.selectByEngine(`SELECT setval('kine_id_seq', 1)`, ""))

		expectedReasons := []upgrade.Reason{datastore.ReasonNarrowIDs, datastore.ReasonIndexMissing}
		if d.kind == sqlservers.PostgreSQL {
			expectedReasons = append(expectedReasons, datastore.ReasonCollation, datastore.ReasonSequenceBehind)
		}
		for _, finding := range d.assertFindings(lenientOptions, expectedReasons...) {
			if !strings.Contains(finding.Hint, "`datastore repair` or the step RepairSchema") {
				t.Errorf("the hint does not name the step: %s", finding)
			}
		}
		d.runExample("repair")
		d.assertFindings(lenientOptions)
		// On PostgreSQL, each statement that kine has prepared fails once.
		lab.WaitUntil(t, "kine to accept a write", func(ctx context.Context) error {
			_, err := kine.Put(ctx, "/prepared", "2")
			return err
		})
		kine.Stop()
		testutil.ExpectEqual(t, "keys", expectedKeys, d.startKine().List(t, 0))
		testutil.ExpectEqual(t, "the schema", loadKineSchema(t, d.kind), d.querySchema())
	})
}

func TestRepairSchema_SingleFinding(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		const alterIndex = "ALTER TABLE kine ALTER INDEX kine_name_prev_revision_uindex "
		d.initialize().exec(map[sqlservers.Kind]string{
			sqlservers.PostgreSQL: `SELECT setval('kine_id_seq', 1)`,
			sqlservers.MySQL:      alterIndex + "INVISIBLE",
			sqlservers.MariaDB:    alterIndex + "IGNORED",
		}[d.kind])
		testutil.ExpectEqual(t, "the number of findings", 1, len(datastore.Check(t.Context(), d.Store, lenientOptions)))
		testutil.NoError(t, upgrade.Run(t.Context(), datastore.RepairSchema{Store: d.Store}))
		d.assertFindings(lenientOptions)
	})
}

func TestRepairSchema_PostgresIndexBuildAllowsWritesAndResumes(t *testing.T) {
	t.Parallel()
	d := newDatabase(t, sqlservers.PostgreSQL)
	kine := d.startKine()
	d.exec(`DROP INDEX kine_id_deleted_index`)
	const countInvalidIndexes = `SELECT COUNT(*) FROM pg_index WHERE NOT indisvalid`
	const builder = ` FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'CREATE INDEX%'`
	step := datastore.RepairSchema{Store: d.Store}
	action := testutil.Must(step.Next(t.Context(), upgrade.State{})).Action

	// The build waits for this transaction.
	release := holdSession(t, d.db, "BEGIN", "LOCK TABLE kine IN ROW EXCLUSIVE MODE")
	result := make(chan error, 1)
	go func() { result <- action.Run(t.Context()) }()
	d.waitForInt(countInvalidIndexes, 1)
	kine.MustPut(t, "/registry/pods/a", "1")
	d.exec(`SELECT pg_terminate_backend(pid)` + builder)
	assertReason(t, <-result, datastore.ReasonUnreachable)
	release()
	testutil.ExpectEqual(t, "invalid indexes after the interruption", 1, d.queryInt(countInvalidIndexes))
	d.assertFindings(lenientOptions, datastore.ReasonIndexMissing)

	d.exec(`DROP INDEX kine_name_prev_revision_uindex`,
		`INSERT INTO kine (name, prev_revision) SELECT name, prev_revision FROM kine WHERE name = '/registry/pods/a'`)
	assertReason(t, upgrade.Run(t.Context(), step), datastore.ReasonIndexMissing)
	testutil.ExpectEqual(t, "invalid indexes after the conflict", 0, d.queryInt(countInvalidIndexes))

	d.exec(`DELETE FROM kine WHERE name = '/registry/pods/a' AND value IS NULL`)
	testutil.NoError(t, upgrade.Run(t.Context(), step))
	testutil.ExpectEqual(t, "the schema", loadKineSchema(t, d.kind), d.querySchema())
	d.assertFindings(lenientOptions)
}

// insertRandomHistory appends creations, updates and deletions of 40 keys, with unused ids. Kine must be stopped.
func (d *database) insertRandomHistory(random *rand.Rand, rowCount int) {
	id := d.queryInt(`SELECT MAX(id) FROM kine`)
	lastIDs, isLive := map[int]int64{}, map[int]bool{}
	var values []string
	for range rowCount {
		id += 1 + int64(random.IntN(10)/9)
		key := random.IntN(1 + random.IntN(40)) // Some keys are written far less often than others.
		var created, deleted int
		if !isLive[key] {
			created = 1
		} else if random.IntN(4) == 0 {
			deleted = 1
		}
		values = append(values, fmt.Sprintf("(%d, '/registry/random/%d', %d, %d, %d, 'v')", id, key, created, deleted, lastIDs[key]))
		lastIDs[key], isLive[key] = id, deleted == 0
	}
	d.exec(`INSERT INTO kine (id, name, created, deleted, prev_revision, value) VALUES ` + strings.Join(values, ", "))
}

func TestCompact_ConcurrentRunsRetainExactlyRequiredRows(t *testing.T) {
	t.Parallel()
	forEachKind(t, allKinds, func(t *testing.T, d *database) {
		d.initialize().insertRandomHistory(rand.New(rand.NewPCG(1, 2)), 3000)
		for _, minRetain := range []int64{3000, 2999, 1500, 1} {
			revision := d.queryInt(`SELECT MAX(id) FROM kine`) - minRetain
			expected := d.queryFormattedRows(fmt.Sprintf(`SELECT id FROM kine WHERE id >= %[1]d
				OR (deleted = 0 AND id IN (SELECT MAX(id) FROM kine WHERE id <= %[1]d GROUP BY name)) ORDER BY id`, revision))
			step := datastore.Compact{Store: d.Store, MinRetain: minRetain, MinAge: 1}
			var runs errgroup.Group
			for range 2 {
				runs.Go(func() error { return upgrade.Run(t.Context(), step) })
			}
			testutil.NoError(t, runs.Wait())
			testutil.ExpectEqual(t, "ids", expected, d.queryFormattedRows(`SELECT id FROM kine ORDER BY id`))
			testutil.ExpectEqual(t, "the compact revision", revision, d.queryInt(`SELECT prev_revision FROM kine WHERE id = 1`))
		}
	})
}

func TestCompact_AccountLimitedToOneConnection(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		d.endpoint = d.createAccount("single_" + d.name)
		d.initialize().insertBacklog(1000, "'value'")
		d.execOnServer("ALTER USER single_" + d.name + d.selectByEngine(" CONNECTION LIMIT 1", " WITH MAX_USER_CONNECTIONS 1"))
		testutil.NoError(t, upgrade.Run(t.Context(), datastore.Compact{Store: openStore(d.endpoint), MinRetain: 1, MinAge: 1}))
		testutil.ExpectEqual(t, "rows of the backlog", backlogKeyCount+1, d.countBacklog())
	})
}

func TestSoak_RepairAndMigrate(t *testing.T) {
	var engines sync.WaitGroup
	for _, kind := range allKinds {
		engines.Go(func() {
			setup := func(t *testing.T, r *rand.Rand) soak.Fixture { return newRepairFixture(t, r, kind) }
			soak.Run(t, soak.Campaign{Name: "repair-" + string(kind), Schedules: 20, DefaultSchedules: 1, Setup: setup})
		})
	}
	engines.Wait()
}

func newRepairFixture(t *testing.T, r *rand.Rand, kind sqlservers.Kind) soak.Fixture {
	d := newDatabase(t, kind).initialize()
	d.insertBacklog(1000+r.IntN(4000), "'value'")
	d.insertKey("/registry/last")
	d.downgradeSchema()
	expectedRows, snapshot, target := d.selectLiveRows(), filepath.Join(t.TempDir(), "etcd.db"), newDatabase(t, kind)
	var faults []soak.Fault
	var isServerDown bool
	if d.server != nil {
		faults = append(faults, soak.Fault{Name: "server killed", MaxDuration: time.Second, Inject: func(t *testing.T) func() {
			isServerDown = true
			testutil.Must(0, d.server.Kill(context.WithoutCancel(t.Context())))
			return func() { testutil.Must(0, d.server.Restart(context.WithoutCancel(t.Context()))); isServerDown = false }
		}})
	}
	var load upgrade.Step = migrate.FromEtcd{Snapshot: snapshot, Store: target.Store, StopServers: noopStopServers}
	if r.IntN(3) == 0 {
		load = datastore.Import{
			Store: target.Store, Source: "the source", StopServers: noopStopServers,
			ReadKeys: func(ctx context.Context, visit func(datastore.KeyValue) error) (int64, error) {
				return datastore.ReadKeys(ctx, d.Store, visit)
			},
		}
	}
	return soak.Fixture{
		Actions: 6, Faults: faults, Secrets: []string{sqlservers.Password},
		Steps: func() []upgrade.Step {
			return []upgrade.Step{
				datastore.RepairSchema{Store: d.Store}, datastore.Compact{Store: d.Store, MinRetain: 1, MinAge: 1, ReclaimSpace: true},
				migrate.ToEtcd{Store: d.Store, Path: snapshot, StopServers: noopStopServers},
				load,
			}
		},
		Invariant: func(t *testing.T) {
			if !isServerDown {
				testutil.ExpectEqual(t, "live rows", expectedRows, d.selectLiveRows())
			}
		},
		CheckResult: func(t *testing.T, err error) {
			if errors.Is(err, upgrade.ReasonAborted) {
				return
			}
			testutil.NoError(t, err)
			d.assertFindings(lenientOptions)
			testutil.ExpectEqual(t, "rows of the backlog", backlogKeyCount, d.countBacklog())
			const query = `SELECT id, name, value FROM kine WHERE name LIKE '/registry/%' AND name <> '/registry/health' ORDER BY id`
			testutil.ExpectEqual(t, "migrated rows", d.queryFormattedRows(query), target.queryFormattedRows(query))
		},
	}
}
