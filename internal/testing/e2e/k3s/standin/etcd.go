package standin

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func (m *Machine) hasMemberData() bool { return fileExists(m.ServerPath("db/etcd/member/wal")) }

// MemberName returns the name of the server's etcd member, or "".
func (m *Machine) MemberName() string {
	name, _ := os.ReadFile(m.ServerPath("db/etcd/name"))
	return string(name)
}

// EtcdConfig returns the client configuration for the server's own member.
func (m *Machine) EtcdConfig() (etcdutil.Config, error) {
	f, flagsErr := m.loadFlags()
	config, err := etcdutil.K3sConfig(context.Background(), nil, m.DataDir)
	config.Endpoints, config.Timeout = []string{f.findEtcdArgument("listen-client-urls")}, 10*time.Second
	return config, errors.Join(flagsErr, err)
}

// connectDatastore returns a client of the server's own etcd member or kine.
func (m *Machine) connectDatastore() (*clientv3.Client, error) {
	fastReconnect := grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1},
		MinConnectTimeout: time.Minute}
	config := clientv3.Config{
		Endpoints: []string{"unix://" + m.ServerPath("kine.sock")}, Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{grpc.WithConnectParams(fastReconnect)},
	}
	if m.MemberName() != "" {
		etcdConfig, err := m.EtcdConfig()
		if err != nil {
			return nil, err
		}
		config.Endpoints, config.TLS = etcdConfig.Endpoints, etcdConfig.TLS
	}
	return clientv3.New(config)
}

// probeDatastore succeeds for a member only once it is a voter.
func (m *Machine) probeDatastore(ctx context.Context) error {
	client, err := m.connectDatastore()
	if err != nil {
		return err
	}
	defer client.Close()
	_, err = client.Get(ctx, "/registry/health")
	return err
}

// startEtcd starts the member. A new one joins the server of --server as a learner, or else creates the cluster.
func (m *Machine) startEtcd(
	ctx context.Context, f flags, release Release, password string, startTask taskStarter,
) (storageArgs []string, err error) {
	if m.MemberName() == "" {
		suffix := make([]byte, 4)
		testutil.Must(rand.Read(suffix))
		if err := writeFile(m.ServerPath("db/etcd/name"), fmt.Appendf(nil, "%s-%x", m.Name, suffix), 0o600); err != nil {
			return nil, err
		}
	}
	clientURL, peerURL := f.findEtcdArgument("listen-client-urls"), f.findEtcdArgument("listen-peer-urls")
	initialArgs := []string{"--initial-cluster=" + m.MemberName() + "=" + peerURL}
	switch {
	case m.hasMemberData():
	case f.last("server") != "":
		initialArgs, err = m.joinAsLearner(ctx, f.last("server"), password, peerURL)
	default:
		err = m.reconcileFiles(m.readOrGenerateFiles(password))
	}
	if err := errors.Join(err, m.renewCertificates()); err != nil {
		return nil, err
	}
	etcd, err := m.startProcess("etcd", slices.Concat([]string{
		m.cluster.programPaths[release.Etcd], "--name=" + m.MemberName(), "--data-dir=" + m.ServerPath("db/etcd"), "--unsafe-no-fsync",
		"--listen-client-urls=" + clientURL, "--advertise-client-urls=" + clientURL,
		"--listen-peer-urls=" + peerURL, "--initial-advertise-peer-urls=" + peerURL,
		"--client-cert-auth", "--trusted-ca-file=" + m.tlsPath("etcd/server-ca.crt"),
		"--cert-file=" + m.tlsPath("etcd/server-client.crt"), "--key-file=" + m.tlsPath("etcd/server-client.key"),
		"--peer-client-cert-auth", "--peer-trusted-ca-file=" + m.tlsPath("etcd/peer-ca.crt"),
		"--peer-cert-file=" + m.tlsPath("etcd/peer-server-client.crt"), "--peer-key-file=" + m.tlsPath("etcd/peer-server-client.key"),
		"--listen-client-http-urls=" + f.findEtcdArgument("listen-client-http-urls"),
		"--election-timeout=5000", "--heartbeat-interval=500",
	}, initialArgs)...)
	if err != nil {
		return nil, err
	}
	startTask(2*time.Second, m.manageMembers)
	return []string{
		"--etcd-servers=" + clientURL, "--etcd-cafile=" + m.tlsPath("etcd/server-ca.crt"),
		"--etcd-certfile=" + m.tlsPath("etcd/client.crt"), "--etcd-keyfile=" + m.tlsPath("etcd/client.key"),
	}, etcd.waitUntilReady(ctx, m.probeDatastore)
}

// joinAsLearner copies the bootstrap data of the server at serverURL, and adds this server's member. It returns etcd's flags.
func (m *Machine) joinAsLearner(ctx context.Context, serverURL, password, peerURL string) ([]string, error) {
	machines := m.cluster.Machines()
	client, err := machines[slices.IndexFunc(machines, func(other *Machine) bool { return "https://"+other.Address == serverURL })].
		connectDatastore()
	if err != nil {
		return nil, err
	}
	defer client.Close()
	data, dataErr := loadBootstrapData(ctx, client, password)
	members, err := client.MemberList(ctx)
	if err := errors.Join(dataErr, err, m.reconcileFiles(data)); err != nil {
		return nil, err
	}
	initialCluster := []string{m.MemberName() + "=" + peerURL}
	for _, member := range members.Members {
		if nodeName, _, _ := strings.CutLast(member.Name, "-"); nodeName == m.Name {
			return nil, errors.New("duplicate node name found, please use a unique name for this node")
		}
		initialCluster = append(initialCluster, member.Name+"="+member.PeerURLs[0])
	}
	// etcd rejects the request for five seconds after a member has connected.
	err = testutil.Poll(ctx, "adding the learner", 10*time.Second, func(ctx context.Context) error {
		_, err := client.MemberAddAsLearner(ctx, []string{peerURL})
		return err
	})
	return []string{"--initial-cluster-state=existing", "--initial-cluster=" + strings.Join(initialCluster, ",")}, err
}

// manageMembers promotes every learner if this member is the leader. One server also runs the removal controller.
func (m *Machine) manageMembers(ctx context.Context) error {
	client, err := m.connectDatastore()
	if err != nil {
		return err
	}
	defer client.Close()
	status, statusErr := client.Status(ctx, client.Endpoints()[0])
	members, err := client.MemberList(ctx)
	if err := errors.Join(statusErr, err); err != nil {
		return err
	}
	for _, member := range members.Members {
		if member.IsLearner && status.Leader == status.Header.MemberId {
			_, _ = client.MemberPromote(ctx, member.ID) // It fails until the learner has caught up.
		}
	}
	if m.cluster.findServingMachine() != m {
		return nil
	}
	return m.syncRemovals(ctx, func(name string) error {
		index := slices.IndexFunc(members.Members, func(member *etcdserverpb.Member) bool { return member.Name == name })
		if index < 0 {
			return nil
		}
		_, err := client.MemberRemove(ctx, members.Members[index].ID)
		return err
	})
}
