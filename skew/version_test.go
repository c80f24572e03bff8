package skew_test

import (
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
)

func TestVersion_Matches(t *testing.T) {
	for _, test := range []struct {
		reported, target string
		expected         bool
	}{
		{"v1.37.4", "v1.37.4", true},
		{"v1.37.3", "v1.37.4", false},
		{"v1.37.4-rc.1", "v1.37.4", false},
		{"v1.37.4+k3s1", "v1.37.4", true},
		{"v1.37.4+k3s1", "v1.37.4-k3s1", true},
		{"v1.37.4+vendor.1", "v1.37.4-vendor.1", true},
		{"v1.37.4+k3s1", "v1.37.4+k3s2", false},
		{"v1.37.4", "v1.37.4+k3s1", false},
		{"v1.37.4+k3s1", "1.37", true},
		{"v1.36.4", "1.37", false},
		{"1.37", "v1.37.0", false},
		{"3.6.5", "3.6.5", true},
		{"3.6.5", "v1.6.5", false},
		{"", "v1.37.4", false},
		{"v1.37.4", "", false},
		{"", "", false},
	} {
		var reported, target skew.Version
		testutil.NoError(t, reported.UnmarshalText([]byte(test.reported)))
		testutil.NoError(t, target.UnmarshalText([]byte(test.target)))
		if actual := reported.Matches(target); actual != test.expected {
			t.Errorf("%q.Matches(%q) = %t, expected %t", test.reported, test.target, actual, test.expected)
		}
	}
}
