package archive_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/internal/testing/archivetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

func TestSelect_GapsAndLineages(t *testing.T) {
	t.Parallel()
	store := newSample(t)
	a, writer := openArchive(store), openWriter(t, store)
	gap := &archive.Break{Kind: archive.Gap, Reason: "compacted"}
	third := writeBase(t, writer, 30, gap)
	appendSegment(t, writer, 31, 32)
	testutil.NoError(t, writer.Attach(t.Context(), "pki", []byte("another cluster's keys")))
	fourth := writeBase(t, writer, 12, gap) // The lower revision makes it a new lineage.
	appendSegment(t, writer, 13, 13)

	testutil.ExpectEqual(t, "listing", archive.Listing{Source: "test", Attachments: []string{"pki"}, Chains: []archive.Chain{
		{Lineage: 1, Encrypted: true, Bases: store.bases[:], LastRevision: 20, LastTime: computeTime(20)},
		{Lineage: 1, Encrypted: true, Bases: []archive.Base{third}, LastRevision: 32, LastTime: computeTime(32)},
		{Lineage: 2, Encrypted: true, Bases: []archive.Base{fourth}, LastRevision: 13, LastTime: computeTime(13)},
	}}, testutil.Must(archive.Archive{Store: store}.List(t.Context())))
	testutil.ExpectEqual(t, "kind of the last break", archive.NewLineage, fourth.Break.Kind)

	for target, expected := range map[archive.Target]string{
		{}:                                  "revision 13 of lineage 2",
		{Lineage: 1}:                        "revision 32 of lineage 1",
		{Revision: 11}:                      "revision 11 of lineage 1",
		{Revision: 13, Lineage: 1}:          "revision 13 of lineage 1",
		{Revision: 13}:                      "lineages 1 and 2 both contain revision 13",
		{Revision: 9}:                       "contains no revision 9",
		{Revision: 25}:                      "contains no revision 25",
		{Revision: 33}:                      "contains no revision 33",
		{Lineage: 3}:                        "contains no point in lineage 3",
		{Time: computeTime(9)}:              "contains no point at 2027-01-01T00:00:09Z",
		{Time: computeTime(20), Lineage: 1}: "revision 20 of lineage 1",
		{Time: computeTime(25), Lineage: 1}: "has a gap at 2027-01-01T00:00:25Z",
		{Time: computeTime(99), Lineage: 1}: "revision 32 of lineage 1",
		{Revision: -1}:                      "Target.Revision must not be negative, got -1",
		{Revision: 1, Time: startTime}:      "mutually exclusive",
	} {
		point, err := a.Select(t.Context(), target)
		actual := fmt.Sprint(err)
		if err == nil {
			actual = fmt.Sprintf("revision %d of lineage %d", point.Revision, point.Lineage)
		}
		if !strings.Contains(actual, expected) || err != nil && upgrade.ClassOf(err) != upgrade.Invalid {
			t.Errorf("%+v: expected %q, got %q", target, expected, actual)
		}
	}
	expectAttachment(t, a, archive.Target{Revision: 16}, "old keys")
	expectAttachment(t, a, archive.Target{Revision: 17}, "new keys")
	expectAttachment(t, a, archive.Target{Lineage: 1}, "new keys")
	expectAttachment(t, a, archive.Target{}, "another cluster's keys")
}

func TestRead_RejectsWrongIdentity(t *testing.T) {
	t.Parallel()
	encrypted, plaintext := newSample(t), newMemoryStore()
	writeSample(t, plaintext, archive.WriterOptions{Source: "test", Plaintext: true})
	for expected, a := range map[string]archive.Archive{
		"no identity was given":   {Store: encrypted},
		"is not encrypted to any": {Store: encrypted, Identities: []age.Identity{testutil.Must(age.GenerateX25519Identity())}},
		"is not encrypted, but":   openArchive(plaintext),
	} {
		for _, target := range []archive.Target{{}, {Revision: 11}} {
			if _, err := restoreState(t.Context(), a, target); !errors.Is(err, archive.ReasonIdentity) || !strings.Contains(err.Error(), expected) {
				t.Errorf("expected %q, got %v", expected, err)
			}
		}
	}
}

func TestPoint_RecordsReadsLargeSegment(t *testing.T) {
	t.Parallel()
	store := newSample(t)
	data := make([]byte, 2<<20) // It exceeds the size that is prefetched.
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	testutil.NoError(t, openWriter(t, store).Append(t.Context(), []archive.Record{{Revision: 21, Time: time.Now(), Data: data}}, nil))
	if state, err := restoreState(t.Context(), openArchive(store), archive.Target{}); err != nil || state != formatState(20)+string(data) {
		t.Errorf("expected the large record, got %d bytes and error %v", len(state), err)
	}
	name := formatEntryName(13)
	store.objects[name] = flipBit(store.objects[name], len(data))
	_, err := restoreState(t.Context(), openArchive(store), archive.Target{})
	archivetest.ExpectError(t, "an altered large segment", archive.ReasonCorrupt, err)
}

func TestArchive_RequestCountIsIndependentOfSegments(t *testing.T) {
	t.Parallel()
	const lastRevision = 2100 // The log spans three directories.
	store, options := newMemoryStore(), archive.WriterOptions{Source: "test", Plaintext: true, TakeoverDelay: -1}
	a, writer := archive.Archive{Store: store}, testutil.Must(archive.OpenWriter(t.Context(), store, options))
	writeBase(t, writer, 1, nil)
	for revision := int64(2); revision <= lastRevision; revision++ {
		appendSegment(t, writer, revision, revision)
	}
	for name, call := range map[string]func(){
		"List":       func() { testutil.Must(a.List(t.Context())) },
		"Select":     func() { testutil.Must(a.Select(t.Context(), archive.Target{Time: computeTime(1234)})) },
		"OpenWriter": func() { testutil.Must(archive.OpenWriter(t.Context(), store, options)) },
	} {
		clear(store.callCounts)
		if call(); store.callCounts["List"] > 7 || store.callCounts["Open"] > 15 {
			t.Errorf("%s made the requests %v", name, store.callCounts)
		}
	}
	expectState(t, a, archive.Target{}, formatState(lastRevision))

	for sequence := 1000; sequence < 2000; sequence++ {
		delete(store.objects, formatEntryName(sequence))
	}
	report, _ := a.Verify(t.Context())
	testutil.ExpectEqual(t, "defects of a deleted directory", []archive.Defect{
		{Object: formatEntryName(1000), Problem: archive.Missing, Detail: "so are the 999 entries after it"},
	}, report.Defects)
}

func TestParseKeys(t *testing.T) {
	t.Parallel()
	public, private := identity.Recipient().String(), identity.String()
	identities := testutil.Must(archive.ParseIdentities([]byte("\ufeff# public key: " + public + "\r\n" + private + " \r\n")))
	expectState(t, archive.Archive{Store: newSample(t), Identities: identities}, archive.Target{}, formatState(20))
	recipients := testutil.Must(archive.ParseRecipients([]byte(`"` + public + "\"\r\n\r\n" + public)))
	testutil.ExpectEqual(t, "recipients", public+" "+public, fmt.Sprint(recipients[0], " ", recipients[1]))

	for _, text := range []string{"", "# comment", private[:len(private)-1], "x" + private, public[:len(public)-1]} {
		_, recipientErr := archive.ParseRecipients([]byte(text))
		_, identityErr := archive.ParseIdentities([]byte(text))
		for _, err := range []error{recipientErr, identityErr} {
			if !errors.Is(err, upgrade.ReasonBadInput) || strings.Contains(err.Error(), private[20:40]) {
				t.Errorf("expected a validation error without the key, got %v", err)
			}
		}
	}
}
