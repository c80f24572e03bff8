package archive

import (
	"bytes"
	"strings"

	"filippo.io/age"

	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/internal/textutil/textfile"
	"github.com/quorate-go/quorate/upgrade"
)

// ParseRecipients parses age public keys, one on each line. Lines that start with # are comments.
// Errors never quote text, which could be a private key.
func ParseRecipients(text []byte) ([]age.Recipient, error) {
	if bytes.Contains(bytes.ToUpper(textfile.Decode(text)), []byte("AGE-SECRET-KEY-")) {
		return nil, upgrade.BadInput("the recipient is a private key").
			WithHint("pass the public key, which age-keygen -y prints, and keep the private key off this machine")
	}
	return parseKeys(text, "public key (age1...)", func(line string) ([]age.Recipient, error) {
		return age.ParseRecipients(strings.NewReader(line)) //nolint:staticcheck // Many installed age-keygen programs create only X25519 keys.
	})
}

// ParseIdentities parses a file of age private keys, as age-keygen writes it. Errors never quote text.
func ParseIdentities(text []byte) ([]age.Identity, error) {
	return parseKeys(text, "private key (AGE-SECRET-KEY-...)", func(line string) ([]age.Identity, error) {
		return age.ParseIdentities(strings.NewReader(line))
	})
}

func parseKeys[Key any](text []byte, kind string, parseLine func(string) ([]Key, error)) ([]Key, error) {
	var keys []Key
	for i, line := range strings.Split(string(textfile.Decode(text)), "\n") {
		if line = textutil.Trim(line); line == "" || strings.HasPrefix(line, "#") {
			continue
		}
		parsed, err := parseLine(line)
		if err != nil {
			return nil, upgrade.BadInput("line %d is not an age %s", i+1, kind)
		}
		keys = append(keys, parsed...)
	}
	if len(keys) == 0 {
		return nil, upgrade.BadInput("found no age %s", kind)
	}
	return keys, nil
}
