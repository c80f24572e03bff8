package textutil_test

import (
	"testing"

	"github.com/quorate-go/quorate/internal/textutil"
)

func TestTrim_RemovesQuotesAndInvisibleCharacters(t *testing.T) {
	for _, text := range []string{"a 'b' c", "\ufeff\" a 'b' c\"\r\n", "\u200b“a 'b' c”\u00a0", "«a 'b' c»", "`a 'b' c'"} {
		if got := textutil.Trim(text); got != "a 'b' c" {
			t.Errorf("Trim(%q) = %q", text, got)
		}
	}
}
