package datastore

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
	"os"

	"github.com/quorate-go/quorate/upgrade"
)

// streamName is the subject of an error about the caller's reader or writer.
const streamName = "backup stream"

// WriteBackupTo is like [WriteBackup], but writes to output. After an error, output has an incomplete backup, which no
// restore accepts. The database's snapshot remains open while output blocks. [BackupOptions.Replace] has no effect.
func WriteBackupTo(ctx context.Context, store *Store, output io.Writer, opts BackupOptions) (BackupInfo, error) {
	err := errors.Join(store.validate("store"), validateNotNil("output", output),
		validateNonNegative("BackupOptions.IdleTimeout", opts.IdleTimeout))
	if err != nil {
		return BackupInfo{}, err
	}
	return store.encodeBackup(ctx, namedWriter{streamName, output}, opts.IdleTimeout, "", nil)
}

// RestoreBackupFrom is like [RestoreBackup], but reads the backup from input. A backup is verified before it is loaded,
// so input is first copied to an unlinked file in [os.TempDir]. The caller must interrupt a Read that blocks.
func RestoreBackupFrom(ctx context.Context, store *Store, input io.Reader) (BackupInfo, error) {
	if err := errors.Join(store.validate("store"), validateNotNil("input", input)); err != nil {
		return BackupInfo{}, err
	}
	copyInput := func(output io.Writer) error {
		_, err := io.Copy(output, streamReader{ctx.Err, input})
		return err
	}
	return restoreRequest{target: store, writeInput: copyInput, afterVerify: store.checkRestorePrivileges}.run(ctx)
}

// classifyStreamError keeps an error of a reader or writer from being attributed to the database or to the backup's content.
func classifyStreamError(name string, err error) error {
	_, isClassified := errors.AsType[*upgrade.Error](err)
	if err == nil || isClassified || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return newFileError(name, err)
}

// namedWriter classifies the errors of output.
type namedWriter struct {
	name   string
	output io.Writer
}

func (w namedWriter) Write(data []byte) (int, error) {
	n, err := w.output.Write(data)
	return n, classifyStreamError(w.name, err)
}

// streamReader classifies the errors of input, and fails once its context is done.
type streamReader struct {
	contextErr func() error
	input      io.Reader
}

func (r streamReader) Read(buffer []byte) (int, error) {
	if err := r.contextErr(); err != nil {
		return 0, err
	}
	n, err := r.input.Read(buffer)
	if err == io.EOF { // A wrapped io.EOF is a failure, not the end of the stream.
		return n, err
	}
	return n, classifyStreamError(streamName, err)
}

// spoolFile is a temporary file that is removed when it is closed.
type spoolFile struct{ *os.File }

func (f spoolFile) Close() error {
	defer os.Remove(f.Name())
	return f.File.Close()
}

// spoolBackup returns the backup that write has written to an unlinked file.
func spoolBackup(write func(io.Writer) error) (*backupFile, error) {
	file, err := os.CreateTemp("", "kine-backup")
	if err != nil {
		return nil, newFileError(os.TempDir(), err)
	}
	spool := spoolFile{file}
	_ = os.Remove(file.Name()) // This fails on Windows, where only Close can remove the file.
	var size int64
	if err = write(namedWriter{file.Name(), file}); err == nil {
		size, err = file.Seek(0, io.SeekCurrent)
	}
	if err != nil {
		_ = spool.Close()
		return nil, err
	}
	return newBackupFile(streamName, io.NewSectionReader(file, 0, size), spool)
}

// openBackupStream returns a reader whose rows can be read once. Its info is empty until the last row has been read.
func openBackupStream(ctx context.Context, input io.Reader) (*backupReader, error) {
	b := &backupReader{name: streamName}
	buffered := bufio.NewReaderSize(streamReader{ctx.Err, input}, 16*maxTrailerSize)
	prefix, err := buffered.Peek(maxHeaderSize)
	if err == nil || err == io.EOF { //nolint:errorlint // See streamReader.
		err = b.parseHeader(prefix)
	}
	if err != nil {
		return nil, b.classifyError(err)
	}
	_, _ = buffered.Discard(len(b.header)) // The header is buffered.
	b.openRows = func() io.Reader { return &trailerSplitter{backup: b, input: buffered} }
	return b, nil
}

// trailerSplitter returns the bytes of input that precede the trailer, and passes the trailer to backup.
type trailerSplitter struct {
	backup *backupReader
	input  *bufio.Reader
	// remainder holds the last bytes before the trailer, once input is exhausted.
	remainder *bytes.Reader
}

func (s *trailerSplitter) Read(buffer []byte) (int, error) {
	if s.remainder != nil {
		return s.remainder.Read(buffer)
	}
	lookahead, err := s.input.Peek(maxTrailerSize + 1)
	if err == nil {
		return s.input.Read(buffer[:min(len(buffer), s.input.Buffered()-maxTrailerSize)])
	}
	if err == io.EOF { //nolint:errorlint // See streamReader.
		err = s.backup.parseTrailer(lookahead)
	}
	if err != nil {
		return 0, err
	}
	s.remainder = bytes.NewReader(lookahead[:len(lookahead)-len(s.backup.trailer)])
	return s.remainder.Read(buffer)
}
