package testutil

import (
	"testing"

	"github.com/google/go-cmp/cmp"
)

// ExpectEqual reports an error, with a diff, if actual differs from expected. subject names the value.
func ExpectEqual[T any](tb testing.TB, subject string, expected, actual T) {
	tb.Helper()
	if diff := cmp.Diff(expected, actual); diff != "" {
		tb.Errorf("%s (-expected +actual):\n%s", subject, diff)
	}
}
