package backup

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/quorate-go/quorate/internal/etcddb"
)

const spoolBufferSize = 1 << 20

// minSpoolCompactionSize is the size below which a changeSpool is not compacted. Tests lower it.
var minSpoolCompactionSize int64 = 256 << 20

// changeSpool is a scratch file of changes, each after its size. The zero value is empty.
type changeSpool struct {
	file   *etcddb.ScratchFile
	writer *bufio.Writer
	buffer []byte
	// size is the size of the file in bytes.
	size int64
}

func (s *changeSpool) add(change etcdChange) (err error) {
	if s.file == nil {
		if s.file, err = etcddb.CreateScratchFile(""); err != nil {
			return err
		}
		s.writer = bufio.NewWriterSize(s.file, spoolBufferSize)
	}
	s.buffer = change.appendTo(s.buffer[:0])
	header := binary.AppendUvarint(s.writer.AvailableBuffer(), uint64(len(s.buffer)))
	s.size += int64(len(header) + len(s.buffer))
	_, _ = s.writer.Write(header) // The next write repeats an error.
	_, err = s.writer.Write(s.buffer)
	return err
}

// forEach calls visit for each change in order. The arguments are valid only during the call.
func (s *changeSpool) forEach(ctx context.Context, visit func(etcdChange, *mvccpb.KeyValue) error) error {
	if s.file == nil {
		return nil
	}
	if err := s.writer.Flush(); err != nil {
		return err
	}
	reader := bufio.NewReaderSize(io.NewSectionReader(s.file, 0, s.size), spoolBufferSize)
	for ctx.Err() == nil {
		change, kv, err := s.readChange(reader)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := visit(change, kv); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (s *changeSpool) readChange(reader *bufio.Reader) (etcdChange, *mvccpb.KeyValue, error) {
	size, err := binary.ReadUvarint(reader)
	if err != nil {
		return etcdChange{}, nil, err
	}
	s.buffer = slices.Grow(s.buffer[:0], int(size))[:size]
	if _, err := io.ReadFull(reader, s.buffer); err != nil {
		return etcdChange{}, nil, err
	}
	change, _, err := consumeChange(s.buffer)
	if err != nil {
		return change, nil, err
	}
	kv, err := etcddb.DecodeKeyValue(change.encoded)
	return change, kv, err
}

// compactIfDue keeps only the retained changes once the live ones, of liveSize bytes, are at most half of the file.
// The disk space is then proportional to the live data instead of the history, and the total cost stays linear.
func (s *changeSpool) compactIfDue(ctx context.Context, liveSize int64, isRetained func(etcdChange, *mvccpb.KeyValue) bool) error {
	if s.size < max(minSpoolCompactionSize, 2*liveSize) {
		return nil
	}
	old := *s
	defer old.close()
	*s = changeSpool{}
	return old.forEach(ctx, func(change etcdChange, kv *mvccpb.KeyValue) error {
		if !isRetained(change, kv) {
			return nil
		}
		return s.add(change)
	})
}

func (s *changeSpool) close() {
	if s.file != nil {
		_ = s.file.Close()
	}
}
