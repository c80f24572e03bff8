package kubeadm

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// Reconfigure changes the extraArgs, extraVolumes and extraEnvs of the control plane's components, on each node and
// then in kubeadm-config. Only the settings that the change affects are replaced, so patches and local edits remain.
// A failure restores every node and kubeadm-config. See docs/maintenance.md.
type Reconfigure struct {
	// Rolling holds the cluster. Its Workers are not changed.
	Rolling Rolling
	// Kubeadm is the path of kubeadm on each node. The default is "kubeadm".
	Kubeadm string

	// Config is a ClusterConfiguration in YAML. Each component that it has gets exactly its extraArgs, extraVolumes and
	// extraEnvs. Any other field must be omitted, or have the value in kubeadm-config.
	Config []byte
	// Edit replaces Config. It changes the decoded ClusterConfiguration in place, and must be idempotent.
	Edit func(clusterConfiguration map[string]any) error
}

// Steps returns the steps of the reconfiguration.
func (c Reconfigure) Steps() []upgrade.Step {
	if err := c.Validate(); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	return slices.Concat(c.Rolling.Steps(), []upgrade.Step{c.Rolling.newNoRotationStep()}, c.listLockedSteps())
}

// listLockedSteps returns the steps that follow [Rolling.Steps].
func (c Reconfigure) listLockedSteps() []upgrade.Step {
	c.Rolling.cache = new(observationCache)
	render := steputil.StepSpec{
		Name: c.formatRenderStepName(), DisplayName: "render and check the new manifests",
		Next: c.saveManifests, ObserveTimeout: inspectionTimeout,
		Undo: func(context.Context, upgrade.State) (upgrade.Decision, error) {
			return upgrade.Done("it changed only the run's directory"), nil
		},
	}
	// kubeadm-config changes last. A run that is lost before then can be repeated, because the old value still shows
	// which settings are to be removed.
	upload := steputil.StepSpec{
		Name: uploadStepName, Next: c.uploadConfig, Undo: c.restoreConfig, Preview: c.previewUpload, AfterChange: true,
	}
	return slices.Concat(
		[]upgrade.Step{steputil.NewStep(render)},
		c.Rolling.PassSteps(Pass{Name: reconfigurePassName, resolve: c.resolvePass}),
		[]upgrade.Step{steputil.NewStep(upload)},
	)
}

// Validate checks the fields, as [Reconfigure.Steps] does. It does not access any machine.
func (c Reconfigure) Validate() error {
	if (len(c.Config) == 0) == (c.Edit == nil) {
		return upgrade.BadInput("exactly one of Reconfigure.Config and Reconfigure.Edit is required, got %d bytes of Config", len(c.Config))
	}
	if c.Edit == nil {
		if _, err := parseClusterConfiguration(c.Config); err != nil {
			return err
		}
	}
	return c.Rolling.Validate()
}

// formatRenderStepName includes a digest of Config, so that a run is not resumed with another file.
func (c Reconfigure) formatRenderStepName() string {
	desired, _ := parseClusterConfiguration(c.Config)
	return fmt.Sprintf("%s%.4x", renderChangeStepName, sha256.Sum256([]byte(formatJSON(desired))))
}

// resolvePass returns the pass for one node, which restarts the pods whose manifests change.
func (c Reconfigure) resolvePass(ctx context.Context, s upgrade.State, m Machine) (Pass, error) {
	change, err := c.loadChange(ctx, s)
	plan, n := change.Nodes[m.Name], c.newNode(m)
	if err != nil || !plan.changesPods() {
		return Pass{}, err
	}
	restart := Restart{
		Edit: func(ctx context.Context, pod skew.Component, current manifests.Manifest) (manifests.Manifest, error) {
			return n.newManifestLoader(ctx, s, plan, string(pod))(current)
		},
		Check: func(ctx context.Context, pod skew.Component) error {
			if pod != skew.APIServer {
				return nil
			}
			return n.checkServesConfigMap(ctx, plan.Node, change.UID)
		},
	}
	for _, pod := range slices.Sorted(maps.Keys(plan.Changes)) {
		restart.Pods = append(restart.Pods, skew.Component(pod))
	}
	return Pass{
		KeepLeader:   true,
		Online:       !slices.Contains(restart.Pods, skew.APIServer) && !slices.Contains(restart.Pods, skew.Etcd),
		ControlPlane: func(m Machine) []upgrade.Step { return c.Rolling.RestartSteps(m, restart) },
	}, nil
}

func (c Reconfigure) newNode(m Machine) Node {
	n := c.Rolling.newNode(m)
	n.Kubeadm = c.Kubeadm
	return n
}
