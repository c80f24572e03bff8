package datastore

import (
	"errors"
	"regexp"

	"github.com/quorate-go/quorate/internal/k3sbootstrap"
	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// These patterns match a token that was copied together with adjacent text of a shell script or configuration file.
var (
	tokenWithPrefixPattern = regexp.MustCompile(`^(export |(K3S|RKE2)_TOKEN=|--token[ =]|token: )|.K10[0-9a-f]{64}::`)
	tokenWithSuffixPattern = regexp.MustCompile(`^K10[0-9a-f]{64}::server:[0-9a-f]{32}[ ` + textutil.Quotes + `]`)
)

// parseTokenPassword returns the part of a k3s server token that encrypts the bootstrap data: the text after
// "K10<CA hash>::<user>:", or the entire token in its short form. Errors never quote the token.
func parseTokenPassword(token string) (string, error) {
	password, err := normalizeInput(token)
	switch {
	case err != nil:
		return "", newTokenError(err)
	case tokenWithPrefixPattern.MatchString(password):
		return "", newTokenError(errors.New("starts with an unmatched quote, or with the name of a variable or flag"))
	case tokenWithSuffixPattern.MatchString(password):
		return "", newTokenError(errors.New("ends with an unmatched quote or a comment"))
	}
	if password = k3sbootstrap.ExtractPassword(password); password == "" {
		return "", newTokenError(errors.New("has no password part"))
	}
	return password, nil
}

func newTokenError(cause error) error {
	return upgrade.BadInput("invalid k3s token in HealthOptions.Token: %w", cause).
		WithHint("use the contents of /var/lib/rancher/k3s/server/token")
}
