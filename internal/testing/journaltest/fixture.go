package journaltest

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// recordVariable is the environment variable that makes a test write the parts
// of its fixture that are missing. It never replaces a part.
const recordVariable = "QUORATE_RECORD_JOURNALS"

// runRecord is the part of a journal from which checkpoints and names are read.
type runRecord struct {
	Phase     upgrade.Phase
	StepIndex int       `json:"current"`
	Lease     *struct{} `json:"acting"`
	Steps     []struct {
		Name     string
		Attempts []upgrade.Attempt
	}
}

func (r *Run) parseRun(data []byte) runRecord {
	r.t.Helper()
	var journal struct{ Run runRecord }
	if err := json.Unmarshal(data, &journal); err != nil || len(journal.Run.Steps) == 0 {
		r.t.Fatalf("the journal has no run.steps (%v):\n%s", err, data)
	}
	return journal.Run
}

func (r *Run) fixturePath(extension string) string {
	return filepath.Join("testdata", "journals", r.scenario.Fixture+extension)
}

// readFixture returns the content of a fixture's file, or nil if it does not exist.
func (r *Run) readFixture(extension string) []byte {
	r.t.Helper()
	data, err := os.ReadFile(r.fixturePath(extension))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		r.t.Fatal(err)
	}
	return data
}

// recordFixture writes a file that lacks the named part, or fails the test if recording is off.
func (r *Run) recordFixture(extension, part string, data []byte) {
	r.t.Helper()
	path := r.fixturePath(extension)
	if os.Getenv(recordVariable) == "" {
		r.t.Fatalf("%s lacks %s; record it with %s=1 and the code of its release", path, part, recordVariable)
	}
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, data, 0o644)); err != nil {
		r.t.Fatal(err)
	}
}

func (r *Run) loadStoredJournal(current []byte) []byte {
	r.t.Helper()
	if stored := r.readFixture(".json"); stored != nil {
		return stored
	}
	r.recordFixture(".json", "a journal", current)
	return current
}

func (r *Run) listArtifacts() []string {
	if r.scenario.Artifacts == nil {
		return nil
	}
	return r.scenario.Artifacts()
}

// listActions returns one line for each action of the run, and one for each key of its memo.
func (r *Run) listActions(run runRecord) (lines []string) {
	for _, step := range run.Steps {
		for _, attempt := range step.Attempts {
			if r.scenario.isOptional(attempt.ID) {
				continue
			}
			action := fmt.Sprintf("step [%s] action [%s]", step.Name, attempt.ID)
			lines = append(lines, action)
			for _, key := range slices.Sorted(maps.Keys(attempt.Memo)) {
				lines = append(lines, fmt.Sprintf("%s memo [%s]", action, key))
			}
		}
	}
	return lines
}

func (s Scenario) isOptional(actionID string) bool {
	return s.OptionalActions != nil && s.OptionalActions.MatchString(actionID)
}

// checkNames fails the test unless current has every line of the section in
// the fixture's text file. It returns the lines that only current has.
func (r *Run) checkNames(section string, current []string) (added []string) {
	r.t.Helper()
	text, header := string(r.readFixture(".txt")), "# "+section+"\n"
	_, body, found := strings.Cut(text, header)
	if !found {
		text += header
		for _, line := range current {
			text += maskValues(line) + "\n"
		}
		r.recordFixture(".txt", "section "+section, []byte(text))
		return nil
	}
	added = slices.Clone(current)
	var missing []string
	for line := range strings.Lines(body) {
		if strings.HasPrefix(line, "# ") {
			break
		}
		line = strings.TrimSuffix(line, "\n")
		if index := slices.IndexFunc(added, func(candidate string) bool {
			return maskValues(candidate) == line
		}); index >= 0 {
			added = slices.Delete(added, index, index+1)
		} else {
			missing = append(missing, line)
		}
	}
	if len(missing) > 0 {
		r.t.Fatalf("%s, section %q: the release stored these, and the current code does not:\n%s\n"+
			"only the current code stores:\n%s",
			r.fixturePath(".txt"), section, strings.Join(missing, "\n"), strings.Join(added, "\n"))
	}
	return added
}
