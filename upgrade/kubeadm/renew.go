package kubeadm

import (
	"context"
	"fmt"
	"path"
	"slices"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// Renew renews the certificates and kubeconfigs of each control-plane node, as [RenewCertificates] does in an upgrade.
// It restarts only the controller-manager and the scheduler. Fresh connections prove that etcd and the apiserver have
// loaded their new certificates.
//
// It first replaces any certificate that has already expired, including those of the kubelets, and restarts the
// kubelets of those nodes. That needs neither the API nor the cluster lock, so it recovers a cluster whose API is down.
// See docs/maintenance.md.
type Renew struct {
	// Rolling holds the cluster. Its Client is not used, because that client's certificate may have expired.
	Rolling Rolling
}

// Steps returns the steps of the renewal.
func (w Renew) Steps() []upgrade.Step {
	r := w.Rolling
	r.Client = nil
	if err := r.Validate(); err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	return slices.Concat(
		[]upgrade.Step{checkPKIStep{r}}, r.newRescueSteps(),
		r.Steps(), []upgrade.Step{r.newNoRotationStep()},
		r.PassSteps(Pass{Name: renewPassName, Online: true, Commit: true, ControlPlane: r.newRenewalSteps}),
		[]upgrade.Step{awaitLeasesStep{r}},
	)
}

func (r Rolling) newRenewalSteps(m Machine) []upgrade.Step {
	n := r.newNode(m)
	renew := steputil.StepSpec{
		Name: renewStepName, Preview: steputil.NewStaticPreview(upgrade.Action{Summary: renewSummary}),
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			pods, err := n.observeStaticPods(ctx)
			if err != nil {
				return upgrade.Decision{}, err
			}
			return r.newRenewal(n, pods).Next(ctx, s)
		},
	}
	verify := steputil.StepSpec{
		Name: handshakeStepName, Timeout: reloadTimeout,
		Next: func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
			return r.verifyRenewal(ctx, s, n)
		},
	}
	return append([]upgrade.Step{steputil.NewStep(renew), steputil.NewStep(verify)},
		r.RestartSteps(m, Restart{Pods: []skew.Component{skew.ControllerManager, skew.Scheduler}})...)
}

// newRenewal returns the renewal of a node, with the settings that kubeadm-config has when they are needed.
func (r Rolling) newRenewal(n Node, pods controlPlanePods) renewal {
	return renewal{
		host: n.host(), certificatesDir: pods.getCertificatesDirectory(), kubeconfigDir: path.Dir(adminKubeconfigPath),
		readConfig: func(ctx context.Context) ([]byte, error) {
			stored, err := r.fetchStoredConfig(ctx)
			if err != nil {
				return nil, fmt.Errorf("read certificateValidityPeriod: %w", err)
			}
			return []byte(stored.configMap.Data[clusterConfigurationKind]), nil
		},
	}
}
