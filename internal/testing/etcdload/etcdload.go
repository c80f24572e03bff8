// Package etcdload writes to etcd at a constant rate, and records the outcome of every write.
package etcdload

import (
	"context"
	"crypto/rand"
	"strconv"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// writeTimeout bounds the wait for a write's response.
const writeTimeout = 3 * time.Second

// Result summarises the writes.
type Result struct {
	// Acknowledged and Failed count the writes by their response. A failed write may still have been applied.
	Acknowledged, Failed int
	// LongestGap is the longest interval in which no write was acknowledged.
	LongestGap time.Duration
	// Times has the time of each acknowledgement.
	Times []time.Time

	prefix string
	keys   []string
}

// Start writes a new key at every interval without waiting for earlier responses, as independent clients would.
// The returned function stops the load, and waits for the writes in flight.
func Start(ctx context.Context, kv clientv3.KV, interval time.Duration) (stop func() Result) {
	var (
		mu     sync.Mutex
		writes sync.WaitGroup
		r      = Result{prefix: "/load/" + rand.Text() + "/"}
		last   = time.Now()
	)
	write := func(key string) {
		ctx, cancel := context.WithTimeout(ctx, writeTimeout)
		defer cancel()
		_, err := kv.Put(ctx, key, key)
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			r.Failed++
			return
		}
		r.keys, r.LongestGap, last = append(r.keys, key), max(r.LongestGap, time.Since(last)), time.Now()
		r.Times = append(r.Times, last)
	}
	running, cancel := context.WithCancel(ctx)
	writes.Go(func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for i := 0; running.Err() == nil; i++ {
			writes.Go(func() { write(r.prefix + strconv.Itoa(i)) })
			<-ticker.C
		}
	})
	return sync.OnceValue(func() Result {
		end := time.Now()
		cancel()
		writes.Wait()
		r.Acknowledged, r.LongestGap = len(r.keys), max(r.LongestGap, end.Sub(last))
		return r
	})
}

// CountLost reads the keys through kv, and returns the number of acknowledged writes that are missing.
func (r Result) CountLost(ctx context.Context, kv clientv3.KV) (int, error) {
	resp, err := kv.Get(ctx, r.prefix, clientv3.WithPrefix())
	if err != nil {
		return 0, err
	}
	stored := map[string]string{}
	for _, pair := range resp.Kvs {
		stored[string(pair.Key)] = string(pair.Value)
	}
	lost := 0
	for _, key := range r.keys {
		if stored[key] != key {
			lost++
		}
	}
	return lost, nil
}
