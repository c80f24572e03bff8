package k3s

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// apiServiceHost is a name in the certificate of every apiserver, whatever its address.
const apiServiceHost = "kubernetes.default.svc"

// machine is a validated Machine of a recipe.
type machine struct {
	Machine
	*recipe
	// index is that of the machine in recipe.machines.
	index    int
	isServer bool
	// directClient connects to a server's own apiserver. For a machine without one it is recipe.client.
	directClient kubernetes.Interface
	// installation is set, with Path, DataDir and Service, only in a result of discover.
	installation *k3sconfig.Installation
	// lastInstallation is shared by all copies of the machine.
	lastInstallation *atomic.Pointer[k3sconfig.Installation]
}

// discover returns the machine with the settings of its service, which it reads only once.
func (m machine) discover(ctx context.Context) (machine, error) {
	if m.installation = m.lastInstallation.Load(); m.installation == nil {
		return m.rediscover(ctx)
	}
	m.Path, m.DataDir, m.Service = cmp.Or(m.Path, m.installation.Path), m.installation.DataDir, m.installation.Service
	if !m.installation.HasAPIServer() {
		m.directClient = m.client
	}
	return m, nil
}

// rediscover is like discover, but reads the settings again. They may have been edited since the run began.
func (m machine) rediscover(ctx context.Context) (machine, error) {
	role := k3sconfig.Agent
	if m.isServer {
		role = k3sconfig.Server
	}
	installation, err := k3sconfig.Load(ctx, m.Host, m.Service, role)
	switch {
	case err != nil:
	case installation == nil:
		installation, err = m.loadWithoutService(ctx, role)
	default:
		err = m.verifyExplicitPaths(ctx, installation)
	}
	if err != nil {
		return m, fmt.Errorf("read the configuration of %s: %w", m.Name, err)
	}
	m.lastInstallation.Store(installation)
	return m.discover(ctx)
}

// loadWithoutService supports a machine on which something other than systemd or OpenRC starts the program.
func (m machine) loadWithoutService(ctx context.Context, role k3sconfig.Role) (*k3sconfig.Installation, error) {
	if m.Restart == nil || m.isServer && m.Address == "" {
		return nil, upgrade.BadInput("no systemd unit or OpenRC script runs a k3s or RKE2 %s", role).
			WithHint("check the machine's role; or set Machine.Service; or set Upgrade.Restart and Machine.Address")
	}
	program := k3sconfig.K3s
	if strings.Contains(m.To.Suffix, k3sconfig.RKE2) {
		program = k3sconfig.RKE2
	}
	installation, err := k3sconfig.LoadDefault(ctx, m.Host, program, role)
	if err == nil {
		installation.DataDir = cmp.Or(m.DataDir, installation.DataDir)
	}
	return installation, err
}

// verifyExplicitPaths rejects a Path or DataDir that the service does not use, such as a leftover copy of the binary.
func (m machine) verifyExplicitPaths(ctx context.Context, installation *k3sconfig.Installation) error {
	for _, field := range []struct{ name, given, used string }{
		{"Path", m.Path, installation.Path}, {"DataDir", m.DataDir, installation.DataDir},
	} {
		if field.given == "" || field.given == field.used {
			continue
		}
		output, err := m.runScript(ctx, `[ "$(readlink -f "$1")" = "$(readlink -f "$2")" ] || echo different`, field.given, field.used)
		if err != nil {
			return err
		}
		if output != "" {
			return upgrade.BadInput("Machine.%s is %q, but the service %s uses %q", field.name, field.given,
				installation.Service, field.used).
				WithHint("leave the field empty")
		}
	}
	return nil
}

// runScript runs a shell script with args as its positional parameters, and returns its trimmed output.
func (m machine) runScript(ctx context.Context, script string, args ...string) (string, error) {
	output, err := m.Host.Run(ctx, host.Command{Path: "sh", Args: append([]string{"-ec", script, "sh"}, args...)})
	return strings.TrimSpace(string(output)), err
}

// discoverAll calls discover for each of machines, concurrently.
func discoverAll(ctx context.Context, machines []machine) ([]machine, error) {
	const maxConcurrentMachines = 32
	discovered, errs := make([]machine, len(machines)), make([]error, len(machines))
	var group errgroup.Group
	group.SetLimit(maxConcurrentMachines)
	for i, m := range machines {
		group.Go(func() error {
			discovered[i], errs[i] = m.discover(ctx)
			return nil
		})
	}
	_ = group.Wait() // The first of errs does not depend on timing.
	return discovered, cmp.Or(errs...)
}

// newDirectClient returns a client of the server's own apiserver. It keeps no connection open between requests.
func (m machine) newDirectClient() (kubernetes.Interface, error) {
	config := rest.CopyConfig(m.Config)
	config.Host, config.Timeout = "https://"+cmp.Or(m.Address, m.Name), 0
	if config.Transport != nil { // A custom transport has its own dialer and TLS settings.
		return kubeutil.NewClient(config)
	}
	config.ServerName, config.NextProtos, config.Dial = cmp.Or(config.ServerName, apiServiceHost), []string{"http/1.1"}, m.dialAPIServer
	if m.Address == "" || config.Proxy == nil {
		config.Proxy = func(*http.Request) (*url.URL, error) { return nil, nil }
	} else {
		config.Dial = m.Config.Dial
	}
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return closingTransport{next} })
	return kubeutil.NewClient(config)
}

// dialAPIServer connects from the machine itself. An explicit Address that the machine cannot reach,
// such as that of a NAT gateway, is dialed from the caller.
func (m machine) dialAPIServer(ctx context.Context, network, _ string) (net.Conn, error) {
	if m.Address == "" {
		m, err := m.discover(ctx)
		if err != nil {
			return nil, err
		}
		return m.Host.Dial(ctx, network, m.installation.APIServerAddress())
	}
	hostCtx, cancel := context.WithTimeout(ctx, probeTimeout/2)
	defer cancel()
	if conn, err := m.Host.Dial(hostCtx, network, m.Address); err == nil {
		return conn, nil
	}
	if m.Config.Dial != nil {
		return m.Config.Dial(ctx, network, m.Address)
	}
	return new(net.Dialer).DialContext(ctx, network, m.Address)
}

// closingTransport closes each connection after one request.
type closingTransport struct{ next http.RoundTripper }

func (t closingTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Close = true
	return t.next.RoundTrip(request)
}
