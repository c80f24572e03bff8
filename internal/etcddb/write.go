package etcddb

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"io"
	"slices"

	bolt "go.etcd.io/bbolt"
	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/internal/syncutil"
)

const (
	// maxTransactionSize limits the memory of one bbolt transaction, and entryOverhead is what bbolt adds for a key.
	maxTransactionSize = 4 << 20
	entryOverhead      = 128
	copyBufferSize     = 1 << 20
)

// BucketAppender writes keys in ascending order to a bucket, in transactions of a bounded size.
type BucketAppender struct {
	DB     *bolt.DB
	Bucket []byte
	// buffer holds the bytes of entries, which alternate between keys and values.
	buffer  []byte
	entries [][]byte
}

// Append copies key and value.
func (a *BucketAppender) Append(key, value []byte) error {
	for _, content := range [][]byte{key, value} {
		a.buffer = append(a.buffer, content...)
		a.entries = append(a.entries, a.buffer[len(a.buffer)-len(content):])
	}
	if len(a.buffer)+len(a.entries)/2*entryOverhead < maxTransactionSize {
		return nil
	}
	return a.Flush()
}

// Flush commits the appended entries, and creates the bucket if necessary.
func (a *BucketAppender) Flush() error {
	err := a.DB.Update(func(tx *bolt.Tx) error {
		bucket, err := tx.CreateBucketIfNotExists(a.Bucket)
		if err != nil {
			return err
		}
		bucket.FillPercent = 1
		for entry := range slices.Chunk(a.entries, 2) {
			if err := bucket.Put(entry[0], entry[1]); err != nil {
				return err
			}
		}
		return nil
	})
	a.buffer, a.entries = a.buffer[:0], a.entries[:0]
	return err
}

// WriteSnapshot writes the first size bytes of the file, followed by their digest, as etcd's snapshots have it.
func (s *ScratchFile) WriteSnapshot(ctx context.Context, output io.Writer, size int64) error {
	digest := sha256.New()
	hashedOutput := syncutil.ConcurrentWriter{Foreground: output, Background: digest}
	if err := CopyWithContext(ctx, hashedOutput, io.NewSectionReader(s, 0, size)); err != nil {
		return err
	}
	_, err := output.Write(digest.Sum(nil))
	return err
}

// CopyWithContext is like io.Copy, but stops when ctx ends. It reads the next chunk while it writes the current one.
func CopyWithContext(ctx context.Context, output io.Writer, input io.Reader) error {
	current, next := new(bytes.Buffer), new(bytes.Buffer)
	for isLast := false; ctx.Err() == nil; current, next = next, current {
		var read errgroup.Group
		if !isLast {
			read.Go(func() error {
				next.Grow(copyBufferSize + bytes.MinRead)
				_, err := next.ReadFrom(io.LimitReader(input, copyBufferSize))
				return err
			})
		}
		_, writeErr := current.WriteTo(output)
		if err := cmp.Or(writeErr, read.Wait()); err != nil || isLast {
			return err
		}
		isLast = next.Len() < copyBufferSize
	}
	return ctx.Err()
}
