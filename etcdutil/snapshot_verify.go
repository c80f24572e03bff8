package etcdutil

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash"
	"io"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// A bbolt file has its magic number after the first page's header.
const boltMagic, boltMagicOffset = 0xED0CDAED, 16

// SnapshotFile describes a verified snapshot.
type SnapshotFile struct {
	// Size is the snapshot's size in bytes, after decompression.
	Size int64 `json:"size"`
	// Digest is the SHA-256 of the database in hexadecimal. etcd appends it to the snapshot.
	Digest string `json:"digest"`
}

// VerifySnapshot reads the snapshot at path on h, or on this machine if h is nil, and verifies its digest. The file may
// be compressed with gzip, or be a zip archive of one file as k3s writes. Any other file fails with [ReasonBadSnapshot].
func VerifySnapshot(ctx context.Context, h host.Host, path string) (SnapshotFile, error) {
	return copySnapshot(ctx, io.Discard, defaultToLocalHost(h), trimPath(path))
}

// CopySnapshot is [VerifySnapshot], and also writes the decompressed snapshot to output.
func CopySnapshot(ctx context.Context, output io.Writer, h host.Host, path string) (SnapshotFile, error) {
	if output == nil {
		return SnapshotFile{}, upgrade.BadInput("CopySnapshot: output must not be nil")
	}
	return copySnapshot(ctx, output, defaultToLocalHost(h), trimPath(path))
}

// copySnapshot decompresses the snapshot at path into output, and verifies it.
func copySnapshot(ctx context.Context, output io.Writer, h host.Host, path string) (SnapshotFile, error) {
	if err := validatePath("snapshot path", path); err != nil {
		return SnapshotFile{}, err
	}
	info, err := h.Stat(ctx, path)
	if err != nil {
		return SnapshotFile{}, classifyFileError(err)
	}
	f, err := h.Open(ctx, path)
	if err != nil {
		return SnapshotFile{}, classifyFileError(err)
	}
	return copySnapshotStream(ctx, output, f, info.Size, path)
}

// copySnapshotStream decompresses input into output, verifies it, and closes input. inputSize is 0 if it is unknown.
func copySnapshotStream(
	ctx context.Context, output io.Writer, input io.ReadCloser, inputSize int64, name string,
) (file SnapshotFile, err error) {
	defer input.Close()
	defer context.AfterFunc(ctx, func() { _ = input.Close() })()
	var verifier snapshotVerifier
	switch err = decompressSnapshot(syncutil.ConcurrentWriter{Foreground: output, Background: &verifier}, input, inputSize); {
	case ctx.Err() != nil:
		return file, ctx.Err()
	case err == nil || errors.Is(err, errNotSnapshot):
		file, err = verifier.verifyDigest()
	case !errors.Is(err, errInvalidArchive):
		return file, err
	}
	if err != nil {
		return file, newBadSnapshotError(name, err)
	}
	return file, nil
}

func newBadSnapshotError(path string, cause error) error {
	return upgrade.Errorf(upgrade.Invalid, ReasonBadSnapshot, "%w", cause).On(path).Unapplied()
}

var errNotSnapshot = errors.New("file is not an etcd snapshot")

// snapshotVerifier hashes a snapshot as it is written. head keeps the bytes up to bbolt's magic number, and tail the
// last sha256.Size bytes, which are the digest and are not hashed.
type snapshotVerifier struct {
	sum        hash.Hash
	head, tail []byte
	size       int64
}

func (c *snapshotVerifier) Write(p []byte) (int, error) {
	if c.sum == nil {
		c.sum = sha256.New()
	}
	c.size += int64(len(p))
	c.head = append(c.head, p[:min(len(p), boltMagicOffset+4-len(c.head))]...)
	if hashedSize := len(p) - sha256.Size; hashedSize > 0 { // This avoids a copy of p.
		c.sum.Write(c.tail)
		c.sum.Write(p[:hashedSize])
		c.tail = append(c.tail[:0], p[hashedSize:]...)
	} else {
		c.tail = append(c.tail, p...)
	}
	if extra := len(c.tail) - sha256.Size; extra > 0 {
		c.sum.Write(c.tail[:extra])
		c.tail = append(c.tail[:0], c.tail[extra:]...)
	}
	if len(c.head) > boltMagicOffset+3 && !hasBoltMagic(c.head) {
		return len(p), errNotSnapshot
	}
	return len(p), nil
}

// hasDigestSuffix applies etcdutl's test: a database is a multiple of 512 bytes, and the digest follows it.
func hasDigestSuffix(size int64) bool { return size%512 == sha256.Size }

func hasBoltMagic(head []byte) bool {
	if len(head) < boltMagicOffset+4 {
		return false
	}
	magic := head[boltMagicOffset:]
	return binary.LittleEndian.Uint32(magic) == boltMagic || binary.BigEndian.Uint32(magic) == boltMagic
}

func (c *snapshotVerifier) verifyDigest() (SnapshotFile, error) {
	var err error
	switch {
	case c.size == 0:
		err = errors.New("file is empty")
	case !hasBoltMagic(c.head):
		err = errNotSnapshot
	case !hasDigestSuffix(c.size):
		err = errors.New("file does not end with a digest: it is truncated, or was copied from a data directory")
	case !bytes.Equal(c.sum.Sum(nil), c.tail):
		err = errors.New("file content does not match its digest")
	default:
		return SnapshotFile{Size: c.size, Digest: hex.EncodeToString(c.tail)}, nil
	}
	return SnapshotFile{}, err
}
