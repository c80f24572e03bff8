package etcdutil

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/upgrade"
)

// etcd panics if a member applies its own removal while it handles a Status request, which terminates a program
// that embeds etcd. After a removal is sent, the member's endpoints are therefore queried only if the other members
// still list it.

// removalExitTimeout is the time that a removed member may take to exit.
const removalExitTimeout = 30 * time.Second

// sentRemoval records a MemberRemove request.
type sentRemoval struct {
	member ID
	sent   time.Time
}

func (m Member) listAllEndpoints() []endpoint {
	return slices.Concat(m.listEndpoints(), parseAdvertisedURLs(m.ClientURLs))
}

// addRemovalMemo returns a copy of memo with the ID and endpoints of m, the member that the action removes.
func addRemovalMemo(memo map[string]string, m Member) map[string]string {
	result := map[string]string{
		memoRemovedID:        m.ID.String(),
		memoRemovedEndpoints: strings.Join(formatURLs(m.listAllEndpoints()), ","),
	}
	maps.Copy(result, memo)
	return result
}

func (c *Cluster) recordRemoval(m Member) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range m.listAllEndpoints() {
		c.removals[e] = sentRemoval{m.ID, time.Now()}
	}
}

// listRemovedEndpoints maps endpoints to member IDs for each removal that c or the run sent within removalExitTimeout.
func (c *Cluster) listRemovedEndpoints(s upgrade.State) map[endpoint]ID {
	removed := map[endpoint]ID{}
	for _, a := range slices.Concat(s.RunAttempts(), s.Attempts) {
		if id := parseMemoID(a, memoRemovedID); id != 0 && s.Now.Sub(a.Started) < removalExitTimeout {
			for _, e := range parseAdvertisedURLs(strings.Split(a.Memo[memoRemovedEndpoints], ",")) {
				removed[e] = id
			}
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	maps.DeleteFunc(c.removals, func(_ endpoint, d sentRemoval) bool { return time.Since(d.sent) >= removalExitTimeout })
	for e, d := range c.removals {
		removed[e] = d.member
	}
	return removed
}

// excludeRemoved returns endpoints without those of removed members. If none would remain, it returns all.
func excludeRemoved(endpoints []endpoint, removed map[endpoint]ID) []endpoint {
	remaining := slices.DeleteFunc(slices.Clone(endpoints), func(e endpoint) bool { return removed[e] != 0 })
	if len(remaining) == 0 {
		return endpoints
	}
	return remaining
}

// takeRequiredEndpoints deletes from r.removed, and returns, the endpoints that must be probed after all: those of
// members that h still lists, or all of them if h lists none. Without a quorum the member list may be stale, so it
// is used only after every other probe has finished.
func (r probeRound) takeRequiredEndpoints(h Health) (required []endpoint) {
	if !h.HasQuorum() && len(r.listPending()) > 0 {
		return nil
	}
	for e, id := range r.removed {
		isListed := slices.ContainsFunc(h.Members, func(m Member) bool {
			return m.ID == id || slices.Contains(parseAdvertisedURLs(m.ClientURLs), e)
		})
		if len(h.Members) == 0 || isListed {
			required = append(required, e)
			delete(r.removed, e)
		}
	}
	return required
}
