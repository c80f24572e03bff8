package kubeadm

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"slices"
	"strings"

	utilyaml "k8s.io/apimachinery/pkg/util/yaml"
	kjson "sigs.k8s.io/json"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// maxConfigSize is the size limit of [Options.Config], in bytes.
const maxConfigSize = 1 << 20

const (
	upgradeConfigVersion = "kubeadm.k8s.io/v1beta4"
	upgradeConfigKind    = "UpgradeConfiguration"
)

// The subcommands of "kubeadm upgrade". Each has a section of the same name in the UpgradeConfiguration.
const (
	verbApply = "apply" // for the first control-plane node
	verbNode  = "node"  // for every other node
)

// upgradeConfig is kubeadm's UpgradeConfiguration.
type upgradeConfig struct {
	APIVersion string          `json:"apiVersion"`
	Kind       string          `json:"kind"`
	Apply      upgradeOptions  `json:"apply"`
	Node       upgradeOptions  `json:"node"`
	Diff       json.RawMessage `json:"diff,omitempty"`
	Plan       json.RawMessage `json:"plan,omitempty"`
	Timeouts   json.RawMessage `json:"timeouts,omitempty"`
}

// upgradeOptions is the union of the apply and node sections. It also declares the fields that only kubeadm reads, so
// that a misspelled field is rejected: kubeadm would ignore it.
type upgradeOptions struct {
	KubernetesVersion  string        `json:"kubernetesVersion,omitempty"`
	CertificateRenewal *bool         `json:"certificateRenewal,omitempty"`
	EtcdUpgrade        *bool         `json:"etcdUpgrade,omitempty"`
	DryRun             bool          `json:"dryRun,omitempty"`
	ImagePullPolicy    string        `json:"imagePullPolicy,omitempty"`
	SkipPhases         []string      `json:"skipPhases,omitempty"`
	Patches            *patchOptions `json:"patches,omitempty"`
	ForceUpgrade       bool          `json:"forceUpgrade,omitempty"`

	AllowExperimentalUpgrades bool     `json:"allowExperimentalUpgrades,omitempty"`
	AllowRCUpgrades           bool     `json:"allowRCUpgrades,omitempty"`
	IgnorePreflightErrors     []string `json:"ignorePreflightErrors,omitempty"`
	ImagePullSerial           *bool    `json:"imagePullSerial,omitempty"`
	PrintConfig               bool     `json:"printConfig,omitempty"`
}

type patchOptions struct {
	Directory string `json:"directory,omitempty"`
}

// skippablePhases lists the phases that the caller can skip, by verb.
var skippablePhases = map[string][]string{
	verbApply: {
		"preflight", "upload-config", "upload-config/kubeadm", "upload-config/kubelet", "kubeconfig", "kubelet-config",
		"bootstrap-token", "addon", "addon/coredns", "addon/kube-proxy", "post-upgrade",
	},
	verbNode: {"preflight", "kubeconfig", "kubelet-config", "addon", "addon/coredns", "addon/kube-proxy", "post-upgrade"},
}

// parseUpgradeConfig parses and validates [Options.Config]. Unless target is zero, apply.kubernetesVersion must match it.
//
// An absent section is derived from the other one, so that every node gets the same patches whichever is upgraded first.
func parseUpgradeConfig(text []byte, target skew.Version) (upgradeConfig, error) {
	if len(text) == 0 {
		return upgradeConfig{APIVersion: upgradeConfigVersion, Kind: upgradeConfigKind}, nil
	}
	config, err := decodeUpgradeConfig(text)
	if err == nil {
		err = config.validate(target)
	}
	if err != nil {
		return config, upgrade.BadInput("%w", err).On("the UpgradeConfiguration")
	}
	if reflect.ValueOf(config.Node).IsZero() {
		config.Node = config.Apply.convertTo(verbNode)
	} else if reflect.ValueOf(config.Apply).IsZero() {
		config.Apply = config.Node.convertTo(verbApply)
	}
	return config, nil
}

func decodeUpgradeConfig(text []byte) (config upgradeConfig, err error) {
	if len(text) > maxConfigSize {
		return config, fmt.Errorf("the size is %d bytes, which exceeds the limit of %d", len(text), maxConfigSize)
	}
	documents, err := splitDocuments(text)
	if err != nil {
		return config, err
	}
	if len(documents) != 1 {
		return config, fmt.Errorf("expected 1 YAML document, got %d; cluster settings belong in the kubeadm-config ConfigMap",
			len(documents))
	}
	unknownFields, err := kjson.UnmarshalStrict(documents[0], &config)
	if err == nil && (config.Kind != upgradeConfigKind || !strings.HasPrefix(config.APIVersion, "kubeadm.k8s.io/")) {
		err = fmt.Errorf("expected kind %s of group kubeadm.k8s.io, got kind %q and apiVersion %q",
			upgradeConfigKind, config.Kind, config.APIVersion)
	}
	return config, cmp.Or(err, errors.Join(unknownFields...))
}

func (c *upgradeConfig) validate(target skew.Version) error {
	if text := c.Apply.KubernetesVersion; text != "" && !target.IsZero() {
		if version, err := skew.ParseKubernetes(text); err != nil || version.Compare(target) != 0 {
			return fmt.Errorf("apply.kubernetesVersion must be the target %s, got %q", target, text)
		}
	}
	for _, verb := range []string{verbApply, verbNode} {
		options := c.getOptions(verb)
		if options.DryRun {
			return fmt.Errorf("%s.dryRun must not be true; use Pipeline.Plan (--dry-run) instead", verb)
		}
		if !slices.Contains([]string{"", "Always", "IfNotPresent", "Never"}, options.ImagePullPolicy) {
			return fmt.Errorf("%s.imagePullPolicy must be Always, IfNotPresent or Never, got %q", verb, options.ImagePullPolicy)
		}
		for _, phase := range options.SkipPhases {
			if !canSkip(verb, phase) {
				return fmt.Errorf("%s.skipPhases has %q; the supported values are %s", verb, phase,
					strings.Join(skippablePhases[verb], ", "))
			}
		}
	}
	return nil
}

// splitDocuments returns the YAML documents that are not empty, as JSON. A repeated key is an error.
func splitDocuments(text []byte) (documents [][]byte, err error) {
	for reader := utilyaml.NewYAMLReader(bufio.NewReader(bytes.NewReader(text))); ; {
		document, err := reader.Read()
		if errors.Is(err, io.EOF) {
			return documents, nil
		}
		if err == nil {
			document, err = yaml.YAMLToJSONStrict(document)
		}
		if err != nil {
			return nil, err
		}
		if string(document) != "null" {
			documents = append(documents, document)
		}
	}
}

// convertTo returns the options that also apply to verb. The result shares no SkipPhases with o.
func (o *upgradeOptions) convertTo(verb string) upgradeOptions {
	return upgradeOptions{
		CertificateRenewal: o.CertificateRenewal, EtcdUpgrade: o.EtcdUpgrade, ImagePullPolicy: o.ImagePullPolicy,
		Patches: o.Patches, IgnorePreflightErrors: o.IgnorePreflightErrors,
		SkipPhases: slices.DeleteFunc(slices.Clone(o.SkipPhases), func(phase string) bool { return !canSkip(verb, phase) }),
	}
}

func canSkip(verb, phase string) bool { return slices.Contains(skippablePhases[verb], phase) }

func (c *upgradeConfig) getOptions(verb string) *upgradeOptions {
	if verb == verbApply {
		return &c.Apply
	}
	return &c.Node
}

func (o *upgradeOptions) patchesDirectory() string {
	if o.Patches == nil {
		return ""
	}
	return o.Patches.Directory
}

// withSkipped returns a copy of o that also skips phases.
func (o upgradeOptions) withSkipped(phases ...string) upgradeOptions {
	o.SkipPhases = slices.Compact(slices.Sorted(slices.Values(slices.Concat(o.SkipPhases, phases))))
	return o
}

// skips reports whether SkipPhases has phase or its parent phase.
func (o *upgradeOptions) skips(phase string) bool {
	parent, _, _ := strings.Cut(phase, "/")
	return slices.Contains(o.SkipPhases, phase) || slices.Contains(o.SkipPhases, parent)
}
