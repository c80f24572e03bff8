package upgrade

import (
	"bytes"
	"context"
	"errors"
)

// store reads and writes records in a journal. It holds the revision and content of its last load or save.
type store struct {
	journal  Journal
	revision string
	content  encodedRecord
}

// load returns nil if the journal holds no run.
func (s *store) load(ctx context.Context) (*record, error) {
	data, revision, err := s.journal.Load(ctx)
	if err != nil {
		return nil, classifyJournalError(err)
	}
	s.revision, s.content = revision, encodedRecord{}
	if revision == "" {
		return nil, nil
	}
	rec, content, err := decodeRecord(data)
	if err != nil || rec.Phase == phaseCleared {
		return nil, err
	}
	s.content, rec.isStored = content, true
	return rec, nil
}

// loadExisting is load, but fails with [ReasonNoRun] if the journal holds no run.
func (s *store) loadExisting(ctx context.Context) (*record, error) {
	if s.journal == nil {
		return nil, BadInput("journal is required")
	}
	rec, err := s.load(ctx)
	if err == nil && rec == nil {
		err = newNoRunError()
	}
	return rec, err
}

// save stores rec if the journal still has s.revision. After an error, the caller must load before it saves again.
func (s *store) save(ctx context.Context, rec *record) (err error) {
	if s.content, err = rec.encode(s.content); err == nil {
		s.revision, err = s.journal.Save(ctx, s.content.data, s.revision)
	}
	rec.isStored = rec.isStored || err == nil
	return classifyJournalError(err)
}

// checkUnchanged fails with [ReasonJournalBusy] if the journal's data has changed since the last load or save.
// It adopts a new revision with equal data, which results when only the metadata of a ConfigMap changes.
func (s *store) checkUnchanged(ctx context.Context) error {
	if loader, ok := s.journal.(RevisionLoader); ok {
		if revision, err := loader.LoadRevision(ctx); err != nil || revision == s.revision {
			return classifyJournalError(err)
		}
	}
	data, revision, err := s.journal.Load(ctx)
	if err != nil {
		return classifyJournalError(err)
	}
	if revision != s.revision && !bytes.Equal(data, s.content.data) {
		return newJournalBusyError(errJournalChanged)
	}
	s.revision = revision
	return nil
}

// lockJournal locks journal if it is a [Locker].
func lockJournal(ctx context.Context, journal Journal) (unlock func(), err error) {
	locker, ok := journal.(Locker)
	if !ok {
		return func() {}, nil
	}
	unlock, err = locker.Lock(ctx)
	return unlock, classifyJournalError(err)
}

// The causes of [ReasonJournalBusy].
var (
	errJournalChanged = errors.New("another runner has changed the journal")
	errJournalLocked  = errors.New("another runner holds the journal's lock")
	errRunTakenOver   = errors.New("another runner has taken over the run")
)

func newJournalBusyError(cause error) error {
	return &Error{
		Class: Blocked, Reason: ReasonJournalBusy, NotApplied: true, Cause: cause,
		Hint: "wait for the other runner to finish",
	}
}

func isConflict(err error) bool { return err != nil && AsError(err).Reason == ReasonJournalBusy }

func newNoRunError() error { return Invalidf(ReasonNoRun, "the journal holds no run") }

// classifyJournalError gives an error that has no class the reason [ReasonJournalUnavailable].
func classifyJournalError(err error) error {
	if err == nil || findDecidingError(err) != nil {
		return err
	}
	return Errorf(Transient, ReasonJournalUnavailable, "journal: %w", err).
		WithHint("check the free space and permissions of the journal's storage, then run again")
}
