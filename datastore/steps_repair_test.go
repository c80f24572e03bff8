package datastore_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/kinetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// replaceRows leaves the row compact_rev_key with id 1, followed by the rows (id, name, deleted, prev_revision) in values.
func (f sqliteStore) replaceRows(values string) {
	f.exec(`DELETE FROM kine; INSERT INTO kine (id, name, deleted, prev_revision) VALUES (1, 'compact_rev_key', 0, 0), ` + values)
}

func (f sqliteStore) listIDs() (ids []int) {
	for _, row := range f.selectAllRows() {
		var id int
		testutil.Must(fmt.Sscan(row, &id))
		ids = append(ids, id)
	}
	return ids
}

func TestCompact_SelectsRows(t *testing.T) {
	for name, test := range map[string]struct {
		values   string
		minAge   time.Duration
		expected []int
	}{
		"superseded rows and tombstones": {
			values: `(2, 'a', 0, 0), (3, 'a', 0, 2), (4, 'b', 0, 0), (5, 'b', 1, 4), (6, 'gap-6', 1, 0), (7, 'c', 0, 0), (8, 'a', 0, 3)`,
			minAge: 1, expected: []int{1, 3, 7, 8},
		},
		"a tombstone at the compact revision remains": {
			values: `(2, 'a', 0, 0), (3, 'a', 1, 2), (4, 'b', 0, 0)`, minAge: 1, expected: []int{1, 3, 4},
		},
		"a row that names another key's revision": {
			values: `(2, 'a', 0, 0), (3, 'b', 0, 2), (4, 'c', 0, 0)`, minAge: 1, expected: []int{1, 2, 3, 4},
		},
		"a deleted key with a row that no later row names": {
			values: `(2, 'a', 0, 0), (4, 'a', 0, 3), (5, 'a', 1, 4), (6, 'b', 0, 0), (7, 'c', 0, 0)`, minAge: 1, expected: []int{1, 6, 7},
		},
		"the apiserver's request limits the revision": {
			values: `(2, 'a', 0, 0), (3, 'a', 0, 2), (4, 'compact_rev_key_apiserver', 0, 0), (5, 'a', 0, 3),
				(6, 'compact_rev_key_apiserver', 0, 4), (7, 'b', 0, 0)`,
			expected: []int{1, 3, 4, 5, 6, 7},
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newPopulatedStore(t)
			f.replaceRows(test.values)
			testutil.NoError(t, upgrade.Run(t.Context(), datastore.Compact{Store: f.Store, MinRetain: 1, MinAge: test.minAge}))
			testutil.ExpectEqual(t, "ids", test.expected, f.listIDs())
		})
	}
}

func TestCompact_FollowsRecentRequestOnly(t *testing.T) {
	const requests = `(2, 'compact_rev_key_apiserver', 0, 0), (3, 'compact_rev_key_apiserver', 0, 2), `
	for name, test := range map[string]struct {
		values          string
		compactRevision int
		expected        string
	}{
		"pending":   {requests + `(5000, 'a', 0, 0)`, 0, "from revision 0 to 2"},
		"completed": {requests + `(5000, 'a', 0, 0)`, 2, "is compacted to revision 2"},
		"obsolete":  {requests + `(500000, 'a', 0, 0)`, 0, "from revision 0 to 499000"},
	} {
		f := newPopulatedStore(t)
		f.replaceRows(test.values)
		f.exec(fmt.Sprint(`UPDATE kine SET prev_revision = `, test.compactRevision, ` WHERE id = 1`))
		decision := testutil.Must(datastore.Compact{Store: f.Store}.Next(t.Context(), upgrade.State{}))
		if actual := decision.Message + decision.Action.Summary; !strings.HasSuffix(actual, test.expected) {
			t.Errorf("%s: got %q, expected %q", name, actual, test.expected)
		}
	}
}

func TestCompact_LimitsBytesOfSQLiteTransaction(t *testing.T) {
	f := newPopulatedStore(t)
	f.replaceRows(`(2, 'a', 0, 0), (3, 'a', 0, 2), (4, 'a', 0, 3), (5, 'a', 0, 4), (6, 'b', 0, 0)`)
	f.exec(`UPDATE kine SET value = zeroblob(9000000) WHERE id BETWEEN 2 AND 5;
		CREATE TRIGGER bounded BEFORE UPDATE ON kine WHEN NEW.prev_revision - MAX(OLD.prev_revision, 1) > 1
		BEGIN SELECT RAISE(ABORT, 'the batch has two large values'); END`)
	testutil.NoError(t, upgrade.Run(t.Context(), datastore.Compact{Store: f.Store, MinRetain: 1, MinAge: 1}))
	f.exec(`DROP TRIGGER bounded; UPDATE kine SET value = NULL`)
	testutil.ExpectEqual(t, "ids", []int{1, 5, 6}, f.listIDs())
}

func TestCompact_RollsBackAfterLateCommit(t *testing.T) {
	f := newPopulatedStore(t)
	f.replaceRows(`(2, 'a', 0, 0), (4, 'a', 0, 2), (5, 'b', 0, 0)`)
	// The trigger adds a live row between the batch's read and its deletion.
	f.exec(`CREATE TRIGGER late AFTER UPDATE ON kine BEGIN INSERT INTO kine (id, name, deleted) VALUES (3, 'late', 0); END`)
	expected := f.selectAllRows()
	decision := testutil.Must(datastore.Compact{Store: f.Store, MinRetain: 1, MinAge: 1}.Next(t.Context(), upgrade.State{}))
	assertReason(t, decision.Action.Run(t.Context()), datastore.ReasonSourceChanged)
	testutil.ExpectEqual(t, "rows", expected, f.selectAllRows())
}

func TestRepairSchemaAndCompact_ResumeAfterCrash(t *testing.T) {
	t.Parallel()
	f := newPopulatedStore(t)
	f.replaceRows(`(2, 'a', 0, 0), (3, 'a', 0, 2), (4, 'b', 0, 0)`)
	f.exec(`DROP INDEX kine_name_prev_revision_uindex; CREATE INDEX kine_name_prev_revision_uindex ON kine (name, prev_revision)`)
	kinetest.AssertFindings(t, f.checkHealth(lenientOptions), datastore.ReasonIndexMissing)
	steptest.Forward(t, steptest.World{
		Steps: func() []upgrade.Step {
			return []upgrade.Step{
				datastore.RepairSchema{Store: f.Store}, datastore.Compact{Store: f.Store, MinRetain: 1, MinAge: 1, ReclaimSpace: true},
			}
		},
		Done: func(t *testing.T) {
			kinetest.AssertFindings(t, f.checkHealth(lenientOptions))
			testutil.ExpectEqual(t, "ids", []int{1, 3, 4}, f.listIDs())
		},
	})
}

func TestRepairSchema_ConflictingRows(t *testing.T) {
	f := newPopulatedStore(t)
	f.exec(`DROP INDEX kine_name_prev_revision_uindex`)
	f.replaceRows(`(2, 'a', 0, 0), (3, 'a', 0, 0)`)
	assertReason(t, upgrade.Run(t.Context(), datastore.RepairSchema{Store: f.Store}), datastore.ReasonIndexMissing)
}

func TestRepairSchema_IntegerNames(t *testing.T) {
	t.Parallel()
	f := newSQLiteStore(t)
	// Kine 0.16.2 and earlier created this table.
	f.exec(`CREATE TABLE kine (id INTEGER PRIMARY KEY AUTOINCREMENT, name INTEGER, created INTEGER, deleted INTEGER,
		create_revision INTEGER, prev_revision INTEGER, lease INTEGER, value BLOB, old_value BLOB)`)
	kine := f.startKine()
	kine.MustPut(t, "/registry/events/a", "1")
	kine.MustPut(t, "7", "1")
	countKeys := func(start, end string) int {
		return len(testutil.Must(kine.Client.Get(t.Context(), start, clientv3.WithRange(end))).Kvs)
	}
	// Kine ends a range at "0" when it lists the keys that have a time to live.
	testutil.ExpectEqual(t, "keys in the range before the repair", 0, countKeys("/registry/events/", "0"))
	kinetest.AssertFindings(t, f.checkHealth(lenientOptions), datastore.ReasonNameType)
	decision := testutil.Must(datastore.RepairSchema{Store: f.Store}.Next(t.Context(), upgrade.State{}))
	testutil.ExpectEqual(t, "outage", "", decision.Action.Outage)

	testutil.NoError(t, upgrade.Run(t.Context(), datastore.RepairSchema{Store: f.Store}))
	kinetest.AssertFindings(t, f.checkHealth(lenientOptions))
	testutil.ExpectEqual(t, "the Event and the health key", 2, countKeys("/registry/events/", "0"))
	testutil.ExpectEqual(t, "keys that were stored as numbers", 1, countKeys("7", "8"))
}
