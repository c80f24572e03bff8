package datastore

import (
	"strings"
	"testing"
)

func FuzzParseTokenPassword(f *testing.F) {
	for _, token := range []string{"a:b", "K10abc::server:p:w", "K10u:p", "K10", `"p"`, "token: p"} {
		f.Add(token)
	}
	f.Fuzz(func(t *testing.T, token string) {
		password, err := parseTokenPassword(token)
		if err != nil {
			return
		}
		if password == "" || !strings.HasSuffix(trimInput(token), password) {
			t.Errorf("%q is not a suffix of the token", password)
		}
		if actual, err := parseTokenPassword(token + "\r\n"); actual != password && len(token)+2 <= maxInputSize {
			t.Errorf("with a line ending, got %q, %v; expected %q", actual, err, password)
		}
	})
}
