package k3s

import (
	"context"
	"errors"
	"io/fs"
	"path"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// unpackedSizeFactor bounds the size of the programs in a k3s binary, relative to the binary, which compresses them.
const unpackedSizeFactor = 4

// checkDataDirectory returns nil if the first start of the new binary can unpack and run its programs.
// An early unpack is no alternative, because it would also redirect the links that the running release uses.
func (m machine) checkDataDirectory(ctx context.Context, binary Binary) error {
	directory := path.Join(m.DataDir, "data")
	freeBytes, err := m.Host.FreeSpace(ctx, directory)
	if errors.Is(err, fs.ErrNotExist) && m.Service == "" {
		return nil // Without a service, the data directory of an agent may be unknown.
	} else if err != nil {
		return err
	}
	requiredBytes, err := m.estimateRequiredSpace(ctx, binary)
	if err != nil {
		return err
	}
	if freeBytes < uint64(requiredBytes) {
		return upgrade.Errorf(upgrade.Blocked, ReasonDataDirUnusable, "%s has less than the %d MiB free that the first start needs",
			directory, requiredBytes>>20).On(m.Name).WithHint("free disk space, for example that of old releases in the directory")
	}
	// test -x fails on a file system that is mounted with noexec.
	output, err := m.runScript(ctx, `[ ! -f "$1" ] || [ -x "$1" ] || echo noexec`, path.Join(directory, "current/bin/k3s"))
	if output != "" {
		return upgrade.Invalidf(ReasonDataDirUnusable, "the programs in %s cannot be executed", directory).
			On(m.Name).WithHint("mount its file system without noexec")
	}
	return err
}

// estimateRequiredSpace adds twice the size of an SQLite database, which kine rewrites with VACUUM at every start.
func (m machine) estimateRequiredSpace(ctx context.Context, binary Binary) (int64, error) {
	file, err := host.Local().Stat(ctx, binary.Path)
	if err != nil || !m.isServer {
		return unpackedSizeFactor * file.Size, err
	}
	var database host.File
	if kind, err := detectDatastoreKind(ctx, m.Host, m.installation); err != nil {
		return 0, err
	} else if kind == kindSQLite {
		endpoint, err := parseEndpoint(m.installation, datastore.EndpointOptions{})
		if err != nil {
			return 0, err
		}
		if database, err = m.Host.Stat(ctx, endpoint.Address); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return 0, err
		}
	}
	return unpackedSizeFactor*file.Size + 2*database.Size, nil
}

// relinkScript points the links in the directory $2 at the programs of the binary $1, if those are already unpacked.
// k3s sets the links only when it unpacks, so they would keep pointing at another release after a rollback.
// The binary names its programs' directory in the file name of its embedded archive. The link "current" changes last.
const relinkScript = `archive=$(LC_ALL=C grep -aoE '[0-9a-f]{64}\.tar\.zst' "$1" | head -n 1)
release=$2/${archive%.tar.zst}
[ -n "$archive" ] && [ -d "$release" ] && [ -L "$2/current" ] || exit 0
current=$(readlink "$2/current")
[ "${current##*/}" != "${release##*/}" ] || exit 0
for link in "$2"/cni/*; do
	[ "$(readlink "$link")" != "$current/bin/cni" ] || ln -sfn "$release/bin/cni" "$link"
done
ln -sfn "$current" "$2/previous"
ln -sfn "$release" "$2/current"`

func (m machine) relinkPrograms(ctx context.Context) error {
	_, err := m.runScript(ctx, relinkScript, m.Path, path.Join(m.DataDir, "data"))
	return err
}
