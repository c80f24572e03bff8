package rotate

import (
	"context"
	"slices"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// A CA rotation has three stages. Every verifier trusts a CA before anything presents it, and its trust is removed last.
//
//	trust    add the new CA to every bundle                      Start
//	switch   issue every certificate from the target CA          Start, Revert
//	drop     remove the retiring CA from every bundle            Complete, Revert
//
// The target is the new CA, or the old one in a Revert. Each stage writes its files on all nodes, restarts what does
// not reload them, and then verifies the result on new connections.

var (
	serverPods     = []skew.Component{skew.APIServer, skew.Etcd}
	controllerPods = []skew.Component{skew.ControllerManager, skew.Scheduler}
)

func newCAProcedure() procedure {
	return procedure{
		credentials: []Credential{ClusterCA, EtcdCA, FrontProxyCA},
		check:       checkCA, generate: generateCA, newChecks: newCAChecks, newSteps: newCASteps,
	}
}

func (r Rotation) includes(credential Credential) bool {
	return slices.Contains(r.Credentials, credential)
}

func newCAChecks(r Rotation) (steps []upgrade.Step) {
	newCheck := func(name string, check func(context.Context, authority) error) upgrade.Step {
		return newCheckStep(name, func(ctx context.Context) error { return r.forEachAuthority(ctx, check) })
	}
	if r.Phase == Complete {
		steps = append(steps, newCheck(checkSwitchedStepName, r.checkSwitched))
	}
	if r.Phase != Start {
		steps = append(steps, newCheck(checkDependentsStepName, r.checkDependents))
	}
	if r.Phase == Complete && r.includes(ClusterCA) {
		steps = append(steps, newCheck(kubeconfigPodsStepName, r.checkKubeconfigPods), steputil.NewStep(steputil.StepSpec{
			Name: earlierPodsStepName, Next: r.checkEarlierPods, ObserveTimeout: convergeTimeout,
		}))
	}
	return steps
}

func newCASteps(r Rotation) []upgrade.Step {
	switch r.Phase {
	case Complete:
		return r.newDropSteps()
	case Revert:
		steps := r.newSwitchSteps()
		if r.includes(ClusterCA) { // A pod can get an admin.conf of the old CA only after the switch.
			steps = append(steps, r.newCAVerifyStep(kubeconfigPodsStepName, r.checkKubeconfigPods))
		}
		return append(steps, r.newDropSteps()...)
	default:
		return slices.Concat(r.newTrustSteps(), r.newSwitchSteps())
	}
}

// newTrustSteps restarts only etcd and its clients. The apiserver and the kubelet reload their client CAs, and the
// cross certificate lets every client verify a new serving certificate until its own restart.
func (r Rotation) newTrustSteps() (steps []upgrade.Step) {
	if r.includes(ClusterCA) {
		steps = append(steps, r.newCAConvergeStep(writeSignerStepName, r.listSignerChanges))
		steps = append(steps, r.PassSteps(kubeadm.Pass{
			Name: signerPassName, Online: true, Commit: true,
			ControlPlane: func(m kubeadm.Machine) []upgrade.Step {
				return r.RestartSteps(m, kubeadm.Restart{
					Pods: []skew.Component{skew.ControllerManager}, Edit: newSignerEdit(m, true),
					Skip: func(context.Context, skew.Component) (bool, error) { return true, nil },
				})
			},
		})...)
	}
	steps = append(steps, r.newCAConvergeStep(addTrustStepName, r.listTrustChanges))
	if r.includes(ClusterCA) || r.includes(EtcdCA) {
		steps = append(steps, r.PassSteps(kubeadm.Pass{
			Name: trustPassName, KeepLeader: true, Commit: true,
			ControlPlane: func(m kubeadm.Machine) []upgrade.Step {
				return r.RestartSteps(m, kubeadm.Restart{
					Pods: r.selectServerPods(),
					Skip: func(ctx context.Context, _ skew.Component) (bool, error) {
						n, err := observeNode(ctx, m)
						return !r.includes(EtcdCA) && n.flags[apiServer]["kubelet-certificate-authority"] == "", err
					},
				})
			},
		})...)
	}
	return append(steps, r.newCAVerifyStep(verifyTrustStepName, r.verifyTrust))
}

// newSwitchSteps restarts only the clients with a kubeconfig. The apiserver and etcd reload their certificates.
func (r Rotation) newSwitchSteps() []upgrade.Step {
	steps := []upgrade.Step{r.newCAConvergeStep(issueStepName, r.listSwitchChanges)}
	if r.includes(ClusterCA) {
		steps = append(steps, r.PassSteps(kubeadm.Pass{
			Name: switchPassName, Online: true, Commit: true, Worker: r.newKubeletSteps,
			ControlPlane: func(m kubeadm.Machine) []upgrade.Step {
				return append(r.RestartSteps(m, kubeadm.Restart{Pods: controllerPods}), r.RestartKubeletStep(m))
			},
		})...)
	}
	return append(steps, r.newCAVerifyStep(verifySwitchStepName, r.verifySwitch))
}

// newDropSteps restarts every server, which also ends the connections that the retiring CA has authenticated.
func (r Rotation) newDropSteps() []upgrade.Step {
	steps := []upgrade.Step{r.newCAConvergeStep(removeTrustStepName, r.listDistrustChanges)}
	if r.includes(ClusterCA) || r.includes(EtcdCA) {
		steps = append(steps, r.PassSteps(kubeadm.Pass{
			Name: dropServersPassName, KeepLeader: true, Commit: true,
			ControlPlane: func(m kubeadm.Machine) []upgrade.Step {
				return r.RestartSteps(m, kubeadm.Restart{Pods: r.selectServerPods()})
			},
		})...)
	}
	if r.includes(ClusterCA) {
		steps = append(steps, r.PassSteps(kubeadm.Pass{
			Name: dropClientsPassName, Online: true, Commit: true, Worker: r.newKubeletSteps,
			ControlPlane: func(m kubeadm.Machine) []upgrade.Step {
				restart := kubeadm.Restart{Pods: controllerPods, Edit: newSignerEdit(m, false)}
				return append(r.RestartSteps(m, restart), r.RestartKubeletStep(m))
			},
		})...)
	}
	return append(steps,
		r.newCAVerifyStep(verifyRejectionStepName, r.verifyRejection),
		r.newCAConvergeStep(removeRemainsStepName, r.listRemainsChanges),
		r.newCAVerifyStep(verifyDropStepName, r.verifyDrop),
	)
}

func (r Rotation) selectServerPods() []skew.Component {
	if r.includes(EtcdCA) {
		return serverPods
	}
	return []skew.Component{skew.APIServer}
}

func (r Rotation) newKubeletSteps(m kubeadm.Machine) []upgrade.Step {
	return []upgrade.Step{r.RestartKubeletStep(m)}
}

// newCAConvergeStep is [newConvergeStep] for the changes of all CAs of the run.
func (r Rotation) newCAConvergeStep(name string, listChanges func(context.Context, authority) ([]change, error)) upgrade.Step {
	return newConvergeStep(name, func(ctx context.Context) (all []change, err error) {
		err = r.forEachAuthority(ctx, func(ctx context.Context, a authority) error {
			changes, err := listChanges(ctx, a)
			all = append(all, changes...)
			return err
		})
		return all, err
	})
}

// newCAVerifyStep is [newVerifyStep] for all CAs of the run.
func (r Rotation) newCAVerifyStep(name string, verify func(context.Context, authority) error) upgrade.Step {
	return newVerifyStep(name, func(ctx context.Context) error { return r.forEachAuthority(ctx, verify) })
}
