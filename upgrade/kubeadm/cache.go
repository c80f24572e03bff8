package kubeadm

import (
	"sync"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// inspectionTTL is how long a run reuses the inspection of a node. It covers the consecutive [Render] steps of a
// [Cluster]. A manifest that changes after its inspection is still detected, because each swap compares its digest.
const inspectionTTL = 30 * time.Second

// observationCache shares expensive observations between the steps of one recipe. It is only an optimisation: a step
// that finds no entry, as in a new process, repeats the observation. A nil cache stores nothing.
//
// An entry is valid only in the scope that stored it:
//   - In the plan of a new run it lasts until the plan ends. A plan has no memos, so each step would otherwise
//     inspect the node again.
//   - In a run it lasts for the TTL that the caller gives.
//   - The plan of a run in progress caches nothing, because its State does not distinguish it from the next plan.
type observationCache struct {
	mu      sync.Mutex
	entries map[string]cacheEntry
}

type cacheEntry struct {
	// runID identifies a run. planStart identifies a plan, all of whose steps have the same State.Started.
	runID     string
	planStart time.Time
	stored    time.Time

	value any
	err   error
}

// observeCached returns the cached result for key, or else calls observe. Calls for different keys run concurrently.
//
// A plan also caches an [upgrade.Invalid] error, which a second call would only repeat. A run caches no error, so that
// a retry sees the operator's fix. With a zero ttl, a run caches nothing.
func observeCached[T any](cache *observationCache, s upgrade.State, key string, ttl time.Duration, observe func() (T, error)) (T, error) {
	if cache == nil || s.Planning && s.RunID != "" || !s.Planning && ttl == 0 {
		return observe()
	}
	var planStart time.Time
	if s.Planning {
		planStart = s.Started
	}
	cache.mu.Lock()
	entry, found := cache.entries[key]
	cache.mu.Unlock()
	isInScope := found && entry.runID == s.RunID && entry.planStart.Equal(planStart)
	if value, ok := entry.value.(T); ok && isInScope && (s.Planning || time.Since(entry.stored) < ttl) {
		return value, entry.err
	}

	value, err := observe()
	if err == nil || s.Planning && upgrade.ClassOf(err) == upgrade.Invalid {
		cache.mu.Lock()
		defer cache.mu.Unlock()
		if cache.entries == nil {
			cache.entries = map[string]cacheEntry{}
		}
		cache.entries[key] = cacheEntry{runID: s.RunID, planStart: planStart, stored: time.Now(), value: value, err: err}
	}
	return value, err
}
