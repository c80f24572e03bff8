// Package journallog frames the updates that follow a journal's snapshot.
//
// Each update is one line that ends with a chained checksum, which covers the snapshot and all updates up to that line.
// A journal can therefore tell in constant time whether the data of a Save extends the data that it has stored, and
// write only the new lines. The framing is a stored format; see docs/formats.md.
package journallog

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"
)

const (
	linePrefix     = `{"update":`
	checksumPrefix = `,"chain":"`
	lineSuffix     = "\"}\n"
	checksumLength = 2 * sha256.Size
	trailerLength  = len(checksumPrefix) + checksumLength + len(lineSuffix)
	sizeDigits     = 12

	// VersionLength is the length of every result of [ComputeVersion].
	VersionLength = sizeDigits + len(":") + checksumLength
)

// ComputeDigest returns the SHA-256 of the concatenated parts, in hexadecimal.
func ComputeDigest(parts ...[]byte) string {
	hash := sha256.New()
	for _, part := range parts {
		hash.Write(part)
	}
	return hex.EncodeToString(hash.Sum(nil))
}

// EndsWithUpdate reports whether the last line of data is an update.
func EndsWithUpdate(data []byte) bool {
	return len(data) > trailerLength && bytes.HasSuffix(data, []byte(lineSuffix)) &&
		bytes.HasPrefix(data[len(data)-trailerLength:], []byte(checksumPrefix))
}

// computeChecksum returns the chained checksum of data, which is read from its last update if it has one.
func computeChecksum(data []byte) []byte {
	if EndsWithUpdate(data) {
		return data[len(data)-len(lineSuffix)-checksumLength:][:checksumLength]
	}
	return []byte(ComputeDigest(data))
}

// Append appends update, which is compact JSON, to data, which ends with a newline.
func Append(data, update []byte) []byte {
	checksum := ComputeDigest(computeChecksum(data), update)
	return fmt.Appendf(data, "%s%s%s%s%s", linePrefix, update, checksumPrefix, checksum, lineSuffix)
}

// ParseUpdates verifies and returns the updates that follow the first snapshotSize bytes of data.
func ParseUpdates(data []byte, snapshotSize int) (updates [][]byte, err error) {
	checksum := computeChecksum(data[:snapshotSize])
	for line := range bytes.Lines(data[snapshotSize:]) {
		body, hasPrefix := bytes.CutPrefix(line, []byte(linePrefix))
		if !hasPrefix || !EndsWithUpdate(body) {
			return nil, fmt.Errorf("update %d is malformed", len(updates)+1)
		}
		update := body[:len(body)-trailerLength]
		if ComputeDigest(checksum, update) != string(computeChecksum(body)) {
			return nil, fmt.Errorf("the checksum of update %d does not match", len(updates)+1)
		}
		updates, checksum = append(updates, update), computeChecksum(body)
	}
	return updates, nil
}

// ComputeVersion identifies data by its size and checksum. It takes constant time if data ends with an update.
func ComputeVersion(data []byte) string {
	return fmt.Sprintf("%0*d:%s", sizeDigits, len(data), computeChecksum(data))
}

// ParseSize returns the size of the data that has the given version.
func ParseSize(version string) (size int, ok bool) {
	digits, _, _ := strings.Cut(version, ":")
	size, err := strconv.Atoi(digits)
	return size, err == nil && size >= 0
}

// FindPrefix returns the size of the data that has the given version, if that data is a prefix of data.
func FindPrefix(data []byte, version string) (size int, ok bool) {
	size, ok = ParseSize(version)
	if !ok || size > len(data) || ComputeVersion(data[:size]) != version {
		return 0, false
	}
	return size, true
}
