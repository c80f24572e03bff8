package skew_test

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/skew"
)

func TestCheckEndOfLife(t *testing.T) {
	lastDay := time.Date(2027, time.June, 28, 23, 59, 0, 0, time.UTC)
	extended := skew.Policy{Extra: skew.Tables{EndOfLife: []skew.EndOfLife{{Version: mustParse("1.36"), Date: lastDay.AddDate(1, 0, 0)}}}}
	for name, tc := range map[string]struct {
		policy   skew.Policy
		version  string
		now      time.Time
		expected string
	}{
		"last day":         {skew.Policy{}, "1.36.8", lastDay, ""},
		"next day":         {skew.Policy{}, "1.36.8", lastDay.Add(time.Minute), "warning EndOfLife Kubernetes v1.36"},
		"extended support": {extended, "1.36.8", lastDay.Add(time.Minute), ""},
		"not in the table": {skew.Policy{}, "1.99.0", lastDay, ""},
		"unknown version":  {skew.Policy{}, "", lastDay, ""},
	} {
		if diff := cmp.Diff(tc.expected, summarizeFindings(tc.policy.CheckEndOfLife(mustParse(tc.version), tc.now))); diff != "" {
			t.Errorf("%s: %s", name, diff)
		}
	}
}

// A new file in releases raises NewestKubernetes, so the hand-written tables must follow.
func TestTables_EndOfLifeReachesNewestRelease(t *testing.T) {
	tables := skew.Policy{}.Tables()
	if last := tables.EndOfLife[len(tables.EndOfLife)-1].Version; last != tables.NewestKubernetes {
		t.Errorf("the last end-of-life date is for %s, expected %s", last, tables.NewestKubernetes)
	}
}

func TestTables_ReturnsCopy(t *testing.T) {
	skew.Policy{}.Tables().Gates[0].Name = "Modified"
	if (skew.Policy{}).Tables().Gates[0].Name == "Modified" {
		t.Error("a caller modified the built-in table")
	}
}
