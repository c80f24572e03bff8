package kubeadm

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// rescueTimeout covers the longest backoff of an apiserver's connection to etcd, and the start of the static pods.
	rescueTimeout = 10 * time.Minute
	// minRescueValidity is the least validity of a certificate that replaces an expired one.
	minRescueValidity = 24 * time.Hour
)

// newRescueSteps returns the steps that replace expired certificates. The control-plane nodes are rescued concurrently,
// because none recovers without a quorum of them.
//
// They run without the cluster lock, which etcd may be unable to grant. That is safe: each write is conditional on the
// old content, and replaces a certificate that no peer accepts.
func (r Rolling) newRescueSteps() (steps []upgrade.Step) {
	for _, batch := range slices.AppendSeq([][]Machine{r.ControlPlanes}, slices.Chunk(r.Workers, maxConcurrentMachines)) {
		together := upgrade.Together{
			Title: rescueStepName + kubeutil.JoinNames(listNames(batch), maxListedNodes), TimeLimit: rescueTimeout, Concurrent: true,
		}
		for _, m := range batch {
			together.Lanes = append(together.Lanes, []upgrade.Step{rescueStep{r, m}})
		}
		steps = append(steps, together)
	}
	return steps
}

// rescueStep replaces the expired certificates of one machine, and restarts its kubelet. The restart loads the
// kubelet's own certificate, and ends the backoff of the static pods that have crashed.
type rescueStep struct {
	rolling Rolling
	machine Machine
}

func (e rescueStep) Name() string { return e.machine.Name }

func (e rescueStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	r, m := e.rolling, e.machine
	if s.Returned(restartKubeletAction) {
		return e.awaitRecovery(ctx)
	}
	certificates, err := r.loadCertificates(ctx, m)
	if err != nil {
		return upgrade.Decision{}, err
	}
	expired := slices.DeleteFunc(certificates.credentials, func(c *pki.Credential) bool { return !certificates.hasExpired(c) })
	switch {
	case len(expired) > 0:
		return upgrade.Do(upgrade.Action{
			ID: renewAction, Summary: fmt.Sprintf("replace %d expired certificate(s) on %s", len(expired), m.Name),
			Repeatable: true, Timeout: 2 * time.Minute,
			Run: func(ctx context.Context) error { return classifyRenewalError(certificates.replace(ctx, m, expired)) },
		}), nil
	case len(s.Attempts) == 0:
		return upgrade.Done(""), nil
	}
	return upgrade.Do(getKubeletHook(r.RestartKubelet).newAction(m, restartKubeletAction, "restart the kubelet of "+m.Name)), nil
}

// replace renews credentials with their previous validity periods, because kubeadm-config may be unreadable.
func (n nodeCertificates) replace(ctx context.Context, m Machine, credentials []*pki.Credential) error {
	var files []pki.File
	for _, c := range credentials {
		validity := max(c.Chain[0].NotAfter.Sub(c.Chain[0].NotBefore), minRescueValidity)
		content, err := n.issuers[c.CAPath].Renew(c, n.now, validity)
		if err != nil {
			return upgrade.Errorf(upgrade.Failed, ReasonCannotSign, "sign with %s.key: %w", c.CAPath, err).On(c.Path)
		}
		if c.Kubeconfig == nil { // The kubelet's file also holds its key.
			content = append(content, extractKeys(c.Content)...)
		}
		files = append(files, pki.File{Path: c.Path, Previous: c.Content, Content: content})
	}
	return pki.PublishFiles(ctx, m.Host, files)
}

// awaitRecovery is done when the kubelet reports to the API, and the apiserver of a control-plane node is ready.
func (e rescueStep) awaitRecovery(ctx context.Context) (upgrade.Decision, error) {
	r, m := e.rolling, e.machine
	if slices.Contains(listNames(r.ControlPlanes), m.Name) {
		r.ControlPlanes = []Machine{m}
	}
	client, err := r.Connect(ctx)
	if err == nil {
		err = checkKubeletReporting(ctx, client, m, false)
	}
	if err != nil {
		return upgrade.Wait(upgrade.ReasonProgressing, "%s has not recovered yet: %v", m.Name, kubeutil.RemoveLocalPort(err)).
			After(time.Second), ctx.Err()
	}
	return upgrade.Done("the kubelet of %s reports again", m.Name), nil
}
