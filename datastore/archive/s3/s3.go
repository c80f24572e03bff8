// Package s3 is an [archive.Store] in an S3 bucket. The service must support conditional writes (If-None-Match), which
// [archive.OpenWriter] checks.
//
// It is a module of its own, so that other users of the library do not inherit the S3 client's requirements.
package s3

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"path"
	"strings"

	"github.com/minio/minio-go/v7"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/upgrade"
)

// Store is the objects under a prefix of a bucket.
type Store struct {
	client         minio.Core
	bucket, prefix string
}

var _ archive.Store = (*Store)(nil)

// String returns the store's s3:// URL.
func (s *Store) String() string { return "s3://" + path.Join(s.bucket, s.prefix) }

func (s *Store) formatKey(name string) (string, error) {
	if !fs.ValidPath(name) {
		return "", upgrade.BadInput("the object name %q is not a relative, slash-separated path", name)
	}
	return path.Join(s.prefix, name), nil
}

// Open implements [archive.Store].
func (s *Store) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	key, err := s.formatKey(name)
	if err != nil {
		return nil, err
	}
	body, _, _, err := s.client.GetObject(ctx, s.bucket, key, minio.GetObjectOptions{})
	if err != nil {
		return nil, s.convertError("read", name, err)
	}
	return drainingBody{body}, nil
}

// drainingBody reads a small unread rest before it closes, so that the connection can be reused.
type drainingBody struct{ io.ReadCloser }

func (b drainingBody) Close() error {
	_, _ = io.CopyN(io.Discard, b.ReadCloser, 64<<10)
	return b.ReadCloser.Close()
}

// List implements [archive.Store].
func (s *Store) List(ctx context.Context, directory string) ([]string, error) {
	key, err := s.formatKey(directory)
	if err != nil {
		return nil, err
	}
	prefix := strings.TrimPrefix(key+"/", "./")
	var names []string
	for object := range s.client.ListObjectsIter(ctx, s.bucket, minio.ListObjectsOptions{Prefix: prefix}) {
		if object.Err != nil {
			return nil, s.convertError("list", directory, object.Err)
		}
		if name := strings.TrimSuffix(strings.TrimPrefix(object.Key, prefix), "/"); name != "" {
			names = append(names, name)
		}
	}
	if err := ctx.Err(); err != nil { // The iterator ends without an error.
		return nil, err
	}
	return names, nil
}

// Delete implements [archive.Store].
func (s *Store) Delete(ctx context.Context, names ...string) error {
	objects := make(chan minio.ObjectInfo, len(names))
	for _, name := range names {
		key, err := s.formatKey(name)
		if err != nil {
			return err
		}
		objects <- minio.ObjectInfo{Key: key}
	}
	close(objects)
	var firstErr error
	for failure := range s.client.RemoveObjects(ctx, s.bucket, objects, minio.RemoveObjectsOptions{}) {
		if err := s.convertError("delete", failure.ObjectName, failure.Err); firstErr == nil && !errors.Is(err, fs.ErrNotExist) {
			firstErr = err
		}
	}
	if firstErr != nil {
		return firstErr
	}
	return ctx.Err()
}

// convertError maps the service's errors to those of [archive.Store]. An error that a retry cannot fix is not transient.
func (s *Store) convertError(operation, name string, err error) error {
	if err == nil {
		return nil
	}
	response := minio.ToErrorResponse(err)
	_, isUntrusted := errors.AsType[*tls.CertificateVerificationError](err)
	hint := ""
	switch {
	case response.Code == minio.NoSuchKey:
		err = fs.ErrNotExist
	case response.StatusCode == http.StatusPreconditionFailed:
		err = fs.ErrExist
	case isUntrusted:
		hint = "check the endpoint's host name, and trust the CA of its certificate"
	case response.Code == minio.NoSuchBucket:
		hint = "check the bucket's name, or create the bucket"
	case response.StatusCode == http.StatusForbidden:
		hint = "check the credentials, this machine's clock, and the permissions to list, get, put and delete objects"
	}
	err = fmt.Errorf("cannot %s %s: %w", operation, name, err)
	if hint == "" {
		return err
	}
	return &upgrade.Error{Class: upgrade.Failed, Reason: archive.ReasonUnavailable, Subject: s.String(), Cause: err, Hint: hint}
}
