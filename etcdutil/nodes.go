package etcdutil

import (
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// Node is a machine that should run a member, such as a control-plane Node.
type Node struct {
	Name string
	// Addresses are the node's IP addresses and host names.
	Addresses []string
}

// k3sSuffixPattern matches the suffix that k3s and RKE2 append to a host name to form the member name.
var k3sSuffixPattern = regexp.MustCompile(`-[0-9a-f]{8}$`)

// MemberOf returns the member whose name is derived from the node's name, as by kubeadm or k3s. If there is none, it
// returns the member with a peer URL at one of the node's addresses.
// It fails with [ReasonNoSuchMember] or [ReasonAmbiguous].
func (h Health) MemberOf(n Node) (Member, error) {
	return h.selectUniqueMatch(n.Name, h.listNodeMembers(n))
}

func (h Health) listNodeMembers(n Node) []Member {
	named := h.filterMembers(func(m Member) bool {
		hostName := k3sSuffixPattern.ReplaceAllString(m.Name, "")
		return n.Name != "" && (strings.EqualFold(m.Name, n.Name) || strings.EqualFold(hostName, n.Name))
	})
	if len(named) > 0 {
		return named
	}
	return h.filterMembers(func(m Member) bool {
		return slices.ContainsFunc(parseAdvertisedURLs(m.PeerURLs), func(e endpoint) bool { return n.hasHost(e.host()) })
	})
}

func (n Node) hasHost(host string) bool {
	return slices.ContainsFunc(append([]string{n.Name}, n.Addresses...), func(address string) bool {
		if ip, err := netip.ParseAddr(address); err == nil {
			address = ip.String()
		}
		return strings.EqualFold(address, host)
	})
}

// JudgeNodes reports each member that has no node, and each node that has no member or several.
func JudgeNodes(h Health, nodes []Node) upgrade.Findings {
	var findings findingList
	hasNode := map[ID]bool{}
	for _, n := range nodes {
		findings.subject = "node " + n.Name
		members := h.listNodeMembers(n)
		for _, m := range members {
			hasNode[m.ID] = true
		}
		if len(members) == 0 {
			findings.addf(upgrade.Critical, ReasonNodeWithoutMember, "complete the node's join, or delete the node",
				"node has no etcd member")
		} else if len(members) > 1 {
			findings.addf(upgrade.Critical, ReasonAmbiguous, "remove the member that the node no longer runs",
				"node matches several etcd members: %s", formatMembers(members))
		}
	}
	for _, m := range h.filterMembers(func(m Member) bool { return !hasNode[m.ID] }) {
		findings.subject = m.subject()
		findings.addf(upgrade.Critical, ReasonMemberWithoutNode, "remove the member, unless its machine is still joining",
			"member has no node")
	}
	return findings.items.Sorted()
}
