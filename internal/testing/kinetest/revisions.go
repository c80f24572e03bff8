package kinetest

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// MustDelete deletes a key as an apiserver does, and returns the revision of the deletion.
func (k *Kine) MustDelete(tb testing.TB, key string) int64 {
	tb.Helper()
	current, err := k.Client.Get(tb.Context(), key)
	if err != nil || len(current.Kvs) == 0 {
		tb.Fatalf("reading %s: %v, %v", key, current, err)
	}
	result, err := k.Client.Txn(tb.Context()).If(clientv3.Compare(clientv3.ModRevision(key), "=", current.Kvs[0].ModRevision)).
		Then(clientv3.OpDelete(key)).Else(clientv3.OpGet(key)).Commit()
	if err != nil || !result.Succeeded {
		tb.Fatalf("deleting %s: %v, %v", key, result, err)
	}
	return result.Header.Revision
}

// AssertBumped checks a restored store from the perspective of a client that has seen seenRevision. The store must list
// expectedKeys, return ErrCompacted for a read or watch at seenRevision, and deliver a new write with a higher revision
// to a new watch. AssertBumped returns the revision of that write.
func (k *Kine) AssertBumped(tb testing.TB, seenRevision int64, expectedKeys map[string]string) int64 {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), 2*time.Minute)
	defer cancel()
	if diff := cmp.Diff(expectedKeys, k.List(tb, 0)); diff != "" {
		tb.Errorf("keys (-expected +got):\n%s", diff)
	}
	_, err := k.Client.Get(ctx, "/registry/", clientv3.WithPrefix(), clientv3.WithRev(seenRevision))
	if !errors.Is(err, rpctypes.ErrCompacted) {
		tb.Fatalf("a list at revision %d: expected ErrCompacted, got %v", seenRevision, err)
	}
	staleResponse := <-k.Client.Watch(ctx, "/registry/", clientv3.WithPrefix(), clientv3.WithRev(seenRevision+1))
	if !errors.Is(staleResponse.Err(), rpctypes.ErrCompacted) {
		tb.Errorf("a watch after revision %d: expected ErrCompacted, got %v and %v", seenRevision,
			staleResponse.Err(), staleResponse.Events)
	}

	const key = "/bumped"
	listed, err := k.Client.Get(ctx, key)
	testutil.NoError(tb, err)
	events := k.Client.Watch(ctx, key, clientv3.WithRev(listed.Header.Revision+1))
	revision := k.MustPut(tb, key, "1")
	if revision <= seenRevision || revision != listed.Header.Revision+1 {
		tb.Errorf("expected revision %d, above %d, got %d", listed.Header.Revision+1, seenRevision, revision)
	}
	if response := <-events; len(response.Events) != 1 || response.Events[0].Kv.ModRevision != revision {
		tb.Errorf("expected an event at revision %d, got %v and %v", revision, response.Events, response.Err())
	}
	return revision
}

// LiveRowsCondition is an SQL condition for the rows of kine's table that hold a key's current value.
const LiveRowsCondition = `id IN (SELECT MAX(id) FROM kine GROUP BY name) AND COALESCE(deleted, 0) = 0 AND name <> 'compact_rev_key'`
