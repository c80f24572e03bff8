package archive

import (
	"context"
	"io"
)

// Store holds immutable objects. Names are slash-separated paths that satisfy [io/fs.ValidPath]. A Store must be safe
// for concurrent use, and each call must observe the effect of every call that has returned.
type Store interface {
	// Create stores content atomically and durably. If name exists, it changes nothing and returns an error that matches
	// [io/fs.ErrExist]. If reading content fails, it creates no object.
	Create(ctx context.Context, name string, content io.Reader) error
	// Open returns an object's content, or an error that matches [io/fs.ErrNotExist]. ctx also bounds the reads.
	Open(ctx context.Context, name string) (io.ReadCloser, error)
	// List returns the base names of the objects and subdirectories in directory, in any order. A directory that does
	// not exist is empty.
	List(ctx context.Context, directory string) ([]string, error)
	// Delete deletes the objects. It ignores those that do not exist.
	Delete(ctx context.Context, names ...string) error
	// String returns the store's location, without credentials.
	String() string
}
