package kubejournal

import (
	"fmt"

	"github.com/quorate-go/quorate/upgrade/internal/journallog"
)

// This file holds the stored form of a journal, which must not change. See docs/formats.md.

const (
	// journalLabel marks a ConfigMap as a journal. A ConfigMap without it is never modified.
	journalLabel = "quorate.io/journal"
	// recordKey is the entry that holds the record or, if the journal has segments, the tail that follows them.
	recordKey = "journal.json"
	// indexKey is the entry that holds the segmentIndex.
	indexKey = "segments.json"

	// segmentKey is the entry of a segment's ConfigMap that holds its compressed data.
	segmentKey = "segment.gz"
	// segmentAnnotation on a segment holds the name of its journal.
	segmentAnnotation = "quorate.io/segment-of"
)

// segmentIndex is the list of a journal's segments.
type segmentIndex struct {
	// Version is the [journallog.ComputeVersion] of the segments' concatenated data.
	Version  string    `json:"version,omitempty"`
	Segments []segment `json:"segments,omitempty"`
	// NextNumber is the lowest segment number that no committed save has used or skipped.
	NextNumber int `json:"next"`
	// Obsolete holds the numbers of the segments that the last change of the list replaced or skipped.
	// Their ConfigMaps may still exist.
	Obsolete []int `json:"obsolete,omitempty"`
}

type segment struct {
	Number int `json:"number"`
	// Size is the size of the uncompressed data, and SHA256 is the digest of the compressed data.
	Size   int    `json:"size"`
	SHA256 string `json:"sha256"`
}

// formatSegmentName replaces a long journal name with its digest, because an object's name has at most 253 characters.
func (j ConfigMap) formatSegmentName(number int) string {
	const maxPrefixLength = 220
	prefix := j.Name
	if len(prefix) > maxPrefixLength {
		prefix = journallog.ComputeDigest([]byte(prefix))
	}
	return fmt.Sprintf("%s-segment-%d", prefix, number)
}
