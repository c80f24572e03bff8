package backup

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"filippo.io/age"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	defaultFlushInterval   = 500 * time.Millisecond
	defaultBaseInterval    = time.Hour
	defaultRefreshInterval = 10 * time.Second
	// callTimeout bounds one call to the store or to an attachment's function.
	callTimeout = time.Minute
	// shutdownGracePeriod bounds the writes after the context has ended.
	shutdownGracePeriod = 5 * time.Second
)

// Writer backs up a datastore to an archive. It keeps no local state, so it can be killed and restarted on any machine.
type Writer struct {
	Source Source
	Store  archive.Store
	// Recipients are the public keys to encrypt to. Exactly one of Recipients and Plaintext must be set.
	Recipients []age.Recipient
	Plaintext  bool
	// Attachments are files that a restore needs besides the data, by name. Each function is called every
	// RefreshInterval, and its result is stored if it differs from the previous one.
	Attachments map[string]func(ctx context.Context) ([]byte, error)
	// Retention, if set, is applied by [Writer.Run] after each base. By default nothing is deleted.
	Retention archive.Retention

	// FlushInterval is the minimum time between two uploads of changes. The default is 500 milliseconds.
	FlushInterval time.Duration
	// BaseInterval is the age at which a base is followed by a new one, if the source has changed. The default is 1 hour.
	BaseInterval time.Duration
	// RefreshInterval is the period of the checks for changed attachments, for a base that is due, and for another
	// writer. The default is 10 seconds.
	RefreshInterval time.Duration
	// TakeoverDelay is as in [archive.WriterOptions].
	TakeoverDelay time.Duration

	// OnStatus, if set, is called by [Writer.Run] after each upload or error, and at least once a second.
	OnStatus func(Status)
	// OnBase, if set, is called for each stored base. Its Break is set after a gap or a restore of the source.
	// OnStatus and OnBase are never called concurrently.
	OnBase func(archive.Base)
}

// Validate checks the fields without calling the source or the store.
func (w Writer) Validate() error {
	switch {
	case w.Source == nil:
		return upgrade.BadInput("Writer.Source is required")
	case w.Store == nil:
		return upgrade.BadInput("Writer.Store is required")
	case w.FlushInterval < 0:
		return upgrade.BadInput("Writer.FlushInterval must not be negative, got %s", w.FlushInterval)
	case w.BaseInterval < 0:
		return upgrade.BadInput("Writer.BaseInterval must not be negative, got %s", w.BaseInterval)
	case w.RefreshInterval < 0:
		return upgrade.BadInput("Writer.RefreshInterval must not be negative, got %s", w.RefreshInterval)
	}
	for _, name := range slices.Sorted(maps.Keys(w.Attachments)) {
		if name == "" || w.Attachments[name] == nil {
			return upgrade.BadInput("Writer.Attachments[%q] needs a name and a function", name)
		}
	}
	if w.Retention != (archive.Retention{}) {
		if err := w.Retention.Validate(); err != nil {
			return err
		}
	}
	return w.buildArchiveOptions().Validate()
}

func (w Writer) buildArchiveOptions() archive.WriterOptions {
	return archive.WriterOptions{
		Source: w.Source.name(), Recipients: w.Recipients, Plaintext: w.Plaintext, TakeoverDelay: w.TakeoverDelay,
	}
}

// Run backs up the source until ctx ends. It then stores the changes that it has received, for up to 5 seconds, and
// returns nil if it has stored them all.
//
// It resumes where the archive ends. If the source no longer has the changes since then, or was restored, it records
// that and stores a new base. It retries errors of the source and the store, and reports them in [Status.Err].
// It fails only for invalid input, or with [archive.ReasonOtherWriter].
func (w Writer) Run(ctx context.Context) error {
	if err := w.Validate(); err != nil {
		return err
	}
	w.FlushInterval = cmp.Or(w.FlushInterval, defaultFlushInterval)
	w.BaseInterval = cmp.Or(w.BaseInterval, defaultBaseInterval)
	w.RefreshInterval = cmp.Or(w.RefreshInterval, defaultRefreshInterval)
	return newWriterRun(w).run(ctx)
}

// Save stores the attachments and one base, which starts a chain of its own. It does not retry.
// Like [Writer.Run] it becomes the archive's only writer, so do not use it on the archive of a running one.
func (w Writer) Save(ctx context.Context) (archive.Base, error) {
	if err := w.Validate(); err != nil {
		return archive.Base{}, err
	}
	r := newWriterRun(w)
	if err := r.openArchive(ctx); err != nil {
		return archive.Base{}, err
	}
	var base archive.Base
	err := r.storeAttachments(ctx)
	if err == nil {
		base, err = r.storeBase(ctx, &archive.Break{Kind: archive.Gap, Reason: "a one-off backup was saved"})
	}
	return base, errors.Join(err, r.closeArchive(ctx))
}
