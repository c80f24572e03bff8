package archive

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"slices"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	maxHeaderSize = 64 << 10
	// maxContentSize limits the uncompressed content of a segment or an attachment, which is held in memory.
	maxContentSize = 1 << 30
)

// entry is an element of the log.
type entry struct {
	header
	// digest is that of the encoded header, which contains the payload's digest.
	digest  string
	payload []byte
}

func (e *entry) name() string { return formatEntryName(e.Sequence) }

func computeDigest(data []byte) string {
	digest := sha256.Sum256(data)
	return hex.EncodeToString(digest[:])
}

// encode sets e.digest and returns the object's content.
func (e *entry) encode() ([]byte, error) {
	line, err := json.Marshal(e.header)
	if err != nil {
		return nil, upgrade.BadInput("cannot encode the header of %s: %v", e.name(), err)
	}
	if len(line) > maxHeaderSize/2 {
		return nil, upgrade.BadInput("the metadata makes a header of %d bytes; the limit is %d", len(line), maxHeaderSize/2)
	}
	e.digest = computeDigest(line)
	return slices.Concat(line, []byte("\n"+e.digest+"\n"), e.payload), nil
}

// storeReader records a failure of the store, to distinguish it from corrupt content.
type storeReader struct {
	io.ReadCloser
	err error
}

func (r *storeReader) Read(p []byte) (int, error) {
	n, err := r.ReadCloser.Read(p)
	if err != nil && err != io.EOF { // A wrapped io.EOF is a broken connection.
		r.err = err
	}
	return n, err
}

func openObject(ctx context.Context, store Store, name string) (*storeReader, error) {
	object, err := store.Open(ctx, name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, &Defect{Object: name, Problem: Missing}
	} else if err != nil {
		return nil, err
	}
	return &storeReader{ReadCloser: object}, nil
}

// readHeader returns an entry without its payload.
func readHeader(ctx context.Context, store Store, sequence uint64) (*entry, error) {
	return fetchEntry(ctx, store, sequence, func(*entry, io.Reader) error { return nil })
}

// readEntry returns an entry with its verified payload.
func readEntry(ctx context.Context, store Store, sequence uint64) (*entry, error) {
	return fetchEntry(ctx, store, sequence, readPayload)
}

// fetchEntry reads and verifies a header, and passes the rest of the object to readRest.
func fetchEntry(ctx context.Context, store Store, sequence uint64, readRest func(*entry, io.Reader) error) (*entry, error) {
	object, err := openObject(ctx, store, formatEntryName(sequence))
	if err != nil {
		return nil, err
	}
	defer object.Close()
	reader := bufio.NewReader(io.LimitReader(object, maxHeaderSize))
	e, err := decodeHeader(reader, sequence)
	if err == nil {
		err = readRest(e, io.MultiReader(reader, object))
	}
	if object.err != nil {
		return nil, object.err
	} else if err != nil {
		return nil, err
	}
	return e, nil
}

func decodeHeader(reader *bufio.Reader, sequence uint64) (*entry, error) {
	name := formatEntryName(sequence)
	line, _ := reader.ReadBytes('\n')
	digest, err := reader.ReadString('\n')
	line = bytes.TrimSuffix(line, []byte("\n"))
	e := &entry{digest: computeDigest(line)}
	if err != nil && len(digest) <= len(e.digest) {
		return nil, newDefect(name, Truncated, "its header is incomplete")
	}
	if digest != e.digest+"\n" {
		return nil, newDefect(name, Altered, "its header does not match its digest")
	}
	err = json.Unmarshal(line, &e.header)
	switch {
	case e.Format > formatVersion:
		return nil, upgrade.BadInput("%s has format %d, but this release reads format %d", name, e.Format, formatVersion).
			WithHint("use a later release")
	case err != nil || !e.isValid():
		return nil, newDefect(name, Altered, "its header is invalid")
	case e.Sequence != sequence:
		return nil, newDefect(name, Reordered, "it has the content of %s", e.name())
	}
	return e, nil
}

func (h *header) isValid() bool {
	if h.Base != nil && (h.Base.ReplayFrom == 0 || h.Base.ReplayFrom > h.Sequence || !fs.ValidPath(h.Base.Object)) {
		return false
	}
	return h.Format == formatVersion && (h.Kind == kindBase) == (h.Base != nil) &&
		h.Payload.Size >= 0 && h.Payload.Size <= maxContentSize+maxContentSize/8
}

func readPayload(e *entry, rest io.Reader) (err error) {
	if e.payload, err = io.ReadAll(io.LimitReader(rest, e.Payload.Size+1)); err != nil {
		return err
	}
	if e.Payload == (payloadInfo{}) && len(e.payload) == 0 {
		return nil
	}
	return e.Payload.check(e.name(), int64(len(e.payload)), computeDigest(e.payload))
}

// check returns a [Defect] of object unless size and digest are the expected ones.
func (p payloadInfo) check(object string, size int64, digest string) error {
	if size < p.Size {
		return newDefect(object, Truncated, "it has %d of %d bytes of content", size, p.Size)
	}
	if digest != p.SHA256 {
		return newDefect(object, Altered, "its content does not match its digest")
	}
	return nil
}

func readSmallPayload(e *entry, rest io.Reader) error {
	if e.Payload.Size > maxPrefetchSize {
		return nil
	}
	return readPayload(e, rest)
}

// checkLink returns a [Defect] unless e was written directly after previous, which may be nil.
func (e *entry) checkLink(previous *entry) error {
	if previous != nil && e.Previous != previous.digest {
		return newDefect(previous.name(), Altered, "it is not the entry that %s was written after", e.name())
	}
	return nil
}
