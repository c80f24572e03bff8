// Package redact masks credentials in external text, such as a server's log or a caller's error.
// It is a best-effort safeguard: the library's own code never puts a secret in a message.
package redact

import (
	"regexp"
	"slices"
	"strings"
)

const (
	// secretName is the end of the name of a flag, variable or key whose value is a credential.
	secretName = `(?:password|passwd|passphrase|secret|token|(?:certificate|secret|access|api)[-_]?key)`
	// fileError is how the operating system's common errors about a file begin.
	fileError = `(?:no such file|permission denied|is a directory|not a directory|file exists|file does not exist)`
	// quotedValue is a string in quotation marks, in shell, YAML or JSON.
	quotedValue = `"(?:[^"\\\n]|\\.)*"|'[^'\n]*'`
)

type rule struct {
	pattern     *regexp.Regexp
	replacement string
}

func newRule(pattern, replacement string) rule { return rule{regexp.MustCompile(pattern), replacement} }

// valueRules recognize a credential by its syntax.
var valueRules = []rule{
	newRule(`(?s)-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(-----END [A-Z ]*PRIVATE KEY-----|$)`, "***"),
	newRule(`(?s)(duplicate name ".*?") in list: .*`, "$1"),    // client-go appends every user of the kubeconfig.
	newRule(`(://[^\s:/@]*:)\S*@`, "$1***@"),                   // URL
	newRule(`([\w.-]+:)[^\s/]\S*(@(?:tcp|unix)\()`, "$1***$2"), // MySQL DSN
	newRule(`\b(Bearer )[\w.~+/=-]{8,}`, "$1***"),
	newRule(`\beyJ[\w-]+\.[\w-]+\.[\w-]+`, "***"),   // JSON web token
	newRule(`\bK10[0-9a-f]{64}::\S+`, "***"),        // k3s token
	newRule(`\b[a-z0-9]{6}\.[a-z0-9]{16}\b`, "***"), // bootstrap token
}

// nameRules recognize a credential by the name before it. They are slow, so String applies them only to a text that
// contains one of nameKeywords. No rule may match a text without one.
var nameRules = []rule{
	// NAME=VALUE
	newRule(`(?i)(`+secretName+`=)(?:`+quotedValue+`|[^\s&"]+)`, "$1***"),
	// --NAME VALUE
	newRule(`(?i)(--[\w-]*`+secretName+`[ \t]+)(?:`+quotedValue+`|[^\s-]\S*)`, "$1***"),
	// --user USER:PASSWORD
	newRule(`((?:--user[= \t]|\s-u[ \t])[ \t]*)(?:("[^\s:"]+:)[^"\n]*(")|('[^\s:']+:)[^'\n]*(')|([^\s:]+:)\S+)`,
		"$1$2$4$6***$3$5"),
	// "NAME": "VALUE"
	newRule(`(?i)(`+secretName+`": *")(?:[^"\\\n]|\\.)+`, "$1***"),
	// client-key-data in a kubeconfig
	newRule(`(?i)(key-data"?: *"?)[^\s"]+`, "$1***"),
	// NAME: VALUE inside a line. A colon also joins wrapped errors, as in "read token: unexpected EOF", so the value must
	// be quoted, contain a digit, or be the last word of its clause.
	newRule(`(?im)([\s{,("'][\w.-]*`+secretName+`:[ \t]+)`+
		`(?:`+quotedValue+`|[^\s,}]*\d[^\s,}]*|[^\s,}]+([,}]|[ \t\r]*$| \[))`, "$1***$2"),
}

var (
	// yamlLine matches NAME: VALUE at the start of a line. Its value is the whole rest of the line, as in YAML.
	yamlLine = regexp.MustCompile(`(?im)^([ \t]*(?:- )?[\w.-]*` + secretName + `:[ \t]+)\S[^\r\n]*`)
	// fileErrorLine matches a yamlLine that is an error about a file with such a name, as in "token: no such file".
	fileErrorLine    = regexp.MustCompile(`^[\w.-]+: ` + fileError)
	secretNameSuffix = regexp.MustCompile(`(?i)` + secretName + `$`)
)

var nameKeywords = []string{"pass", "secret", "token", "key", "-u"}

// String returns text with everything that looks like a credential masked. Applying it twice changes nothing further.
func String(text string) string {
	text = applyRules(valueRules, text)
	lowercase := strings.ToLower(text)
	if !slices.ContainsFunc(nameKeywords, func(keyword string) bool { return strings.Contains(lowercase, keyword) }) {
		return text
	}
	return yamlLine.ReplaceAllStringFunc(applyRules(nameRules, text), func(line string) string {
		if fileErrorLine.MatchString(line) {
			return line
		}
		return yamlLine.ReplaceAllString(line, "$1***")
	})
}

// FormatSubject returns subject for use in "subject: message". It quotes a subject such as a file named token if
// [String] would otherwise mask message as its value. Only the caller knows that subject is not a YAML key.
func FormatSubject(subject, message string) string {
	if secretNameSuffix.MatchString(subject) && String(subject+": "+message) != subject+": "+String(message) {
		return "'" + subject + "'" // Double quotes would make it a JSON key.
	}
	return subject
}

func applyRules(rules []rule, text string) string {
	for _, r := range rules {
		text = r.pattern.ReplaceAllString(text, r.replacement)
	}
	return text
}
