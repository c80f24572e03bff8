package datastore

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/quorate-go/quorate/internal/textutil/textfile"
	"github.com/quorate-go/quorate/upgrade"
)

// A backup file, specified in docs/formats.md, has three parts:
//
//	header   backupMagic, the format version and a line feed
//	rows     one zstd stream
//	trailer  the BackupInfo as JSON, its length in 4 bytes, and the SHA-256 of all preceding bytes
const (
	maxHeaderSize  = 32
	maxSummarySize = 64 << 10
	// fixedTrailerSize is the size of the trailer without the summary.
	fixedTrailerSize = 4 + sha256.Size
	maxTrailerSize   = maxSummarySize + fixedTrailerSize
	zstdWindowSize   = 4 << 20
)

// BackupInfo is the summary that is stored in a backup.
type BackupInfo struct {
	// Engine is the engine of the source. The backup can be restored into any engine.
	Engine Engine    `json:"engine"`
	Time   time.Time `json:"time"`
	Rows   int64     `json:"rows"`
	// Bytes is the uncompressed size of the rows.
	Bytes int64 `json:"bytes"`
	// Revision is the highest id. The backup contains every write that was committed when it started. On PostgreSQL
	// and MySQL, a write with a lower id may have committed later, and is then absent.
	Revision int64 `json:"revision"`
	// LastRowSHA256 is the hex digest of the row at Revision. It identifies the backup in a restored store.
	LastRowSHA256 string `json:"head"`
	// Run is the ID of the pipeline run that wrote the backup, if any.
	Run string `json:"run,omitempty"`
}

// String returns a one-line description of the backup.
func (i BackupInfo) String() string {
	return fmt.Sprintf("revision %d, %d rows, %s, taken from %s at %s",
		i.Revision, i.Rows, formatSize(i.Bytes), i.Engine, i.Time.Format(time.RFC3339))
}

type backupWriter struct {
	info       BackupInfo
	output     *bufio.Writer
	checksum   hash.Hash
	compressor *zstd.Encoder
	// lastRow is the encoding of the most recently written row.
	lastRow []byte
}

// newBackupWriter writes the header. The caller must call stopCompressor.
func newBackupWriter(output io.Writer, info BackupInfo) (*backupWriter, error) {
	w := &backupWriter{info: info, output: bufio.NewWriterSize(output, 1<<20), checksum: sha256.New()}
	hashedOutput := io.MultiWriter(w.output, w.checksum)
	if _, err := fmt.Fprintf(hashedOutput, "%s%d\n", backupMagic, backupFormatVersion); err != nil {
		return nil, err
	}
	var err error
	w.compressor, err = zstd.NewWriter(hashedOutput, zstd.WithEncoderLevel(zstd.SpeedFastest),
		zstd.WithWindowSize(zstdWindowSize), zstd.WithEncoderConcurrency(2), zstd.WithEncoderCRC(false))
	return w, err
}

func (w *backupWriter) writeRow(r *row) error {
	return w.writeEncodedRow(r.id, r.encode(w.lastRow[:0]))
}

// writeEncodedRow retains encodedRow.
func (w *backupWriter) writeEncodedRow(id int64, encodedRow []byte) error {
	w.lastRow = encodedRow
	w.info.Rows++
	w.info.Bytes += int64(len(encodedRow))
	w.info.Revision = id
	_, err := w.compressor.Write(encodedRow)
	return err
}

// stopCompressor stops the compressor's goroutines and discards its buffered data.
func (w *backupWriter) stopCompressor() { w.compressor.Reset(nil) }

// writeTrailer completes the backup and flushes it.
func (w *backupWriter) writeTrailer() (BackupInfo, error) {
	if err := w.compressor.Close(); err != nil {
		return BackupInfo{}, err
	}
	w.info.LastRowSHA256 = hashEncodedRow(w.lastRow)
	trailer, err := json.Marshal(w.info)
	if err != nil {
		return BackupInfo{}, err
	}
	trailer = binary.BigEndian.AppendUint32(trailer, uint32(len(trailer)))
	w.checksum.Write(trailer)
	if _, err := w.output.Write(w.checksum.Sum(trailer)); err != nil {
		return BackupInfo{}, err
	}
	return w.info, w.output.Flush()
}

func hashEncodedRow(encodedRow []byte) string { return fmt.Sprintf("%x", sha256.Sum256(encodedRow)) }

// backupReader decodes a backup. Its info is unverified until readRows has reached the last row.
type backupReader struct {
	// name is the subject of errors.
	name            string
	info            BackupInfo
	header, trailer []byte
	// openRows returns the bytes between the header and the trailer.
	openRows func() io.Reader
}

// backupFile is a backup whose info is known in advance, and whose rows can be read repeatedly.
type backupFile struct {
	*backupReader
	io.Closer
}

func openBackup(path string) (*backupFile, error) {
	if err := validatePath("path", path); err != nil {
		return nil, err
	}
	// Opening a FIFO would block, so check the type first.
	stat, err := os.Stat(path)
	if err != nil {
		return nil, newFileError(path, err)
	}
	if !stat.Mode().IsRegular() {
		return nil, newFileError(path, errors.New("not a regular file"))
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, newFileError(path, err)
	}
	return newBackupFile(path, io.NewSectionReader(file, 0, stat.Size()), file)
}

// newBackupFile reads the header and the trailer of content. After an error it closes closer.
func newBackupFile(name string, content *io.SectionReader, closer io.Closer) (*backupFile, error) {
	b, size := &backupReader{name: name}, content.Size()
	parseSection := func(offset, length int64, parse func([]byte) error) error {
		data, err := io.ReadAll(io.NewSectionReader(content, offset, length))
		if err != nil {
			return err
		}
		return parse(data)
	}
	err := parseSection(0, maxHeaderSize, b.parseHeader)
	if err == nil {
		err = parseSection(max(int64(len(b.header)), size-maxTrailerSize), maxTrailerSize, b.parseTrailer)
	}
	if err != nil {
		_ = closer.Close()
		return nil, b.classifyError(err)
	}
	b.openRows = func() io.Reader {
		return io.NewSectionReader(content, int64(len(b.header)), size-int64(len(b.header)+len(b.trailer)))
	}
	return &backupFile{b, closer}, nil
}

// parseHeader takes the first maxHeaderSize bytes of the backup.
func (b *backupReader) parseHeader(prefix []byte) error {
	line, _, hasLineFeed := strings.Cut(string(prefix), "\n")
	versionText, hasMagic := strings.CutPrefix(line, backupMagic)
	version, err := strconv.Atoi(versionText)
	switch {
	case hasMagic && strings.HasSuffix(versionText, "\r"):
		return errors.New("the file's line endings were converted; copy it in binary mode")
	case len(prefix) == 0:
		return errors.New("the file is empty")
	case strings.HasPrefix(line, "SQLite format 3"):
		return errors.New("the file is a SQLite database; back it up first, with sqlite://PATH as the endpoint")
	case strings.HasPrefix(line, "\x1f\x8b") || strings.HasPrefix(line, "PK\x03\x04"):
		return errors.New("the file is a gzip or zip archive; decompress it first")
	case !bytes.Equal(textfile.Decode(prefix), prefix):
		return errors.New("the file was saved as text; copy it in binary mode")
	case !hasMagic || !hasLineFeed || err != nil || version < 1:
		return errors.New("the file does not start with the backup header")
	case version > backupFormatVersion:
		return upgrade.Invalidf(ReasonBackupFormat, "the backup has format version %d; this library version reads %d", version,
			backupFormatVersion).
			On(b.name).WithHint("restore it with the library version that wrote it, or a newer one")
	}
	b.header = bytes.Clone(prefix[:len(line)+1])
	return nil
}

// parseTrailer takes the last maxTrailerSize bytes of the backup, without the header.
func (b *backupReader) parseTrailer(suffix []byte) error {
	errCorruptTrailer := errors.New("the file's trailer is truncated or corrupt")
	summaryEnd := len(suffix) - fixedTrailerSize
	if summaryEnd < 0 {
		return errCorruptTrailer
	}
	summaryStart := int64(summaryEnd) - int64(binary.BigEndian.Uint32(suffix[summaryEnd:]))
	if summaryStart < 0 || json.Unmarshal(suffix[summaryStart:summaryEnd], &b.info) != nil || b.info.Rows < 1 {
		return errCorruptTrailer
	}
	b.trailer = suffix[summaryStart:]
	return nil
}

// classifyError treats every unclassified error, other than those of the context and the file system, as corruption.
func (b *backupReader) classifyError(err error) error {
	_, isClassified := errors.AsType[*upgrade.Error](err)
	_, isPathError := errors.AsType[*fs.PathError](err)
	switch {
	case err == nil || isClassified || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded):
		return err
	case isPathError:
		return newFileError(b.name, err)
	default:
		return upgrade.Errorf(upgrade.Failed, ReasonBackupDamaged, "invalid backup: %w", err).
			On(b.name).Unapplied().WithHint("use another copy, or an earlier backup")
	}
}

func newFileError(path string, err error) error {
	return upgrade.Errorf(upgrade.Failed, ReasonBackupFile, "%w", err).On(path).Unapplied().
		WithHint("check the path, its permissions and the free disk space")
}

// rowIterator returns the next row, which is valid until the next call, or nil after the last row.
type rowIterator func() (*row, error)

// readRows passes an iterator over the backup's rows to consume. The iterator returns (nil, nil) only after the
// checksum has matched, so a consumer that commits at the end never commits corrupt data.
func (b *backupReader) readRows(ctx context.Context, progressVerb string, consume func(rowIterator) error) error {
	checksum := sha256.New()
	checksum.Write(b.header)
	progress := newProgressReporter(progressVerb, b.info.Revision)
	decompressor, err := zstd.NewReader(bufio.NewReaderSize(io.TeeReader(b.openRows(), checksum), 256<<10),
		zstd.WithDecoderMaxWindow(zstdWindowSize), zstd.WithDecoderConcurrency(2), zstd.WithDecoderLowmem(false))
	if err != nil {
		return err
	}
	defer decompressor.Close()

	input := bufio.NewReaderSize(decompressor, 64<<10)
	var current row
	var rowCount int64
	decodeNext := func() (*row, error) {
		if _, err := input.Peek(1); errors.Is(err, io.EOF) {
			return nil, b.verifyTrailer(checksum, rowCount, &current)
		} else if err != nil {
			return nil, err
		}
		rowCount++
		if err := current.decode(input); err != nil {
			return nil, fmt.Errorf("row %d: %w", rowCount, err)
		}
		return &current, progress.report(ctx, current.id)
	}
	var readErr error
	err = consume(func() (*row, error) {
		r, err := decodeNext()
		readErr = b.classifyError(err)
		return r, readErr
	})
	if readErr != nil {
		return readErr // A driver may have replaced it with an error of its own.
	}
	return err
}

func (b *backupReader) verifyTrailer(checksum hash.Hash, rowCount int64, lastRow *row) error {
	checksumStart := len(b.trailer) - sha256.Size
	checksum.Write(b.trailer[:checksumStart])
	if !bytes.Equal(checksum.Sum(nil), b.trailer[checksumStart:]) {
		return errors.New("checksum mismatch")
	}
	if rowCount != b.info.Rows || lastRow.id != b.info.Revision || hashEncodedRow(lastRow.encode(nil)) != b.info.LastRowSHA256 {
		return fmt.Errorf("the rows (%d, up to revision %d) do not match the summary", rowCount, lastRow.id)
	}
	return nil
}

// verify reads the entire backup and calls visit for each row.
func (b *backupReader) verify(ctx context.Context, visit func(*row) error) error {
	return b.readRows(ctx, "verified", func(next rowIterator) error {
		for {
			r, err := next()
			if r == nil || err != nil {
				return err
			}
			if err := visit(r); err != nil {
				return err
			}
		}
	})
}
