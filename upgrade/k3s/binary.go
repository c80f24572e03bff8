package k3s

import (
	"cmp"
	"context"
	"crypto/sha256"
	"debug/elf"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// Binary is the executable of the target version for one architecture.
type Binary struct {
	// Path is the local file.
	Path string
	// SHA256 is the file's published digest, in hexadecimal. It may also be the content
	// of a checksum file of up to 64 KiB, in which one line has the base name of Path.
	SHA256 string
	// ImagesPath, if set, is the local archive of the release's images for that architecture, for an air-gapped cluster.
	ImagesPath string
	// ImagesSHA256 is like SHA256 for ImagesPath. The default is SHA256, which must then be a checksum file.
	ImagesSHA256 string
}

const (
	maxChecksumFileSize = 64 << 10
	// An ELF header has the two bytes of its machine type at elfMachineOffset, in both the 32-bit and the 64-bit class.
	elfMachineOffset = 18
	elfPrefixSize    = elfMachineOffset + 2
)

var digestPattern = regexp.MustCompile(`\b[0-9A-Fa-f]{64}\b`)

// normalizeDigests returns b with plain digests. An error starts with the field's name.
func (b Binary) normalizeDigests() (normalized Binary, err error) {
	normalized = b
	if normalized.SHA256, err = b.parseDigest(); err != nil {
		return b, fmt.Errorf("SHA256 %w", err)
	}
	if b.ImagesPath == "" {
		return normalized, nil
	}
	images := Binary{Path: b.ImagesPath, SHA256: cmp.Or(b.ImagesSHA256, b.SHA256)}
	if normalized.ImagesSHA256, err = images.parseDigest(); err != nil {
		return b, fmt.Errorf("ImagesSHA256 %w", err)
	}
	if normalized.ImagesSHA256 == normalized.SHA256 {
		return b, fmt.Errorf("ImagesSHA256 is required for %s", b.ImagesPath)
	}
	return normalized, nil
}

// parseDigest returns the lowercase digest that b.SHA256 gives for b.Path. An error continues the field's name.
func (b Binary) parseDigest() (string, error) {
	if len(b.SHA256) > maxChecksumFileSize {
		return "", fmt.Errorf("must not exceed 64 KiB, got %d bytes", len(b.SHA256))
	}
	fileName := filepath.Base(b.Path)
	isFileName := func(word string) bool {
		// sha256sum marks a file with "*", and the BSD format puts its name in parentheses.
		return path.Base(textutil.Trim(strings.Trim(textutil.Trim(word), "*()"))) == fileName
	}
	var digests, digestsOfFile []string
	for line := range strings.FieldsFuncSeq(b.SHA256, func(r rune) bool { return r == '\n' || r == '\r' }) {
		digest := strings.ToLower(digestPattern.FindString(line))
		if digest == "" || strings.HasPrefix(textutil.Trim(line), "#") {
			continue
		}
		digests = append(digests, digest)
		if slices.ContainsFunc(strings.Fields(line), isFileName) {
			digestsOfFile = append(digestsOfFile, digest)
		}
	}
	if len(digests) > 1 {
		digests = slices.Compact(digestsOfFile)
	}
	if len(digests) != 1 {
		return "", fmt.Errorf("must be 64 hexadecimal digits or a checksum file with one line for %s, got %.100q", fileName, b.SHA256)
	}
	return digests[0], nil
}

// verifyDigests checks the local files.
func (b Binary) verifyDigests(ctx context.Context) error {
	if err := verifyLocalDigest(ctx, "Binary.Path", b.Path, b.SHA256); err != nil || b.ImagesPath == "" {
		return err
	}
	return verifyLocalDigest(ctx, "Binary.ImagesPath", b.ImagesPath, b.ImagesSHA256)
}

func verifyLocalDigest(ctx context.Context, field, filePath, expected string) error {
	file, err := host.Local().Open(ctx, filePath)
	if err != nil {
		return upgrade.BadInput("%s: %w", field, err)
	}
	defer file.Close()
	hash := sha256.New()
	if _, err := io.Copy(hash, file); err != nil {
		return cmp.Or[error](ctx.Err(), upgrade.BadInput("%s: %w", field, err))
	}
	if actual := hex.EncodeToString(hash.Sum(nil)); actual != expected {
		return upgrade.Invalidf(ReasonWrongBinary, "SHA-256 is %s, expected %s", actual, expected).
			On(filePath).WithHint("download the file again")
	}
	return nil
}

// readArchitecture returns the machine type and class of the ELF executable at filePath on h.
func readArchitecture(ctx context.Context, h host.Host, filePath string) (string, error) {
	file, err := h.Open(ctx, filePath)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return "", upgrade.BadInput("%w", err)
	} else if err != nil {
		return "", err
	}
	defer file.Close()
	header, err := io.ReadAll(io.LimitReader(file, elfPrefixSize))
	if err != nil {
		return "", err
	}
	if architecture, ok := parseArchitecture(header); ok {
		return architecture, nil
	}
	return "", upgrade.Invalidf(ReasonWrongBinary, "%s is not an ELF executable", filePath)
}

func parseArchitecture(header []byte) (string, bool) {
	if len(header) < elfPrefixSize || string(header[:len(elf.ELFMAG)]) != elf.ELFMAG {
		return "", false
	}
	var byteOrder binary.ByteOrder = binary.LittleEndian
	if elf.Data(header[elf.EI_DATA]) == elf.ELFDATA2MSB {
		byteOrder = binary.BigEndian
	}
	return fmt.Sprintf("%s (%s)", elf.Machine(byteOrder.Uint16(header[elfMachineOffset:])), elf.Class(header[elf.EI_CLASS])), true
}

// selectBinary returns the entry of Binaries that has the architecture of the installed binary.
// That can differ from the kernel's, as with a 32-bit system on a 64-bit ARM kernel.
func (m machine) selectBinary(ctx context.Context) (Binary, error) {
	installed, err := readArchitecture(ctx, m.Host, m.Path)
	if err != nil {
		return Binary{}, fmt.Errorf("read Machine.Path of %s: %w", m.Name, err)
	}
	for _, candidate := range m.Binaries {
		if architecture, err := readArchitecture(ctx, host.Local(), candidate.Path); err != nil || architecture == installed {
			return candidate, err
		}
	}
	return Binary{}, upgrade.Invalidf(ReasonWrongBinary, "Upgrade.Binaries has no file for %s, the architecture of %s",
		installed, m.Name)
}

// computeDigest returns the SHA-256 of filePath on the machine, or "" if the file does not exist.
// It runs sha256sum there, so that the file is not transferred.
func (m machine) computeDigest(ctx context.Context, filePath string) (string, error) {
	if _, err := m.Host.Stat(ctx, filePath); errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	output, err := m.Host.Run(ctx, host.Command{Path: "sha256sum", Args: []string{filePath}})
	// sha256sum starts the line with a backslash if it escapes the file's name.
	digest, _, _ := strings.Cut(strings.TrimPrefix(string(output), `\`), " ")
	return digest, err
}

// fetchInstalledIdentity returns the digest of the installed binary or, with Upgrade.Install, its version.
func (m machine) fetchInstalledIdentity(ctx context.Context) (string, error) {
	if m.Install == nil {
		return m.computeDigest(ctx, m.Path)
	}
	version, err := m.readBinaryVersion(ctx, m.Path)
	return version.String(), err
}

// fetchIdentities returns the result of fetchInstalledIdentity, and what it will be after the upgrade.
func (m machine) fetchIdentities(ctx context.Context) (installed, target string, err error) {
	if installed, err = m.fetchInstalledIdentity(ctx); err != nil || m.Install != nil {
		return installed, m.To.String(), err
	}
	selected, err := m.selectBinary(ctx)
	return installed, selected.SHA256, err
}
