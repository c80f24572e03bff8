package k3s

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

var serviceNamePattern = regexp.MustCompile(`^(\w[\w.@-]*)?$`)

// Upgrade describes the upgrade of a cluster to one version.
type Upgrade struct {
	// To is the target version, including its patch number, such as v1.34.3+k3s1.
	To skew.Version
	// Binaries are the local files of the target version, one for each architecture. Set either Binaries or Install.
	Binaries []Binary
	// Install installs version on the machine, without restarting its service. RKE2 requires it, and To must then have
	// its build suffix. A rollback calls it with the old version. It must be idempotent.
	// An error without an [upgrade.Class] fails the step.
	Install func(ctx context.Context, m Machine, version skew.Version) error
	// Config connects to the cluster. Its credentials are also used for each server's own apiserver.
	// A QPS of zero disables client-side rate limiting.
	Config *rest.Config
	// Servers must list every server. The servers and then the Agents are upgraded in the given order, except that
	// with embedded etcd the servers without an apiserver are first, and the leader is last.
	Servers, Agents []Machine
	// Drivers open the SQL database in the servers' configuration. Embedded etcd needs none.
	Drivers []datastore.Driver
	// Datastore, if set, is the SQL database that the servers share, instead of the one in their configuration.
	Datastore *datastore.Store
	// DatastoreOptions and AcceptRisks configure the [datastore.Gate]. The token is read from each server.
	DatastoreOptions datastore.HealthOptions
	AcceptRisks      []upgrade.Reason
	// BackupPath is the local file for a backup of the SQL database, or a snapshot of etcd. The server token is saved
	// to BackupPath + ".token". An existing file is never overwritten.
	BackupPath string
	// Restart, if set, restarts the machine's service instead of systemctl or rc-service. It must be idempotent, and
	// may return before the service is ready. An error without an [upgrade.Class] fails the step.
	Restart func(ctx context.Context, m Machine) error
	// DrainMode selects whether each machine is drained, and Drain configures the drain.
	DrainMode DrainMode
	Drain     eviction.DrainOptions
	// Policy is the version skew policy that the preflight applies.
	Policy skew.Policy
}

// Machine is a server or an agent. Only Name and Host are required. A hook receives Service, Path and DataDir filled in.
type Machine struct {
	// Name is the name of the machine's Node.
	Name string
	// Host gives access to the machine's files, programs and network, as root.
	Host host.Host
	// Address is the host:port of a server's own apiserver, not that of a load balancer. It is dialed through Host.
	// The default is the loopback address, with the port in the server's configuration.
	Address string
	// Service is the systemd unit or OpenRC script. The default is the machine's k3s or RKE2 service of that role.
	Service string
	// Path is the installed binary, and DataDir is --data-dir. The defaults, and the only valid values on a machine
	// with a service, are those of the service.
	Path, DataDir string
}

// recipe is a validated Upgrade, with its clients built.
type recipe struct {
	Upgrade
	client kubernetes.Interface
	// machines lists the servers and then the agents. servers is a prefix of it.
	servers, machines []machine
	slots             []slot
	lastBackend       atomic.Pointer[backend]
}

// Validate checks the fields, without contacting a machine or a server.
func (u Upgrade) Validate() error {
	_, err := newRecipe(u)
	return err
}

// Steps returns the steps of the upgrade, without contacting a machine or a server.
// If the fields are invalid, it returns one [upgrade.Reject] step with the error of [Upgrade.Validate].
func (u Upgrade) Steps() []upgrade.Step {
	r, err := newRecipe(u)
	if err != nil {
		return []upgrade.Step{upgrade.Reject(err)}
	}
	lock := lockStep{r}
	steps := []upgrade.Step{upgrade.Gate(stepCheckMachines, r.checkMachines), upgrade.Gate(stepWaitForLock, lock.checkFree)}
	for _, m := range r.servers {
		steps = append(steps, steputil.NewStep(steputil.StepSpec{
			Name: fmt.Sprintf(stepCheckDatastore, m.Name), Node: m.Name, Next: m.checkDatastore,
		}))
	}
	steps = append(steps, steputil.NewStep(steputil.StepSpec{Name: r.newPreflight().Name(), Next: r.runPreflight}))
	for _, m := range r.machines {
		steps = append(steps, m.newStageStep())
	}
	steps = append(steps,
		r.newBackupStep(),
		steputil.NewStep(steputil.StepSpec{Name: stepBackUpToken, Next: r.backUpToken}),
		// The lock follows the backup, so that a cluster restored from the backup is not locked.
		lock,
		// Another run may have changed the cluster's versions between the first preflight and the lock.
		steputil.NewStep(steputil.StepSpec{Name: stepRepeatPreflight, Next: r.runPreflight}),
	)
	for _, t := range r.slots {
		steps = append(steps, t.buildSteps()...)
	}
	return steps
}

// BreakLock is like the function [BreakLock], but also supports embedded etcd, which stores the lock itself.
func (u Upgrade) BreakLock(ctx context.Context, runID string) error {
	r, err := newRecipe(u)
	if err != nil {
		return err
	}
	selected, err := r.selectBackend(ctx)
	if err != nil {
		return err
	}
	return selected.newLock().breakLock(ctx, runID)
}

func (u Upgrade) validateFields() error {
	switch {
	case u.To.Major != 1 || u.To.MinorOnly:
		return upgrade.BadInput("Upgrade.To must be a Kubernetes version with a patch number, such as v1.34.3+k3s1, got %q", u.To)
	case len(u.Binaries) == 0 && u.Install == nil:
		return upgrade.BadInput("Upgrade.Binaries must not be empty, unless Upgrade.Install is set")
	case len(u.Binaries) > 0 && u.Install != nil:
		return upgrade.BadInput("Upgrade.Binaries must be empty if Upgrade.Install is set, got %d", len(u.Binaries))
	case u.Install != nil && parseBuildNumber(u.To) == 0:
		return upgrade.BadInput("Upgrade.To must have a suffix such as +rke2r1 if Upgrade.Install is set, got %q", u.To)
	case len(u.Servers) == 0:
		return upgrade.BadInput("Upgrade.Servers must not be empty")
	case u.Config == nil:
		return upgrade.BadInput("Upgrade.Config is required")
	case u.BackupPath == "":
		return upgrade.BadInput("Upgrade.BackupPath is required")
	case !slices.Contains([]DrainMode{DrainAuto, DrainAlways, DrainCordonOnly, DrainNever}, u.DrainMode):
		return upgrade.BadInput("Upgrade.DrainMode must be empty, %q, %q or %q, got %q", DrainAlways, DrainCordonOnly,
			DrainNever, u.DrainMode)
	}
	return u.Drain.Validate()
}

func newRecipe(u Upgrade) (*recipe, error) {
	err := u.validateFields()
	if err != nil {
		return nil, err
	}
	u.Binaries, u.Config = slices.Clone(u.Binaries), rest.CopyConfig(u.Config)
	u.Config.QPS = cmp.Or(u.Config.QPS, -1)
	for i, binary := range u.Binaries {
		if u.Binaries[i], err = binary.normalizeDigests(); err != nil {
			return nil, upgrade.BadInput("Upgrade.Binaries[%d].%w", i, err)
		}
	}
	r := &recipe{Upgrade: u}
	if r.client, err = kubeutil.NewClient(u.Config); err != nil {
		return nil, upgrade.BadInput("Upgrade.Config is invalid: %w", err)
	}
	isNameUsed := map[string]bool{}
	for i, spec := range slices.Concat(u.Servers, u.Agents) {
		field, isServer := fmt.Sprintf("Upgrade.Servers[%d]", i), i < len(u.Servers)
		if !isServer {
			field = fmt.Sprintf("Upgrade.Agents[%d]", i-len(u.Servers))
		}
		if isNameUsed[spec.Name] {
			return nil, upgrade.BadInput("%s.Name must be unique, got %q twice", field, spec.Name)
		}
		isNameUsed[spec.Name] = true
		m, err := r.newMachine(field, spec, isServer)
		if err != nil {
			return nil, err
		}
		r.machines = append(r.machines, m)
	}
	r.servers = r.machines[:len(u.Servers)]
	r.slots = r.listSlots()
	return r, nil
}

// newMachine validates spec. field is the name of spec in errors.
func (r *recipe) newMachine(field string, spec Machine, isServer bool) (machine, error) {
	m := machine{
		Machine: spec, recipe: r, index: len(r.machines), isServer: isServer,
		directClient: r.client, lastInstallation: new(atomic.Pointer[k3sconfig.Installation]),
	}
	_, _, addressErr := net.SplitHostPort(m.Address)
	switch {
	case len(validation.IsDNS1123Subdomain(m.Name)) > 0:
		return m, upgrade.BadInput("%s.Name must be a valid Node name, got %q", field, m.Name)
	case m.Host == nil:
		return m, upgrade.BadInput("%s.Host is required for machine %s", field, m.Name)
	case m.Path != "" && !path.IsAbs(m.Path):
		return m, upgrade.BadInput("%s.Path must be absolute, got %q", field, m.Path)
	case m.DataDir != "" && !path.IsAbs(m.DataDir):
		return m, upgrade.BadInput("%s.DataDir must be absolute, got %q", field, m.DataDir)
	case !serviceNamePattern.MatchString(m.Service):
		return m, upgrade.BadInput("%s.Service must be the name of a service, got %q", field, m.Service)
	case !isServer:
		return m, nil
	case m.Address == "" && r.Config.Transport != nil:
		return m, upgrade.BadInput("%s.Address is required if Upgrade.Config.Transport is set", field)
	case m.Address == "":
	case strings.Contains(m.Address, "@"): // The value may contain a password.
		return m, upgrade.BadInput("%s.Address of server %s must be a host:port without credentials", field, m.Name)
	case addressErr != nil || strings.ContainsAny(m.Address, "/ \t\r\n"):
		return m, upgrade.BadInput("%s.Address must be a host:port, got %q", field, m.Address)
	case slices.ContainsFunc(r.machines, func(other machine) bool { return other.Address == m.Address }):
		return m, upgrade.BadInput("%s.Address must be unique, got %q twice", field, m.Address)
	}
	var err error
	if m.directClient, err = m.newDirectClient(); err != nil {
		return m, upgrade.BadInput("%s.Address %q is invalid: %w", field, m.Address, err)
	}
	return m, nil
}
