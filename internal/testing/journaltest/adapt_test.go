package journaltest

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

const storedRun = `{"id":"AAAAAAAAAAAAAAAAAAAAAAAAAA","saved":"2027-01-01T00:00:09Z",` +
	`"steps":[{"name":"swap","touched":true,"attempts":[` +
	`{"id":"stop 1111111111111111","started":"2027-01-01T00:00:01Z",` +
	`"memo":{"member":"1111111111111111","work":"{\"verb\":\"apply\"}"},"error":{"reason":"InUse"}}]}]}`

func encodeJournal(run string) []byte {
	return fmt.Appendf(nil, `{"format":1,"sha256":%q,"run":%s}`, computeChecksum([]byte(run)), run)
}

func TestAdaptJournal_SubstitutesValuesAndDropsAdditions(t *testing.T) {
	substituted := strings.NewReplacer("AAAA", "BBBB", "1111", "2222", "2027-", "2028-").Replace(storedRun)
	current := strings.NewReplacer(
		`"touched"`, `"newField":1,"touched"`, `"attempts":[`, `"attempts":[{"id":"new action"},`,
		`"member"`, `"newKey":"x","member"`, `{\"verb`, `{\"newTag\":true,\"verb`, "00:00:01Z", "00:00:05Z",
	).Replace(substituted)
	adapted, err := adaptJournal(encodeJournal(storedRun), encodeJournal(current), Scenario{})
	if err != nil {
		t.Fatal(err)
	}
	_, actual, err := decodeJournal(adapted)
	_, expected, _ := decodeJournal(encodeJournal(substituted))
	if diff := cmp.Diff(expected, actual); diff != "" || err != nil {
		t.Errorf("error %v; run (-expected +actual):\n%s", err, diff)
	}
}

func TestAdaptJournal_RejectsChanges(t *testing.T) {
	for _, change := range []struct{ from, to, expectedError string }{
		{`"swap"`, `"replace"`, `expected "swap", got "replace"`},
		{`"stop `, `"halt `, `action "stop <etcd ID>" is missing`},
		{`"member"`, `"memberID"`, `key "member" is missing`},
		{`"touched"`, `"changed"`, `key "touched" is missing`},
		{`verb`, `command`, `key "verb" is missing`},
		{`apply`, `node`, `expected "apply", got "node"`},
		{`InUse`, `Busy`, `expected "InUse", got "Busy"`},
		{`"member":"1111111111111111"`, `"member":"0x1111111111111111"`, `got "0x1111111111111111"`},
		{`"member":"1111`, `"member":"2222`, "maps to both"},
	} {
		_, err := adaptJournal(encodeJournal(storedRun),
			encodeJournal(strings.Replace(storedRun, change.from, change.to, 1)), Scenario{})
		if err == nil || !strings.Contains(err.Error(), change.expectedError) {
			t.Errorf("%s to %s: expected an error with %s, got %v", change.from, change.to, change.expectedError, err)
		}
	}
}

func TestAdaptJournal_KeepsOptionalAction(t *testing.T) {
	current := encodeJournal(strings.Replace(storedRun, `"stop `, `"halt `, 1))
	adapted, err := adaptJournal(encodeJournal(storedRun), current, Scenario{OptionalActions: regexp.MustCompile(`^stop `)})
	if err != nil || !strings.Contains(string(adapted), `"stop 1111111111111111"`) {
		t.Errorf("expected the stored action, got %s and error %v", adapted, err)
	}
}

func TestAdaptJournal_RejectsEditedFixture(t *testing.T) {
	edited := []byte(strings.Replace(string(encodeJournal(storedRun)), "swap", "replace", 1))
	if _, err := adaptJournal(edited, edited, Scenario{}); err == nil || !strings.Contains(err.Error(), "checksum") {
		t.Errorf("expected a checksum error, got %v", err)
	}
}
