package journaltest

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"
)

type object = map[string]any

// envelope is the outer object of a journal's snapshot.
type envelope struct {
	Format int             `json:"format"`
	SHA256 string          `json:"sha256"`
	Run    json.RawMessage `json:"run"`
}

var (
	// retainedFields keep their stored values: they are text for the operator, or depend on timing.
	retainedFields = []string{
		"displayName", "summary", "message", "hint", "subject", "noReturn", "forwardOnly", "undone", "count", "failures",
		"runner",
	}
	// timeFields are all moved by one offset, which preserves their order.
	timeFields = []string{"first", "started", "saved", "resumed"}
)

// adapter rewrites a stored run for the test environment in which a current run has reached the same action.
type adapter struct {
	scenario   Scenario
	timeOffset time.Duration
	// identifiers maps stored identifiers to current ones.
	identifiers map[string]string
	errs        []error
}

// adaptJournal returns the stored journal with the environment-specific values of the current one.
// It fails if the stored journal has a field, an action or another value that the current one lacks.
func adaptJournal(stored, current []byte, scenario Scenario) ([]byte, error) {
	format, storedRun, storedErr := decodeJournal(stored)
	_, currentRun, currentErr := decodeJournal(current)
	if err := errors.Join(storedErr, currentErr); err != nil {
		return nil, err
	}
	a := adapter{scenario: scenario, identifiers: map[string]string{}}
	a.timeOffset = a.parseTime("run.saved", currentRun["saved"]).Sub(a.parseTime("run.saved", storedRun["saved"]))
	run, err := json.Marshal(a.adaptRecord("run", storedRun, currentRun))
	if err := errors.Join(append(a.errs, err)...); err != nil {
		return nil, err
	}
	return json.Marshal(envelope{Format: format, SHA256: computeChecksum(run), Run: run})
}

func computeChecksum(compactRun []byte) string { return fmt.Sprintf("%x", sha256.Sum256(compactRun)) }

// decodeJournal verifies the checksum, so that an edited fixture is rejected.
func decodeJournal(data []byte) (format int, run object, err error) {
	var journal envelope
	var compact bytes.Buffer
	if err := json.Unmarshal(data, &journal); err != nil {
		return 0, nil, err
	}
	if err := errors.Join(json.Compact(&compact, journal.Run), json.Unmarshal(journal.Run, &run)); err != nil {
		return 0, nil, err
	}
	if checksum := computeChecksum(compact.Bytes()); checksum != journal.SHA256 {
		return 0, nil, fmt.Errorf("sha256 is %q, but the checksum of run is %q", journal.SHA256, checksum)
	}
	return journal.Format, run, nil
}

func (a *adapter) reportf(path, format string, args ...any) {
	a.errs = append(a.errs, fmt.Errorf("%s: %s", path, fmt.Sprintf(format, args...)))
}

func (a *adapter) parseTime(path string, value any) time.Time {
	parsed, err := time.Parse(time.RFC3339Nano, fmt.Sprint(value))
	if err != nil {
		a.reportf(path, "%v", err)
	}
	return parsed
}

// adaptFields calls adapt for each field of the stored object. Fields that only the current object has are dropped.
func (a *adapter) adaptFields(
	path string, stored, current any, adapt func(path, key string, stored, current any) any,
) object {
	storedFields, _ := stored.(object)
	currentFields, _ := current.(object)
	result := object{}
	for _, key := range slices.Sorted(maps.Keys(storedFields)) {
		if value, ok := currentFields[key]; ok {
			result[key] = adapt(path+"."+key, key, storedFields[key], value)
		} else {
			a.reportf(path, "key %q is missing; the current keys are %q", key, slices.Sorted(maps.Keys(currentFields)))
		}
	}
	return result
}

// adaptRecord adapts an object that the runner defines: a run, a step, an attempt or an error.
func (a *adapter) adaptRecord(path string, stored, current any) any {
	return a.adaptFields(path, stored, current, func(path, key string, stored, current any) any {
		switch {
		case slices.Contains(retainedFields, key):
			return stored
		case slices.Contains(timeFields, key):
			return a.parseTime(path, stored).Add(a.timeOffset)
		case key == "steps":
			return a.adaptList(path, stored, current, a.adaptRecord)
		case key == "attempts":
			return a.adaptAttempts(path, stored, current)
		case key == "memo":
			return a.adaptFields(path, stored, current, a.adaptMemoValue)
		case key == "error" || key == "failure" || key == "left":
			return a.adaptRecord(path, stored, current)
		}
		return a.adaptValue(path, stored, current)
	})
}

func (a *adapter) adaptList(
	path string, stored, current any, adapt func(path string, stored, current any) any,
) (result []any) {
	storedItems, _ := stored.([]any)
	currentItems, _ := current.([]any)
	if len(storedItems) != len(currentItems) {
		a.reportf(path, "expected %d items, got %d", len(storedItems), len(currentItems))
		return storedItems
	}
	result = make([]any, len(storedItems))
	for index := range storedItems {
		result[index] = adapt(fmt.Sprintf("%s[%d]", path, index), storedItems[index], currentItems[index])
	}
	return result
}

// adaptAttempts pairs attempts by their action IDs. Attempts that only the current step has are dropped.
func (a *adapter) adaptAttempts(path string, stored, current any) (result []any) {
	storedAttempts, _ := stored.([]any)
	unpaired, _ := current.([]any)
	maskID := func(attempt any) string {
		fields, _ := attempt.(object)
		return maskValues(fmt.Sprint(fields["id"]))
	}
	for _, attempt := range storedAttempts {
		id := maskID(attempt)
		attemptPath := fmt.Sprintf("%s[%q]", path, id)
		switch index := slices.IndexFunc(unpaired, func(candidate any) bool { return maskID(candidate) == id }); {
		case index >= 0:
			result = append(result, a.adaptRecord(attemptPath, attempt, unpaired[index]))
			unpaired = slices.Delete(unpaired, index, index+1)
		case a.scenario.isOptional(id):
			// No current values exist, so only its times change.
			timeShifter := adapter{timeOffset: a.timeOffset, identifiers: map[string]string{}}
			result = append(result, timeShifter.adaptRecord(attemptPath, attempt, attempt))
		default:
			a.reportf(path, "action %q is missing", id)
		}
	}
	return result
}

// adaptMemoValue adapts a memo's value. One that is a JSON object is adapted field by field.
func (a *adapter) adaptMemoValue(path, key string, stored, current any) any {
	if slices.Contains(a.scenario.OpaqueMemoKeys, key) {
		return current
	}
	var storedFields, currentFields object
	if json.Unmarshal(fmt.Append(nil, stored), &storedFields) != nil ||
		json.Unmarshal(fmt.Append(nil, current), &currentFields) != nil {
		return a.adaptValue(path, stored, current)
	}
	text, err := json.Marshal(a.adaptValue(path, storedFields, currentFields))
	if err != nil {
		a.reportf(path, "%v", err)
	}
	return string(text)
}

func (a *adapter) adaptValue(path string, stored, current any) any {
	switch stored := stored.(type) {
	case object:
		return a.adaptFields(path, stored, current, func(path, _ string, stored, current any) any {
			return a.adaptValue(path, stored, current)
		})
	case []any:
		return a.adaptList(path, stored, current, a.adaptValue)
	case string:
		if current, ok := current.(string); ok && maskValues(stored) == maskValues(current) {
			return a.substituteValues(path, stored, current)
		}
	}
	if stored != current {
		a.reportf(path, "expected %#v, got %#v", stored, current)
	}
	return stored
}

// substituteValues returns stored with the environment-specific values of current.
// Both strings must have the same kinds of value in the same order.
func (a *adapter) substituteValues(path, stored, current string) string {
	values := valuePattern.FindAllString(current, -1)
	return replaceValues(stored, func(kind valueKind, storedValue string) string {
		value := values[0]
		values = values[1:]
		if !kind.isIdentifier {
			return value
		}
		if earlier, isMapped := a.identifiers[storedValue]; isMapped && earlier != value {
			a.reportf(path, "%s %s maps to both %s and %s", kind.name, storedValue, earlier, value)
		}
		a.identifiers[storedValue] = value
		return value
	})
}
