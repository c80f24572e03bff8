package k3sconfig

import (
	"iter"
	"regexp"
	"strings"
)

// parseAssignments yields the KEY=value lines of a unit or an environment file.
// It replaces a backslash at the end of a line, and the line break, with continuationSeparator.
func parseAssignments(text, continuationSeparator string) iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		var pending string
		for line := range strings.Lines(text + "\n\n") {
			line = strings.TrimSpace(line)
			if strings.HasPrefix(line, "#") || strings.HasPrefix(line, ";") {
				continue
			}
			if start, isContinued := strings.CutSuffix(line, `\`); isContinued {
				pending += start + continuationSeparator
				continue
			}
			key, value, isAssignment := strings.Cut(pending+line, "=")
			if pending = ""; isAssignment && !yield(strings.TrimSpace(key), strings.TrimSpace(value)) {
				return
			}
		}
	}
}

var (
	wordPattern = regexp.MustCompile(`(?s)(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|[^\s\\])+`)
	// quotedPattern matches a quoted part of a word, or an escaped character.
	quotedPattern         = regexp.MustCompile(`(?s)'[^']*'|"(?:[^"\\]|\\.)*"|\\.`)
	doubleQuotedEscapes   = strings.NewReplacer(`\"`, `"`, `\\`, `\`, `\$`, `$`, "\\`", "`")
	escapePattern         = regexp.MustCompile(`\\(.)`)
	wordVariablePattern   = regexp.MustCompile(`^\$\w+$`)
	inlineVariablePattern = regexp.MustCompile(`\$\$|\$\{\w+\}`)
)

// splitWords splits text at unquoted white space, and removes the quotes and escapes.
func splitWords(text string) []string {
	words := wordPattern.FindAllString(text, -1)
	for i, word := range words {
		words[i] = removeQuotes(word)
	}
	return words
}

func removeQuotes(word string) string {
	return quotedPattern.ReplaceAllStringFunc(word, func(part string) string {
		switch part[0] {
		case '\'':
			return part[1 : len(part)-1]
		case '"':
			return doubleQuotedEscapes.Replace(part[1 : len(part)-1])
		}
		return part[1:]
	})
}

// unquoteValue decodes a value of an environment file. Quotes are literal in a value that does not start with one.
func unquoteValue(value string) string {
	if strings.HasPrefix(value, `'`) || strings.HasPrefix(value, `"`) {
		return removeQuotes(value)
	}
	return escapePattern.ReplaceAllString(value, "$1")
}

// expandVariables applies systemd's rules: the word $NAME becomes any number of words, and ${NAME} is replaced in place.
func expandVariables(words []string, environment map[string]string) (expanded []string) {
	for _, word := range words {
		if wordVariablePattern.MatchString(word) {
			expanded = append(expanded, splitWords(environment[word[1:]])...)
			continue
		}
		expanded = append(expanded, inlineVariablePattern.ReplaceAllStringFunc(word, func(reference string) string {
			if reference == "$$" {
				return "$"
			}
			return environment[strings.Trim(reference, "${}")]
		}))
	}
	return expanded
}
