package rotate

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"path"
	"slices"
	"strconv"
	"strings"

	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/yaml"

	"github.com/quorate-go/quorate/internal/pki"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const (
	kubeletConfigPath      = "/var/lib/kubelet/config.yaml"
	kubeletCertificatesDir = "/var/lib/kubelet/pki"
	defaultKubeletPort     = 10250
)

// caLayout lists the files of one machine that hold one CA or its certificates. Any of them may be missing.
type caLayout struct {
	// node has only its Machine on a worker.
	node
	// caPath is the path of the CA's certificate and key, without the extension. It is empty on a worker.
	caPath string
	// bundlePaths are PEM files and kubeconfigs with trusted CAs.
	bundlePaths []string
	// leafPaths are the files with certificates, in the forms of [pki.LoadCredential].
	leafPaths []string
	// kubeletAddress is empty unless the kubelet verifies client certificates with this CA.
	kubeletAddress string
}

func (l caLayout) isControlPlane() bool { return l.caPath != "" }

// selectMachines returns the machines that have files of the CA.
func (r Rotation) selectMachines(credential Credential) []kubeadm.Machine {
	if credential == ClusterCA {
		return r.listMachines()
	}
	return r.ControlPlanes
}

// forEachLayout calls visit concurrently for each machine that has files of the CA.
func (r Rotation) forEachLayout(ctx context.Context, credential Credential, visit func(caLayout) error) error {
	return forEachMachine(r.selectMachines(credential), func(m kubeadm.Machine) error {
		l, err := r.observeLayout(ctx, m, credential)
		if err != nil {
			return err
		}
		return visit(l)
	})
}

// collectLayoutChanges is [collectChanges] for each machine that has files of the CA.
func (r Rotation) collectLayoutChanges(
	ctx context.Context, credential Credential, listChanges func(caLayout) ([]change, error),
) ([]change, error) {
	return collectChanges(r.selectMachines(credential), func(m kubeadm.Machine) ([]change, error) {
		l, err := r.observeLayout(ctx, m, credential)
		if err != nil {
			return nil, err
		}
		return listChanges(l)
	})
}

func (r Rotation) observeLayout(ctx context.Context, m kubeadm.Machine, credential Credential) (l caLayout, err error) {
	l.Machine = m
	if slices.ContainsFunc(r.ControlPlanes, func(other kubeadm.Machine) bool { return other.Name == m.Name }) {
		if l.node, err = observeNode(ctx, m); err != nil {
			return l, err
		}
		err = l.addControlPlaneFiles(ctx, credential)
	}
	if credential == ClusterCA {
		err = errors.Join(err, l.addKubeletFiles(ctx))
	}
	slices.Sort(l.bundlePaths)
	slices.Sort(l.leafPaths)
	l.bundlePaths, l.leafPaths = slices.Compact(l.bundlePaths), slices.Compact(l.leafPaths)
	return l, err
}

func (l *caLayout) addControlPlaneFiles(ctx context.Context, credential Credential) error {
	l.caPath = path.Join(l.certificatesDir, caFiles[credential])
	l.bundlePaths = append(l.bundlePaths, l.caPath+".crt")
	for _, file := range pki.KubeadmFiles {
		switch {
		case file.CA != caFiles[credential]:
		case path.Ext(file.Name) == ".conf":
			if err := l.addKubeconfig(ctx, path.Join(kubernetesDir, file.Name)); err != nil {
				return err
			}
		default:
			l.leafPaths = append(l.leafPaths, path.Join(l.certificatesDir, file.Name))
		}
	}
	return nil
}

func (l *caLayout) addKubeletFiles(ctx context.Context) error {
	config := struct {
		Address, TLSCertFile, TLSPrivateKeyFile string
		Port                                    int
		Authentication                          struct{ X509 struct{ ClientCAFile string } }
	}{Port: defaultKubeletPort}
	text, err := host.ReadFile(ctx, l.Host, kubeletConfigPath, pki.MaxFileSize)
	if err != nil {
		return err
	}
	if err := yaml.Unmarshal(text, &config); err != nil {
		return upgrade.BadInput("parse the kubelet's configuration: %w", err).On(kubeletConfigPath)
	}
	if config.Address == "" || net.ParseIP(config.Address).IsUnspecified() {
		config.Address = "127.0.0.1"
	}
	if bundlePath := config.Authentication.X509.ClientCAFile; bundlePath != "" {
		l.bundlePaths, l.kubeletAddress = append(l.bundlePaths, bundlePath), net.JoinHostPort(config.Address, strconv.Itoa(config.Port))
	}
	if isSupportedPair(config.TLSCertFile, config.TLSPrivateKeyFile) {
		l.leafPaths = append(l.leafPaths, config.TLSCertFile)
	}
	l.leafPaths = append(l.leafPaths,
		path.Join(kubeletCertificatesDir, "kubelet-client-current.pem"), path.Join(kubeletCertificatesDir, "kubelet-server-current.pem"))
	return errors.Join(
		l.addKubeconfig(ctx, path.Join(kubernetesDir, "kubelet.conf")), l.addKubeconfig(ctx, path.Join(kubernetesDir, "bootstrap-kubelet.conf")))
}

// addKubeconfig adds a kubeconfig, and the files to which its current context refers.
func (l *caLayout) addKubeconfig(ctx context.Context, kubeconfigPath string) error {
	content, err := readOptionalFile(ctx, l.Host, kubeconfigPath)
	if content == nil {
		return err
	}
	config, err := parseKubeconfig(kubeconfigPath, content)
	if err != nil {
		return err
	}
	resolve := func(name string) string {
		if path.IsAbs(name) {
			return name
		}
		return path.Join(path.Dir(kubeconfigPath), name)
	}
	l.bundlePaths = append(l.bundlePaths, kubeconfigPath)
	user, cluster := pki.SelectCurrentContext(config)
	if cluster != nil && cluster.CertificateAuthority != "" {
		l.bundlePaths = append(l.bundlePaths, resolve(cluster.CertificateAuthority))
	}
	switch {
	case user == nil:
	case user.ClientCertificate == "":
		l.leafPaths = append(l.leafPaths, kubeconfigPath)
	case isSupportedPair(user.ClientCertificate, user.ClientKey):
		l.leafPaths = append(l.leafPaths, resolve(user.ClientCertificate))
	default:
		return upgrade.Invalidf(ReasonNotRotatable, "client-certificate and client-key must be NAME.crt and NAME.key, or one .pem file, "+
			"got %q and %q", user.ClientCertificate, user.ClientKey).On(kubeconfigPath).WithHint("embed them in the kubeconfig")
	}
	return nil
}

// isSupportedPair reports whether [pki.LoadCredential] finds the key at keyPath for the certificate at certificatePath.
func isSupportedPair(certificatePath, keyPath string) bool {
	base, isSeparate := strings.CutSuffix(certificatePath, ".crt")
	return isSeparate && keyPath == base+".key" || path.Ext(certificatePath) == ".pem" && keyPath == certificatePath
}

func parseKubeconfig(name string, content []byte) (*clientcmdapi.Config, error) {
	config, err := clientcmd.Load(content)
	if err != nil {
		return nil, pki.NewUnreadableError(name, "kubeconfig")
	}
	return config, nil
}

// readOptionalFile returns nil if the file does not exist.
func readOptionalFile(ctx context.Context, h host.Host, filePath string) ([]byte, error) {
	content, err := host.ReadFile(ctx, h, filePath, pki.MaxFileSize)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return content, err
}
