package etcdutil

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// ID identifies a member or a cluster. It prints in hexadecimal, as in etcdctl.
type ID uint64

// String returns the ID in hexadecimal.
func (id ID) String() string { return strconv.FormatUint(uint64(id), 16) }

// MarshalText returns the ID in hexadecimal.
func (id ID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// UnmarshalText reads a hexadecimal ID.
func (id *ID) UnmarshalText(text []byte) error {
	n, err := strconv.ParseUint(string(text), 16, 64)
	*id = ID(n)
	return err
}

// MemberState is the observed state of a member.
type MemberState string

// The member states. Only a serving voter counts towards a quorum.
const (
	// MemberServing is a voter that served a linearizable read, and so is connected to a quorum and up to date,
	// or a learner that has a leader and served a serializable read.
	MemberServing MemberState = "serving"
	// MemberStalled is a member that reports its status but cannot serve a read.
	MemberStalled MemberState = "stalled"
	// MemberUnreachable is a member that did not respond.
	MemberUnreachable MemberState = "unreachable"
	// MemberUnstarted is a member that was added but has never started. It has no name yet.
	MemberUnstarted MemberState = "unstarted"
)

// Member is an entry of the member list, with the status that the member reported.
type Member struct {
	ID         ID          `json:"id"`
	Name       string      `json:"name"`
	PeerURLs   []string    `json:"peerURLs"`
	ClientURLs []string    `json:"clientURLs,omitempty"`
	Learner    bool        `json:"learner,omitempty"`
	State      MemberState `json:"state"`
	// Err is the reason why a started member is not serving.
	Err *upgrade.Error `json:"-"`

	// Endpoint is the client URL at which the member responded. If it is empty, all following fields are zero.
	Endpoint string `json:"endpoint,omitempty"`
	// Version is the server version, such as "3.6.5".
	Version string `json:"version,omitempty"`
	// StorageVersion is the major.minor of the format of the member's data. A 3.5 member does not report it.
	StorageVersion string `json:"storageVersion,omitempty"`
	// Leader is the leader according to this member, or 0.
	Leader       ID     `json:"leader,omitempty"`
	Term         uint64 `json:"term,omitempty"`
	CommitIndex  uint64 `json:"commitIndex,omitempty"`
	AppliedIndex uint64 `json:"appliedIndex,omitempty"`
	Revision     int64  `json:"revision,omitempty"`
	// DBSize, DBSizeInUse and Quota are in bytes. A Quota of 0 is unknown.
	DBSize      int64 `json:"dbSize,omitempty"`
	DBSizeInUse int64 `json:"dbSizeInUse,omitempty"`
	Quota       int64 `json:"quota,omitempty"`
	// MemberListDiffers reports that this member's own member list differs from [Health.Members].
	MemberListDiffers bool `json:"disagrees,omitempty"`
	// Hash is set by [HealthOptions.CompareHashes].
	Hash *Hash `json:"hash,omitempty"`
}

// String returns the member's name, or its peer URL while it has none, and its ID.
func (m Member) String() string {
	name := m.Name
	if name == "" {
		name = strings.Join(m.PeerURLs, ",")
	}
	return name + " (" + m.ID.String() + ")"
}

func (m Member) subject() string { return "etcd member " + m.String() }

func (m Member) isServingVoter() bool { return !m.Learner && m.State == MemberServing }

// hasPeerAddress reports whether one of the member's peer URLs has the address of one of peers. It ignores the scheme.
func (m Member) hasPeerAddress(peers []endpoint) bool {
	return slices.ContainsFunc(m.PeerURLs, func(url string) bool {
		own, err := parseEndpoint(url, "", "")
		return err == nil && slices.ContainsFunc(peers, func(e endpoint) bool { return e.address == own.address })
	})
}

// newNotServingError returns the reason why m is not serving.
func (m Member) newNotServingError() *upgrade.Error {
	return cmp.Or(m.Err, newBlockedError(ReasonUnreachable, "member is %s", m.State)).On(m.subject())
}

// listEndpoints returns the endpoint at which m responded or, if it did not, its advertised client URLs.
func (m Member) listEndpoints() []endpoint {
	if e, err := parseEndpoint(m.Endpoint, "", ""); err == nil {
		return []endpoint{e}
	}
	return parseAdvertisedURLs(m.ClientURLs)
}

// Hash is the result of etcd's HashKV: a checksum of a member's keys from CompactRevision to Revision.
type Hash struct {
	Sum             uint32 `json:"sum"`
	CompactRevision int64  `json:"compactRevision"`
	Revision        int64  `json:"revision"`
}

// Alarm is an alarm that a member has raised.
type Alarm struct {
	Member ID        `json:"member"`
	Type   AlarmType `json:"type"`
}

// AlarmType is etcd's name for an alarm.
type AlarmType string

// The alarm types. Writes fail while either is active.
const (
	AlarmNoSpace AlarmType = "NOSPACE"
	AlarmCorrupt AlarmType = "CORRUPT"
)

// Health is one observation of a cluster.
type Health struct {
	ClusterID ID `json:"clusterID"`
	// Members is sorted by name and ID. Without a quorum it comes from the responding member with the highest
	// Raft term and applied index, and may be stale.
	Members []Member `json:"members"`
	// Leader is the member that the serving voters follow, or 0 without a quorum.
	Leader ID `json:"leader,omitempty"`
	// ClusterVersion is etcd's cluster version as major.minor, such as "3.6". No older minor version can start on the
	// data. It is empty if no member reported it, as when 3.5 members serve HTTP on a separate port.
	ClusterVersion string `json:"clusterVersion,omitempty"`
	// DowngradeTo is the major.minor to which a downgrade is enabled, if one is.
	DowngradeTo string  `json:"downgradeTo,omitempty"`
	Alarms      []Alarm `json:"alarms,omitempty"`
	// Lock is the holder of the cluster lock, or nil if none was observed.
	Lock *Holder `json:"lock,omitempty"`
	// LockUnknown reports that etcd denied the read of the lock, so a nil Lock proves nothing.
	LockUnknown bool `json:"lockUnknown,omitempty"`
	// HashesRequested reports whether [HealthOptions.CompareHashes] applied.
	HashesRequested bool `json:"hashed,omitempty"`
	// Kine reports that the endpoint is kine, which appears as one member.
	Kine bool `json:"kine,omitempty"`
}

// Member returns the member with the given ID.
func (h Health) Member(id ID) (Member, bool) {
	found := h.filterMembers(func(m Member) bool { return m.ID == id })
	if len(found) == 0 {
		return Member{}, false
	}
	return found[0], true
}

// Voters returns the members that are not learners.
func (h Health) Voters() []Member { return h.filterMembers(func(m Member) bool { return !m.Learner }) }

// HasQuorum reports whether a voter served a linearizable read.
func (h Health) HasQuorum() bool { return slices.ContainsFunc(h.Members, Member.isServingVoter) }

// FaultTolerance returns the number of additional voter failures that the quorum tolerates.
// It is negative if fewer voters than a quorum were observed serving.
func (h Health) FaultTolerance() int {
	return len(h.listServingVoters(0)) - quorumSize(len(h.Voters()))
}

// Lag returns the leader's commit index minus the applied index of m, or 0 if that is negative.
func (h Health) Lag(m Member) uint64 {
	leader, _ := h.Member(h.Leader)
	return leader.CommitIndex - min(leader.CommitIndex, m.AppliedIndex)
}

// listServingVoters returns the serving voters other than excludedID. An excludedID of 0 excludes none.
func (h Health) listServingVoters(excludedID ID) []Member {
	return h.filterMembers(func(m Member) bool { return m.isServingVoter() && (excludedID == 0 || m.ID != excludedID) })
}

func (h Health) listUnavailableVoters() []Member {
	return h.filterMembers(func(m Member) bool { return !m.Learner && m.State != MemberServing })
}

// selectGateway returns the serving voter through which to send a request. It prefers the leader.
func (h Health) selectGateway() Member {
	var gateway Member
	for _, m := range h.listServingVoters(0) {
		if gateway.ID == 0 || m.ID == h.Leader {
			gateway = m
		}
	}
	return gateway
}

// sortLeaderLast moves the leader to the end of members, in place.
func (h Health) sortLeaderLast(members []Member) []Member {
	slices.SortStableFunc(members, func(a, b Member) int { return compareBools(a.ID == h.Leader, b.ID == h.Leader) })
	return members
}

// compareBools orders false before true.
func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}

func (h Health) listKnownEndpoints() knownEndpoints {
	known := knownEndpoints{clusterID: h.ClusterID}
	for _, m := range h.Members {
		known.endpoints = append(known.endpoints, m.listEndpoints()...)
	}
	return known
}

func (h Health) filterMembers(keep func(Member) bool) []Member {
	return slices.DeleteFunc(slices.Clone(h.Members), func(m Member) bool { return !keep(m) })
}

func (h Health) hasAlarm(kind AlarmType) bool {
	return slices.ContainsFunc(h.Alarms, func(a Alarm) bool { return a.Type == kind })
}

func quorumSize(voters int) int { return voters/2 + 1 }

func formatMembers(members []Member) string {
	list := make([]string, len(members))
	for i, m := range members {
		list[i] = m.String()
	}
	return strings.Join(list, ", ")
}
