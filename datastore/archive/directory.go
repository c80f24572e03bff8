package archive

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/upgrade"
)

// Directory is a [Store] in the directory with this path, which the first write creates. Its file system must support
// hard links, because they make Create atomic.
type Directory string

// String returns the path.
func (d Directory) String() string { return string(d) }

func (d Directory) resolvePath(ctx context.Context, name string) (string, error) {
	if d == "" {
		return "", upgrade.BadInput("archive.Directory must not be empty")
	}
	local, err := filepath.Localize(name)
	if err != nil {
		return "", upgrade.BadInput("the object name %q is not a relative, slash-separated path", name)
	}
	return filepath.Join(string(d), local), ctx.Err()
}

// Create implements [Store].
func (d Directory) Create(ctx context.Context, name string, content io.Reader) error {
	path, err := d.resolvePath(ctx, name)
	if err != nil {
		return err
	}
	if err := atomicfile.MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	copyContent := func(file io.Writer) error {
		_, err := io.Copy(file, content)
		return err
	}
	// atomicfile calls this if the link fails. Its fallback, a rename, could overwrite another writer's object.
	rejectRename := func() error {
		if _, err := os.Lstat(path); err == nil {
			return &fs.PathError{Op: "create", Path: path, Err: fs.ErrExist}
		}
		return &fs.PathError{Op: "create", Path: path, Err: errors.New("cannot create a hard link")}
	}
	return atomicfile.Create(ctx, path, 0o600, copyContent, rejectRename)
}

// Open implements [Store].
func (d Directory) Open(ctx context.Context, name string) (io.ReadCloser, error) {
	path, err := d.resolvePath(ctx, name)
	if err != nil {
		return nil, err
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	return contextReader{file, ctx.Err}, nil
}

// List implements [Store].
func (d Directory) List(ctx context.Context, directory string) ([]string, error) {
	path, err := d.resolvePath(ctx, directory)
	if err != nil {
		return nil, err
	}
	files, err := os.ReadDir(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	names := make([]string, len(files))
	for i, file := range files {
		names[i] = file.Name()
	}
	return names, nil
}

// Delete implements [Store].
func (d Directory) Delete(ctx context.Context, names ...string) error {
	directories := map[string]bool{}
	for _, name := range names {
		path, err := d.resolvePath(ctx, name)
		if err != nil {
			return err
		}
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		directories[filepath.Dir(path)] = true
	}
	delete(directories, filepath.Clean(string(d)))
	for directory := range directories {
		_ = os.Remove(directory) // This fails unless the directory is empty.
	}
	return nil
}

// contextReader fails every read after its context is done.
type contextReader struct {
	io.ReadCloser
	contextErr func() error
}

func (r contextReader) Read(p []byte) (int, error) {
	if err := r.contextErr(); err != nil {
		return 0, err
	}
	return r.ReadCloser.Read(p)
}
