package s3

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"time"

	"github.com/minio/minio-go/v7"
)

const (
	// partSize is the memory that an upload uses. S3 allows 10,000 parts, so an object can have 156 GiB.
	partSize     = 16 << 20
	abortTimeout = 2 * time.Second
)

// Create implements [archive.Store]. Content of less than 16 MiB takes one request.
func (s *Store) Create(ctx context.Context, name string, content io.Reader) error {
	key, err := s.formatKey(name)
	if err != nil {
		return err
	}
	var part bytes.Buffer
	if err := readPart(&part, content); err != nil {
		return err
	}
	if part.Len() == partSize {
		return s.convertError("create", name, s.uploadParts(ctx, key, &part, content))
	}
	_, err = s.client.PutObject(ctx, s.bucket, key, bytes.NewReader(part.Bytes()), int64(part.Len()), "",
		computeDigest(part.Bytes()), newCreateOptions())
	return s.convertError("create", name, err)
}

// newCreateOptions disables chunked signatures, which some services reject. The request signs the content's digest instead.
func newCreateOptions() minio.PutObjectOptions {
	options := minio.PutObjectOptions{DisableContentSha256: true}
	options.SetMatchETagExcept("*")
	return options
}

func readPart(part *bytes.Buffer, content io.Reader) error {
	part.Reset()
	_, err := part.ReadFrom(io.LimitReader(content, partSize))
	return err
}

func computeDigest(data []byte) string {
	digest := sha256.Sum256(data)
	return hex.EncodeToString(digest[:])
}

// uploadParts uploads part and the rest of the content as one object.
func (s *Store) uploadParts(ctx context.Context, key string, part *bytes.Buffer, rest io.Reader) (err error) {
	uploadID, err := s.client.NewMultipartUpload(ctx, s.bucket, key, minio.PutObjectOptions{})
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
			defer cancel()
			_ = s.client.AbortMultipartUpload(ctx, s.bucket, key, uploadID) // Otherwise a lifecycle rule deletes the parts.
		}
	}()
	var parts []minio.CompletePart
	for part.Len() > 0 {
		options := minio.PutObjectPartOptions{Sha256Hex: computeDigest(part.Bytes()), DisableContentSha256: true}
		uploaded, err := s.client.PutObjectPart(ctx, s.bucket, key, uploadID, len(parts)+1, bytes.NewReader(part.Bytes()),
			int64(part.Len()), options)
		if err != nil {
			return err
		}
		parts = append(parts, minio.CompletePart{PartNumber: len(parts) + 1, ETag: uploaded.ETag})
		if err := readPart(part, rest); err != nil {
			return err
		}
	}
	_, err = s.client.CompleteMultipartUpload(ctx, s.bucket, key, uploadID, parts, newCreateOptions())
	return err
}
