package kubeadm

import (
	"context"
	"encoding/json"
	"net"
	"net/url"
	"path"
	"slices"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
)

// restorePlan is the result of the first step of a restore, which saves it as its memo. It holds no secrets.
type restorePlan struct {
	// Nodes are the control-plane nodes that are not fenced. The first is the seed, on which etcd is restored.
	Nodes []restoreNode `json:"nodes"`
	// FencedMembers are the peer URLs of the old members that are not on Nodes.
	FencedMembers []string `json:"fencedMembers,omitempty"`
	// ClusterID is that of the old cluster, or 0 if it is unknown.
	ClusterID etcdutil.ID `json:"clusterID,omitempty"`
	// OldMemberIDs are those of the old cluster's last known members, which a snapshot may predate.
	OldMemberIDs []etcdutil.ID `json:"oldMemberIDs,omitempty"`
	// CADigests are the SHA-256 digests of the cluster CAs that the seed trusts.
	CADigests []string `json:"caDigests,omitempty"`
	// HadQuorum means that the member list was current. LastRevision is the highest one that a member reported, or 0.
	HadQuorum    bool  `json:"hadQuorum,omitempty"`
	LastRevision int64 `json:"lastRevision,omitempty"`
	// Upgrade is set for [Restore.BeforeUpgrade].
	Upgrade *recordedUpgrade `json:"upgrade,omitempty"`

	// fencedPeerURLs maps the nodes that have been fenced since the plan was saved to their peer URLs.
	fencedPeerURLs map[string]string
}

// restoreNode describes a control-plane node. For a wiped one, it describes the node after its rebuild.
type restoreNode struct {
	Info nodeInfo `json:"site"`
	// Etcd has the client URLs of the node's own member, and the credentials of its apiserver.
	Etcd       podflags.Etcd `json:"etcd"`
	MemberName string        `json:"memberName"`
	PeerURL    string        `json:"peerURL"`
	DataDir    string        `json:"dataDir"`
	// EncryptionConfig is the node's path of the apiserver's --encryption-provider-config, if it has one.
	EncryptionConfig string `json:"encryptionConfig,omitempty"`
	// Images maps each pod to the image with which it will start.
	Images map[string]string `json:"images"`
	// ActivePods are those whose manifests were in the manifest directory. A rollback starts them again.
	ActivePods []string `json:"activePods,omitempty"`
	// OldManifests maps a pod to the path of its manifest from before the upgrade, if that differs.
	OldManifests map[string]string `json:"oldManifests,omitempty"`
	IsWiped      bool              `json:"wiped,omitempty"`
	HasData      bool              `json:"hasData,omitempty"`
	// IsMember means that a [Restore.Rejoin] leaves the node's member as it is.
	IsMember bool `json:"member,omitempty"`

	// Node gives access to the machine. [Restore.loadPlan] sets it.
	Node `json:"-"`
}

func (p restorePlan) seed() restoreNode { return p.Nodes[0] }

// selectNodes returns the nodes that satisfy keep.
func (p restorePlan) selectNodes(keep func(restoreNode) bool) []restoreNode {
	return slices.DeleteFunc(slices.Clone(p.Nodes), func(n restoreNode) bool { return !keep(n) })
}

// findNode returns the seed for the name "", and otherwise the named node unless it is the seed or is fenced.
func (p restorePlan) findNode(name string) (restoreNode, bool) {
	index := slices.IndexFunc(p.Nodes, func(n restoreNode) bool { return n.Name == name })
	return p.Nodes[max(index, 0)], name == "" || index > 0
}

func (n restoreNode) workPath(s upgrade.State, name string) string {
	return path.Join(n.runDir(s), workDirectory, name)
}

func (n restoreNode) connectToEtcd(ctx context.Context) (*etcdutil.Cluster, error) {
	return n.newEtcdClient(ctx, n.Etcd)
}

func listRestoreNames(nodes []restoreNode) []string {
	names := make([]string, len(nodes))
	for i, n := range nodes {
		names[i] = n.Name
	}
	return names
}

// forEachNode calls run for all nodes concurrently, and prefixes each error with its node's name.
func forEachNode(nodes []restoreNode, run func(index int, n restoreNode) error) error {
	names, machines := listRestoreNames(nodes), make([]Machine, len(nodes))
	for i, n := range nodes {
		machines[i] = n.machine()
	}
	return forEachMachine(machines, func(m Machine) error {
		index := slices.Index(names, m.Name)
		return run(index, nodes[index])
	})
}

// parseURLAddress returns the host, and the host and port, of a URL. Both are empty if it is invalid.
func parseURLAddress(text string) (hostname, address string) {
	parsed, err := url.Parse(text)
	if err != nil || parsed.Port() == "" {
		return "", ""
	}
	return parsed.Hostname(), net.JoinHostPort(parsed.Hostname(), parsed.Port())
}

// newRecordAction returns an action that saves value in its memo. The caller may set Run.
func newRecordAction(id, summary string, value any) upgrade.Action {
	encoded, _ := json.Marshal(value) // The records consist of strings, numbers and times.
	return upgrade.Action{ID: id, Summary: summary, Repeatable: true, Memo: map[string]string{recordKey: string(encoded)}}
}

// loadRecord decodes the memo of a [newRecordAction] into value. It reports false if the action was not attempted.
func loadRecord(s upgrade.State, id string, value any) (bool, error) {
	attempt, found := s.Attempt(id)
	if !found {
		return false, nil
	}
	if err := json.Unmarshal([]byte(attempt.Memo[recordKey]), value); err != nil {
		return false, upgrade.Errorf(upgrade.NeedsOperator, upgrade.ReasonJournalDamaged, "decode the memo of action %q: %w", id, err)
	}
	return true, nil
}

func (r Restore) formatInspectStepName() string { return inspectNodesStepName + r.describeGoal() }

// loadPlan returns the saved plan, without the nodes that have been fenced since. During [upgrade.Pipeline.Plan] it
// may not be saved, and the nodes are then inspected instead.
func (r Restore) loadPlan(ctx context.Context, s upgrade.State) (plan restorePlan, err error) {
	found, err := loadRecord(s.ForStep(r.formatInspectStepName()), recordAction, &plan)
	switch {
	case err != nil:
		return plan, err
	case !found && s.Planning:
		return r.inspectCached(ctx, s)
	case !found || len(plan.Nodes) == 0:
		return plan, upgrade.BadInput("the pipeline must start with step %q", r.formatInspectStepName())
	}
	machines, nodes := r.excludeFenced(r.ControlPlanes), plan.Nodes
	plan.Nodes, plan.fencedPeerURLs = nil, map[string]string{}
	for i, n := range nodes {
		index := slices.IndexFunc(machines, func(m Machine) bool { return m.Name == n.Info.Name })
		switch {
		case index >= 0:
			n.Node = r.newNode(machines[index])
			plan.Nodes = append(plan.Nodes, n)
		case i == 0:
			return plan, upgrade.Errorf(upgrade.NeedsOperator, ReasonWrongInventory, "this run restores etcd on %s, which is now fenced",
				n.Info.Name).WithHint("start that node, or end the run with upgrade.Abandon and start a new one")
		default:
			plan.FencedMembers, plan.fencedPeerURLs[n.Info.Name] = append(plan.FencedMembers, n.PeerURL), n.PeerURL
		}
	}
	return plan, nil
}

func (r Restore) newNode(m Machine) Node {
	return Node{Name: m.Name, Host: m.Host, Options: Options{StateDir: r.StateDir, RestartKubelet: r.RestartKubelet}}
}

// planFunc is an [upgrade.StepFunc] that also takes the plan.
type planFunc func(ctx context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error)

// restoreStepSpec defines a step of a restore. Only name and next are required.
type restoreStepSpec struct {
	nodeName string
	name     string
	// timeout and observeTimeout are as in [steputil.StepSpec].
	timeout, observeTimeout time.Duration
	next, undo, cleanup     planFunc
	// preview returns the summaries of the step's actions. If it is set, a plan calls it instead of next, because next
	// cannot observe what the earlier steps have not done yet.
	preview func(restorePlan) []upgrade.Action
}

func (r Restore) newStep(spec restoreStepSpec) upgrade.Step {
	bind := func(decide planFunc) upgrade.StepFunc {
		if decide == nil {
			return nil
		}
		return func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			plan, err := r.loadPlan(ctx, s)
			switch {
			case err != nil:
				return upgrade.Decision{}, err
			case !s.Planning || spec.preview == nil || s.Phase != upgrade.PhaseRunning:
				return decide(ctx, s, plan)
			case len(spec.preview(plan)) == 0:
				return upgrade.Done("not needed"), nil
			}
			first := spec.preview(plan)[0]
			first.ID = applyAction
			return upgrade.Do(first), nil
		}
	}
	result := steputil.StepSpec{
		Name: spec.name, Node: spec.nodeName, Timeout: spec.timeout, ObserveTimeout: spec.observeTimeout,
		Next: bind(spec.next), Undo: bind(spec.undo), Cleanup: bind(spec.cleanup),
	}
	if spec.preview != nil {
		result.Preview = func(ctx context.Context, s upgrade.State) ([]upgrade.Action, error) {
			plan, err := r.loadPlan(ctx, s)
			if err != nil {
				return nil, err
			}
			return spec.preview(plan), nil
		}
	}
	return steputil.NewStep(result)
}

// previewIf returns one action with the summary if isNeeded, and otherwise none.
func previewIf(isNeeded bool, summary string) []upgrade.Action {
	if !isNeeded {
		return nil
	}
	return []upgrade.Action{{Summary: summary}}
}

// nodeStepSpec defines a step for one node.
type nodeStepSpec struct {
	name    string
	next    func(context.Context, upgrade.State, restoreNode) (upgrade.Decision, error)
	preview func(restoreNode) []upgrade.Action
}

// newNodeStep returns a step for the node that [restorePlan.findNode] selects. It does nothing if there is none.
func (r Restore) newNodeStep(nodeName string, spec nodeStepSpec) upgrade.Step {
	return r.newStep(restoreStepSpec{
		name:     addPrefix(nodeName, spec.name),
		nodeName: nodeName,
		preview: func(plan restorePlan) []upgrade.Action {
			if n, found := plan.findNode(nodeName); found {
				return spec.preview(n)
			}
			return nil
		},
		next: func(ctx context.Context, s upgrade.State, plan restorePlan) (upgrade.Decision, error) {
			if n, found := plan.findNode(nodeName); found {
				return spec.next(ctx, s, n)
			}
			return upgrade.Done("not needed"), nil
		},
	})
}
