package etcdutil

import (
	"strings"
	"unicode"

	"github.com/quorate-go/quorate/internal/redact"
	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// The limits on a caller's input. Lengths and sizes are in bytes.
const (
	maxURLLength  = 2048
	maxListLength = 64 << 10
	maxEndpoints  = 100
	maxNameLength = 512
	maxPathLength = 4096
	maxPEMSize    = 1 << 20
)

func isSeparator(r rune) bool { return r == ',' || r == ';' || textutil.IsInvisible(r) }

// trimValue removes white space, invisible characters, quotes and list separators from both ends of text.
func trimValue(text string) string {
	return strings.TrimFunc(text, func(r rune) bool { return isSeparator(r) || textutil.IsInvisibleOrQuote(r) })
}

// formatForStepName trims and redacts a caller's text, because a step's name is stored in the journal.
func formatForStepName(text string) string {
	text = trimValue(text)
	if len(text) > maxListLength {
		return "(invalid)"
	}
	return redact.String(text)
}

func validateMemberName(name string) error {
	switch {
	case len(name) > maxNameLength:
		return upgrade.BadInput("member name must be at most %d bytes, got %d", maxNameLength, len(name))
	case strings.ContainsAny(name, "=&%+"),
		strings.ContainsFunc(name, func(r rune) bool { return isSeparator(r) || !unicode.IsPrint(r) }):
		return upgrade.BadInput("member name %q is not valid in --initial-cluster: "+
			"it contains white space, a control character or one of =,&;%%+", name)
	}
	return nil
}

// trimPath is trimValue for a path, in which a comma or an unpaired quote is valid.
func trimPath(text string) string {
	text = strings.TrimFunc(text, textutil.IsInvisible)
	if inner := strings.TrimLeft(text, textutil.Quotes); inner != text && strings.TrimRight(inner, textutil.Quotes) != inner {
		return strings.TrimRight(inner, textutil.Quotes)
	}
	return text
}

// validatePath rejects a path that is unlikely to be the intended one. field is its name in the error.
func validatePath(field, path string) error {
	switch {
	case len(path) > maxPathLength:
		return upgrade.BadInput("%s must be at most %d bytes, got %d", field, maxPathLength, len(path))
	case strings.Contains(path, "-----BEGIN"): // The text may be a private key, so the error omits it.
		return upgrade.BadInput("%s must be a file path, got PEM text", field)
	case strings.ContainsFunc(path, unicode.IsControl):
		return upgrade.BadInput("%s %q contains a control character", field, path)
	case strings.HasPrefix(path, "~/"):
		return upgrade.BadInput("%s %q starts with an unexpanded ~", field, path).WithHint("use the absolute path")
	}
	return nil
}
