package kubeadm

import (
	"bytes"
	"context"
	"path"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// defaultValidity is kubeadm's default certificateValidityPeriod.
const defaultValidity = 365 * 24 * time.Hour

// renewalSettings holds the fields of a ClusterConfiguration that affect a renewal.
type renewalSettings struct {
	Kind     string           `json:"kind"`
	Validity *metav1.Duration `json:"certificateValidityPeriod"`
	Etcd     struct {
		External *struct{} `json:"external"`
	} `json:"etcd"`
}

func (r renewal) loadSettings(ctx context.Context) (renewalSettings, error) {
	readConfig := r.readConfig
	if readConfig == nil {
		readConfig = func(ctx context.Context) ([]byte, error) {
			return host.ReadFile(ctx, r.host, r.configPath, maxConfigSize)
		}
	}
	text, err := readConfig(ctx)
	if err != nil {
		return renewalSettings{}, err
	}
	for documents := yaml.NewYAMLToJSONDecoder(bytes.NewReader(text)); ; {
		var settings renewalSettings
		if err := documents.Decode(&settings); err != nil {
			return settings, upgrade.BadInput("parse the ClusterConfiguration: %w", err).On(r.configPath)
		}
		if settings.Kind != "ClusterConfiguration" {
			continue
		}
		if settings.Validity == nil {
			settings.Validity = &metav1.Duration{Duration: defaultValidity}
		}
		if settings.Validity.Duration <= 0 {
			return settings, upgrade.BadInput("certificateValidityPeriod must be positive, got %s", settings.Validity.Duration).
				On("ConfigMap kubeadm-config")
		}
		return settings, nil
	}
}

// loadCredentials returns the validity period of a renewed certificate, and the credentials to renew.
func (r renewal) loadCredentials(ctx context.Context) (time.Duration, []*pki.Credential, error) {
	settings, err := r.loadSettings(ctx)
	if err != nil {
		return 0, nil, err
	}
	credentials := make([]*pki.Credential, len(pki.KubeadmFiles))
	var reads errgroup.Group
	reads.SetLimit(pki.MaxConcurrentFiles)
	for i, file := range pki.KubeadmFiles {
		if file.CA == pki.EtcdCA && settings.Etcd.External != nil {
			continue
		}
		reads.Go(func() (err error) {
			credentials[i], err = r.loadCredential(ctx, file.Name, path.Join(r.certificatesDir, file.CA))
			return err
		})
	}
	err = reads.Wait()
	return settings.Validity.Duration, slices.DeleteFunc(credentials, func(c *pki.Credential) bool { return c == nil }), err
}

// loadCredential returns nil if the file is missing, embeds no certificate, or has an external CA.
func (r renewal) loadCredential(ctx context.Context, name, caPath string) (*pki.Credential, error) {
	if hasKey, err := pki.HasCAKey(ctx, r.host, caPath); !hasKey {
		return nil, err
	}
	directory := r.certificatesDir
	if path.Ext(name) == ".conf" {
		directory = r.kubeconfigDir
	}
	c, err := pki.LoadCredential(ctx, r.host, path.Join(directory, name))
	if c != nil {
		c.CAPath = caPath
	}
	return c, err
}

// verifyCredentials returns an error unless every certificate matches its key and was issued at issuedAt or later.
func verifyCredentials(credentials []*pki.Credential, issuedAt time.Time) error {
	const hint = "stop any other process that writes this file, then run again"
	for _, c := range credentials {
		leaf := c.Chain[0]
		if !c.MatchesKey() {
			return upgrade.Errorf(upgrade.NeedsOperator, ReasonKeyMismatch, "the certificate does not match its private key").
				On(c.Path).WithHint(hint)
		}
		if leaf.NotBefore.Before(issuedAt.Add(-pki.BackdateDuration)) {
			return upgrade.Errorf(upgrade.Failed, host.ReasonFileChanged, "the renewed certificate was replaced by one with notBefore %s",
				leaf.NotBefore).On(c.Path).WithHint(hint)
		}
	}
	return nil
}
