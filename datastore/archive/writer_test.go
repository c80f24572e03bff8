package archive_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"filippo.io/age"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/archivetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestOpenWriter_RejectsInvalidOptions(t *testing.T) {
	t.Parallel()
	recipients := newOptions().Recipients
	hybrid := testutil.Must(age.GenerateHybridIdentity()).Recipient()
	for expected, options := range map[string]archive.WriterOptions{
		"Source is required":           {Recipients: recipients},
		"Recipients is required":       {Source: "test"},
		"must not contain nil":         {Source: "test", Recipients: []age.Recipient{nil}},
		"mutually exclusive":           {Source: "test", Recipients: recipients, Plaintext: true},
		"Recipients is invalid":        {Source: "test", Recipients: []age.Recipient{recipients[0], hybrid}},
		"backups of test, not of kine": {Source: "kine", Recipients: recipients},
	} {
		store := newSample(t).clone()
		_, err := archive.OpenWriter(t.Context(), store, options)
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), expected) || store.callCounts["Create"] > 0 {
			t.Errorf("expected %q and no write, got %v and %d writes", expected, err, store.callCounts["Create"])
		}
	}
}

// overwritingStore ignores the condition of Create, as some S3 services do.
type overwritingStore struct{ archive.Store }

func (s overwritingStore) Create(ctx context.Context, name string, content io.Reader) error {
	return errors.Join(s.Delete(ctx, name), s.Store.Create(ctx, name, content))
}

func TestOpenWriter_RejectsStoreWithoutConditionalCreate(t *testing.T) {
	t.Parallel()
	_, err := archive.OpenWriter(t.Context(), overwritingStore{newMemoryStore()}, newOptions())
	archivetest.ExpectError(t, "OpenWriter", upgrade.ReasonBadInput, err)
}

func TestOpenWriter_RejectsWhilePreviousWriterAppends(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		store, options := newMemoryStore(), newOptions()
		options.TakeoverDelay = 0
		first := openWriter(t, store)
		writeBase(t, first, 1, nil)
		opened := make(chan error)
		go func() {
			_, err := archive.OpenWriter(t.Context(), store, options)
			opened <- err
		}()
		for revision := int64(2); revision < 10; revision++ {
			time.Sleep(500 * time.Millisecond)
			appendSegment(t, first, revision, revision)
		}
		archivetest.ExpectError(t, "OpenWriter", archive.ReasonOtherWriter, <-opened)

		testutil.Must(archive.OpenWriter(t.Context(), store, options))
		archivetest.ExpectError(t, "Check of the idle writer", archive.ReasonOtherWriter, first.Check(t.Context()))
	})
}

func TestWriter_SuspendedWriterIsFencedAfterPrune(t *testing.T) {
	t.Parallel()
	ctx, store := t.Context(), newMemoryStore()
	suspended := openWriter(t, store)
	writeBase(t, suspended, 10, nil)
	testutil.NoError(t, suspended.Append(ctx, newRecords(11, 12), map[string]string{"cursor": "12"}))

	successor := openWriter(t, store)
	testutil.ExpectEqual(t, "head", archive.Head{
		Lineage: 1, Revision: 12, Time: computeTime(12), Metadata: map[string]string{"cursor": "12"},
		BaseRevision: 10, BaseTime: computeTime(10),
	}, successor.Head())
	appendSegment(t, successor, 13, 14)
	writeBase(t, successor, 14, nil)
	testutil.Must(openArchive(store).Prune(ctx, archive.Retention{BaseCount: 1}))

	objects := store.listObjects()
	archivetest.ExpectError(t, "Append", archive.ReasonOtherWriter, suspended.Append(ctx, newRecords(13, 20), nil))
	_, err := suspended.WriteBase(ctx, newBaseWriter(20, nil))
	archivetest.ExpectError(t, "WriteBase", archive.ReasonOtherWriter, err)
	archivetest.ExpectError(t, "Attach", archive.ReasonOtherWriter, suspended.Attach(ctx, "pki", nil))
	archivetest.ExpectError(t, "Close", archive.ReasonOtherWriter, suspended.Close(ctx))
	testutil.ExpectEqual(t, "objects", objects, store.listObjects())
	testutil.ExpectEqual(t, "revision of the fenced writer", 12, suspended.Head().Revision)
}

func TestOpenWriter_SuspendedClaimDoesNotUsePrunedName(t *testing.T) {
	t.Parallel()
	store := newSample(t)
	var other *archive.Writer
	store.beforeCall = func(method, _ string) error {
		if method == "Create" {
			store.beforeCall = nil
			other = openWriter(t, store)
			writeBase(t, other, 20, nil)
			testutil.Must(openArchive(store).Prune(t.Context(), archive.Retention{BaseCount: 1}))
		}
		return nil
	}
	appendSegment(t, openWriter(t, store), 21, 22)
	archivetest.ExpectError(t, "Check", archive.ReasonOtherWriter, other.Check(t.Context()))
	expectState(t, openArchive(store), archive.Target{}, formatState(22))
}

func TestOpenWriter_NeedsBase(t *testing.T) {
	t.Parallel()
	newIdentity := testutil.Must(age.GenerateX25519Identity())
	for expected, prepare := range map[string]func(sample, *archive.WriterOptions){
		"the recipients have changed":       func(_ sample, o *archive.WriterOptions) { o.Recipients[0] = newIdentity.Recipient() },
		formatEntryName(11) + " is corrupt": func(s sample, _ *archive.WriterOptions) { s.objects[formatEntryName(11)] = nil },
	} {
		store, options := newSample(t), newOptions()
		prepare(store, &options)
		testutil.Must(archive.OpenWriter(t.Context(), store, options))
		writer := testutil.Must(archive.OpenWriter(t.Context(), store, options)) // The first one was killed before its base.
		testutil.ExpectEqual(t, "NeedsBase", expected, writer.Head().NeedsBase)
		archivetest.ExpectError(t, "Append", upgrade.ReasonBadInput, writer.Append(t.Context(), newRecords(21, 21), nil))
		testutil.ExpectEqual(t, "break", &archive.Break{Kind: archive.Gap, Reason: expected}, writeBase(t, writer, 25, nil).Break)
		appendSegment(t, writer, 26, 26)
		a := archive.Archive{Store: store, Identities: []age.Identity{identity, newIdentity}}
		expectState(t, a, archive.Target{}, formatState(26))
		expectState(t, a, archive.Target{Revision: 20}, formatState(20))
	}
}

func TestWriter_IdleWriterUploadsNothing(t *testing.T) {
	t.Parallel()
	ctx, store := t.Context(), newMemoryStore()
	writer := openWriter(t, store)
	testutil.NoError(t, writer.Attach(ctx, "pki", []byte("keys")))
	writeBase(t, writer, 1, nil)
	clear(store.callCounts)
	testutil.NoError(t, errors.Join(writer.Append(ctx, nil, nil), writer.Check(ctx), writer.Attach(ctx, "pki", []byte("keys"))))
	testutil.ExpectEqual(t, "writes", 0, store.callCounts["Create"])
}

func TestWriter_CheckDetectsDeletedArchive(t *testing.T) {
	t.Parallel()
	for _, deletedPrefix := range []string{"", "bases/"} {
		ctx, store := t.Context(), newMemoryStore()
		writer := openWriter(t, store)
		testutil.NoError(t, writer.Attach(ctx, "pki", []byte("keys")))
		writeBase(t, writer, 1, nil)
		for _, name := range store.listObjects() {
			if strings.HasPrefix(name, deletedPrefix) {
				delete(store.objects, name)
			}
		}
		appendSegment(t, writer, 2, 3)
		testutil.NoError(t, writer.Check(ctx))
		testutil.ExpectEqual(t, "BaseRevision after the deletion", 0, writer.Head().BaseRevision)
		testutil.NoError(t, writer.Attach(ctx, "pki", []byte("keys")))
		writeBase(t, writer, 3, nil)
		testutil.ExpectEqual(t, "BaseRevision after a base", 3, writer.Head().BaseRevision)
		appendSegment(t, writer, 4, 5)
		expectState(t, openArchive(store), archive.Target{}, formatState(5))
		expectAttachment(t, openArchive(store), archive.Target{}, "keys")
	}
}

func TestWriter_RejectsInvalidInput(t *testing.T) {
	t.Parallel()
	ctx, store := t.Context(), newSample(t)
	writer := openWriter(t, store)
	objects := store.listObjects()
	tryBase := func(writeContent func(io.Writer) (archive.BaseInfo, error)) error {
		_, err := writer.WriteBase(ctx, writeContent)
		return err
	}
	for expected, err := range map[string]error{
		"records[0].Revision must be above 20, got 20": writer.Append(ctx, newRecords(20, 21), nil),
		"records[2].Revision must be above 22, got 21": writer.Append(ctx, append(newRecords(21, 22), newRecords(21, 21)...), nil),
		"records[0].Time must be between":              writer.Append(ctx, []archive.Record{{Revision: 21}}, nil),
		"the metadata makes a header of":               writer.Append(ctx, newRecords(21, 21), map[string]string{"": formatState(1e4)}),
		"name is required":                             writer.Attach(ctx, "", nil),
		"writeContent is required":                     tryBase(nil),
		"Revision must be positive, got 0":             tryBase(newBaseWriter(0, nil)),
		"Break.Kind must be":                           tryBase(newBaseWriter(30, &archive.Break{})),
		"the base at revision 18 is too old":           tryBase(newBaseWriter(18, nil)),
		errInjected.Error():                            tryBase(func(io.Writer) (archive.BaseInfo, error) { return archive.BaseInfo{}, errInjected }),
	} {
		if err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("expected %q, got %v", expected, err)
		}
	}
	testutil.ExpectEqual(t, "objects", objects, store.listObjects())
	appendSegment(t, writer, 21, 21)
}

// truncatingStore fails each upload of a base after its first bytes.
type truncatingStore struct{ archive.Store }

func (s truncatingStore) Create(ctx context.Context, name string, content io.Reader) error {
	if !strings.HasPrefix(name, "bases/") {
		return s.Store.Create(ctx, name, content)
	}
	_, err := io.CopyN(io.Discard, content, 100)
	return errors.Join(err, errInjected)
}

func TestWriter_WriteBaseStopsSourceWhenUploadFails(t *testing.T) {
	t.Parallel()
	_, err := openWriter(t, truncatingStore{newMemoryStore()}).WriteBase(t.Context(), func(output io.Writer) (archive.BaseInfo, error) {
		_, err := io.Copy(output, rand.NewChaCha8([32]byte{})) // This content has no end.
		return archive.BaseInfo{}, errors.New(err.Error())
	})
	archivetest.ExpectError(t, "reason", archive.ReasonUnavailable, err)
	archivetest.ExpectError(t, "cause", errInjected, err)
}

func TestWriter_EncryptsContent(t *testing.T) {
	t.Parallel()
	ctx, secret := t.Context(), make([]byte, 32)
	_, _ = rand.NewChaCha8([32]byte{}).Read(secret) // zstd stores random bytes literally.
	for plaintext, expectedCount := range map[bool]int{true: 3, false: 0} {
		store, options := newMemoryStore(), newOptions()
		if plaintext {
			options.Recipients, options.Plaintext = nil, true
		}
		writer := testutil.Must(archive.OpenWriter(ctx, store, options))
		testutil.Must(writer.WriteBase(ctx, func(output io.Writer) (archive.BaseInfo, error) {
			_, err := output.Write(secret)
			return archive.BaseInfo{Revision: 1}, err
		}))
		testutil.NoError(t, writer.Attach(ctx, "pki", secret))
		testutil.NoError(t, writer.Append(ctx, []archive.Record{{Revision: 2, Time: startTime, Data: secret}}, nil))
		count := 0
		for _, content := range store.objects {
			count += bytes.Count(content, secret)
			if bytes.Contains(content, []byte(identity.Recipient().String())) {
				t.Error("an object contains the public key")
			}
		}
		testutil.ExpectEqual(t, "copies of the secret", expectedCount, count)
		_, err := testutil.Must(archive.Archive{Store: store}.Select(ctx, archive.Target{})).Attachment(ctx, "absent")
		archivetest.ExpectError(t, "an absent attachment", fs.ErrNotExist, err)
	}
}

func TestWriter_ReplacesCorruptAttachment(t *testing.T) {
	t.Parallel()
	ctx, store := t.Context(), newMemoryStore()
	writer := openWriter(t, store)
	testutil.NoError(t, writer.Attach(ctx, "pki", []byte("keys")))
	attachment := formatEntryName(2)
	writeBase(t, writer, 1, nil)
	store.objects[attachment] = flipBit(store.objects[attachment], len(store.objects[attachment])-1)
	testutil.NoError(t, writer.Check(ctx))
	testutil.NoError(t, writer.Attach(ctx, "pki", []byte("keys")))
	writeBase(t, writer, 1, nil)
	expectAttachment(t, openArchive(store), archive.Target{}, "keys")
}
