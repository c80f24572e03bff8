package kubeadm

import (
	"context"
	"encoding/json"
	"maps"
	"path"
	"reflect"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// maxListedSettings is the number of setting names in a message.
const maxListedSettings = 20

// configChange is the plan of a [Reconfigure], and the memo of its render step. It holds digests and no values.
type configChange struct {
	// From and To are the digests of the ClusterConfiguration. UID is that of its ConfigMap.
	From  string              `json:"from"`
	To    string              `json:"to"`
	UID   types.UID           `json:"uid"`
	Nodes map[string]nodePlan `json:"nodes"`
}

// loadChange returns the saved change or, in a plan before that, computes it.
func (c Reconfigure) loadChange(ctx context.Context, s upgrade.State) (change configChange, err error) {
	saved, _ := s.ForStep(c.formatRenderStepName()).Attempt(renderAction)
	if saved.Outcome != upgrade.OutcomeReturned {
		return observeCached(c.Rolling.cache, s, "change", inspectionTTL, func() (configChange, error) { return c.computeChange(ctx, s) })
	}
	if err := json.Unmarshal([]byte(saved.Memo[changeKey]), &change); err != nil {
		return change, upgrade.Errorf(upgrade.NeedsOperator, upgrade.ReasonJournalDamaged, "decode the memo %q: %w", changeKey, err)
	}
	return change, nil
}

// saveManifests is done when each node has its new manifests in the run's directory.
func (c Reconfigure) saveManifests(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	change, err := c.loadChange(ctx, s)
	if err != nil || s.Returned(renderAction) {
		return upgrade.Done("the new manifests are saved"), err
	}
	if !change.changesAnything() && s.Planning {
		return upgrade.Done("kubeadm-config and the manifests already have this configuration"), nil
	}
	memo, err := json.Marshal(change)
	action := upgrade.Action{
		ID: renderAction, Summary: change.summarize(), Repeatable: true, Timeout: 2 * time.Minute,
		Memo: map[string]string{changeKey: string(memo)},
	}
	if change.changesAnything() {
		action.Run = func(ctx context.Context) error {
			return forEachMachine(c.Rolling.ControlPlanes, func(m Machine) error {
				n := c.newNode(m)
				return n.writeFiles(ctx, n.renderedPath(s, ""), change.Nodes[m.Name].files)
			})
		}
	}
	return upgrade.Do(action), err
}

func (c configChange) changesAnything() bool {
	return c.From != c.To || slices.ContainsFunc(slices.Collect(maps.Values(c.Nodes)), nodePlan.changesPods)
}

func (c configChange) summarize() string {
	var names []string
	for _, plan := range c.Nodes {
		for _, e := range plan.edits {
			names = append(names, e.name())
		}
	}
	if len(names) == 0 {
		return "record that no manifest changes"
	}
	return "save the manifests that change " + kubeutil.JoinNames(slices.Compact(slices.Sorted(slices.Values(names))), maxListedSettings)
}

// computeChange renders the manifests of all nodes, and checks that their binaries accept them. It changes nothing.
func (c Reconfigure) computeChange(ctx context.Context, s upgrade.State) (configChange, error) {
	stored, err := c.Rolling.fetchStoredConfig(ctx)
	if err != nil {
		return configChange{}, err
	}
	desired, err := c.computeDesired(stored.cluster)
	if err != nil {
		return configChange{}, err
	}
	version, err := skew.ParseKubernetes(getString(stored.cluster, "kubernetesVersion"))
	if err != nil {
		return configChange{}, upgrade.BadInput("kubernetesVersion: %w", err).On("ConfigMap kubeadm-config")
	}
	change := configChange{
		From: computeDigest(stored.cluster), To: computeDigest(desired), UID: stored.configMap.UID, Nodes: map[string]nodePlan{},
	}
	var mu sync.Mutex
	err = forEachMachine(c.Rolling.ControlPlanes, func(m Machine) error {
		n := c.newNode(m)
		n.To = version
		plan, err := n.planReconfiguration(ctx, s, stored.cluster, desired)
		if err != nil {
			return err
		}
		plan.files[previousConfigFile] = []byte(stored.configMap.Data[clusterConfigurationKind])
		mu.Lock()
		defer mu.Unlock()
		change.Nodes[m.Name] = plan
		return nil
	})
	return change, err
}

// planReconfiguration returns the changes to the node's manifests. Its edits are the settings that change.
func (n Node) planReconfiguration(ctx context.Context, s upgrade.State, previous, desired object) (nodePlan, error) {
	in := renderInputs{cluster: previous}
	var err error
	if in.node, in.manifestDir, err = n.discoverNode(ctx); err != nil {
		return nodePlan{}, err
	}
	if in.kubeadm, err = n.newKubeadmCLI(ctx); err != nil {
		return nodePlan{}, err
	}
	if err := n.validateWithKubeadm(ctx, s, in, desired); err != nil {
		return nodePlan{}, err
	}
	var rendered [3]kubeadmOutput
	for i, cluster := range []object{removeExtraFields(previous), previous, desired} {
		config, err := n.formatInitConfig(in.node, cluster, nil)
		if err == nil {
			rendered[i], err = n.renderWithKubeadm(ctx, s, in, config, in.listPods())
		}
		if err != nil {
			return nodePlan{}, err
		}
	}
	plan := nodePlan{Node: in.node, EditsChecked: true, Changes: map[string]manifestChange{}, files: map[string][]byte{}}
	for _, pod := range in.listPods() {
		file, err := in.manifestDir.Find(pod)
		if err == nil {
			err = plan.addReconfiguredPod(pod, file.Manifest, rendered[0].pods[pod], rendered[1].pods[pod], rendered[2].pods[pod])
		}
		if err != nil {
			return plan, err
		}
	}
	return plan, n.checkStartup(ctx, s, plan)
}

// validateWithKubeadm rejects a misspelt field, about which the phases of "kubeadm init" only warn.
func (n Node) validateWithKubeadm(ctx context.Context, s upgrade.State, in renderInputs, cluster object) error {
	config, err := n.formatInitConfig(in.node, cluster, nil)
	if err != nil {
		return err
	}
	scratch := n.newScratchPath(s)
	return n.withScratchDirectory(ctx, scratch, map[string][]byte{initConfigFile: config}, func() error {
		_, err := in.kubeadm.run(ctx, upgrade.Invalid, nil, "config", "validate", "--config="+path.Join(scratch, initConfigFile))
		return err
	})
}

// keyFlags select the keys that all apiservers must accept before any of them uses one.
var keyFlags = []string{"--encryption-provider-config", "--service-account-signing-key-file"}

// addReconfiguredPod adds the pod to the plan if one of its settings changes. The last three manifests are kubeadm's,
// without extra fields, for the old configuration, and for the new one.
//
// A setting gets its new value if the configuration changes it, or if the node still has the default although the
// configuration has another value. Every other setting stays as it is on the node.
func (p *nodePlan) addReconfiguredPod(pod string, current, defaults, previous, desired manifests.Manifest) error {
	var all [4]settings
	for i, m := range []manifests.Manifest{current, defaults, previous, desired} {
		document, err := parsePodDocument(m, pod)
		if err != nil {
			return err
		}
		all[i] = document.readSettings()
	}
	onNode, byDefault, before, after := all[0], all[1], all[2], all[3]
	// applyEdits sets edit.current, so the new settings take that role.
	edits := slices.DeleteFunc(diffSettings(pod, after, onNode), func(e edit) bool {
		return reflect.DeepEqual(before[e.setting], after[e.setting]) && !reflect.DeepEqual(onNode[e.setting], byDefault[e.setting])
	})
	if len(edits) == 0 {
		return nil
	}
	for i, e := range edits {
		if edits[i].disposition = editKept; explainUnkeepable(e) != "" {
			return upgrade.BadInput("%s cannot be configured, because %s", e.name(), explainUnkeepable(e))
		}
		if slices.Contains(keyFlags, e.setting) {
			return upgrade.BadInput("%s cannot be configured, because what one apiserver writes or signs with it would be "+
				"unusable on the others, and after a rollback", e.name()).WithHint("use package rotate")
		}
	}
	order, err := parsePodDocument(desired, pod)
	if err != nil {
		return err
	}
	target, err := applyEdits(current, pod, listKeptEdits(edits, order)...)
	if err != nil {
		return upgrade.BadInput("the new manifest of %s is not valid: %w", pod, err)
	}
	p.Changes[pod], p.files[pod+".yaml"] = manifestChange{From: current.SHA256(), To: target.SHA256()}, target.Bytes()
	p.edits = append(p.edits, edits...)
	switch pod {
	case etcd:
		return checkEtcdStorage(current, target)
	case apiServer:
		return checkTokenFlags(current, target)
	}
	return nil
}
