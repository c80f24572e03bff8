package kubeadm

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strings"

	"k8s.io/utils/ptr"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
)

const defaultManifestDir = "/etc/kubernetes/manifests"

// Options configure an upgrade. To and StateDir are required.
type Options struct {
	// To is the target Kubernetes release, including its patch version.
	To skew.Version
	// Kubeadm is the path on the node of the target release's kubeadm. The default is "kubeadm".
	Kubeadm string
	// Config is an optional kubeadm UpgradeConfiguration in YAML. The upgrade applies its patches, skipPhases,
	// certificateRenewal, etcdUpgrade and imagePullPolicy. As in kubeadm, extra arguments come from the kubeadm-config
	// ConfigMap.
	Config []byte
	// StateDir is an absolute path on the node. Each run saves its etcd snapshot and the old and new manifests in a
	// subdirectory. After 30 days, systemd-tmpfiles or the next successful run deletes the snapshot.
	StateDir string
	// EtcdPatchImage is the image to which a member is updated first if its patch version is too old for an upgrade to
	// etcd's next minor version. The default is the minimum patch version, from the target image's repository.
	EtcdPatchImage string
	// RestartKubelet is called if a kubelet does not react to a changed manifest. The default is
	// "systemctl restart kubelet".
	RestartKubelet Hook
	// LeaveFirewall disables the nftables rule that rejects new connections just before an apiserver stops.
	// Without the rule, a connection that arrives during the shutdown can fail.
	LeaveFirewall bool
	// Policy is the version skew policy.
	Policy skew.Policy

	// Reversible replaces only the binaries of the apiserver, the controller-manager and the scheduler, and makes them
	// emulate the current minor version. To must be of the next one. [Node.RevertSteps] and [Cluster.RevertSteps] then
	// lead back with no write lost. An upgrade without Reversible commits, and upgrades everything else.
	Reversible bool

	// KeepEdits preserves local edits: settings of a node's manifests, its kubelet configuration or the add-ons that
	// come from neither kubeadm's ConfigMaps nor the patches. Later upgrades preserve them without this option.
	// By default an edit is rejected with [ReasonLocalEdit], before any change.
	KeepEdits bool
	// DiscardEdits lists the edits to drop, by the names that the error shows: "kube-apiserver:--audit-log-path".
	// It takes precedence over KeepEdits. An edit that sets etcd's data directory cannot be dropped.
	DiscardEdits []string

	hop hopPosition
}

// hopPosition locates [Options.To] in a run over several releases. It is zero in a run with one release.
type hopPosition struct {
	// finalTarget is the run's last release if To is an intermediate release, and zero otherwise.
	finalTarget skew.Version
	// hasPrevious means that the run upgrades the cluster to an intermediate release before To.
	hasPrevious bool
}

// ReadConfig reads a local file for [Options.Config]. It returns nil if path is empty.
func ReadConfig(ctx context.Context, path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	text, err := host.ReadFile(ctx, host.Local(), path, maxConfigSize)
	if err == nil && len(text) == 0 {
		err = upgrade.BadInput("the UpgradeConfiguration is empty").On(path)
	}
	return text, err
}

// targetVersion returns To in kubeadm's notation, such as "v1.37.4".
func (o Options) targetVersion() string { return o.To.String() }

// formatPreflightName distinguishes the journal of a reversible upgrade from that of its commit.
func (o Options) formatPreflightName() string {
	if o.Reversible {
		return preflightStepName + o.targetVersion() + reversibleSuffix
	}
	return preflightStepName + o.targetVersion()
}

func (o Options) isIntermediateHop() bool { return !o.hop.finalTarget.IsZero() }

// finalTarget returns the release at which the run ends.
func (o Options) finalTarget() skew.Version { return cmp.Or(o.hop.finalTarget, o.To) }

// hopPrefix distinguishes the steps and files of an intermediate release. It is empty for the final release.
func (o Options) hopPrefix() string {
	if !o.isIntermediateHop() {
		return ""
	}
	return o.targetVersion()
}

// parseConfig validates all options, and returns the parsed Config.
func (o Options) parseConfig() (upgradeConfig, error) {
	if err := o.validateFields(); err != nil {
		return upgradeConfig{}, err
	}
	return parseUpgradeConfig(o.Config, o.finalTarget())
}

// validateFields validates every option except Config.
func (o Options) validateFields() error {
	switch {
	case o.To.Major != 1 || o.To.MinorOnly:
		return upgrade.BadInput("Options.To must be a Kubernetes release with a patch version, such as v1.37.4, got %s", o.To)
	case strings.ContainsAny(o.EtcdPatchImage, " \t\r\n\"'"):
		return upgrade.BadInput("Options.EtcdPatchImage must not contain white space or quotes, got %q", o.EtcdPatchImage)
	}
	err := o.validateStateDir(defaultManifestDir)
	for _, name := range o.DiscardEdits {
		err = cmp.Or(err, validateEditName(name))
	}
	return err
}

func (o Options) validateStateDir(manifestDir string) error {
	return validateStateDir("Options", o.StateDir, manifestDir)
}

func validateStateDir(typeName, stateDir, manifestDir string) error {
	switch {
	case !path.IsAbs(stateDir) || stateDir != strings.TrimSpace(stateDir):
		return upgrade.BadInput("%s.StateDir must be an absolute path without surrounding white space, got %q", typeName, stateDir)
	case strings.HasPrefix(path.Clean(stateDir)+"/", path.Clean(manifestDir)+"/"):
		return upgrade.BadInput("%s.StateDir must be outside the static pod directory %s, got %q", typeName, manifestDir, stateDir)
	}
	return nil
}

// describeUpgrade returns the input for the upgrade checks of package diagnose.
func (o Options) describeUpgrade(kubeadmVersion skew.Version, options *upgradeOptions) diagnose.Upgrade {
	return diagnose.Upgrade{
		To: o.To, Kubeadm: kubeadmVersion, Policy: o.Policy, PatchesDir: options.patchesDirectory(),
		KeepEtcd: !ptr.Deref(options.EtcdUpgrade, true), SkipsPostUpgrade: options.skips("post-upgrade"),
		// An edit that is not discarded is either kept, or rejected with ReasonLocalEdit.
		KeepsFailCgroupV1: !slices.Contains(o.DiscardEdits, "kubelet:failCgroupV1"),
	}
}
