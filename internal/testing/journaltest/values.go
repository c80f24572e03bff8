package journaltest

import (
	"regexp"
	"strings"
)

// valueKind is a kind of value that is specific to a test environment.
type valueKind struct {
	name, pattern string
	// isIdentifier means that all occurrences of a stored value must map to the same current value.
	isIdentifier bool
}

// valueKinds lists every kind of value that may differ between a stored string and a current one.
// Earlier kinds take precedence.
var valueKinds = []valueKind{
	{name: "temporary directory", pattern: `(?:/[\w.-]+)+/Test[^/\s"]*\d/\d{3}`},
	{name: "host", pattern: `"host":"[^"]*"`},
	{name: "time", pattern: `\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d)`},
	{name: "interim mark", pattern: `[A-Z2-7]{8}-\d+-\d+`},
	{name: "milliseconds", pattern: `\b\d{12,13}$`},
	{name: "address", pattern: `\d+\.\d+\.\d+\.\d+(?::\d+)?`},
	{name: "version", pattern: `\d+\.\d+(?:\.\d+)?`},
	{name: "run ID", pattern: `[A-Z2-7]{26}`, isIdentifier: true},
	{name: "UID", pattern: `\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b`, isIdentifier: true},
	{name: "digest", pattern: `\b[0-9a-f]{64}\b`, isIdentifier: true},
	{name: "etcd ID", pattern: `\b[0-9a-f]{13,16}\b`, isIdentifier: true},
	{name: "short digest", pattern: `\b[0-9a-f]{12}\b`, isIdentifier: true},
}

// valuePattern has one group for each of valueKinds.
var valuePattern = func() *regexp.Regexp {
	var groups []string
	for _, kind := range valueKinds {
		groups = append(groups, "("+kind.pattern+")")
	}
	return regexp.MustCompile(strings.Join(groups, "|"))
}()

// replaceValues replaces each environment-specific value in text with the result of replace.
func replaceValues(text string, replace func(kind valueKind, value string) string) string {
	var result strings.Builder
	end := 0
	for _, match := range valuePattern.FindAllStringSubmatchIndex(text, -1) {
		for index, kind := range valueKinds {
			if match[2*index+2] >= 0 {
				result.WriteString(text[end:match[0]] + replace(kind, text[match[0]:match[1]]))
			}
		}
		end = match[1]
	}
	return result.String() + text[end:]
}

// maskValues replaces each environment-specific value in text with the name of its kind.
func maskValues(text string) string {
	return replaceValues(text, func(kind valueKind, _ string) string { return "<" + kind.name + ">" })
}
