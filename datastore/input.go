package datastore

import (
	"errors"
	"fmt"
	"strings"
	"unicode"
)

// maxInputSize is the maximum size in bytes of an endpoint or a token.
const maxInputSize = 16 << 10

// trimInput removes a leading byte order mark, surrounding white space and one pair of matching quotes. Unlike
// textutil.Trim it keeps an unpaired quote, which may be part of a password; the caller rejects it if it is ambiguous.
func trimInput(text string) string {
	text = strings.TrimSpace(strings.TrimPrefix(text, "\ufeff"))
	if n := len(text); n >= 2 && text[0] == text[n-1] && (text[0] == '"' || text[0] == '\'') {
		return strings.TrimSpace(text[1 : n-1])
	}
	return text
}

// normalizeInput trims an endpoint or a token, and validates its size and characters. Errors never quote text.
func normalizeInput(text string) (string, error) {
	if len(text) > maxInputSize {
		return "", fmt.Errorf("must be at most %d bytes, got %d", maxInputSize, len(text))
	}
	text = trimInput(text)
	return text, checkPrintableLine(text)
}

func checkPrintableLine(text string) error {
	switch {
	case strings.ContainsRune(text, 0):
		return errors.New("contains a NUL byte; convert UTF-16 text to UTF-8")
	case strings.ContainsAny(text, "\r\n"):
		return errors.New("contains a line break")
	case strings.ContainsFunc(text, func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Cf) }):
		return errors.New("contains a control or invisible character")
	default:
		return nil
	}
}
