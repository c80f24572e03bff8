package kinetest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// WriteRandomly creates, updates or deletes one of 30 keys, as an apiserver does. Some values have a lease. A conflict
// with a concurrent write is not an error.
func (k *Kine) WriteRandomly(ctx context.Context, random *rand.Rand) error {
	key := fmt.Sprint("/registry/random/", random.IntN(30))
	shouldDelete, operation := random.IntN(4) == 0, clientv3.OpPut(key, fmt.Sprintf("\x00\xff%x", random.Uint64()),
		clientv3.WithLease(clientv3.LeaseID(3600*random.IntN(3)))) // In kine, a lease's ID is its TTL.
	current, err := k.Client.Get(ctx, key)
	if err != nil {
		return err
	}
	var revision int64
	var elseOps []clientv3.Op
	if len(current.Kvs) > 0 {
		revision, elseOps = current.Kvs[0].ModRevision, []clientv3.Op{clientv3.OpGet(key)}
		if shouldDelete {
			operation = clientv3.OpDelete(key)
		}
	}
	_, err = k.Client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", revision)).Then(operation).Else(elseOps...).Commit()
	return err
}

// StartRandomWrites calls WriteRandomly from three goroutines until stop is called. It ignores errors, so that a test
// can inject faults. While kine runs, stop waits for the writes in flight, because a cancelled one could commit later.
func (k *Kine) StartRandomWrites(tb testing.TB, seed uint64) (stop func()) {
	stopCtx, cancel := context.WithCancel(context.Background())
	var writers sync.WaitGroup
	for i := range uint64(3) {
		writers.Go(func() {
			for random := rand.New(rand.NewPCG(seed, i)); stopCtx.Err() == nil; time.Sleep(10 * time.Millisecond) {
				writeCtx, cancelWrite := context.WithTimeout(k.processCtx, 2*time.Minute)
				_ = k.WriteRandomly(writeCtx, random)
				cancelWrite()
			}
		})
	}
	stop = func() { cancel(); writers.Wait() }
	tb.Cleanup(stop)
	return stop
}

// Create creates a key with one request.
func (k *Kine) Create(ctx context.Context, key, value string) error {
	result, err := k.Client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", 0)).Then(clientv3.OpPut(key, value)).Commit()
	if err == nil && !result.Succeeded {
		return fmt.Errorf("%s exists", key)
	}
	return err
}
