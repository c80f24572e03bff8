package datastore

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
)

// Decoding selects how [ParseEndpoint] treats percent signs. Kine 0.18 percent-decodes everything after the scheme
// before it parses it, and silently uses the engine's default endpoint if that fails. Earlier releases do neither.
type Decoding int

// The decoding modes.
const (
	// DecodingAuto accepts an endpoint written for either release, and rejects one that addresses different data in
	// each. If only the passwords differ, a [Store] tries kine 0.18's after the server has rejected kine 0.17's.
	DecodingAuto Decoding = iota
	// DecodingKine017 follows kine 0.17 and earlier.
	DecodingKine017
	// DecodingKine018 follows kine 0.18 and later.
	DecodingKine018
)

// parseAddress decodes address, the text after "://", as the selected kine releases would, and passes it to parse.
func (d Decoding) parseAddress(address string, parse func(string) (Endpoint, error)) (Endpoint, error) {
	if d < DecodingAuto || d > DecodingKine018 {
		return Endpoint{}, fmt.Errorf("EndpointOptions.Decoding must be in [%d, %d], got %d", DecodingAuto, DecodingKine018, d)
	}
	literal, literalErr := parse(address)
	if d == DecodingKine017 || !strings.Contains(address, "%") {
		return literal, literalErr
	}
	var decoded Endpoint
	decodedErr := errors.New("invalid percent-encoding, so kine 0.18 would use its default endpoint; write each % as %25")
	if unescaped, err := url.PathUnescape(address); err == nil {
		decoded, decodedErr = parse(unescaped)
	}
	switch {
	case d == DecodingKine018 || (literalErr != nil && decodedErr == nil):
		return decoded, decodedErr
	case literalErr != nil:
		return Endpoint{}, literalErr
	// SQLite's default endpoint always works, so after a decoding error kine 0.18 may be running on a different file.
	case decodedErr != nil && literal.Engine == SQLite, decodedErr == nil && !addressSameData(literal, decoded):
		return Endpoint{}, errors.New("kine 0.17 and 0.18 decode the percent signs differently and would address different data; " +
			"remove the percent signs, or set EndpointOptions.Decoding")
	}
	literal.requiresKine017 = decodedErr != nil || decoded.DSN() != literal.DSN()
	if decodedErr == nil && decoded.DSN() != literal.DSN() {
		literal.fallback = &decoded
	}
	return literal, nil
}

// addressSameData reports whether two endpoints refer to the same table, as the same user and with the same TLS settings.
func addressSameData(a, b Endpoint) bool {
	if a.String() != b.String() || a.tls != b.tls {
		return false
	}
	if a.Engine != PostgreSQL {
		return true
	}
	_, queryA, _ := strings.Cut(a.DSN(), "?")
	_, queryB, _ := strings.Cut(b.DSN(), "?")
	paramsA, _ := url.ParseQuery(queryA) // Both were encoded by parsePostgres.
	paramsB, _ := url.ParseQuery(queryB)
	for _, key := range []string{"options", "search_path", "service", "sslmode"} {
		if paramsA.Get(key) != paramsB.Get(key) {
			return false
		}
	}
	return true
}
