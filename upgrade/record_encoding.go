package upgrade

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/quorate-go/quorate/upgrade/internal/journallog"
)

// This file encodes a record as a snapshot followed by one line for each update, as docs/formats.md describes.

const (
	// minAppendableSize is the snapshot size below which a save replaces the snapshot instead of appending an update.
	minAppendableSize = 4 << 10
	// compactionRatio is the size of a journal, relative to its snapshot, above which a save writes a new snapshot.
	compactionRatio = 3
)

// envelope is the stored form of a snapshot. SHA256 covers the compacted JSON of Run, so reformatting is harmless.
type envelope struct {
	Format int             `json:"format"`
	SHA256 string          `json:"sha256"`
	Run    json.RawMessage `json:"run"`
}

// update is the stored form of the changes between two saves.
type update struct {
	header
	Steps []stepChange `json:"steps,omitempty"`
}

// encodedRecord is the content of a journal.
type encodedRecord struct {
	data []byte
	// snapshotSize is 0 if no update may be appended to data.
	snapshotSize int
}

// encode returns the record's content, given its content at the last save, and clears its pending changes.
func (r *record) encode(previous encodedRecord) (encodedRecord, error) {
	changes, needsSnapshot := r.pendingChanges, r.needsSnapshot
	r.pendingChanges, r.needsSnapshot = nil, false
	if needsSnapshot || previous.snapshotSize == 0 || len(previous.data) > compactionRatio*previous.snapshotSize {
		return r.encodeSnapshot()
	}
	line, err := json.Marshal(update{r.header, changes})
	return encodedRecord{journallog.Append(previous.data, line), previous.snapshotSize}, err
}

// encodeSnapshot returns the whole record. A snapshot below minAppendableSize is indented for readability.
func (r *record) encodeSnapshot() (encodedRecord, error) {
	run, err := json.Marshal(r)
	if err != nil {
		return encodedRecord{}, err
	}
	data := fmt.Appendf(nil, `{"format":%d,"sha256":%q,"run":%s}`+"\n", journalFormat, journallog.ComputeDigest(run), run)
	if len(run) >= minAppendableSize {
		return encodedRecord{data, len(data)}, nil
	}
	data, err = indentJSON(data)
	return encodedRecord{data: data}, err
}

func indentJSON(data []byte) ([]byte, error) {
	var indented bytes.Buffer
	err := json.Indent(&indented, data, "", "  ")
	return indented.Bytes(), err
}

func newCorruptJournalError(cause error) error {
	return Errorf(NeedsOperator, ReasonJournalDamaged, "the journal is corrupt: %w", cause).Unapplied().
		WithHint("check the state of the cluster before you delete the journal")
}

func decodeRecord(data []byte) (*record, encodedRecord, error) {
	content := encodedRecord{data: slices.Clip(data)} // An update must not be appended in memory that the journal owns.
	snapshot, remainder, err := decodeEnvelope(data)
	if err != nil {
		return nil, encodedRecord{}, err
	}
	isAppendable := snapshot.Format == journalFormat && len(snapshot.Run) >= minAppendableSize
	if isAppendable && bytes.HasPrefix(remainder, []byte("\n")) {
		content.snapshotSize = len(data) - len(remainder) + len("\n")
	}
	rec := new(record)
	switch err = json.Unmarshal(snapshot.Run, rec); {
	case err != nil:
	case content.snapshotSize > 0:
		err = rec.replayUpdates(content)
	case len(bytes.TrimSpace(remainder)) > 0:
		err = fmt.Errorf("%d unexpected bytes follow the snapshot", len(remainder))
	}
	if err == nil && !rec.isConsistent() {
		err = fmt.Errorf("inconsistent state: phase %q, step index %d, %d steps", rec.Phase, rec.StepIndex, len(rec.Steps))
	}
	if err != nil {
		return nil, encodedRecord{}, newCorruptJournalError(err)
	}
	rec.indexSteps()
	return rec, content, nil
}

// decodeEnvelope verifies the snapshot at the start of data. It returns the snapshot with Run compacted, and the bytes
// that follow it.
func decodeEnvelope(data []byte) (snapshot envelope, remainder []byte, err error) {
	data = bytes.TrimPrefix(data, []byte("\ufeff")) // An editor may have added a byte order mark.
	decoder := json.NewDecoder(bytes.NewReader(data))
	switch err := decoder.Decode(&snapshot); {
	case err != nil:
		return envelope{}, nil, newCorruptJournalError(err)
	case snapshot.Format < 1:
		return envelope{}, nil, newCorruptJournalError(fmt.Errorf("format must be at least 1, got %d", snapshot.Format))
	case snapshot.Format > journalFormat:
		return envelope{}, nil, Invalidf(ReasonJournalFormat,
			"the journal has format version %d; this library version reads 1 to %d", snapshot.Format, journalFormat).
			WithHint("finish the run with the release that started it")
	}
	var run bytes.Buffer
	if err := json.Compact(&run, snapshot.Run); err != nil || journallog.ComputeDigest(run.Bytes()) != snapshot.SHA256 {
		return envelope{}, nil, newCorruptJournalError(errors.New("the snapshot does not match its sha256 checksum"))
	}
	snapshot.Run = run.Bytes()
	return snapshot, data[decoder.InputOffset():], nil
}

// replayUpdates applies the updates in content to r, which was decoded from the snapshot in content.
func (r *record) replayUpdates(content encodedRecord) error {
	lines, err := journallog.ParseUpdates(content.data, content.snapshotSize)
	if err != nil {
		return err
	}
	for lineIndex, line := range lines {
		var u update
		if err := json.Unmarshal(line, &u); err != nil {
			return err
		}
		r.header = u.header
		for _, change := range u.Steps {
			if change.Index < 0 || change.Index >= len(r.Steps) || change.Undone != "" && r.Left == nil {
				return fmt.Errorf("update %d has an invalid change for step index %d of %d steps",
					lineIndex+1, change.Index, len(r.Steps))
			}
			r.applyChange(change)
		}
	}
	return nil
}
