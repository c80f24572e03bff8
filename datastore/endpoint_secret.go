package datastore

import (
	"errors"
	"net/url"
	"regexp"
	"strings"
)

var (
	secretAssignmentPattern = regexp.MustCompile(`(?i)(pass(word|wd|phrase)?|pwd)\s*=`)
	// embeddedParameterPattern matches a parameter inside a host, database or user name.
	embeddedParameterPattern = regexp.MustCompile(`[&;?,\s]\s*\w+\s*=`)

	errWrongSeparator = errors.New(`a parameter has the wrong separator; use "?" before the first parameter and "&" before the others`)
)

// checkNoMisplacedSecret rejects an endpoint in which a wrong separator has made a password part of a name or of another
// parameter. Names appear in messages and journals, and servers quote an invalid parameter in their errors.
func checkNoMisplacedSecret(e Endpoint) error {
	for _, name := range []string{e.Address, e.Database, e.User} {
		if containsSecretAssignment(name) || (e.Engine != SQLite && embeddedParameterPattern.MatchString(name)) {
			return errWrongSeparator
		}
	}
	if e.Engine == SQLite {
		return nil
	}
	// A MySQL password is not escaped, and may contain a question mark.
	dsn := e.DSN()
	if e.Engine == MySQL {
		_, dsn, _ = strings.CutLast(dsn, "/")
	}
	_, query, _ := strings.Cut(dsn, "?")
	for param := range strings.SplitSeq(query, "&") {
		key, value, _ := strings.Cut(param, "=")
		switch {
		case e.Engine == PostgreSQL && (key == "password" || key == "sslpassword"):
		case containsSecretAssignment(value) || containsSecretAssignment(key):
			return errWrongSeparator
		case containsSecretAssignment(key + "="):
			return errors.New("the driver has no such password parameter; put the password after the user name and a colon")
		}
	}
	return nil
}

// containsSecretAssignment searches text both literally and percent-decoded.
func containsSecretAssignment(text string) bool {
	decoded, _ := url.QueryUnescape(text)
	return secretAssignmentPattern.MatchString(text) || secretAssignmentPattern.MatchString(decoded)
}
