package etcdutil

import (
	"archive/zip"
	"bufio"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/internal/etcddb"
)

// copyBufferSize is large enough for a remote host to pipeline its reads.
const copyBufferSize = 1 << 20

var errInvalidArchive = errors.New("invalid archive")

// decompressSnapshot copies input to output, and decompresses gzip and zip. inputSize is 0 if it is unknown.
func decompressSnapshot(output io.Writer, input io.Reader, inputSize int64) error {
	buffered := bufio.NewReaderSize(input, copyBufferSize)
	magic, err := buffered.Peek(2)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case bytes.Equal(magic, []byte("\x1f\x8b")):
		var content *gzip.Reader
		if content, err = gzip.NewReader(buffered); err == nil {
			_, err = io.Copy(output, content)
		}
	case bytes.Equal(magic, []byte("PK")):
		archive, seekable := input.(io.ReaderAt)
		if !seekable || inputSize == 0 { // A zip archive's index is at its end.
			spool, err := etcddb.CreateScratchFile("")
			if err != nil {
				return err
			}
			defer spool.Close()
			if inputSize, err = io.Copy(spool, buffered); err != nil {
				return err
			}
			archive = spool
		}
		err = extractZip(output, archive, inputSize)
	default:
		// The struct hides WriteTo, which would copy a local file in pieces of 32 KiB.
		_, err = io.CopyBuffer(output, struct{ io.Reader }{buffered}, make([]byte, copyBufferSize))
		return err
	}
	// A Host wraps its errors, so an unwrapped EOF comes from a decompressor.
	isTruncated := err == io.ErrUnexpectedEOF || err == io.EOF //nolint:errorlint // Wrapped errors must not match.
	_, isCorrupt := errors.AsType[flate.CorruptInputError](err)
	if isTruncated || isCorrupt ||
		matchesAny(err, gzip.ErrHeader, gzip.ErrChecksum, zip.ErrFormat, zip.ErrChecksum, zip.ErrAlgorithm) {
		return fmt.Errorf("%w: %w", errInvalidArchive, err)
	}
	return err
}

// extractZip copies the only file of an archive to output.
func extractZip(output io.Writer, input io.ReaderAt, inputSize int64) error {
	archive, err := zip.NewReader(input, inputSize)
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) { // Entry names are never used as file paths.
		return err
	}
	files := slices.DeleteFunc(archive.File, func(f *zip.File) bool {
		return f.Mode().IsDir() || strings.HasPrefix(f.Name, "__MACOSX/")
	})
	if len(files) != 1 {
		return fmt.Errorf("%w: expected 1 file, got %d", errInvalidArchive, len(files))
	}
	content, err := files[0].Open()
	if err != nil {
		return err
	}
	defer content.Close()
	_, err = io.Copy(output, content)
	return err
}
