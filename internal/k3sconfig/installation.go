// Package k3sconfig reads the configuration with which a machine's k3s or RKE2 service will next start: its systemd
// unit or OpenRC script, its environment files, and config.yaml with its drop-ins.
package k3sconfig

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"net"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// The values of [Installation.Program].
const (
	K3s  = "k3s"
	RKE2 = "rke2"
)

// Role is the subcommand that a service runs.
type Role string

// The values of Role.
const (
	Server Role = "server"
	Agent  Role = "agent"
)

// Installation is the k3s or RKE2 of one machine. It contains secrets, and must not be formatted.
type Installation struct {
	Program string
	Role    Role
	// Service is the name of the systemd unit or OpenRC script. It is empty in the result of [LoadDefault].
	Service  string
	IsOpenRC bool
	// Path is the binary that the service runs.
	Path    string
	DataDir string

	settings    settings
	environment map[string]string
}

// Load returns the installation of the service name or, if name is empty, of the only service with the given role.
// An enabled service takes precedence. If role is empty too, Load considers only the enabled services.
// It returns nil if name is empty and no service matches.
func Load(ctx context.Context, h host.Host, name string, role Role) (*Installation, error) {
	if name != "" {
		s, err := readService(ctx, h, strings.TrimSuffix(name, ".service"))
		if err != nil {
			return nil, err
		}
		if actual := s.findRole(); actual == "" || actual != cmp.Or(role, actual) {
			return nil, upgrade.BadInput("Machine.Service is %q, but no such service runs a k3s or RKE2 %s", name, cmp.Or(role, "node"))
		}
		return newInstallation(ctx, h, s)
	}
	matches, err := findServices(ctx, h, enabledDirectories, role)
	if err == nil && len(matches) == 0 && role != "" {
		matches, err = findServices(ctx, h, slices.Concat(unitDirectories, []string{openRCDirectory}), role)
	}
	switch {
	case err != nil || len(matches) == 0:
		return nil, err
	case len(matches) > 1:
		return nil, upgrade.BadInput("the machine has both of the services %s and %s", matches[0].name, matches[1].name).
			WithHint("disable the unused one, or set Machine.Service")
	}
	return newInstallation(ctx, h, matches[0])
}

// LoadDefault returns the installation of a machine that starts program without a known service.
func LoadDefault(ctx context.Context, h host.Host, program string, role Role) (*Installation, error) {
	return newInstallation(ctx, h, service{command: []string{"/usr/local/bin/" + program, string(role)}})
}

func findServices(ctx context.Context, h host.Host, directories []string, role Role) (matches []service, err error) {
	names, err := listServiceNames(ctx, h, directories)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		s, err := readService(ctx, h, name)
		if err != nil {
			return nil, err
		}
		if actual := s.findRole(); actual != "" && actual == cmp.Or(role, actual) {
			matches = append(matches, s)
		}
	}
	return matches, nil
}

func newInstallation(ctx context.Context, h host.Host, s service) (*Installation, error) {
	i := &Installation{
		Program: K3s, Role: s.findRole(), Service: s.name, IsOpenRC: s.isOpenRC, Path: s.command[0], environment: s.environment,
	}
	if strings.HasPrefix(path.Base(i.Path), RKE2) {
		i.Program = RKE2
	}
	roleIndex := slices.Index(s.command, string(i.Role))
	i.settings = parseCommandLine(slices.Delete(s.command, roleIndex, roleIndex+1))
	merged, err := readConfigFiles(ctx, h,
		cmp.Or(i.variable("CONFIG_FILE"), i.Setting("config"), "/etc/rancher/"+i.Program+"/config.yaml"))
	if err != nil {
		return nil, err
	}
	for name, values := range i.settings {
		merged[name] = append(merged[name], values...)
	}
	i.settings = merged
	// A relative path starts at the root, which is a service's working directory.
	i.DataDir = path.Join("/", cmp.Or(i.Setting("data-dir"), "/var/lib/rancher/"+i.Program))
	return i, nil
}

// ServerPath returns the path of name in the server's directory.
func (i *Installation) ServerPath(name string) string { return path.Join(i.DataDir, "server", name) }

// KubeconfigPath returns the path of the administrator's kubeconfig that a server writes.
func (i *Installation) KubeconfigPath() string {
	return path.Join("/", cmp.Or(i.Setting("write-kubeconfig"), "/etc/rancher/"+i.Program+"/"+i.Program+".yaml"))
}

// HasAPIServer is false for an agent, and for a server that runs only etcd.
func (i *Installation) HasAPIServer() bool {
	return i.Role == Server && !i.IsEnabled("disable-apiserver")
}

// HasNode is false for a server without a kubelet.
func (i *Installation) HasNode() bool { return i.Role == Agent || !i.IsEnabled("disable-agent") }

func (i *Installation) loopbackAddress() string {
	if cidrs := i.settings["service-cidr"]; len(cidrs) > 0 {
		if first, _, _ := strings.Cut(cidrs[0], ","); strings.Contains(first, ":") {
			return "::1"
		}
	}
	return "127.0.0.1"
}

// APIServerAddress returns the host:port at which the machine reaches its own apiserver.
func (i *Installation) APIServerAddress() string {
	address := i.Setting("bind-address")
	if address == "" || net.ParseIP(address).IsUnspecified() || i.Program == RKE2 {
		address = i.loopbackAddress()
	}
	return net.JoinHostPort(address, cmp.Or(i.Setting("https-listen-port"), "6443"))
}

// EtcdAddress returns the host:port at which the machine reaches its own etcd member.
func (i *Installation) EtcdAddress() string {
	first, _, _ := strings.Cut(skew.ParseFlags(i.ListComponentArgs("etcd-arg"))["listen-client-urls"], ",")
	if parsed, err := url.Parse(first); err == nil && parsed.Port() != "" {
		return parsed.Host
	}
	return net.JoinHostPort(i.loopbackAddress(), "2379")
}

// HasEtcdMember reports whether the server has the data of an etcd member.
// It then uses embedded etcd, whatever its datastore-endpoint is.
func (i *Installation) HasEtcdMember(ctx context.Context, h host.Host) (bool, error) {
	if i.Role != Server || i.IsEnabled("disable-etcd") {
		return false, nil
	}
	wal, err := h.Stat(ctx, i.ServerPath("db/etcd/member/wal"))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil && wal.Mode.IsDir(), err
}

// ReadToken returns the token with which the server will start, and a description of its source.
// token-file overrides token, and the file that the server itself writes is the last resort.
func (i *Installation) ReadToken(ctx context.Context, h host.Host) (token, source string, err error) {
	source = i.ServerPath("token")
	if tokenFile := i.Setting("token-file"); tokenFile != "" {
		source = path.Join("/", tokenFile)
	} else if token = i.Setting("token"); token != "" {
		return token, "the service's configuration", nil
	}
	data, err := host.ReadFile(ctx, h, source, maxFileSize)
	token = strings.TrimSpace(string(data))
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) || err == nil && token == "" {
		return "", source, upgrade.BadInput("the token file %s is missing, empty or unreadable", source).
			WithHint("check the data directory, and that Machine.Host runs as root")
	}
	return token, source, err
}
