package datastore

import (
	"context"
	"encoding/pem"
	"errors"
	"fmt"
	"strings"

	"github.com/quorate-go/quorate/internal/textutil/textfile"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// TLSFiles holds the paths of k3s's --datastore-cafile, --datastore-certfile and --datastore-keyfile.
type TLSFiles struct {
	CA, Cert, Key string
}

const maxPEMSize = 1 << 20

// check returns err for a file that a driver could not read in bounded time. It returns pemErr for a malformed file,
// which the caller reports only if TLS then fails.
//
// The files are not normalized. The drivers read them as kine does, so a file that kine cannot use fails the check too.
func (f TLSFiles) check(ctx context.Context) (pemErr, err error) {
	files := []struct{ path, blockType string }{{f.Key, "PRIVATE KEY"}, {f.Cert, "CERTIFICATE"}, {f.CA, "CERTIFICATE"}}
	for _, file := range files {
		if file.path == "" {
			continue
		}
		data, err := host.ReadFile(ctx, host.Local(), file.path, maxPEMSize)
		if upgrade.ClassOf(err) == upgrade.Invalid {
			return nil, upgrade.Invalidf(ReasonTLS, "%s is not a regular file of at most 1 MiB", file.path).
				WithHint("check the paths of the TLS files")
		}
		if cause := checkPEM(data, file.blockType); err == nil && cause != nil {
			pemErr = fmt.Errorf("%s: %w", file.path, cause)
		}
	}
	return pemErr, nil
}

// checkPEM reports why encoding/pem, which the drivers use, would not find all blocks of blockType in data.
func checkPEM(data []byte, blockType string) error {
	normalized, err := textfile.NormalizePEM(data)
	if err != nil {
		return err
	}
	switch expectedCount := countPEMBlocks(normalized, blockType); {
	case expectedCount == 0:
		return fmt.Errorf("file contains no PEM block of type %s", blockType)
	case countPEMBlocks(data, blockType) < expectedCount:
		return errors.New("file is not plain PEM: it is UTF-16, has a byte order mark, or has indented, joined or quoted lines")
	default:
		return nil
	}
}

func countPEMBlocks(data []byte, blockType string) (count int) {
	for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
		if strings.HasSuffix(block.Type, blockType) {
			count++
		}
	}
	return count
}
