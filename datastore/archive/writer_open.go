package archive

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"time"

	"filippo.io/age"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	defaultTakeoverDelay = 2 * time.Second
	maxOpenAttempts      = 10
)

// WriterOptions configures [OpenWriter].
type WriterOptions struct {
	// Source is the kind of datastore, such as "etcd". It is required, and is the same for all writers of an archive.
	Source string
	// Recipients are the public keys. The private key of any one of them reads the archive.
	Recipients []age.Recipient
	// Plaintext disables encryption. Exactly one of Recipients and Plaintext must be set.
	Plaintext bool
	// TakeoverDelay is how long OpenWriter watches a previous writer that did not call [Writer.Close]. The default is
	// 2 seconds. A negative value replaces that writer immediately.
	TakeoverDelay time.Duration
}

// Validate checks the options without calling a store.
func (o WriterOptions) Validate() error {
	switch {
	case o.Source == "":
		return upgrade.BadInput("WriterOptions.Source is required")
	case o.Plaintext && len(o.Recipients) > 0:
		return upgrade.BadInput("WriterOptions.Plaintext and WriterOptions.Recipients are mutually exclusive")
	case o.Plaintext:
		return nil
	case len(o.Recipients) == 0 || slices.Contains(o.Recipients, nil):
		return upgrade.BadInput("WriterOptions.Recipients is required, and must not contain nil").
			WithHint("pass the public key that age-keygen prints, or explicitly request plaintext")
	}
	if _, err := age.Encrypt(io.Discard, o.Recipients...); err != nil {
		return upgrade.BadInput("WriterOptions.Recipients is invalid: %v", err)
	}
	return nil
}

// digestRecipients identifies the set of public keys without disclosing them.
func (o WriterOptions) digestRecipients() string {
	if o.Plaintext {
		return ""
	}
	keys := make([]string, len(o.Recipients))
	for i, recipient := range o.Recipients {
		keys[i] = fmt.Sprintf("%T", recipient)
		if printable, ok := recipient.(fmt.Stringer); ok {
			keys[i] = printable.String()
		}
	}
	slices.Sort(keys)
	return computeDigest([]byte(strings.Join(slices.Compact(keys), "\n")))[:16]
}

// OpenWriter makes the caller the only writer of the archive in store, which may be empty.
//
// It fails with [ReasonOtherWriter] if the previous writer keeps appending during TakeoverDelay. Otherwise it fences that
// writer, which may be dead, suspended or idle: every later write of it fails with the same reason.
func OpenWriter(ctx context.Context, store Store, options WriterOptions) (*Writer, error) {
	if store == nil {
		return nil, upgrade.BadInput("OpenWriter: store is required")
	}
	if err := options.Validate(); err != nil {
		return nil, err
	}
	w := &Writer{
		store: store, options: options, id: rand.Text(), attachmentDigests: map[string]string{},
		logLock: make(contextMutex, 1), baseLock: make(contextMutex, 1),
	}
	if err := w.rejectActiveWriter(ctx); err != nil {
		return nil, classifyError(store, err)
	}
	for range maxOpenAttempts {
		if err := w.claimLog(ctx); err == nil {
			return w, nil
		} else if !errors.Is(err, fs.ErrExist) {
			return nil, classifyError(store, err)
		}
	}
	return nil, w.newOtherWriterError("another writer is appending to the archive")
}

// rejectActiveWriter fails if the log grows during the takeover delay. It tolerates one entry, which a killed writer
// may have had in flight.
func (w *Writer) rejectActiveWriter(ctx context.Context) error {
	tail, err := findTail(ctx, w.store)
	if err != nil || tail == 0 || w.options.TakeoverDelay < 0 {
		return err
	}
	if last, err := readHeader(ctx, w.store, tail); err == nil && last.Kind == kindClose {
		return nil
	}
	if err := syncutil.Sleep(ctx, cmp.Or(w.options.TakeoverDelay, defaultTakeoverDelay)); err != nil {
		return err
	}
	newTail, err := findTail(ctx, w.store)
	if err != nil || newTail <= tail+1 {
		return err
	}
	if last, err := readHeader(ctx, w.store, newTail); err == nil && last.Kind == kindClose {
		return nil
	}
	return w.newOtherWriterError("another writer is appending to the archive")
}

// claimLog appends an open entry. It occupies the name of the previous writer's next entry, which fences that writer.
// The error matches [fs.ErrExist] if the log has grown in the meantime.
func (w *Writer) claimLog(ctx context.Context) error {
	claim, isFence, err := w.newClaim(ctx)
	if err != nil {
		return err
	}
	encoded, err := claim.encode()
	if err != nil {
		return err
	}
	if isFence {
		if err := createMarker(ctx, w.store, markerFence, claim.Sequence); err != nil {
			return err
		}
	}
	if err := w.store.Create(ctx, claim.name(), bytes.NewReader(encoded)); err != nil {
		return err
	}
	// A store that ignores the condition would let two writers overwrite each other's entries.
	if err := w.store.Create(ctx, claim.name(), bytes.NewReader(encoded)); err == nil {
		return upgrade.BadInput("the store overwrote %s, so it cannot enforce a single writer", claim.name()).
			On(w.store.String()).WithHint("use a store that supports conditional writes (If-None-Match)")
	} else if !errors.Is(err, fs.ErrExist) {
		return err
	}
	// If this process was suspended since newClaim, the name may have been used and pruned.
	if index, err := readIndex(ctx, w.store); err != nil {
		return err
	} else if claim.Sequence < index.floor().entry {
		return fs.ErrExist
	}
	w.last.Store(claim)
	return nil
}

// newClaim returns the open entry that follows the log's tail, and whether the previous writer may still be running.
func (w *Writer) newClaim(ctx context.Context) (claim *entry, isFence bool, err error) {
	tail, err := findTail(ctx, w.store)
	if err != nil {
		return nil, false, err
	}
	last, err := findLastValid(ctx, w.store, tail+1)
	if err != nil {
		return nil, false, err
	}
	if last == nil {
		last = &entry{header: header{State: logState{Source: w.options.Source}}}
	}
	if last.State.Source != w.options.Source {
		return nil, false, upgrade.BadInput("the archive holds backups of %s, not of %s", last.State.Source, w.options.Source).
			On(w.store.String()).WithHint("use one archive for each datastore")
	}
	claim = &entry{header: header{Format: formatVersion, Sequence: tail + 1, Kind: kindOpen, Writer: w.id, State: last.State}}
	switch {
	case last.Sequence != tail:
		claim.State.NeedsBase = formatEntryName(tail) + " is corrupt"
	case last.State.Chain == 0:
		claim.State.NeedsBase = "the archive has no base"
	case last.State.Recipients != w.options.digestRecipients():
		claim.State.NeedsBase = "the recipients have changed"
	}
	if last.Sequence == tail {
		claim.Previous = last.digest
	}
	return claim, tail > 0 && (last.Sequence != tail || last.Kind != kindClose), nil
}

func (w *Writer) newOtherWriterError(message string) error {
	return upgrade.Errorf(upgrade.Failed, ReasonOtherWriter, "%s", message).On(w.store.String()).
		WithHint("run one writer for each archive")
}
