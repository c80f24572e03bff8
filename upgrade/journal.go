package upgrade

import (
	"context"
	"slices"
	"sync"

	"github.com/quorate-go/quorate/upgrade/internal/journallog"
)

// Journal stores the record of one run as opaque bytes. Its storage must not depend on anything that the pipeline
// restarts. It serializes the writers of one record only: it does not stop another run from changing the cluster.
//
// In a long run, the data of most saves starts with the data of the previous save, so an implementation may write only
// the remainder.
type Journal interface {
	// Load returns the record and its revision, which is "" if there is no record.
	Load(ctx context.Context) (data []byte, revision string, err error)
	// Save durably replaces the record if it still has the given revision, and returns the new revision.
	// Otherwise it fails with [ReasonJournalBusy].
	Save(ctx context.Context, data []byte, revision string) (string, error)
}

// Locker is a journal with an exclusive lock. Every method of [Pipeline] except Plan holds the lock until it returns.
// The lock must not expire, because its next holder concludes that the previous holder has stopped.
type Locker interface {
	// Lock does not wait: if the lock is held, it fails with [ReasonJournalBusy].
	Lock(ctx context.Context) (unlock func(), err error)
}

// RevisionLoader is a journal that can return its revision without its record. The runner
// checks the revision before each action, and calls Load for that if the journal lacks this method.
type RevisionLoader interface {
	// LoadRevision returns the revision that Load would return. It must contain a digest of
	// the record, because Tick reuses a large record that it has decoded under the same revision.
	LoadRevision(ctx context.Context) (string, error)
}

// MemoryJournal is a journal in the memory of one process. The zero value is empty.
type MemoryJournal struct {
	mu       sync.Mutex
	data     []byte
	revision string
}

// Load implements [Journal].
func (j *MemoryJournal) Load(context.Context) ([]byte, string, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.data), j.revision, nil
}

// LoadRevision implements [RevisionLoader].
func (j *MemoryJournal) LoadRevision(context.Context) (string, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.revision, nil
}

// Save implements [Journal].
func (j *MemoryJournal) Save(_ context.Context, data []byte, revision string) (string, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if revision != j.revision {
		return "", newJournalBusyError(errJournalChanged)
	}
	unchangedSize, _ := journallog.FindPrefix(data, revision)
	j.data = append(j.data[:unchangedSize], data[unchangedSize:]...)
	j.revision = journallog.ComputeVersion(data)
	return j.revision, nil
}
