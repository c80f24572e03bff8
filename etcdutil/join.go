package etcdutil

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// Join is the configuration with which a new member starts.
type Join struct {
	// ID is 0 for a member that adds itself.
	ID       ID       `json:"id"`
	Name     string   `json:"name"`
	PeerURLs []string `json:"peerURLs"`
	// InitialCluster is the value of --initial-cluster.
	InitialCluster string `json:"initialCluster"`
}

// Flags returns the etcd flags for the join. The member's data directory must be empty.
func (j Join) Flags() []string {
	return []string{
		"--name=" + j.Name, "--initial-advertise-peer-urls=" + strings.Join(j.PeerURLs, ","),
		"--initial-cluster=" + j.InitialCluster, "--initial-cluster-state=existing",
	}
}

// buildJoin returns the configuration of m. If m has no name yet, it gets name or, if that is empty, "etcd-ID".
func (h Health) buildJoin(m Member, name string) Join {
	m.Name = cmp.Or(m.Name, name, "etcd-"+m.ID.String())
	var entries []string
	for _, other := range append(h.filterMembers(func(o Member) bool { return o.ID != m.ID }), m) {
		for _, url := range other.PeerURLs {
			entries = append(entries, cmp.Or(other.Name, "etcd-"+other.ID.String())+"="+url)
		}
	}
	return Join{ID: m.ID, Name: m.Name, PeerURLs: m.PeerURLs, InitialCluster: strings.Join(entries, ",")}
}

// Newcomer describes a new member.
type Newcomer struct {
	// PeerURL is the member's peer URL, or a comma-separated list of them. It identifies the member.
	PeerURL string
	// Name is the member's name. It is optional.
	Name string
	// Start starts the member with an empty data directory, and may return before the member is serving.
	//
	// It must be idempotent: it is called again after a crash, and with new flags if the member list changes before
	// the member has joined. For SelfJoin, see Repeatable. An error without an [upgrade.Class] fails the step.
	// If Start is nil, the step waits for the member to be started externally, and its message contains the flags.
	Start func(ctx context.Context, join Join) error
	// Stop, if set, is called when the run abandons a member for which Start was called, after the learner has been
	// removed. It must be idempotent, and must return nil only when the machine can no longer add itself. With SelfJoin
	// it must stop the join but leave etcd running, because the member may just have become a voter.
	Stop func(ctx context.Context) error
	// SelfJoin means that the member adds and promotes itself, as with "kubeadm join" and k3s.
	// The step then only checks the quorum, holds the lock, waits and cleans up.
	SelfJoin bool
	// Repeatable declares that Start is idempotent although SelfJoin is set, for example because it creates a machine
	// with a fixed name. Otherwise a call that is interrupted or returns a retryable error stops the run with
	// [upgrade.ReasonOutcomeUnknown] until the member appears. Such a Start should itself wait for its machine.
	Repeatable bool
}

func (n Newcomer) trimmedName() string { return trimValue(n.Name) }

func (n Newcomer) displayName() string { return cmp.Or(n.trimmedName(), n.formatPeerURLs()) }

func (n Newcomer) formatPeerURLs() string {
	peers, err := n.validate()
	if err != nil {
		return "(invalid)" // The text may contain a password.
	}
	return strings.Join(formatURLs(peers), ",")
}

// validate checks PeerURL and Name, and returns the parsed peer URLs.
func (n Newcomer) validate() ([]endpoint, error) {
	peers, err := parsePeerURLs(n.PeerURL)
	if err == nil {
		err = validateMemberName(n.trimmedName())
	}
	return peers, err
}

func parsePeerURLs(list string) ([]endpoint, error) {
	peers, err := parseEndpoints([]string{list}, "", "")
	switch {
	case err != nil:
		return nil, upgrade.BadInput("PeerURL: %w", err)
	case len(peers) == 0:
		return nil, upgrade.BadInput("PeerURL is required")
	case len(parseAdvertisedURLs(formatURLs(peers))) < len(peers):
		return nil, upgrade.BadInput("PeerURL %s has a wildcard address; use the address at which peers reach the member",
			strings.Join(formatURLs(peers), ","))
	}
	return peers, nil
}

// findMember returns the member that has the peer URL, or the zero Member. It ignores the member removedID.
// It fails if another member has the name, or if the member at the peer address has another name or scheme.
func (n Newcomer) findMember(h Health, removedID ID) (Member, error) {
	peers, err := n.validate()
	if err != nil {
		return Member{}, err
	}
	var found Member
	for _, m := range h.filterMembers(func(m Member) bool { return m.ID != removedID }) {
		sameName := n.trimmedName() != "" && m.Name == n.trimmedName()
		switch {
		case !m.hasPeerAddress(peers) && sameName:
			return m, upgrade.BadInput("Newcomer.Name %q is already used by member %s", m.Name, m).
				WithHint("choose another name, or replace that member")
		case !m.hasPeerAddress(peers):
		case found.ID != 0, n.trimmedName() != "" && m.Name != "" && !sameName,
			!slices.ContainsFunc(parseAdvertisedURLs(m.PeerURLs), func(e endpoint) bool { return slices.Contains(peers, e) }):
			return m, upgrade.Invalidf(ReasonPeerURLTaken, "member %s already has the peer URL %s",
				m, strings.Join(m.PeerURLs, ",")).WithHint("remove or replace that member first")
		default:
			found = m
		}
	}
	return found, nil
}
