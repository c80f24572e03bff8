package k3s

import (
	"context"
	"errors"

	"k8s.io/client-go/tools/clientcmd"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/host"
)

// LocalServer is the k3s or RKE2 server on the caller's machine.
type LocalServer struct {
	// Cluster has this machine, the server's kubeconfig if it is readable, and its datastore or etcd.
	Cluster diagnose.Cluster

	installation *k3sconfig.Installation
}

// FindLocalServer reads the configuration of this machine's enabled service. It returns nil if that is not a k3s or RKE2
// server. drivers must include that of the server's SQL engine, if it has one. It opens no connection.
func FindLocalServer(ctx context.Context, drivers ...datastore.Driver) (*LocalServer, error) {
	installation, err := k3sconfig.Load(ctx, host.Local(), "", "")
	if err != nil || installation == nil || installation.Role != k3sconfig.Server {
		return nil, err
	}
	server := &LocalServer{installation: installation}
	server.Cluster.Machines = []diagnose.Machine{{Host: host.Local(), Service: installation.Service}}
	// A server that has never started has no kubeconfig, and the other checks may show why.
	if raw, err := clientcmd.LoadFromFile(installation.KubeconfigPath()); err == nil {
		server.Cluster.Config, _ = clientcmd.NewDefaultClientConfig(*raw, nil).ClientConfig()
	}
	return server, server.openDatastore(ctx, drivers)
}

func (l *LocalServer) openDatastore(ctx context.Context, drivers []datastore.Driver) error {
	kind, err := detectDatastoreKind(ctx, host.Local(), l.installation)
	if err != nil {
		return err
	}
	if kind == kindEtcd {
		config, err := etcdutil.K3sConfig(ctx, host.Local(), l.installation.DataDir)
		if err != nil {
			return err
		}
		config.Endpoints = []string{"https://" + l.installation.EtcdAddress()}
		l.Cluster.Etcd, err = etcdutil.New(config)
		return err
	}
	endpoint, err := parseEndpoint(l.installation, datastore.EndpointOptions{TLS: listTLSFiles(l.installation)})
	if errors.Is(err, datastore.ReasonNotSQL) {
		return nil // The report lists the datastore as not checked.
	} else if err != nil {
		return err
	}
	l.Cluster.DatastoreOptions.K3s = true
	l.Cluster.Datastore, err = datastore.Open(endpoint, drivers...)
	return err
}

// CheckRestart reports whether the server would start again, and with the same CAs and keys:
// its configured token must decrypt the bootstrap data, and its files must agree with that data.
func (l *LocalServer) CheckRestart(ctx context.Context) upgrade.Findings {
	const subject = "this server"
	findings, err := checkBootstrapData(ctx, subject, host.Local(), l.installation, func(key string) ([]byte, error) {
		if l.Cluster.Etcd != nil {
			return fetchEtcdValue(ctx, l.Cluster.Etcd, key)
		}
		if l.Cluster.Datastore == nil {
			return nil, errors.New("the datastore is neither SQL nor embedded etcd")
		}
		value, _, err := datastore.FetchKey(ctx, l.Cluster.Datastore, key)
		return value, err
	})
	if err != nil {
		return upgrade.Findings{{
			Severity: upgrade.Unknown, Reason: diagnose.ReasonNotChecked, Subject: subject,
			Message: "the bootstrap data was not compared with the token and files: " + err.Error(),
		}}
	}
	return findings
}
