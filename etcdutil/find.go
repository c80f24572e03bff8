package etcdutil

import (
	"errors"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// minIDPrefixLength is the number of hexadecimal digits from which a match with an ID's prefix is not a coincidence.
const minIDPrefixLength = 8

// Find returns the member with the given name, peer URL, or ID in hexadecimal or
// decimal. It fails with [ReasonNoSuchMember] or [ReasonAmbiguous].
func (h Health) Find(member string) (Member, error) {
	member = trimValue(member)
	if member == "" {
		return Member{}, newEmptyMemberError()
	} else if len(member) > maxListLength {
		return Member{}, upgrade.BadInput("etcd member identifier must be at most %d bytes, got %d", maxListLength, len(member))
	}
	peers, _ := parseEndpoints([]string{member}, "http", "") // A name is not a valid URL, and matches no peer.
	hex, _ := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(member), "0x"), 16, 64)
	decimal, _ := strconv.ParseUint(member, 10, 64)
	found := h.filterMembers(func(m Member) bool {
		return m.Name == member || m.hasPeerAddress(peers) || m.ID != 0 && (m.ID == ID(hex) || m.ID == ID(decimal))
	})
	return h.selectUniqueMatch(member, found)
}

func newEmptyMemberError() error {
	return upgrade.BadInput("etcd member name, ID or peer URL is required")
}

func (h Health) selectUniqueMatch(member string, found []Member) (Member, error) {
	switch len(found) {
	case 1:
		return found[0], nil
	case 0:
		return Member{}, upgrade.Invalidf(ReasonNoSuchMember, "%q matches no etcd member; the members are %s",
			member, formatMembers(h.Members))
	}
	return Member{}, upgrade.Invalidf(ReasonAmbiguous, "%q matches several etcd members: %s", member, formatMembers(found)).
		WithHint("specify the member's ID")
}

// findStrict is Find for a caller that treats [ReasonNoSuchMember] as "already removed". If text matches no member
// but resembles one, it returns [upgrade.ReasonBadInput] instead, so that a typo is not reported as a success.
func (h Health) findStrict(text string) (Member, error) {
	const hint = "specify the name, ID or peer URL of one member"
	m, err := h.Find(text)
	if !errors.Is(err, ReasonNoSuchMember) {
		return m, err
	}
	text = trimValue(text)
	if _, err := parseEndpoints([]string{text}, "http", ""); err != nil && strings.Contains(text, "://") {
		return m, upgrade.BadInput("etcd member URL: %w", err).WithHint(hint)
	}
	isDelimiter := func(r rune) bool { return isSeparator(r) || strings.ContainsRune(textutil.Quotes+"()|=", r) }
	for _, word := range strings.FieldsFunc(text, isDelimiter) {
		if similar := h.listSimilarMembers(word); len(similar) > 0 {
			return m, upgrade.BadInput("%q is not a member's name, ID or peer URL, but resembles %s",
				text, formatMembers(similar)).WithHint(hint)
		}
	}
	return m, err
}

// listSimilarMembers returns the members for which word is the node name, a client URL, a longer or shorter form of
// the host name, or a truncated or rounded ID.
func (h Health) listSimilarMembers(word string) []Member {
	urls, _ := parseEndpoints([]string{word}, "http", "")
	rounded, _ := strconv.ParseFloat(word, 64) // JSON tools keep 17 digits of an ID, and spreadsheets 15.
	digits := strings.TrimPrefix(strings.ToLower(word), "0x")
	nodeMembers := h.listNodeMembers(Node{Name: strings.TrimPrefix(word, "node/")})
	return h.filterMembers(func(m Member) bool {
		name, given := strings.ToLower(m.Name), strings.ToLower(word)
		return slices.ContainsFunc(nodeMembers, func(o Member) bool { return o.ID == m.ID }) ||
			Member{PeerURLs: slices.Concat(m.PeerURLs, m.ClientURLs)}.hasPeerAddress(urls) ||
			name != "" && (strings.HasPrefix(given, name+".") || strings.HasPrefix(name, given+".")) ||
			len(digits) >= minIDPrefixLength && strings.HasPrefix(m.ID.String(), digits) ||
			math.Abs(rounded-float64(m.ID)) < float64(m.ID)/1e14
	})
}
