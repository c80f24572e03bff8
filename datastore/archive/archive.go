package archive

import (
	"context"
	"maps"
	"slices"
	"time"

	"filippo.io/age"

	"github.com/quorate-go/quorate/upgrade"
)

// Archive reads and prunes the archive in a store. Its methods can run beside a [Writer].
type Archive struct {
	Store Store
	// Identities are private keys. List and Prune need none. If there are any, unencrypted content is rejected.
	Identities []age.Identity
	// OnProgress, if set, is called by Verify with the number of log entries that it has read, and their total.
	OnProgress func(readCount, totalCount uint64)
}

// Listing describes the points that an archive holds, according to its headers. [Archive.Verify] checks the content.
type Listing struct {
	// Source is [WriterOptions.Source].
	Source string `json:"source"`
	// Chains are in the order in which they were written.
	Chains []Chain `json:"chains"`
	// Attachments are the names of the current attachments.
	Attachments []string `json:"attachments,omitempty"`
}

// Chain is a range of revisions without a gap. It starts at its first base.
type Chain struct {
	Lineage      int       `json:"lineage"`
	Encrypted    bool      `json:"encrypted"`
	Bases        []Base    `json:"bases"`
	LastRevision int64     `json:"lastRevision"`
	LastTime     time.Time `json:"lastTime"`
}

// List returns the archive's chains. The number of requests depends on the number of bases, not on that of segments.
// It fails with [ReasonNoPoint] if the store holds no archive.
func (a Archive) List(ctx context.Context) (Listing, error) {
	listing, err := a.list(ctx)
	return listing, classifyError(a.Store, err)
}

func (a Archive) list(ctx context.Context) (Listing, error) {
	c, err := a.readCatalog(ctx)
	if err != nil {
		return Listing{}, err
	}
	listing := Listing{Chains: []Chain{}}
	if last, err := findLastValid(ctx, a.Store, c.tail+1); err != nil {
		return Listing{}, err
	} else if last != nil {
		listing.Source, listing.Attachments = last.State.Source, slices.Sorted(maps.Keys(last.State.Attachments))
	}
	for _, bases := range c.groupByChain() {
		newest := bases[len(bases)-1]
		chain := Chain{
			Lineage: newest.State.Lineage, Encrypted: !newest.Base.Content.Plaintext,
			LastRevision: newest.Base.Revision, LastTime: newest.Base.Time,
		}
		for _, base := range bases {
			chain.Bases = append(chain.Bases, base.Base.export())
		}
		end, err := findLastValid(ctx, a.Store, c.findChainLimit(newest))
		if err != nil {
			return Listing{}, err
		}
		if end != nil && end.State.Chain == newest.State.Chain && end.State.Revision > chain.LastRevision {
			chain.LastRevision, chain.LastTime = end.State.Revision, end.State.Time
		}
		listing.Chains = append(listing.Chains, chain)
	}
	return listing, nil
}

// catalog is a consistent view of the retained bases and the log's end.
type catalog struct {
	index
	tail uint64
	// baseEntries are the retained bases whose header is valid, in ascending order.
	baseEntries []*entry
	// defects are those of the other retained entries that have a base marker.
	defects map[uint64]error
}

func (a Archive) readCatalog(ctx context.Context) (*catalog, error) {
	if a.Store == nil {
		return nil, upgrade.BadInput("Archive.Store is required")
	}
	if slices.Contains(a.Identities, nil) {
		return nil, upgrade.BadInput("Archive.Identities must not contain nil")
	}
	c := &catalog{defects: map[uint64]error{}}
	// The tail is read first, because a base's marker precedes its entry. A concurrent Prune can move the floor past it.
	for previousTail := uint64(0); c.tail < c.floor().base; previousTail = c.tail {
		var err error
		if c.tail, err = findTail(ctx, a.Store); err != nil {
			return nil, err
		}
		if c.index, err = readIndex(ctx, a.Store); err != nil {
			return nil, err
		}
		if c.tail == previousTail && len(c.bases) == 0 {
			return nil, upgrade.Invalidf(ReasonNoPoint, "the store holds no archive").On(a.Store.String()).
				WithHint("check the directory, or the bucket and the prefix")
		} else if c.tail == previousTail {
			return nil, &Defect{Object: formatEntryName(max(c.floor().base, c.bases[0])), Problem: Missing}
		}
	}
	retained := slices.DeleteFunc(slices.Clone(c.bases), func(s uint64) bool { return s < c.floor().base || s > c.tail })
	read := func(ctx context.Context, sequence uint64) (*entry, error) { return readHeader(ctx, a.Store, sequence) }
	for result := range prefetchEntries(ctx, slices.Values(retained), read) {
		switch {
		case isDefect(result.err):
			c.defects[result.sequence] = result.err
		case result.err != nil:
			return nil, result.err
		case result.entry.Kind == kindBase:
			c.baseEntries = append(c.baseEntries, result.entry)
		}
	}
	return c, nil
}

func (c *catalog) groupByChain() (chains [][]*entry) {
	for i, base := range c.baseEntries {
		if i == 0 || base.State.Chain != c.baseEntries[i-1].State.Chain {
			chains = append(chains, nil)
		}
		chains[len(chains)-1] = append(chains[len(chains)-1], base)
	}
	return chains
}

// findChainLimit returns a sequence number above every entry of base's chain.
func (c *catalog) findChainLimit(base *entry) uint64 {
	for _, later := range c.baseEntries {
		if later.State.Chain > base.State.Chain {
			return later.State.Chain
		}
	}
	return c.tail + 1
}
