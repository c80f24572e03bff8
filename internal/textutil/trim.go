// Package textutil trims the white space, invisible characters and quotes that editors and shells add around a value.
package textutil

import (
	"strings"
	"unicode"
)

// Quotes lists the ASCII and typographic quotation marks.
const Quotes = "\"'`‘’“”„«»"

// IsInvisible reports whether r is white space or a Unicode format character, such as a byte order mark.
func IsInvisible(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) }

// IsInvisibleOrQuote reports whether r is invisible or one of [Quotes].
func IsInvisibleOrQuote(r rune) bool { return IsInvisible(r) || strings.ContainsRune(Quotes, r) }

// Trim removes leading and trailing invisible characters and quotes. Use it only for a value that cannot start or end
// with a quote, such as a name; never for a password.
func Trim(text string) string { return strings.TrimFunc(text, IsInvisibleOrQuote) }
