// Package textfile decodes the contents of text and PEM files. It is separate from package textutil because it imports
// golang.org/x/text, which the packages that link only the standard library must not.
package textfile

import (
	"encoding/base64"
	"encoding/pem"
	"errors"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/quorate-go/quorate/internal/textutil"
)

// Decode converts data that starts with a UTF-8 or UTF-16 byte order mark to UTF-8 without one. It returns other data
// unchanged.
func Decode(data []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // Invalid sequences become U+FFFD.
	return text
}

var pemBlockPattern = regexp.MustCompile(`(?s)-----BEGIN ([A-Z0-9 ]+)-----(.*?)-----END [A-Z0-9 ]+-----`)

// NormalizePEM returns the PEM blocks of data in canonical form, regardless of its encoding, line endings and
// indentation. It returns an error for a corrupt block, which encoding/pem would silently skip. Errors never quote data.
func NormalizePEM(data []byte) ([]byte, error) {
	text := string(Decode(data))
	blocks := pemBlockPattern.FindAllStringSubmatch(text, -1)
	switch headerCount := strings.Count(text, "-----BEGIN"); {
	case headerCount == 0:
		return nil, errors.New("file contains no PEM block; convert a file in DER, PKCS #12 or base64 first")
	case headerCount != len(blocks):
		return nil, errors.New("file contains a truncated PEM block")
	}
	var normalized []byte
	for _, block := range blocks {
		if strings.Contains(block[0], "ENCRYPTED") {
			return nil, errors.New("file contains an encrypted key; decrypt it first")
		}
		der, err := base64.StdEncoding.DecodeString(strings.Join(strings.FieldsFunc(block[2], textutil.IsInvisible), ""))
		if err != nil {
			return nil, errors.New("file contains a PEM block that is not base64")
		}
		normalized = append(normalized, pem.EncodeToMemory(&pem.Block{Type: block[1], Bytes: der})...)
	}
	return normalized, nil
}
