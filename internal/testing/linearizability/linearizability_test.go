package linearizability

import (
	"math"
	"testing"

	"github.com/anishathalye/porcupine"
)

func newWrite(value string, call, end int64) porcupine.Operation {
	return porcupine.Operation{Input: request{isWrite: true, value: value}, Call: call, Return: end}
}

func newRead(value string, call, end int64) porcupine.Operation {
	return porcupine.Operation{Input: request{}, Output: value, Call: call, Return: end}
}

func TestHistory_Check(t *testing.T) {
	const noReply = math.MaxInt64
	for name, test := range map[string]struct {
		history        History
		isLinearizable bool
	}{
		"concurrent writes":          {History{newWrite("a", 0, 3), newWrite("b", 1, 2), newRead("a", 4, 5)}, true},
		"late write without a reply": {History{newWrite("a", 0, noReply), newWrite("b", 1, 2), newRead("a", 4, 5)}, true},
		"lost write without a reply": {History{newWrite("a", 0, 1), newWrite("b", 2, noReply), newRead("a", 4, 5)}, true},
		"stale read":                 {History{newWrite("a", 0, 1), newWrite("b", 2, 3), newRead("a", 4, 5)}, false},
		"lost key":                   {History{newWrite("a", 0, 1), newRead("", 2, 3)}, false},
		"reverted write": {History{
			newWrite("a", 0, 1), newWrite("b", 2, noReply), newRead("b", 3, 4), newRead("a", 5, 6),
		}, false},
	} {
		if err := test.history.Check(); (err == nil) != test.isLinearizable {
			t.Errorf("%s: Check returned %v, expected linearizable: %t", name, err, test.isLinearizable)
		}
	}
}
