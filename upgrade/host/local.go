package host

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/quorate-go/quorate/internal/atomicfile"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host/internal/process"
)

// Local returns the machine that the caller runs on.
func Local() Host { return localHost{} }

type localHost struct{}

func (l localHost) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	// Opening a FIFO or a device could block past the context.
	file, err := l.Stat(ctx, path)
	if err != nil {
		return nil, err
	}
	if !file.Mode.IsRegular() {
		return nil, upgrade.Errorf(upgrade.Invalid, upgrade.ReasonBadInput, "not a regular file").On(path).Unapplied()
	}
	return os.Open(path)
}

func (localHost) Stat(ctx context.Context, path string) (File, error) {
	if err := ctx.Err(); err != nil {
		return File{}, err
	}
	info, err := os.Lstat(path)
	link := err == nil && info.Mode()&fs.ModeSymlink != 0
	if link {
		info, err = os.Stat(path)
	}
	if err != nil {
		return File{}, err
	}
	return File{Name: filepath.Base(path), Size: info.Size(), Mode: info.Mode(), Link: link, ModTime: info.ModTime()}, nil
}

func (l localHost) ReadDir(ctx context.Context, path string) ([]File, error) {
	entries, err := os.ReadDir(path)
	if err != nil {
		return nil, err
	}
	files := make([]File, 0, len(entries))
	for _, entry := range entries {
		file, err := l.Stat(ctx, filepath.Join(path, entry.Name()))
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	return files, ctx.Err()
}

func (l localHost) WriteFile(ctx context.Context, path string, content io.Reader, opts WriteOptions) error {
	if content == nil {
		return upgrade.BadInput("WriteFile: content must not be nil").On(path)
	}
	atomicfile.RemoveTemporaryFiles(path)
	return atomicfile.Write(ctx, path, cmp.Or(opts.Mode, 0o600), func(w io.Writer) error {
		_, err := io.Copy(w, content)
		return err
	}, func() error { return l.checkDigest(ctx, path, opts.IfSHA256) })
}

func (l localHost) checkDigest(ctx context.Context, path, digest string) error {
	if digest == "" {
		return nil
	}
	changed := upgrade.Errorf(upgrade.NeedsOperator, ReasonFileChanged, "another writer modified the file").On(path).Unapplied()
	f, err := l.Open(ctx, path)
	if errors.Is(err, fs.ErrNotExist) {
		return changed
	}
	if err != nil {
		return err
	}
	defer f.Close()
	sum := sha256.New()
	if _, err := io.Copy(sum, f); err != nil {
		return err
	}
	if hex.EncodeToString(sum.Sum(nil)) != digest {
		return changed
	}
	return nil
}

func (localHost) MkdirAll(ctx context.Context, path string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return atomicfile.MkdirAll(path)
}

func (localHost) Rename(ctx context.Context, from, to string) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return atomicfile.Rename(from, to)
}

func (localHost) RemoveAll(ctx context.Context, path string) error {
	if filepath.Clean(path) == string(filepath.Separator) {
		return upgrade.BadInput("RemoveAll: path must not be the root directory, got %q", path)
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return os.RemoveAll(path)
}

func (localHost) FreeSpace(ctx context.Context, path string) (uint64, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	return statFreeSpace(path)
}

func (localHost) Run(ctx context.Context, cmd Command) ([]byte, error) {
	c := process.Command(ctx, cmd.Path, cmd.Args...)
	c.Env = append(os.Environ(), cmd.Env...)
	var stdout bytes.Buffer
	var stderr process.Tail
	var err error
	if cmd.Output == nil {
		err = process.RunWithWatchdog(ctx, c, &stdout, &stderr)
	} else {
		var output process.SyncWriter
		output.SetDestination(cmd.Output)
		err = process.RunWithWatchdog(ctx, c, &output, &output)
	}
	if err != nil && ctx.Err() != nil {
		err = fmt.Errorf("%s: %w", cmd.Path, ctx.Err())
	} else if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = &ExitError{Path: cmd.Path, Code: exit.ExitCode(), Stderr: stderr.String()}
	}
	return stdout.Bytes(), err
}

func (localHost) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	return new(net.Dialer).DialContext(ctx, network, address)
}
