package archive

import (
	"encoding/binary"
	"time"
)

// Record is the change that one revision of the source made.
type Record struct {
	Revision int64
	// Time is when the writer observed the change.
	Time time.Time
	Data []byte
}

// follows reports whether r may come after a record with the given revision and time. A source whose changes can commit
// out of order repeats a revision, with a later time, for a change with a lower one.
func (r Record) follows(revision int64, observed time.Time) bool {
	return r.Revision > revision || r.Revision == revision && r.Time.Round(0).After(observed)
}

// recordHeaderSize covers the revision, the Unix time in nanoseconds and the size of the data, all big-endian.
const recordHeaderSize = 8 + 8 + 4

func encodeRecords(records []Record) []byte {
	size := 0
	for _, record := range records {
		size += recordHeaderSize + len(record.Data)
	}
	encoded := make([]byte, 0, size)
	for _, record := range records {
		encoded = binary.BigEndian.AppendUint64(encoded, uint64(record.Revision))
		encoded = binary.BigEndian.AppendUint64(encoded, uint64(record.Time.UnixNano()))
		encoded = binary.BigEndian.AppendUint32(encoded, uint32(len(record.Data)))
		encoded = append(encoded, record.Data...)
	}
	return encoded
}

// decodeRecords parses the content of segment. The records' Data refers to content.
func decodeRecords(segment *entry, content []byte) ([]Record, error) {
	var records []Record
	var revision int64
	for len(content) >= recordHeaderSize {
		record := Record{
			Revision: int64(binary.BigEndian.Uint64(content)),
			Time:     time.Unix(0, int64(binary.BigEndian.Uint64(content[8:]))).UTC(),
		}
		end := recordHeaderSize + uint64(binary.BigEndian.Uint32(content[16:]))
		if end > uint64(len(content)) || record.Revision < max(revision, 1) {
			break
		}
		record.Data, content = content[recordHeaderSize:end:end], content[end:]
		records, revision = append(records, record), record.Revision
	}
	if len(content) > 0 || revision != segment.State.Revision {
		return nil, newDefect(segment.name(), Altered, "its valid records end at revision %d, expected %d",
			revision, segment.State.Revision)
	}
	return records, nil
}
