package standin

import (
	"context"
	"fmt"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// Options are the arguments of the installer.
type Options struct {
	Name string
	// Args start with "server" or "agent".
	Args []string
	// Environment is written to the service's environment file.
	Environment map[string]string
	// Config is added to config.yaml.
	Config  string
	Release Release
	// GeneratedAPIServerArgs are arguments that RKE2 itself puts in the manifest of kube-apiserver.
	GeneratedAPIServerArgs []string
	// RenewsLease makes the kubelet renew its Lease too. Otherwise its only heartbeat is the status.
	RenewsLease bool
	// OpenRC installs a script for OpenRC instead of a systemd unit.
	OpenRC bool
}

// Machine is one installation of k3s or RKE2. Its binary and data directory are not at the default paths.
type Machine struct {
	Options
	// Root is the directory with the machine's own /etc. See [Machine.Host].
	Root, Path, DataDir, Service string
	// Address is that of the apiserver.
	Address string
	// RestartDelay, if set, makes the service start again after a start that failed.
	RestartDelay atomic.Int64
	// IsNotReady makes the kubelet report that the Node is not Ready.
	IsNotReady atomic.Bool
	// HeldStaticPod names a static pod of RKE2 that is not replaced. For kube-proxy, the manifest is not written.
	HeldStaticPod atomic.Value

	cluster    *Cluster
	restConfig atomic.Pointer[rest.Config]
	client     atomic.Pointer[kubernetes.Clientset]
	isServing  atomic.Bool

	// kubeletMu is held during each heartbeat, and guards isKubeletStopped.
	kubeletMu        sync.Mutex
	isKubeletStopped bool

	// mu is held during a start or a stop, and guards the fields below.
	mu         sync.Mutex
	startCount int
	processes  map[string]*process
	// stopTasks ends the goroutines of the running service.
	stopTasks func()
}

// Install writes the files that the installer does, and enables the service without starting it.
func (c *Cluster) Install(opts Options) *Machine {
	directory := filepath.Join(c.directory, opts.Name)
	m := &Machine{
		Options: opts, cluster: c, Root: filepath.Join(directory, "root"), Service: c.Program + "-" + opts.Args[0],
		Path: filepath.Join(directory, "bin", c.Program), DataDir: filepath.Join(directory, "lib"),
		Address: testutil.ReserveAddress(c.tb), processes: map[string]*process{}, stopTasks: func() {},
	}
	if m.Service == "k3s-server" {
		m.Service = "k3s"
	}
	_, port, _ := net.SplitHostPort(m.Address)
	config := fmt.Sprintf("node-name: %s\ndata-dir: %s\n%s", m.Name, m.DataDir, opts.Config)
	m.WriteFile(m.configPath(), config)
	if opts.Args[0] == "server" {
		m.WriteFile(m.configPath()+".d/00-ports.yaml", fmt.Sprintf(
			"https-listen-port: %s\netcd-arg+:\n- listen-client-urls=https://%s\n- listen-peer-urls=https://%s\n"+
				"- listen-client-http-urls=https://%s\n",
			port, testutil.ReserveAddress(c.tb), testutil.ReserveAddress(c.tb), testutil.ReserveAddress(c.tb)))
	}
	m.InstallBinary(opts.Release)
	m.writeService()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.machines = append(c.machines, m)
	var manager sync.WaitGroup
	manager.Go(func() { m.serveRestartRequests(c.tb.Context()) })
	c.tb.Cleanup(func() {
		manager.Wait()
		m.PowerOff()
	})
	return m
}

func (m *Machine) configPath() string { return "/etc/rancher/" + m.cluster.Program + "/config.yaml" }

// ServerPath returns the path of name in the server's directory.
func (m *Machine) ServerPath(name string) string { return filepath.Join(m.DataDir, "server", name) }

// WriteFile writes a file at a path as the machine sees it.
func (m *Machine) WriteFile(path, content string) {
	testutil.NoError(m.cluster.tb, writeFile(m.ResolvePath(path), []byte(content), 0o700))
}

// InstallBinary replaces the binary, without a restart.
func (m *Machine) InstallBinary(r Release) { m.WriteFile(m.Path, string(m.cluster.BuildBinary(r))) }

// serviceManagerScript is systemctl and rc-service. It logs its arguments, and passes a restart to serveRestartRequests.
const serviceManagerScript = `#!/bin/sh
state=%q
echo "${0##*/} $*" >>"$state/commands"
case "$*" in
"show --property=ExecMainPID %[2]s") echo "ExecMainPID=$(cat "$state/pid")" ;;
"restart --no-block %[2]s") touch "$state/restart" ;;
"%[2]s restart") old=$(cat "$state/pid"); touch "$state/restart"; while [ "$(cat "$state/pid")" = "$old" ]; do sleep 0.1; done ;;
daemon-reload | --reference=*) ;;
*) echo "unsupported arguments" >&2; exit 1 ;;
esac
`

// StateDirectory holds the programs systemctl, rc-service and chcon, and the file "commands", which lists their calls.
func (m *Machine) StateDirectory() string { return filepath.Join(m.cluster.logDirectory, m.Name) }

func (m *Machine) writeService() {
	var arguments, environment strings.Builder
	for _, arg := range m.Args {
		fmt.Fprintf(&arguments, "\t'%s' \\\n", arg)
	}
	for _, name := range slices.Sorted(maps.Keys(m.Environment)) {
		fmt.Fprintf(&environment, "%s='%s'\n", name, m.Environment[name])
	}
	directory, linkPath := "/etc/systemd/system/", "/etc/systemd/system/multi-user.target.wants/"+m.Service+".service"
	if m.cluster.Program == "rke2" {
		directory = "/usr/local/lib/systemd/system/"
	}
	servicePath := directory + m.Service + ".service"
	if m.OpenRC {
		servicePath, linkPath = "/etc/init.d/"+m.Service, "/etc/runlevels/default/"+m.Service
		m.WriteFile(servicePath, fmt.Sprintf("#!/sbin/openrc-run\ncommand=%q\ncommand_args=\"%s\n >>/var/log/k3s.log 2>&1\"\n", m.Path, &arguments))
		m.WriteFile("/etc/rancher/k3s/"+m.Service+".env", environment.String())
	} else {
		m.WriteFile(servicePath, fmt.Sprintf("[Service]\nType=notify\nEnvironmentFile=-/etc/default/%%N\nEnvironmentFile=-%s.env\n"+
			"KillMode=process\nExecStartPre=-/sbin/modprobe overlay\nExecStart=%s \\\n%s\n", servicePath, m.Path, &arguments))
		m.WriteFile(servicePath+".env", environment.String())
	}
	tb := m.cluster.tb
	testutil.NoError(tb, os.MkdirAll(filepath.Dir(m.ResolvePath(linkPath)), 0o700))
	testutil.NoError(tb, os.Symlink(testutil.Must(filepath.Rel(filepath.Dir(linkPath), servicePath)), m.ResolvePath(linkPath)))
	for _, name := range serviceManagerNames {
		m.WriteFile(filepath.Join(m.StateDirectory(), name), fmt.Sprintf(serviceManagerScript, m.StateDirectory(), m.Service))
	}
	m.WriteFile(filepath.Join(m.StateDirectory(), "pid"), "0")
}

// serveRestartRequests is the service manager.
func (m *Machine) serveRestartRequests(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		if os.Remove(filepath.Join(m.StateDirectory(), "restart")) == nil {
			if err := m.Restart(); err != nil {
				m.cluster.tb.Logf("%s failed to start: %v", m.Name, err)
			}
		}
	}
}

// StartCount returns how often the service has been started.
func (m *Machine) StartCount() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.startCount
}

// RESTConfig returns the configuration in the kubeconfig that the server has written.
func (m *Machine) RESTConfig() *rest.Config { return rest.CopyConfig(m.restConfig.Load()) }

// Client returns a client of the server's own apiserver.
func (m *Machine) Client() kubernetes.Interface { return m.client.Load() }
