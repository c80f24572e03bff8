package archive_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// The fixture is the sample, followed by a gap at revision 30, a takeover, a segment up to revision 32 and a Prune.
func TestArchive_ReadsFormat1(t *testing.T) {
	t.Parallel()
	path := t.TempDir()
	testutil.NoError(t, os.CopyFS(path, os.DirFS("testdata/format-1")))
	identities := testutil.Must(archive.ParseIdentities(testutil.Must(os.ReadFile("testdata/format-1.identity"))))
	a := archive.Archive{Store: archive.Directory(path), Identities: identities}
	testutil.ExpectEqual(t, "report", archive.Report{
		Defects: []archive.Defect{}, LastGood: archive.Position{Lineage: 1, Revision: 32, Time: computeTime(32)},
		BaseCount: 2, SegmentCount: 3, Decoded: true,
	}, expectIntact(t, a))
	expectState(t, a, archive.Target{Time: computeTime(19)}, formatState(19))
	expectAttachment(t, a, archive.Target{Revision: 16}, "old keys")
	expectAttachment(t, a, archive.Target{}, "new keys")
	listing := testutil.Must(a.List(t.Context()))
	testutil.ExpectEqual(t, "break", &archive.Break{Kind: archive.Gap, Reason: "compacted"}, listing.Chains[1].Bases[0].Break)

	options := newOptions()
	options.Recipients = []age.Recipient{identities[0].(*age.X25519Identity).Recipient()}
	writer := testutil.Must(archive.OpenWriter(t.Context(), a.Store, options))
	testutil.ExpectEqual(t, "metadata", map[string]string{"cursor": "32"}, writer.Head().Metadata)
	appendSegment(t, writer, 33, 33)
	expectState(t, a, archive.Target{}, formatState(33))
}

// encodeEntry returns an entry with a valid digest of its header.
func encodeEntry(header, payload []byte) []byte {
	return slices.Concat(header, fmt.Appendf(nil, "\n%x\n", sha256.Sum256(header)), payload)
}

func TestArchive_RejectsLaterFormat(t *testing.T) {
	t.Parallel()
	store := newSample(t)
	store.objects[formatEntryName(12)] = encodeEntry([]byte(`{"format":2,"sequence":"12"}`), nil)
	_, writerErr := archive.OpenWriter(t.Context(), store, newOptions())
	_, verifyErr := openArchive(store).Verify(t.Context())
	_, selectErr := openArchive(store).Select(t.Context(), archive.Target{})
	for _, err := range []error{writerErr, verifyErr, selectErr} {
		if err == nil || !strings.Contains(err.Error(), "has format 2, but this release reads format 1") {
			t.Errorf("expected an error about the format, got %v", err)
		}
	}
}

// A header with a valid digest and any content must not cause a panic or an endless loop.
func FuzzArchive_Entry(f *testing.F) {
	original := newMemoryStore()
	writeSample(f, original, archive.WriterOptions{Source: "test", Plaintext: true})
	for sequence := 1; sequence <= 11; sequence++ {
		parts := bytes.SplitN(original.objects[formatEntryName(sequence)], []byte("\n"), 3)
		f.Add(uint8(sequence), parts[0], parts[2])
	}
	f.Fuzz(func(t *testing.T, sequence uint8, header, payload []byte) {
		store := original.clone()
		store.objects[formatEntryName(int(sequence))] = encodeEntry(header, payload)
		a := archive.Archive{Store: store}
		_, _ = a.List(t.Context())
		_, _ = a.Verify(t.Context())
		for _, target := range []archive.Target{{}, {Revision: 13}, {Time: computeTime(17)}} {
			_, _ = restoreState(t.Context(), a, target)
			if point, err := a.Select(t.Context(), target); err == nil {
				_, _ = point.Attachment(t.Context(), "pki")
			}
		}
		_, _ = a.Prune(t.Context(), archive.Retention{BaseCount: 1})
	})
}
