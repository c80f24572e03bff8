package etcdutil_test

import (
	"context"
	"encoding/json"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

func newAmbiguousHealth() etcdutil.Health {
	return etcdutil.Health{Members: []etcdutil.Member{
		{ID: 0xce28b97bb4d5063, Name: "cp1-0a1b2c3d", PeerURLs: []string{"https://192.0.2.1:2380"}},
		{ID: 13118187214589646828, Name: "cp2", PeerURLs: []string{"https://192.0.2.2:2380", "https://[2001:db8::2]:2380"}},
		{ID: 3, Name: "cp2", PeerURLs: []string{"https://192.0.2.3:2380"}},
		{ID: 4, PeerURLs: []string{"https://192.0.2.4:2380"}, Learner: true},
	}}
}

func TestFind_ByIDNameOrPeerURL(t *testing.T) {
	h := newAmbiguousHealth()
	for text, i := range map[string]int{
		"cp1-0a1b2c3d\r\n": 0, "ce28b97bb4d5063": 0, "0x0ce28b97bb4d5063": 0, "13118187214589646828": 1,
		`"https://[2001:db8:0::2]:2380/"`: 1, "192.0.2.3:2380": 2, "https://192.0.2.4:2380": 3,
	} {
		assertEqual(t, text, h.Members[i].ID, must(h.Find(text))(t).ID)
	}
	for text, reason := range map[string]upgrade.Reason{
		"cp2": etcdutil.ReasonAmbiguous, "cp1": etcdutil.ReasonNoSuchMember, "0": etcdutil.ReasonNoSuchMember,
		" ": upgrade.ReasonBadInput,
	} {
		_, err := h.Find(text)
		assertError(t, err, upgrade.Invalid, reason)
	}
	var decoded etcdutil.Health
	testutil.NoError(t, json.Unmarshal(must(json.Marshal(h))(t), &decoded))
	assertEqual(t, "after JSON", h, decoded)
}

func TestMemberOf_MatchesDifferentNames(t *testing.T) {
	h := newAmbiguousHealth()
	for i, node := range map[int]etcdutil.Node{
		0: {Name: "cp1"},
		1: {Name: "cp2.example.test", Addresses: []string{"2001:DB8::2"}},
		3: {Name: "joining", Addresses: []string{"192.0.2.4"}},
	} {
		assertEqual(t, node.Name, h.Members[i].ID, must(h.MemberOf(node))(t).ID)
	}
	assertEqual(t, "findings", []string{
		"etcd member https://192.0.2.4:2380 (4): EtcdMemberWithoutNode", "node cp2: EtcdMemberAmbiguous",
		"node cp9: EtcdNodeWithoutMember",
	},
		summarizeFindings(etcdutil.JudgeNodes(h,
			[]etcdutil.Node{{Name: "cp1"}, {Name: "cp2"}, {Name: "cp9", Addresses: []string{"192.0.2.9"}}})))
}

func summarizeFindings(findings upgrade.Findings) (lines []string) {
	for _, f := range findings {
		if f.Severity != upgrade.Info {
			lines = append(lines, f.Subject+": "+string(f.Reason))
		}
	}
	return lines
}

func TestFindings_IdentifyFaultyMember(t *testing.T) {
	for expected, mutate := range map[string]func(*etcdutil.Member){
		"etcd member c (3): EtcdCorrupt":         func(m *etcdutil.Member) { m.Hash.Sum++ },
		"etcd member c (3): EtcdHashUnknown":     func(m *etcdutil.Member) { m.Hash.Sum, m.Hash.CompactRevision = 1, 1 },
		"etcd member c (3): EtcdMemberLagging":   func(m *etcdutil.Member) { m.AppliedIndex = 1 },
		"etcd member c (3): EtcdMembersDisagree": func(m *etcdutil.Member) { m.Leader = 2 },
		"etcd member c (3): EtcdQuotaLow":        func(m *etcdutil.Member) { m.DBSize = 1900 << 20 },
		"etcd: EtcdMixedVersions":                func(m *etcdutil.Member) { m.Version = "3.7.0" },
	} {
		h := etcdutil.Health{Leader: 1, HashesRequested: true}
		for i, name := range []string{"a", "b", "c"} {
			h.Members = append(h.Members, etcdutil.Member{
				ID: etcdutil.ID(i + 1), Name: name, State: etcdutil.MemberServing, Endpoint: name, Version: "3.6.5",
				Leader: 1, CommitIndex: 5000, AppliedIndex: 5000, Hash: &etcdutil.Hash{Sum: 7},
			})
		}
		mutate(&h.Members[2])
		assertEqual(t, "findings", []string{expected}, summarizeFindings(h.Findings()))
	}
}

func TestSteps_RejectInvalidInputWithoutDialling(t *testing.T) {
	var dialer countingDialer
	c := must(etcdutil.New(etcdutil.Config{Endpoints: []string{"unix://" + t.TempDir() + "/none"}, Dial: dialer.dial}))(t)
	hook := func(context.Context, etcdutil.Member, skew.Version) error { return nil }
	member := etcdutil.RestoreMember{Name: "a", PeerURL: "http://127.0.0.1:1", DataDir: t.TempDir()}
	for _, step := range []upgrade.Step{
		etcdutil.Lock{}, etcdutil.Lock{Cluster: new(etcdutil.Cluster)}, etcdutil.MoveLeader{}, etcdutil.Snapshot{},
		etcdutil.Snapshot{Path: "db"},
		etcdutil.Add{}, etcdutil.Remove{}, etcdutil.Replace{}, etcdutil.Defragment{}, etcdutil.RecoverSpace{},
		etcdutil.Upgrade{}, etcdutil.Restore{},
		etcdutil.Remove{Cluster: c, Member: " "},
		etcdutil.Add{Cluster: c, New: etcdutil.Newcomer{PeerURL: "192.0.2.1:2380"}},
		etcdutil.Add{Cluster: c, New: etcdutil.Newcomer{PeerURL: "http://192.0.2.1"}},
		etcdutil.Add{Cluster: c, New: etcdutil.Newcomer{PeerURL: "http://0.0.0.0:2380"}},
		etcdutil.Add{Cluster: c, New: etcdutil.Newcomer{PeerURL: "http://192.0.2.1:2380", Name: "a=b,c"}},
		etcdutil.Defragment{Cluster: c, MinReclaim: -1},
		etcdutil.Upgrade{Cluster: c, To: must(skew.ParseEtcd("3.6"))(t), Available: hook, Restart: hook},
		etcdutil.Restore{Cluster: c, Snapshot: "db", Members: []etcdutil.RestoreMember{member}},
		etcdutil.Restore{Cluster: c, Snapshot: "db", Members: []etcdutil.RestoreMember{member, member}, NoAPIServers: true},
	} {
		_, err := newPipeline(step).Plan(t.Context())
		assertError(t, err, upgrade.Invalid, upgrade.ReasonBadInput)
		assertError(t, runSteps(t, step), upgrade.Invalid, upgrade.ReasonBadInput)
	}
	assertEqual(t, "connections", 0, dialer.opened.Load())
}

func TestSteps_ValidationErrorNamesFieldAndValue(t *testing.T) {
	member := etcdutil.RestoreMember{Name: "a", PeerURL: "http://127.0.0.1:1", DataDir: "/var/lib/etcd"}
	newRestoreWith := func(second etcdutil.RestoreMember) etcdutil.Restore {
		return etcdutil.Restore{Snapshot: "db", NoAPIServers: true, Members: []etcdutil.RestoreMember{member, second}}
	}
	const peerURL = "http://127.0.0.1:2"
	for expected, step := range map[string]upgrade.Step{
		"Defragment.MinReclaim must not be negative, got -1":  etcdutil.Defragment{MinReclaim: -1},
		`Snapshot.Path must be the path of a file, got "db/"`: etcdutil.Snapshot{Path: "db/"},
		"Upgrade.Available is required":                       etcdutil.Upgrade{},
		"Restore.Snapshot is required":                        etcdutil.Restore{},
		"Restore.Members[1]: PeerURL is required":             newRestoreWith(etcdutil.RestoreMember{Name: "b"}),
		"Restore.Members[1].Name is required":                 newRestoreWith(etcdutil.RestoreMember{PeerURL: peerURL}),
		"Restore.Members[1].Name a is already used":           newRestoreWith(member),
		`Restore.Members[1].DataDir must be an absolute path, got "etcd"`: newRestoreWith(
			etcdutil.RestoreMember{Name: "b", PeerURL: peerURL, DataDir: "etcd"}),
	} {
		_, err := step.Next(t.Context(), upgrade.State{})
		assertError(t, err, upgrade.Invalid, upgrade.ReasonBadInput)
		assertContains(t, err.Error(), expected)
	}
}
