package kubeadm

import (
	"context"
	"path"
	"strconv"
	"time"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// maxRenewalAttempts limits the renewals that return nil and then fail verification.
const maxRenewalAttempts = 4

const renewSummary = "renew the certificates and kubeconfigs, keeping their keys"

// RenewCertificates is the step that renews the same certificates and kubeconfigs as "kubeadm certs renew all".
// It skips missing files and those of an external CA, and does nothing if no static pod changes.
//
// Each certificate keeps its private key, so one atomic rename renews it, and the pair matches at all times. The CAs'
// keys are read into the caller's memory for signing. The apiserver and etcd reload their certificates, and the [Swap]
// of [Controllers] restarts the other components. A rollback keeps the new certificates.
type RenewCertificates struct{ Node Node }

// Name implements [upgrade.Step].
func (r RenewCertificates) Name() string { return r.Node.formatStepName(renewStepName) }

// Next implements [upgrade.Step].
func (r RenewCertificates) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	n := r.Node
	return n.withPlan(ctx, s, func(plan nodePlan) (upgrade.Decision, error) {
		if !plan.renewsCertificates() {
			return upgrade.Done("not needed: no static pod changes, or certificateRenewal is false"), nil
		}
		return renewal{
			host: n.host(), certificatesDir: plan.CertificatesDir, kubeconfigDir: path.Dir(adminKubeconfigPath),
			configPath: n.renderedPath(s, initConfigFile),
		}.Next(ctx, s)
	})
}

// renewal renews the certificates of one node.
type renewal struct {
	host                           host.Host
	certificatesDir, kubeconfigDir string
	// configPath is the kubeadm configuration that holds the ClusterConfiguration, unless readConfig is set.
	configPath string
	readConfig func(context.Context) ([]byte, error)
}

// Next has the contract of [upgrade.Step].
func (r renewal) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	if last, _ := s.Attempt(renewAction); last.Outcome == upgrade.OutcomeReturned {
		issuedAt, _ := strconv.ParseInt(last.Memo[issuedAtKey], 10, 64)
		_, credentials, err := r.loadCredentials(ctx)
		if err != nil {
			return upgrade.Decision{}, classifyRenewalError(err)
		}
		if err = verifyCredentials(credentials, time.Unix(issuedAt, 0)); err == nil {
			return upgrade.Done("%d certificates are renewed and match their keys", len(credentials)), nil
		}
		if last.Count >= maxRenewalAttempts {
			return upgrade.Decision{}, err
		}
	}
	now, err := pki.ReadClock(ctx, r.host)
	if err != nil {
		return upgrade.Decision{}, classifyRenewalError(err)
	}
	return upgrade.Do(upgrade.Action{
		ID: renewAction, Summary: renewSummary,
		Repeatable: true, Timeout: 2 * time.Minute,
		Memo: map[string]string{issuedAtKey: strconv.FormatInt(now.Unix(), 10)},
		Run:  func(ctx context.Context) error { return classifyRenewalError(r.renewAll(ctx, now)) },
	}), nil
}

// renewAll issues every certificate before it writes the first, so a corrupt input changes nothing.
func (r renewal) renewAll(ctx context.Context, now time.Time) error {
	validity, credentials, err := r.loadCredentials(ctx)
	if err != nil {
		return err
	}
	issuers := map[string]pki.Issuer{}
	var files []pki.File
	for _, c := range credentials {
		ca, loaded := issuers[c.CAPath]
		if !loaded {
			if ca, err = pki.LoadIssuer(ctx, r.host, c.CAPath); err != nil {
				return err
			}
			issuers[c.CAPath] = ca
		}
		content, err := ca.Renew(c, now, validity)
		if err != nil {
			return upgrade.Errorf(upgrade.Failed, upgrade.ReasonStepFailed, "sign with %s.key: %w", c.CAPath, err).On(c.Path)
		}
		files = append(files, pki.File{Path: c.Path, Previous: c.Content, Content: content})
	}
	return pki.PublishFiles(ctx, r.host, files)
}

// classifyRenewalError converts an error from the node into a [upgrade.Failed] error. A connection error stays retriable.
func classifyRenewalError(err error) error {
	if host.Answered(err) {
		return upgrade.Errorf(upgrade.Failed, upgrade.AsError(err).Reason, "renew the certificates: %w", err).
			WithHint("check the file, its permissions and the free space, then run again")
	}
	return err
}
