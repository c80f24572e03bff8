package kubeadm

import (
	"context"
	"encoding/json"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// The static pods of a control-plane node.
const (
	etcd              = string(skew.Etcd)
	apiServer         = string(skew.APIServer)
	controllerManager = string(skew.ControllerManager)
	scheduler         = string(skew.Scheduler)
)

// The other components that kubeadm configures.
const (
	kubelet   = string(skew.Kubelet)
	kubeProxy = string(skew.KubeProxy)
	coreDNS   = "coredns"
)

// nodePlan is the result of inspecting a node: the changes that its upgrade makes. [Render] saves it as its memo, so
// the later steps and their rollback need no apiserver. Its JSON form holds no secrets, and its tags must not change.
type nodePlan struct {
	Node nodeInfo `json:"site"`
	// Verb is the subcommand of "kubeadm upgrade" that [Finish] runs.
	Verb string `json:"verb"`
	// Changes holds the static pods whose manifests change, by name.
	Changes map[string]manifestChange `json:"changes,omitempty"`
	// Finished means that an earlier run has completed this upgrade on the node.
	Finished bool `json:"finished,omitempty"`
	// Images are those that the upgrade or its rollback needs. NeverPull is set by imagePullPolicy Never.
	Images    []string `json:"images,omitempty"`
	NeverPull bool     `json:"noPull,omitempty"`
	// CertificatesDir is the directory of the certificates to renew. It is empty if certificateRenewal is false.
	CertificatesDir string `json:"certificates,omitempty"`
	// CRISocket is the value of the Node's CRI socket annotation.
	CRISocket string `json:"socket,omitempty"`
	// HasPeers means that the cluster has other control-plane nodes.
	HasPeers bool `json:"peers,omitempty"`
	// ChangesMinor means that the node's apiserver changes its minor version, or ends its emulation of an older one.
	ChangesMinor bool     `json:"minor,omitempty"`
	Etcd         etcdPlan `json:"etcd"`
	// Emulated is the minor version that the new binaries emulate. It is zero unless the upgrade is reversible.
	Emulated skew.Version `json:"emulated,omitzero"`
	// EditsChecked is false in the journal of a release that did not detect edits.
	EditsChecked bool `json:"editsChecked,omitempty"`
	// StartupChecked means that the target's binaries have accepted the new manifests.
	StartupChecked bool `json:"startupChecked,omitempty"`
	// KeepsKubeletEdits means that the rendered files include kubeletPatchFile.
	KeepsKubeletEdits bool `json:"keepsKubeletEdits,omitempty"`

	// The remaining fields are not saved, so only the direct result of an inspection has them.

	edits []edit
	// restartsKubelet means that kubeadm will point kubelet.conf at the node's own apiserver, and restart the kubelet.
	restartsKubelet bool
	// files maps the name of each rendered file to its content. After [Render], they are read from the node.
	files map[string][]byte
}

// manifestChange holds the SHA-256 of a manifest before and after the upgrade.
type manifestChange struct {
	From string `json:"from"`
	To   string `json:"to"`
}

// etcdPlan holds the client configuration for etcd, and the changes to the node's member.
type etcdPlan struct {
	podflags.Etcd
	// Member is the ID of the node's member, or 0 if the upgrade does not replace etcd.
	Member etcdutil.ID `json:"member,omitempty"`
	// Series is the minor version that the member runs. To is the version in its new image tag, if the image changes.
	Series string `json:"series,omitempty"`
	To     string `json:"to,omitempty"`
	// PatchImage is set if the member must first be updated to a later patch version of Series.
	PatchImage string `json:"patchImage,omitempty"`
	// PatchedDigest is the SHA-256 of the manifest with PatchImage.
	PatchedDigest string `json:"patched,omitempty"`
}

func (p nodePlan) changesPods() bool        { return len(p.Changes) > 0 }
func (p nodePlan) patchesEtcd() bool        { return p.Etcd.PatchImage != "" }
func (p nodePlan) renewsCertificates() bool { return p.changesPods() && p.CertificatesDir != "" }

// loadPlan returns the plan that [Render] has saved. During [upgrade.Pipeline.Plan], Render may not have run, and the
// node is then inspected instead.
func (n Node) loadPlan(ctx context.Context, s upgrade.State) (plan nodePlan, err error) {
	stepName := addPrefix(n.hopPrefix(), Render{n}.Name())
	saved, _ := s.ForStep(stepName).Attempt(renderAction)
	if saved.Outcome != upgrade.OutcomeReturned {
		if !s.Planning {
			return plan, upgrade.BadInput("the pipeline must have step %q (kubeadm.Render) before this step", stepName)
		}
		return n.inspectCached(ctx, s, inspectInAdvance)
	}
	if err := json.Unmarshal([]byte(saved.Memo[nodePlanKey]), &plan); err != nil {
		return plan, upgrade.Errorf(upgrade.NeedsOperator, upgrade.ReasonJournalDamaged, "decode the memo of step %q: %w", stepName, err)
	}
	return plan, nil
}

// withPlan calls decide with the result of [Node.loadPlan].
func (n Node) withPlan(ctx context.Context, s upgrade.State, decide func(nodePlan) (upgrade.Decision, error)) (upgrade.Decision, error) {
	plan, err := n.loadPlan(ctx, s)
	if err != nil {
		return upgrade.Decision{}, err
	}
	return decide(plan)
}

// loadTargetManifest returns the new manifest of pod, after verifying its digest against the plan.
func (n Node) loadTargetManifest(ctx context.Context, s upgrade.State, plan nodePlan, pod string) (target manifests.Manifest, err error) {
	file := n.renderedPath(s, pod+".yaml")
	text, isInMemory := plan.files[pod+".yaml"]
	if !isInMemory {
		if text, err = host.ReadFile(ctx, n.host(), file, manifests.MaxSize); err != nil && !host.Answered(err) {
			return target, err
		}
	}
	if err == nil {
		target, err = manifests.Parse(text)
	}
	if err != nil || target.SHA256() != plan.Changes[pod].To {
		return target, upgrade.Errorf(upgrade.NeedsOperator, manifests.ReasonBackupDamaged,
			"the rendered manifest is missing or was modified").
			On(file).WithHint("restore the file and run again")
	}
	return target, nil
}

// checkManifestUnchanged rejects a manifest that is neither the inspected one nor the result of the etcd patch.
func (p nodePlan) checkManifestUnchanged(pod string, current manifests.Manifest) error {
	if digest := current.SHA256(); digest == p.Changes[pod].From || digest == p.Etcd.PatchedDigest {
		return nil
	}
	return upgrade.Invalidf(host.ReasonFileChanged, "the manifest of %s was modified during the upgrade, and is left unchanged", pod).
		WithHint("add the modification to kubeadm-config or a patch, then run again")
}
