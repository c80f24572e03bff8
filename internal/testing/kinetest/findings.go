package kinetest

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/quorate-go/quorate/upgrade"
)

// AssertFindings fails the test unless the set of reasons in actual equals expected and each finding has a hint.
func AssertFindings(tb testing.TB, actual upgrade.Findings, expected ...upgrade.Reason) {
	tb.Helper()
	var reasons []upgrade.Reason
	for _, f := range actual {
		if !slices.Contains(reasons, f.Reason) {
			reasons = append(reasons, f.Reason)
		}
		if f.Hint == "" {
			tb.Errorf("no hint in %s", f)
		}
	}
	sorted := cmpopts.SortSlices(func(a, b upgrade.Reason) bool { return a < b })
	if diff := cmp.Diff(expected, reasons, sorted, cmpopts.EquateEmpty()); diff != "" {
		tb.Errorf("findings (-expected +got):\n%s%s", diff, actual)
	}
}
