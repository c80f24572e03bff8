package backup_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	bolt "go.etcd.io/bbolt"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

var etcdVersions = []string{testbin.Etcd35, testbin.Etcd36, testbin.Etcd37}

// snapshotContent is a snapshot as etcd's own types decode it.
type snapshotContent struct {
	// revision is that of the last record.
	revision  int64
	keys      map[string]keyState
	leaseTTLs map[int64]int64
}

func readSnapshot(tb testing.TB, path string) snapshotContent {
	tb.Helper()
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true})
	testutil.NoError(tb, err)
	defer db.Close()
	content := snapshotContent{keys: map[string]keyState{}, leaseTTLs: map[int64]int64{}}
	testutil.NoError(tb, db.View(func(tx *bolt.Tx) error {
		for recordKey, value := range iterateBucket(tx, "key") {
			var kv mvccpb.KeyValue
			testutil.NoError(tb, kv.Unmarshal(value))
			content.revision = int64(binary.BigEndian.Uint64(recordKey))
			content.keys[string(kv.Key)] = keyState{string(kv.Value), kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease}
			if len(kv.Key) == 0 || string(recordKey[17:]) == "t" {
				delete(content.keys, string(kv.Key))
			}
		}
		for _, value := range iterateBucket(tx, "lease") {
			var lease pb.LeaseCheckpoint // It has the same first two fields as the server's type.
			testutil.NoError(tb, lease.Unmarshal(value))
			content.leaseTTLs[lease.ID] = lease.Remaining_TTL
		}
		return nil
	}))
	return content
}

func iterateBucket(tx *bolt.Tx, name string) func(yield func(key, value []byte) bool) {
	return func(yield func(key, value []byte) bool) {
		cursor := tx.Bucket([]byte(name)).Cursor()
		for key, value := cursor.First(); key != nil && yield(key, value); {
			key, value = cursor.Next()
		}
	}
}

// shortLeaseTTL is the TTL of the lease that a history lets expire.
const shortLeaseTTL = 2

// historyGenerator applies random operations, and records etcd's own state at every revision.
type historyGenerator struct {
	*etcdFixture
	random *rand.Rand
	writer *writerHandle
	// liveLeases have a long TTL and are not revoked. grantedTTLs has every lease.
	liveLeases  []clientv3.LeaseID
	grantedTTLs map[int64]int64
	// states has the keys at each revision up to recordedRevision.
	states                              map[int64]map[string]keyState
	recordedRevision, compactedRevision int64
}

// chooseKey returns one of 24 keys in 4 directories. Some are not UTF-8.
func (g *historyGenerator) chooseKey() string {
	return []string{"\x00", "/a", "/b", "\xff"}[g.random.IntN(4)] + fmt.Sprint("/", g.random.IntN(6))
}

func (g *historyGenerator) choosePut(key string) clientv3.Op {
	lease := clientv3.NoLease
	if len(g.liveLeases) > 0 && g.random.IntN(3) == 0 {
		lease = g.liveLeases[g.random.IntN(len(g.liveLeases))]
	}
	size := []int{0, 1, 5, 300}[g.random.IntN(4)]
	return clientv3.OpPut(key, strings.Repeat(fmt.Sprint(g.random.Uint64()), size), clientv3.WithLease(lease))
}

func (g *historyGenerator) grantLease(ttl int64) clientv3.LeaseID {
	id := testutil.Must(g.client.Grant(g.Context(), ttl)).ID
	g.grantedTTLs[int64(id)] = ttl
	return id
}

func (g *historyGenerator) applyOperation() {
	var operations []clientv3.Op
	switch choice := g.random.IntN(100); {
	case choice < 50:
		operations = append(operations, g.choosePut(g.chooseKey()))
	case choice < 62:
		operations = append(operations, clientv3.OpDelete(g.chooseKey()))
	case choice < 67:
		operations = append(operations, clientv3.OpDelete(g.chooseKey()[:2], clientv3.WithPrefix()))
	case choice < 84:
		for _, index := range g.random.Perm(6)[:2+g.random.IntN(4)] {
			operations = append(operations, g.choosePut(fmt.Sprint("/a/", index)))
		}
		operations = append(operations, clientv3.OpDelete(fmt.Sprint("/b/", g.random.IntN(6))))
	case choice < 92:
		g.liveLeases = append(g.liveLeases, g.grantLease(1000+g.random.Int64N(1000)))
	case choice < 97 && len(g.liveLeases) > 0:
		g.recordStates() // The writer must read the TTL before the lease ends.
		testutil.Must(g.client.Revoke(g.Context(), g.liveLeases[0]))
		g.liveLeases = g.liveLeases[1:]
	default:
		if g.recordStates(); g.recordedRevision > g.compactedRevision {
			g.compactedRevision += 1 + g.random.Int64N(g.recordedRevision-g.compactedRevision)
			testutil.Must(g.client.Compact(g.Context(), g.compactedRevision))
		}
	}
	testutil.Must(g.client.Txn(g.Context()).Then(operations...).Commit())
}

// recordStates reads the state at each new revision, and waits until a running writer has stored them.
func (g *historyGenerator) recordStates() {
	for current := g.readRevision(); g.recordedRevision < current; {
		g.recordedRevision++
		g.states[g.recordedRevision] = readKeys(g, g.client, g.recordedRevision)
	}
	if g.writer != nil {
		g.writer.waitForRevision(g.recordedRevision)
	}
}

func (g *historyGenerator) applyOperations(count int) {
	for range count {
		g.applyOperation()
	}
}

// generate returns the first revision in the archive.
func (g *historyGenerator) generate() (firstRevision int64) {
	g.applyOperations(40)
	w := g.newWriter()
	w.BaseInterval = time.Second
	g.writer = startWriter(g, w)
	g.recordStates()
	firstRevision = g.recordedRevision
	g.applyOperations(60)
	shortLease := clientv3.WithLease(g.grantLease(shortLeaseTTL))
	_, _ = g.client.Txn(g.Context()). // On a slow machine the lease may already have expired.
						Then(clientv3.OpPut("/expiring/1", "", shortLease), clientv3.OpPut("/expiring/2", "", shortLease)).Commit()
	g.applyOperations(30)
	etcdtest.WaitUntil(g, "the lease to expire", func(context.Context) error {
		if _, exists := readKeys(g, g.client, 0)["/expiring/1"]; exists {
			return errors.New("its keys exist")
		}
		return nil
	})
	g.applyOperations(40)
	g.recordStates()
	g.writer.stop()
	return firstRevision
}

// checkExport compares the export at a revision with the recorded state, and returns its path.
func (g *historyGenerator) checkExport(revision int64) string {
	path, point := g.exportFile(archive.Target{Revision: revision})
	content := readSnapshot(g, path)
	testutil.ExpectEqual(g, fmt.Sprint("keys at revision ", revision), g.states[revision], content.keys)
	testutil.ExpectEqual(g, "revision of the last record", revision, content.revision)
	expectedTTLs := map[int64]int64{}
	for _, key := range g.states[revision] {
		if key.Lease != 0 {
			expectedTTLs[key.Lease] = g.grantedTTLs[key.Lease]
		}
		if expectedTTLs[key.Lease] == shortLeaseTTL && content.leaseTTLs[key.Lease] == 60 { // It expired before it was read.
			expectedTTLs[key.Lease] = 60
		}
	}
	if point.Base.Revision == revision { // A base also has the leases without keys.
		maps.DeleteFunc(content.leaseTTLs, func(id, _ int64) bool { return expectedTTLs[id] == 0 })
	}
	testutil.ExpectEqual(g, fmt.Sprint("TTLs at revision ", revision), expectedTTLs, content.leaseTTLs)
	return path
}

// checkServedState compares the running member with the recorded state at a revision.
func (g *historyGenerator) checkServedState(revision int64) {
	testutil.ExpectEqual(g, "served keys", g.states[revision], readKeys(g, g.client, 0))
	for name, key := range g.states[revision] {
		if key.Lease != 0 {
			lease := testutil.Must(g.client.TimeToLive(g.Context(), clientv3.LeaseID(key.Lease), clientv3.WithAttachedKeys()))
			testutil.ExpectEqual(g, "served TTL", g.grantedTTLs[key.Lease], lease.GrantedTTL)
			isAttached := slices.ContainsFunc(lease.Keys, func(attached []byte) bool { return string(attached) == name })
			testutil.ExpectEqual(g, "the key is attached to its lease", true, isAttached)
		}
	}
	for name, key := range g.states[revision] {
		g.put(name, "updated")
		updated := readKeys(g, g.client, 0)[name]
		testutil.ExpectEqual(g, "create revision and version after a put",
			[]int64{key.CreateRevision, key.Version + 1}, []int64{updated.CreateRevision, updated.Version})
		return
	}
}

func checkRandomHistory(t *testing.T, random *rand.Rand, version string, exportCount int) {
	g := &historyGenerator{
		etcdFixture: newEtcdFixture(t, etcdtest.Options{Version: version}), random: random,
		grantedTTLs: map[int64]int64{}, states: map[int64]map[string]keyState{},
	}
	first := g.generate()
	testutil.ExpectEqual(t, "breaks", []archive.BreakKind{""}, g.listBreaks())
	offsets := random.Perm(int(g.recordedRevision - first + 1))
	for _, offset := range offsets[:min(exportCount, len(offsets))] {
		g.checkExport(first + int64(offset))
	}
	// The keys of the short lease would expire again in a restored member.
	offsets = slices.DeleteFunc(offsets, func(offset int) bool { return g.states[first+int64(offset)]["/expiring/1"].Lease != 0 })
	revision := first + int64(offsets[0])
	restoreWithEtcdutl(t, g.etcd.Member("m1"), g.checkExport(revision))
	testutil.ExpectEqual(t, "served revision", revision, g.readRevision())
	g.checkServedState(revision)
	revision = first + int64(offsets[1])
	restoreCluster(t, g.etcd, g.checkExport(revision))
	g.checkServedState(revision)
}

func TestExport_MatchesEtcdHistory(t *testing.T) {
	t.Parallel()
	for seed, version := range etcdVersions {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			checkRandomHistory(t, rand.New(rand.NewPCG(uint64(seed), 0)), version, 15)
		})
	}
}

// TestSoakEtcdHistory exports every revision of each history.
func TestSoakEtcdHistory(t *testing.T) {
	t.Parallel()
	soak.Run(t, soak.Campaign{
		Name: "etcd-history", Schedules: 30, Parallel: 3,
		RunSchedule: func(t *testing.T, random *rand.Rand) soak.Report {
			checkRandomHistory(t, random, etcdVersions[random.IntN(len(etcdVersions))], 1000)
			return soak.Report{Result: upgrade.ReasonSucceeded}
		},
	})
}
