package datastore_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/backup"
)

// kineArchive is an encrypted archive in a directory.
type kineArchive struct {
	archive.Archive
	tb        testing.TB
	directory string
	identity  *age.X25519Identity
}

func newKineArchive(tb testing.TB, directory string) *kineArchive {
	identity := testutil.Must(age.GenerateX25519Identity())
	return &kineArchive{archive.Archive{Store: archive.Directory(directory), Identities: []age.Identity{identity}}, tb, directory, identity}
}

// startWriter runs a writer that takes a base about twice a second.
func (a *kineArchive) startWriter(store *datastore.Store) (stop func()) {
	writer := backup.Writer{
		Source: backup.Kine(store), Store: a.Store, Recipients: []age.Recipient{a.identity.Recipient()}, TakeoverDelay: -1,
		FlushInterval: 50 * time.Millisecond, RefreshInterval: 100 * time.Millisecond, BaseInterval: 500 * time.Millisecond,
	}
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- writer.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-result; err != nil {
			a.tb.Errorf("Writer.Run: %v", err)
		}
	})
	a.tb.Cleanup(stop)
	return stop
}

// waitForChain polls until the newest chain matches.
func (a *kineArchive) waitForChain(description string, matches func(archive.Chain) bool) (chain archive.Chain) {
	a.tb.Helper()
	lab.WaitUntil(a.tb, description, func(ctx context.Context) error {
		listing, err := a.List(ctx)
		if err != nil || len(listing.Chains) == 0 {
			return fmt.Errorf("the archive has no chain: %w", err)
		}
		if chain = listing.Chains[len(listing.Chains)-1]; !matches(chain) {
			return fmt.Errorf("the newest chain is %+v", chain)
		}
		return nil
	})
	return chain
}

func (a *kineArchive) waitForRevision(revision int64) archive.Chain {
	a.tb.Helper()
	return a.waitForChain(fmt.Sprint("durable revision ", revision), func(c archive.Chain) bool { return c.LastRevision >= revision })
}

// restore exports target and restores it into d.
func (a *kineArchive) restore(target archive.Target, d *database) {
	a.tb.Helper()
	path := filepath.Join(a.tb.TempDir(), "export.kine")
	_, err := backup.ExportFile(a.tb.Context(), a.Archive, target, path)
	testutil.NoError(a.tb, err)
	d.mustRestore(path)
}

// listKeys returns what kine serves after target has been restored into a new database.
func (a *kineArchive) listKeys(target archive.Target, d *database) map[string]string {
	a.tb.Helper()
	a.restore(target, d)
	kine := d.startKine()
	defer kine.Stop()
	return kine.List(a.tb, 0)
}

// holdInsert allocates an id to a row that stays uncommitted until finish is called.
func (d *database) holdInsert(key string) (id int64, finish func(shouldCommit bool)) {
	tx := testutil.Must(d.db.Begin())
	d.tb.Cleanup(func() { _ = tx.Rollback() })
	testutil.Must(tx.Exec(`INSERT INTO kine (name, created, deleted, create_revision, prev_revision, lease, value)
		VALUES ('` + key + `', 1, 0, 0, 0, 0, 'held')`))
	testutil.NoError(d.tb, tx.QueryRow(`SELECT id FROM kine WHERE name = '`+key+`'`).Scan(&id))
	return id, func(shouldCommit bool) {
		if shouldCommit {
			testutil.NoError(d.tb, tx.Commit())
		} else {
			testutil.NoError(d.tb, tx.Rollback())
		}
	}
}

// insertKey commits a row without kine, and returns its id.
func (d *database) insertKey(key string) int64 {
	id, finish := d.holdInsert(key)
	finish(true)
	return id
}

// Concurrent clients write through kine while the writer restarts, takes bases, and passes ids that commit late or never.
func TestExport_MatchesKineHistory(t *testing.T) {
	t.Parallel()
	forEachKind(t, allKinds, func(t *testing.T, d *database) {
		const seed = 1
		random := rand.New(rand.NewPCG(seed, 0))
		a, kine := newKineArchive(t, t.TempDir()), d.startKine()
		stopWriter := a.startWriter(d.Store)
		firstRevision := a.waitForRevision(1).Bases[0].Revision

		var revisions []int64
		keysByTime := map[time.Time]map[string]string{}
		for round := range 4 {
			stopWrites := kine.StartRandomWrites(t, random.Uint64())
			a.waitForRevision(d.queryInt(`SELECT MAX(id) FROM kine`) + 20)
			stopWriter()
			stopWriter = a.startWriter(d.Store)
			if d.kind != sqliteKind { // SQLite has one writer at a time.
				id, finish := d.holdInsert(fmt.Sprint("/registry/held/", round))
				laterID := d.insertKey(fmt.Sprint("/registry/after-held/", round))
				a.waitForChain("a base without the held row", func(c archive.Chain) bool { return c.Bases[len(c.Bases)-1].Revision >= laterID })
				if finish(round%2 == 0); round%2 == 0 {
					revisions = append(revisions, []int64{id, laterID}[round/2])
				}
			}
			stopWrites()
			a.waitForRevision(kine.MustPut(t, "/registry/round", fmt.Sprint(round)))
			if round == 1 {
				keysByTime[time.Now()] = kine.List(t, 0)
			}
		}
		chain := a.waitForRevision(d.queryInt(`SELECT MAX(id) FROM kine`))
		stopWriter()
		if chain.Bases[0].Revision != firstRevision {
			t.Errorf("the writer started a new chain: %+v", chain.Bases[0].Break)
		}
		t.Logf("%d revisions, %d bases, %d fill rows", chain.LastRevision, len(chain.Bases),
			d.queryInt(`SELECT COUNT(*) FROM kine WHERE name LIKE 'gap-%'`))

		for range 4 {
			revisions = append(revisions, firstRevision+random.Int64N(chain.LastRevision-firstRevision))
		}
		for _, revision := range revisions {
			testutil.ExpectEqual(t, fmt.Sprint("keys at revision ", revision),
				kine.List(t, revision), a.listKeys(archive.Target{Revision: revision}, newDatabase(t, sqliteKind)))
		}
		for at, expected := range keysByTime {
			testutil.ExpectEqual(t, "keys at a time", expected, a.listKeys(archive.Target{Time: at}, newDatabase(t, d.kind)))
		}
	})
}

// Kine does not fill an id that was missing when it started, so the writer must neither wait for it nor forget it.
func TestWriter_PassesMissingIDsWhileKineIsDown(t *testing.T) {
	t.Parallel()
	forEachKind(t, serverKinds, func(t *testing.T, d *database) {
		a := newKineArchive(t, t.TempDir())
		a.startWriter(d.initialize().Store)
		a.waitForRevision(1)
		_, finishUnused := d.holdInsert("/registry/unused")
		finishUnused(false)
		_, finishLate := d.holdInsert("/registry/late")
		a.waitForRevision(d.insertKey("/registry/early"))
		finishLate(true)

		kine := d.startKine()
		a.waitForRevision(kine.MustPut(t, "/registry/last", "1"))
		testutil.ExpectEqual(t, "fill rows", 0, d.queryInt(`SELECT COUNT(*) FROM kine WHERE name LIKE 'gap-%'`))
		testutil.ExpectEqual(t, "keys", kine.List(t, 0), a.listKeys(archive.Target{}, newDatabase(t, sqliteKind)))
	})
}
