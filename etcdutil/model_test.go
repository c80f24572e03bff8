package etcdutil

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/upgrade"
)

// clusterModel has one letter for each member. V, D and N are voters that are
// running, down and never started; v, d and n are learners in those states.
type clusterModel []byte

// hasQuorum reports whether running voters outnumber the other voters. It deliberately shares no code with quorumSize.
func (w clusterModel) hasQuorum() bool {
	balance := 0
	for _, kind := range w {
		balance += map[byte]int{'V': 1, 'D': -1, 'N': -1}[kind]
	}
	return balance > 0
}

func (w clusterModel) countKinds(kinds string) (count int) {
	for _, kind := range w {
		if slices.Contains([]byte(kinds), kind) {
			count++
		}
	}
	return count
}

func (w clusterModel) removeMember(i int) clusterModel { return slices.Delete(slices.Clone(w), i, i+1) }

func (w clusterModel) addMember(kind byte) clusterModel { return append(slices.Clone(w), kind) }

func (w clusterModel) stopMember(i int) clusterModel {
	return w.removeMember(i).addMember(map[byte]byte{'V': 'D', 'D': 'D', 'N': 'N', 'v': 'd', 'd': 'd', 'n': 'n'}[w[i]])
}

// buildHealth returns the observation of the model. The first running voter is the leader.
func (w clusterModel) buildHealth() Health {
	h := Health{ClusterID: 1, Lock: &Holder{RunID: "run"}}
	if w.hasQuorum() {
		h.Leader = ID(slices.Index(w, 'V') + 1)
	}
	for i, kind := range w {
		m := Member{
			ID: ID(i + 1), Name: fmt.Sprint("m", i), PeerURLs: []string{fmt.Sprintf("http://m%d:2380", i)},
			Learner: kind >= 'a',
		}
		switch kind {
		case 'V', 'v':
			if m.State = MemberStalled; w.hasQuorum() {
				m.State, m.Leader = MemberServing, h.Leader
			}
		case 'D', 'd':
			m.State = MemberUnreachable
		default:
			m.State, m.Name = MemberUnstarted, ""
		}
		h.Members = append(h.Members, m)
	}
	return h
}

// forEachModel visits every combination of one to seven members.
func forEachModel(t *testing.T, visit func(clusterModel, Health)) {
	visited := 0
	var grow func(w clusterModel, kinds string)
	grow = func(w clusterModel, kinds string) {
		for i := 0; i < len(kinds) && len(w) < 7; i++ {
			next := w.addMember(kinds[i])
			visit(next, next.buildHealth())
			visited++
			grow(next, kinds[i:])
		}
	}
	grow(nil, "VDNvdn")
	if diff := cmp.Diff(1715, visited); diff != "" {
		t.Fatal(diff)
	}
}

// assertMatchesModel checks that err is nil exactly if allowed is true, and otherwise has one of reasons and a hint.
func assertMatchesModel(t *testing.T, description string, allowed bool, err error, reasons ...error) {
	t.Helper()
	if allowed != (err == nil) {
		t.Fatalf("%s: expected allowed: %t, got %v", description, allowed, err)
	}
	if err != nil && (!matchesAny(err, reasons...) || upgrade.AsError(err).Hint == "" || !upgrade.AsError(err).NotApplied) {
		t.Fatalf("%s is rejected without an expected reason, a hint or NotApplied: %v", description, err)
	}
}

func newModelState() (*Cluster, upgrade.State) {
	c, _ := New(Config{Endpoints: []string{"m0"}})
	return c, upgrade.State{RunID: "run"}
}

func TestJudgeStop_MatchesQuorumModel(t *testing.T) {
	forEachModel(t, func(w clusterModel, h Health) {
		for i, m := range h.Members {
			expected := StopUnsafe
			if w.hasQuorum() && w.stopMember(i).hasQuorum() {
				expected = StopSafe
			} else if w.hasQuorum() && w.countKinds("VDN") <= 2 {
				expected = StopOutage
			}
			actual, err := JudgeStop(h, m.ID)
			assertMatchesModel(t, fmt.Sprintf("stopping %d of %s", i, w), expected != StopUnsafe, err, ReasonNoQuorum,
				ReasonQuorumAtRisk)
			if actual != expected {
				t.Fatalf("stopping %d of %s: expected verdict %d, got %d", i, w, expected, actual)
			}
		}
		if healthy := w.hasQuorum() && w.countKinds("DN") == 0; h.Findings().Healthy() != healthy {
			t.Fatalf("%s: expected healthy %t, got %s", w, healthy, h.Findings())
		}
	})
}

func TestRemove_MatchesQuorumModel(t *testing.T) {
	c, s := newModelState()
	forEachModel(t, func(w clusterModel, h Health) {
		for i, m := range h.Members {
			d, err := c.proposeRemoval(h, s, m)
			assertMatchesModel(t, fmt.Sprintf("removing %d of %s", i, w), w.hasQuorum() && w.removeMember(i).hasQuorum(),
				err, ReasonNoQuorum, ReasonQuorumAtRisk, ReasonLastVoter)
			if err == nil && (d.Action.ID == actionMoveLeader) != (m.ID == h.Leader) {
				t.Fatalf("removing %d of %s begins with %q", i, w, d.Action.Summary)
			}
		}
	})
}

func TestAdd_MatchesQuorumModel(t *testing.T) {
	c, s := newModelState()
	forEachModel(t, func(w clusterModel, h Health) {
		canGrow := w.hasQuorum() && (w.addMember('D').hasQuorum() || w.countKinds("VDN") == 1)
		_, err := Add{Cluster: c, New: Newcomer{PeerURL: "http://new:2380"}}.decideNext(h, s, 0)
		assertMatchesModel(t, fmt.Sprintf("adding to %s", w), canGrow && w.countKinds("vdn") == 0, err, ReasonNoQuorum,
			ReasonQuorumAtRisk, ReasonLearner)
		for i, m := range h.Members {
			d, _ := Add{Cluster: c, New: Newcomer{PeerURL: m.PeerURLs[0]}}.decideNext(h, s, 0)
			if expected := canGrow && w[i] == 'v'; expected != (d.Action.ID == actionPromote) {
				t.Fatalf("promoting %d of %s: expected allowed: %t, got %q", i, w, expected, d.Message)
			}
		}
	})
}

func TestReplace_MatchesQuorumModel(t *testing.T) {
	c, s := newModelState()
	s.Attempts = []upgrade.Attempt{{ID: actionRecordTarget}}
	forEachModel(t, func(w clusterModel, h Health) {
		for i, m := range h.Members {
			expected := ""
			switch {
			case !w.hasQuorum():
			case w[i] != 'V':
				expected = actionRemove
			case w.countKinds("vdn") == 0 && (w.addMember('D').hasQuorum() || len(w) == 1):
				expected = actionAdd
			}
			d, err := Replace{Cluster: c, New: Newcomer{PeerURL: "http://new:2380", Name: "new"}}.decideNext(h, s, m)
			assertMatchesModel(t, fmt.Sprintf("replacing %d of %s", i, w), expected != "", err, ReasonNoQuorum,
				ReasonQuorumAtRisk, ReasonLearner)
			if d.Action.ID != expected {
				t.Fatalf("replacing %d of %s: expected %q, got %q", i, w, expected, d.Action.ID)
			}
		}
	})
}

func TestCheckCanPromote_RejectsLagThatEtcdAccepts(t *testing.T) {
	h := clusterModel("Vv").buildHealth()
	h.Members[0].CommitIndex, h.Members[1].AppliedIndex = 10_000_000, 9_500_000
	if err := checkCanPromote(h, 2); !errors.Is(err, ReasonLagging) {
		t.Fatalf("got %v", err)
	}
}

func TestCheckConsistent_BlocksEveryChange(t *testing.T) {
	for reason, mutate := range map[upgrade.Reason]func(*Health){
		ReasonDisagreement: func(h *Health) { h.Members[2].MemberListDiffers = true },
		ReasonCorrupt:      func(h *Health) { h.Alarms = []Alarm{{Member: 3, Type: AlarmCorrupt}} },
	} {
		h := clusterModel("VVV").buildHealth()
		mutate(&h)
		_, stop := JudgeStop(h, 2)
		for _, err := range []error{stop, JudgeRemove(h, 2), JudgeAdd(h), h.Findings().Err()} {
			if !errors.Is(err, reason) {
				t.Errorf("expected %s, got %v", string(reason), err)
			}
		}
	}
}
