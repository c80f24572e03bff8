package etcdutil

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"path"

	"github.com/quorate-go/quorate/internal/textutil/textfile"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// loopbackClientAddress is the client address of a control-plane node's own member.
const loopbackClientAddress = "127.0.0.1:2379"

// TLSFiles are the paths of PEM files. Each is optional, but Cert and Key must be set together.
type TLSFiles struct {
	CA, Cert, Key string
}

// LoadTLS reads a client's TLS files from h, or from this machine if h is nil.
func LoadTLS(ctx context.Context, h host.Host, files TLSFiles) (*tls.Config, error) {
	files = TLSFiles{CA: trimPath(files.CA), Cert: trimPath(files.Cert), Key: trimPath(files.Key)}
	if (files.Cert == "") != (files.Key == "") {
		return nil, upgrade.BadInput("TLSFiles.Cert and TLSFiles.Key must be set together, got %q and %q", files.Cert, files.Key)
	}
	caPEM, err := readPEMFile(ctx, h, "TLSFiles.CA", files.CA)
	if err != nil {
		return nil, err
	}
	certPEM, err := readPEMFile(ctx, h, "TLSFiles.Cert", files.Cert)
	if err != nil {
		return nil, err
	}
	keyPEM, err := readPEMFile(ctx, h, "TLSFiles.Key", files.Key)
	if err != nil {
		return nil, err
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if files.CA != "" {
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(caPEM) {
			return nil, upgrade.BadInput("TLSFiles.CA %s contains no PEM certificate", files.CA)
		}
	}
	if files.Cert != "" {
		pair, err := tls.X509KeyPair(certPEM, keyPEM)
		if err != nil {
			return nil, upgrade.BadInput("%w", err).On(files.Cert + " and " + files.Key)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}

// readPEMFile returns the normalised content of the file name, or nil if name is empty.
func readPEMFile(ctx context.Context, h host.Host, field, name string) ([]byte, error) {
	if err := validatePath(field, name); err != nil || name == "" {
		return nil, err
	}
	data, err := host.ReadFile(ctx, defaultToLocalHost(h), name, maxPEMSize)
	if err != nil {
		return nil, classifyFileError(err)
	}
	if data, err = textfile.NormalizePEM(data); err != nil {
		return nil, upgrade.BadInput("%s %s: %w", field, name, err)
	}
	return data, nil
}

// KubeadmConfig returns the Config for the stacked etcd of the kubeadm control-plane node h, and dials through h.
// A nil h means this machine. certificatesDir is kubeadm's setting of that name; the default is /etc/kubernetes/pki.
func KubeadmConfig(ctx context.Context, h host.Host, certificatesDir string) (Config, error) {
	directory := path.Join(cmp.Or(trimPath(certificatesDir), "/etc/kubernetes/pki"), "etcd")
	return loadNodeConfig(ctx, defaultToLocalHost(h), directory, "ca", "healthcheck-client")
}

// K3sConfig returns the Config for the embedded etcd of the k3s server h, and dials through h.
// A nil h means this machine. The default dataDir is /var/lib/rancher/k3s.
func K3sConfig(ctx context.Context, h host.Host, dataDir string) (Config, error) {
	directory := path.Join(cmp.Or(trimPath(dataDir), "/var/lib/rancher/k3s"), "server/tls/etcd")
	return loadNodeConfig(ctx, defaultToLocalHost(h), directory, "server-ca", "client")
}

func loadNodeConfig(ctx context.Context, h host.Host, directory, caName, clientName string) (Config, error) {
	config, err := LoadTLS(ctx, h, TLSFiles{
		CA:   path.Join(directory, caName+".crt"),
		Cert: path.Join(directory, clientName+".crt"),
		Key:  path.Join(directory, clientName+".key"),
	})
	if err != nil {
		return Config{}, err
	}
	// On an IPv6 node etcd listens on ::1 instead. Its certificate is valid for both addresses.
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := h.Dial(ctx, network, address)
		if address == loopbackClientAddress && isConnectionRefused(err) {
			if conn, err := h.Dial(ctx, network, "[::1]:2379"); err == nil {
				return conn, nil
			}
		}
		return conn, err
	}
	return Config{Endpoints: []string{"https://" + loopbackClientAddress}, TLS: config, Dial: dial}, nil
}
