// Package transcript records the events of a pipeline and compares them with a golden file.
//
//	recorder := transcript.New()
//	pipeline.OnEvent = recorder.RecordEvent
//	recorder.RecordResult(pipeline.Run(ctx))
//	recorder.Compare(t, "success") // testdata/success.txt
//
// Run the test with -update to rewrite the file.
//
// A transcript must not depend on timing. It therefore omits waiting and progress events and the warnings in a
// step's message, shows a retried action once, and replaces generated values with placeholders such as <run-id>.
package transcript

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	gocmp "github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

var update = flag.Bool("update", false, "rewrite the golden transcripts in testdata")

// tempRoot is the directory in which [testing.T.TempDir] creates its directories.
var tempRoot = filepath.Clean(cmp.Or(os.Getenv("GOTMPDIR"), os.TempDir()))

type replacement struct {
	pattern  *regexp.Regexp
	template string
}

// defaultReplacements are applied in order, after those of [Recorder.Replace].
var defaultReplacements = []replacement{
	{regexp.MustCompile(`(?s); warning: .*`), ""},
	{regexp.MustCompile(regexp.QuoteMeta(tempRoot) + `/[^/\s]*\d{4,}(/\d{3}\b)?`), "<tmp>"},
	{regexp.MustCompile(`\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)`), "<time>"},
	{regexp.MustCompile(`\b[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}\b`), "<uid>"},
	{regexp.MustCompile(`\b[0-9a-f]{64}\b`), "<sha256>"},
	{regexp.MustCompile(`[A-Z2-7]{26}`), "<run-id>"},
	// etcd prints a 64-bit ID without leading zeros. One in 2^32 has fewer than 9 digits.
	{regexp.MustCompile(`\b[0-9a-f]{9,16}\b`), "<id>"},
	{regexp.MustCompile(`(\d+\.\d+\.\d+\.\d+|localhost|\]):\d+`), "${1}:<port>"},
	{regexp.MustCompile(`\brevision \d+`), "revision <n>"},
	{regexp.MustCompile(`\b\d+(\.\d+)? ?(bytes|[kKMGT]?i?B)\b`), "<size>"},
	{regexp.MustCompile(`(^|[\s(])(\d+(\.\d+)?(h|ms|m|s|µs|ns))+\b`), "${1}<duration>"},
}

// Recorder collects the transcript of one run, which may span several calls of Run or Tick.
// It is safe for concurrent use. Its rules apply when the transcript is formatted, so they can be added at any time.
type Recorder struct {
	mu           sync.Mutex
	entries      []entry
	replacements []replacement
	omitted      []*regexp.Regexp
	unordered    []*regexp.Regexp
}

// entry is one line of a transcript. The event is zero for a comment or a result.
type entry struct {
	event upgrade.Event
	text  string
}

// New returns an empty Recorder.
func New() *Recorder { return new(Recorder) }

// RecordEvent is the callback for [upgrade.Pipeline.OnEvent].
func (r *Recorder) RecordEvent(event upgrade.Event) {
	if event.Kind != upgrade.EventWaiting && event.Kind != upgrade.EventProgress {
		r.appendEntry(entry{event, event.String()})
	}
}

// RecordComment records something that the test did, such as killing the runner.
// An action that is repeated after a comment is shown again.
func (r *Recorder) RecordComment(text string) { r.appendEntry(entry{text: "# " + text}) }

// RecordResult records the class and reason of the run's error, or its success if err is nil.
func (r *Recorder) RecordResult(err error) {
	result := "succeeded"
	if classified := upgrade.AsError(err); classified != nil {
		result = fmt.Sprintf("%s [%s]", classified.Class, classified.Reason)
	}
	r.appendEntry(entry{text: "=> " + result})
}

func (r *Recorder) appendEntry(e entry) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.entries = append(r.entries, e)
}

// Replace replaces the matches of the regular expression pattern with template, as in [regexp.Regexp.ReplaceAllString].
func (r *Recorder) Replace(pattern, template string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.replacements = append(r.replacements, replacement{regexp.MustCompile(pattern), template})
}

// Omit drops the lines that match the regular expression pattern after all replacements.
// Use it for an action that only some runs need, such as a leadership transfer.
func (r *Recorder) Omit(pattern string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.omitted = append(r.omitted, regexp.MustCompile(pattern))
}

// Sort sorts each sequence of adjacent lines that match the regular expression pattern after all replacements.
// Use it for actions in no defined order, such as those of an [upgrade.Together].
func (r *Recorder) Sort(pattern string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unordered = append(r.unordered, regexp.MustCompile(pattern))
}

// String returns the normalised transcript.
func (r *Recorder) String() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	var lines []string
	var previous upgrade.Event
	stepStart := 0 // The index in lines at which the current step began its current phase.
	for _, e := range r.entries {
		if e.event.Step != previous.Step || e.event.Phase != previous.Phase || e.event.Kind == "" {
			stepStart = len(lines)
		}
		previous = e.event
		line := e.text
		for _, rule := range slices.Concat(r.replacements, defaultReplacements) {
			line = rule.pattern.ReplaceAllString(line, rule.template)
		}
		isOmitted := slices.ContainsFunc(r.omitted, func(pattern *regexp.Regexp) bool { return pattern.MatchString(line) })
		if isRetry := slices.Contains(lines[stepStart:], line); !isRetry && !isOmitted {
			lines = append(lines, line)
		}
	}
	for _, pattern := range r.unordered {
		sortAdjacentMatches(lines, pattern)
	}
	return strings.Join(lines, "\n") + "\n"
}

func sortAdjacentMatches(lines []string, pattern *regexp.Regexp) {
	start := 0
	for end := range len(lines) + 1 {
		if end == len(lines) || !pattern.MatchString(lines[end]) {
			slices.Sort(lines[start:end])
			start = end + 1
		}
	}
}

// Compare fails the test if the transcript differs from testdata/name.txt. With -update it writes that file instead,
// unless the test has already failed.
func (r *Recorder) Compare(tb testing.TB, name string) {
	tb.Helper()
	path, actual := filepath.Join("testdata", name+".txt"), r.String()
	if *update && !tb.Failed() {
		testutil.NoError(tb, os.MkdirAll(filepath.Dir(path), 0o750))
		testutil.NoError(tb, os.WriteFile(path, []byte(actual), 0o600))
		return
	}
	expected, err := os.ReadFile(path)
	if err != nil {
		tb.Errorf("%v; run the test with -update to create the file", err)
	} else if diff := gocmp.Diff(strings.Split(string(expected), "\n"), strings.Split(actual, "\n")); diff != "" {
		tb.Errorf("transcript differs from %s; run the test with -update to accept it (-expected +actual):\n%s", path, diff)
	}
}
