package archive

import (
	"fmt"
	"time"
)

// This file defines everything that is stored. docs/formats.md describes it.

const formatVersion = 1

// The directories of a store.
const (
	// logDirectory holds the entries, in two levels of subdirectories with at most 1,000 names each.
	logDirectory = "log"
	// basesDirectory holds the content of the bases, which is too large to delay the log.
	basesDirectory = "bases"
	// indexDirectory holds empty marker objects, so that nothing has to list the whole log.
	indexDirectory = "index"
)

// The suffixes of markers. A marker is created before the operation that it announces.
const (
	// markerBase follows the sequence number of an entry that may be a base.
	markerBase = "base"
	// markerFence follows the sequence number of an entry that may fence a writer, and is therefore never deleted.
	markerFence = "fence"
	// markerFloor follows the sequence numbers of the oldest retained base and of the first entry that it needs.
	markerFloor = "floor"
)

type entryKind string

const (
	kindOpen       entryKind = "open"
	kindClose      entryKind = "close"
	kindBase       entryKind = "base"
	kindSegment    entryKind = "segment"
	kindAttachment entryKind = "attachment"
)

// BreakKind is the kind of a [Break].
type BreakKind string

const (
	// Gap means that changes of the same history are absent, for example because the source has compacted them.
	Gap BreakKind = "gap"
	// NewLineage means that the source has another history, for example because it was restored.
	NewLineage BreakKind = "lineage"
)

// Break records why a base does not continue the changes before it.
type Break struct {
	Kind   BreakKind `json:"kind"`
	Reason string    `json:"reason"`
}

// header is the first line of an entry. The second line is its SHA-256 digest, and the rest is the payload.
type header struct {
	Format   int       `json:"format"`
	Sequence uint64    `json:"sequence"`
	Kind     entryKind `json:"kind"`
	// Previous is the digest of the preceding entry's header.
	Previous string `json:"previous,omitempty"`
	// Writer is a random ID of the writer.
	Writer  string      `json:"writer"`
	Payload payloadInfo `json:"payload,omitzero"`
	Base    *baseHeader `json:"base,omitempty"`
	// Replaces is the previous version of an attachment.
	Replaces *attachmentRef `json:"replaces,omitempty"`
	State    logState       `json:"state"`
}

// payloadInfo describes compressed and encrypted bytes.
type payloadInfo struct {
	Size      int64  `json:"size"`
	SHA256    string `json:"sha256"`
	Plaintext bool   `json:"plaintext,omitempty"`
}

type baseHeader struct {
	Object   string            `json:"object"`
	Content  payloadInfo       `json:"content"`
	Revision int64             `json:"revision"`
	Time     time.Time         `json:"time"`
	Metadata map[string]string `json:"metadata,omitempty"`
	Break    *Break            `json:"break,omitempty"`
	// ReplayFrom is the first entry that a restore from this base reads. It precedes the base's own entry if segments
	// were appended during the upload.
	ReplayFrom uint64 `json:"replayFrom"`
}

// logState is the state of the log after an entry. Every entry repeats it, so that it can be found by binary search.
type logState struct {
	Source string `json:"source"`
	// Recipients is a digest of the chain's public keys, or empty for plaintext.
	Recipients string `json:"recipients,omitempty"`
	Lineage    int    `json:"lineage,omitempty"`
	// Chain is the sequence number of the chain's first base.
	Chain uint64 `json:"chain,omitempty"`
	// Revision, Time and Metadata are those of the chain's last record, or else of its first base.
	Revision int64             `json:"revision,omitempty"`
	Time     time.Time         `json:"time,omitzero"`
	Metadata map[string]string `json:"metadata,omitempty"`
	// BaseSequence, BaseRevision and BaseTime are those of the newest base.
	BaseSequence uint64                   `json:"baseSequence,omitempty"`
	BaseRevision int64                    `json:"baseRevision,omitempty"`
	BaseTime     time.Time                `json:"baseTime,omitzero"`
	NeedsBase    string                   `json:"needsBase,omitempty"`
	Attachments  map[string]attachmentRef `json:"attachments,omitempty"`
}

// attachmentRef identifies a version of an attachment, and the log's revision and time when it was written.
type attachmentRef struct {
	Sequence uint64    `json:"sequence"`
	SHA256   string    `json:"sha256"`
	Revision int64     `json:"revision,omitempty"`
	Time     time.Time `json:"time"`
}

const entriesPerDirectory = 1000

func formatEntryName(sequence uint64) string {
	shard := sequence / entriesPerDirectory
	return fmt.Sprintf("%s/%06d/%03d/%012d", logDirectory, shard/entriesPerDirectory, shard%entriesPerDirectory, sequence)
}

// formatBaseName takes the sequence number of the log's next entry at the start of the upload.
func formatBaseName(sequence uint64, id string) string {
	return fmt.Sprintf("%s/%012d.%s", basesDirectory, sequence, id)
}

func formatMarkerName(suffix string, sequences ...uint64) string {
	name := indexDirectory + "/"
	for _, sequence := range sequences {
		name += fmt.Sprintf("%012d.", sequence)
	}
	return name + suffix
}
