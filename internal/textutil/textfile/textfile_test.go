package textfile_test

import (
	"bytes"
	"encoding/pem"
	"testing"

	"github.com/quorate-go/quorate/internal/textutil/textfile"
)

func TestDecode_ByteOrderMark(t *testing.T) {
	for input, expected := range map[string]string{
		"":                   "",
		"a\xff":              "a\xff",
		"\ufeffab":           "ab",
		"\xff\xfea\x00b\x00": "ab",
		"\xfe\xff\x00a\x00b": "ab",
		"\xff\xfea\x00b":     "a\ufffd",
	} {
		if actual := string(textfile.Decode([]byte(input))); actual != expected {
			t.Errorf("Decode(%q) = %q, expected %q", input, actual, expected)
		}
	}
}

func FuzzNormalizePEM_PreservesContent(f *testing.F) {
	f.Add([]byte("content"), "# a comment\n")
	f.Add([]byte{}, "-----BEGIN X-----\n!\n-----END X-----")
	f.Fuzz(func(t *testing.T, content []byte, prefix string) {
		block := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: content})
		first, err := textfile.NormalizePEM(append([]byte(prefix), block...))
		if err != nil {
			return
		}
		if second, err := textfile.NormalizePEM(first); !bytes.HasSuffix(first, block) || err != nil || !bytes.Equal(first, second) {
			t.Fatalf("prefix %q, block %q: first result %q, second result %q, %v", prefix, block, first, second, err)
		}
	})
}
