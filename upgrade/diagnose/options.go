package diagnose

import (
	"path"
	"regexp"
	"slices"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const defaultTimeout = 10 * time.Second

// Cluster holds the clients through which a cluster is observed.
// At least one of Config, Client, Machines, Etcd and Datastore is required.
type Cluster struct {
	// Config is used to probe each apiserver at its own address, bypassing the load balancer.
	Config *rest.Config
	// Client reads the cluster's objects. By default it is built from Config.
	Client kubernetes.Interface
	// APIServers are the host:port addresses of apiservers that the cluster does not list.
	// They require Config.
	APIServers []string
	Machines   []Machine
	// Etcd defaults to the endpoints and client certificate of the apiserver on one of Machines.
	Etcd             *etcdutil.Cluster
	Datastore        *datastore.Store
	DatastoreOptions datastore.HealthOptions
}

// Machine is a node or server whose files and container runtime can be read.
// The checks of a component that it lacks, such as a kubelet, are skipped.
type Machine struct {
	// Name is the node name. By default it is read from the kubelet's client certificate.
	Name string
	Host host.Host
	// ManifestDir defaults to the kubelet's staticPodPath, or /etc/kubernetes/manifests.
	ManifestDir string
	// RuntimeEndpoint defaults to the CRI socket in the kubelet's configuration, or containerd's.
	RuntimeEndpoint string
	// CertificatesDir defaults to the directory of kubeadm, k3s or RKE2.
	CertificatesDir string
	// Service is the systemd unit or OpenRC script of k3s or RKE2. The default is the enabled one, if there is one.
	Service string
}

// Options configures [Observe].
type Options struct {
	// Upgrade adds the preflight checks of that upgrade, unless it is zero.
	Upgrade Upgrade
	// Timeout bounds the whole observation, however many components are unreachable.
	// The default is 10 seconds.
	Timeout time.Duration
}

// Upgrade describes an upgrade of one hop or, with Via, of several.
type Upgrade struct {
	// To is the target Kubernetes version.
	To skew.Version
	// Via lists the intermediate releases in order, one for each minor before To's.
	// Each hop is assumed to use the kubeadm of its own release, and Kubeadm is that of the last.
	// Minors that an apiserver has passed are ignored, so a resumed run can pass the same list.
	// The skew of kubelets, controllers and kube-proxy is checked for the next hop only.
	Via []skew.Version
	// Etcd is etcd's target version, one hop away. By default the target of a stacked
	// etcd is kubeadm-config's etcd.local.imageTag, or else kubeadm's default minor.
	Etcd skew.Version
	// KeepEtcd means that etcd's version does not change, as with kubeadm's
	// etcdUpgrade: false. Etcd must then be zero.
	KeepEtcd bool
	// Kubeadm is the version of the kubeadm that the recipe will run. If it is set,
	// problems that the recipe fixes are at most warnings: certificates that kubeadm
	// renews, images that it pulls and, if Etcd is zero, etcd's minimum patch.
	Kubeadm skew.Version
	// SkipsPostUpgrade means that kubeadm's post-upgrade phase is skipped, in which
	// kubeadm 1.35 removes --pod-infra-container-image from kubeadm-flags.env.
	SkipsPostUpgrade bool
	// KeepsFailCgroupV1 means that the recipe never drops a failCgroupV1 that is set in a
	// node's config.yaml. By default kubeadm is assumed to overwrite it from the ConfigMap.
	KeepsFailCgroupV1 bool
	// PatchesDir is the absolute path of kubeadm's patches directory on each machine. Its
	// kubeletconfiguration patches are applied to the kubelet-config ConfigMap.
	// A machine without the directory has no patches.
	PatchesDir string
	// ControlPlaneOnly means that no node is drained and no kubelet is replaced. Disruption
	// budgets are then not read, and findings about workers and kubelet flags are at most warnings.
	ControlPlaneOnly bool
	// SkipBudgets skips the check of disruption budgets, for a caller that uses eviction.CheckDrains.
	SkipBudgets bool
	// Artifacts must be present on the machines, in addition to the images of their static pods.
	Artifacts []Artifact
	Policy    skew.Policy
}

// Artifact is an image or an executable that an upgrade or its rollback requires.
type Artifact struct {
	// Machine is a [Machine.Name], or empty for every machine.
	Machine string
	// Image is an image reference, and Path is the path of an executable. Set exactly one.
	Image, Path string
	// For names what requires the artifact, such as "the rollback". It appears in findings.
	For string
}

func (u Upgrade) hasTarget() bool { return !u.To.IsZero() }

var hostPortPattern = regexp.MustCompile(`^([\w.-]+|\[[\w:.%]+\]):\d{1,5}$`)

func (c Cluster) validate() error {
	switch {
	case c.Config == nil && c.Client == nil && len(c.Machines) == 0 && c.Etcd == nil && c.Datastore == nil:
		return upgrade.BadInput("one of Cluster.Config, Client, Machines, Etcd and Datastore is required")
	case c.Client != nil && kubeutil.ValidateClient(c.Client) != nil:
		return kubeutil.ValidateClient(c.Client)
	case len(c.APIServers) > 0 && c.Config == nil:
		return upgrade.BadInput("Cluster.Config is required with Cluster.APIServers %q", c.APIServers)
	case len(c.APIServers) > 0 && c.Config.Transport != nil:
		return upgrade.BadInput("Cluster.Config.Transport must be nil with Cluster.APIServers, got %T", c.Config.Transport)
	}
	for i, address := range c.APIServers {
		if !hostPortPattern.MatchString(address) {
			return upgrade.BadInput("Cluster.APIServers[%d] must be host:port, got %q", i, address)
		}
	}
	names := map[string]bool{}
	for i, m := range c.Machines {
		if m.Host == nil {
			return upgrade.BadInput("Cluster.Machines[%d].Host is required (machine %q)", i, m.Name)
		}
		if names[m.Name] || m.Name == "" && len(c.Machines) > 1 {
			return upgrade.BadInput("Cluster.Machines[%d].Name must be unique and not empty, got %q", i, m.Name)
		}
		names[m.Name] = true
	}
	return nil
}

func (opts Options) validate(machines []Machine) error {
	u := opts.Upgrade
	switch {
	case opts.Timeout < 0:
		return upgrade.BadInput("Options.Timeout must not be negative, got %v", opts.Timeout)
	case u.hasTarget() && u.To.Major != 1:
		return upgrade.BadInput("Upgrade.To must be a Kubernetes version, got %s", u.To)
	case !u.hasTarget() && (!u.Etcd.IsZero() || !u.Kubeadm.IsZero() || len(u.Artifacts)+len(u.Via) > 0 || u.PatchesDir != ""):
		return upgrade.BadInput("Upgrade.To is required with Upgrade.Via, Etcd, Kubeadm, PatchesDir or Artifacts")
	case u.KeepEtcd && !u.Etcd.IsZero():
		return upgrade.BadInput("Upgrade.Etcd must be zero if Upgrade.KeepEtcd is set, got %s", u.Etcd)
	case u.PatchesDir != "" && !path.IsAbs(u.PatchesDir):
		return upgrade.BadInput("Upgrade.PatchesDir must be an absolute path, got %q", u.PatchesDir)
	}
	for i, a := range u.Artifacts {
		if (a.Image == "") == (a.Path == "") {
			return upgrade.BadInput("Upgrade.Artifacts[%d] must set exactly one of Image and Path, got %q and %q", i, a.Image, a.Path)
		}
		if !slices.ContainsFunc(machines, a.appliesTo) {
			return upgrade.BadInput("Upgrade.Artifacts[%d].Machine must match one of Cluster.Machines, got %q", i, a.Machine)
		}
	}
	return u.validateVia()
}

func (a Artifact) appliesTo(m Machine) bool { return a.Machine == "" || a.Machine == m.Name }
