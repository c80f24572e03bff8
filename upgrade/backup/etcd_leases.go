package backup

import (
	"context"
	"maps"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"golang.org/x/sync/errgroup"
)

const (
	// leaseRefreshAge is the age at which a TTL is read again, because a client can reuse the ID of a revoked lease.
	leaseRefreshAge = time.Second
	// leaseCacheSize is the number of entries above which those that need a refresh are evicted.
	leaseCacheSize       = 1 << 16
	maxConcurrentLookups = 16
)

type cachedLease struct {
	// ttl is the granted TTL in seconds, or 0 if the lease had ended before it was first read.
	ttl      int64
	readTime time.Time
}

func (l cachedLease) isStale() bool { return time.Since(l.readTime) > leaseRefreshAge }

// leaseCache holds TTLs by lease ID. A watch reports only the IDs.
type leaseCache map[int64]cachedLease

// refresh reads the TTLs of the leases of events.
func (c leaseCache) refresh(ctx context.Context, client pb.LeaseClient, events []*mvccpb.Event) error {
	if len(c) > leaseCacheSize {
		maps.DeleteFunc(c, func(_ int64, lease cachedLease) bool { return lease.isStale() })
	}
	var ids []int64
	for _, event := range events {
		if id := event.Kv.Lease; id != 0 && c[id].isStale() {
			c[id], ids = cachedLease{ttl: c[id].ttl, readTime: time.Now()}, append(ids, id)
		}
	}
	if len(ids) == 0 {
		return nil
	}
	ttls := make([]int64, len(ids))
	lookups, ctx := errgroup.WithContext(ctx)
	lookups.SetLimit(maxConcurrentLookups)
	for i, id := range ids {
		lookups.Go(func() error {
			ctx, cancel := context.WithTimeout(ctx, requestTimeout)
			defer cancel()
			response, err := client.LeaseTimeToLive(ctx, &pb.LeaseTimeToLiveRequest{ID: id})
			ttls[i] = response.GetGrantedTTL()
			return err
		})
	}
	err := lookups.Wait()
	for i, id := range ids {
		if ttls[i] > 0 {
			c[id] = cachedLease{ttl: ttls[i], readTime: c[id].readTime}
		}
	}
	return err
}
