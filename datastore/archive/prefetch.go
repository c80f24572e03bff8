package archive

import (
	"context"
	"iter"
	"sync"
)

const (
	// prefetchCount is the number of concurrent requests, which hides the store's latency.
	prefetchCount = 32
	// maxPrefetchSize is the largest payload that is read ahead, so that prefetching holds at most 32 MiB.
	maxPrefetchSize = 1 << 20
)

type fetchResult struct {
	sequence uint64
	entry    *entry
	err      error
}

// prefetchEntries calls read concurrently, and yields the results in order.
func prefetchEntries(
	ctx context.Context, sequences iter.Seq[uint64], read func(context.Context, uint64) (*entry, error),
) iter.Seq[fetchResult] {
	return func(yield func(fetchResult) bool) {
		var requests sync.WaitGroup
		defer requests.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		var queue []chan fetchResult
		for sequence := range sequences {
			if len(queue) == prefetchCount {
				if !yield(<-queue[0]) {
					return
				}
				queue = queue[1:]
			}
			result := make(chan fetchResult, 1)
			queue = append(queue, result)
			requests.Go(func() {
				e, err := read(ctx, sequence)
				result <- fetchResult{sequence, e, err}
			})
		}
		for _, result := range queue {
			if !yield(<-result) {
				return
			}
		}
	}
}

// scanLog yields the entries from first to last with their payloads.
func scanLog(ctx context.Context, store Store, first, last uint64) iter.Seq[fetchResult] {
	sequences := func(yield func(uint64) bool) {
		for sequence := first; sequence <= last; sequence++ {
			if !yield(sequence) {
				return
			}
		}
	}
	readIfSmall := func(ctx context.Context, sequence uint64) (*entry, error) {
		return fetchEntry(ctx, store, sequence, readSmallPayload)
	}
	return func(yield func(fetchResult) bool) {
		for result := range prefetchEntries(ctx, sequences, readIfSmall) {
			if result.err == nil && result.entry.Payload.Size > maxPrefetchSize {
				result.entry, result.err = readEntry(ctx, store, result.sequence)
			}
			if !yield(result) {
				return
			}
		}
	}
}

// readAhead runs produce in a goroutine, one value ahead of the caller. If the caller stops early, it cancels the context
// of produce and waits for it. The end of ctx drops no value, so that it cannot pass for the end of the sequence.
func readAhead[T any](ctx context.Context, produce func(ctx context.Context, yield func(T) bool)) iter.Seq[T] {
	return func(yield func(T) bool) {
		var producer sync.WaitGroup
		defer producer.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		values, stopped := make(chan T), make(chan struct{})
		defer close(stopped)
		producer.Go(func() {
			defer close(values)
			produce(ctx, func(value T) bool {
				select {
				case values <- value:
					return true
				case <-stopped:
					return false
				}
			})
		})
		for value := range values {
			if !yield(value) {
				return
			}
		}
	}
}
