package upgrade

import (
	"context"
	"slices"
	"sync"
)

// This file keeps the decoded record of a large run between two ticks of one process, so that the cost of a tick does
// not grow with the run. A runner removes the record from the cache while it uses it, so no two runners share one.

const (
	// minCachedSize is the journal size below which every tick loads and verifies the journal.
	minCachedSize = 64 << 10
	maxCachedRuns = 16
)

// cacheKey need not be unique to a run: an entry is used only if the journal still has its revision.
type cacheKey struct {
	pipeline  string
	stepCount int
}

// cachedRun is a record, with the revision and content of a journal that holds exactly that record.
type cachedRun struct {
	record   *record
	revision string
	content  encodedRecord
	// stepNames can be read without owning record.
	stepNames []string
}

var tickCache = struct {
	sync.Mutex
	runs map[cacheKey]cachedRun
}{runs: map[cacheKey]cachedRun{}}

func (p Pipeline) cacheKey() cacheKey { return cacheKey{p.Name, len(p.Steps)} }

// cacheRecord keeps the runner's record for the next tick, unless it has unsaved changes.
func (r *runner) cacheRecord() {
	if _, ok := r.pipeline.Journal.(RevisionLoader); !ok || len(r.store.content.data) < minCachedSize {
		return
	}
	if r.record == nil || r.dirty != dirtyNone || r.record.RunnerID != r.id || r.record.Phase.Ended() {
		return
	}
	r.record.Wait = r.savedWait // A changed wait does not make the record dirty.
	tickCache.Lock()
	defer tickCache.Unlock()
	if len(tickCache.runs) >= maxCachedRuns {
		clear(tickCache.runs)
	}
	tickCache.runs[r.pipeline.cacheKey()] = cachedRun{r.record, r.store.revision, r.store.content, r.record.stepNames}
}

// matchesCachedRecord reports whether a cached record has the pipeline's step names, which are then known to be valid.
func (p Pipeline) matchesCachedRecord() bool {
	tickCache.Lock()
	cached, found := tickCache.runs[p.cacheKey()]
	tickCache.Unlock()
	return found && slices.EqualFunc(p.Steps, cached.stepNames, func(step Step, name string) bool {
		return step != nil && step.Name() == name
	})
}

// takeCachedRecord removes the pipeline's record from the cache, and returns it if the journal still holds it.
func (r *runner) takeCachedRecord(ctx context.Context) *record {
	loader, ok := r.pipeline.Journal.(RevisionLoader)
	if !ok || r.mode == modePlan {
		return nil
	}
	key := r.pipeline.cacheKey()
	tickCache.Lock()
	cached, found := tickCache.runs[key]
	delete(tickCache.runs, key)
	tickCache.Unlock()
	if !found {
		return nil
	}
	if revision, err := loader.LoadRevision(ctx); err != nil || revision != cached.revision {
		return nil
	}
	r.store.revision, r.store.content = cached.revision, cached.content
	return cached.record
}
