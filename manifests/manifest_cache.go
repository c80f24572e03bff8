package manifests

import "sync"

// A swap reads the same few manifests at every poll, and decoding their YAML
// would dominate its CPU time, at the expense of the pods that are starting.
const (
	maxCachedManifests    = 128
	maxCachedManifestSize = 32 << 10
)

// validManifests holds, by their text, manifests that [Parse] has accepted.
var validManifests manifestCache

type manifestCache struct {
	mutex   sync.Mutex
	entries map[string]Manifest
}

func (c *manifestCache) load(data []byte) (Manifest, bool) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	m, ok := c.entries[string(data)]
	return m, ok
}

func (c *manifestCache) store(m Manifest) {
	if len(m.data) > maxCachedManifestSize {
		return
	}
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.entries == nil || len(c.entries) >= maxCachedManifests {
		c.entries = map[string]Manifest{}
	}
	c.entries[string(m.data)] = m
}
