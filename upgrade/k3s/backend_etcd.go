package k3s

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// etcdBackend is embedded etcd.
type etcdBackend struct {
	*recipe
	cluster *etcdutil.Cluster
}

// newEtcdBackend uses the client certificate of m. Each server has an endpoint NAME:2379, which is dialed on that
// server's loopback interface. No member therefore depends on another machine, or on a port that is open to the caller.
func (m machine) newEtcdBackend(ctx context.Context) (backend, error) {
	config, err := etcdutil.K3sConfig(ctx, m.Host, m.DataDir)
	if err != nil {
		return nil, fmt.Errorf("read the etcd client certificate of %s: %w", m.Name, err)
	}
	serverByAddress := map[string]machine{}
	config.Endpoints, config.TLS.ServerName, config.Timeout = nil, "localhost", probeTimeout
	for _, server := range m.servers {
		address := net.JoinHostPort(server.Name, "2379")
		serverByAddress[address], config.Endpoints = server, append(config.Endpoints, "https://"+address)
	}
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		server, isListed := serverByAddress[address]
		if !isListed { // A member's advertised address.
			return m.Host.Dial(ctx, network, address)
		}
		server, err := server.discover(ctx)
		if err != nil {
			return nil, err
		}
		if server.installation.IsEnabled("disable-etcd") { // Its port is a load balancer for the members.
			return nil, fmt.Errorf("%s runs no etcd member", server.Name)
		}
		return server.Host.Dial(ctx, network, server.installation.EtcdAddress())
	}
	cluster, err := etcdutil.New(config)
	return etcdBackend{m.recipe, cluster}, err
}

func (b etcdBackend) observeHealth(ctx context.Context) (etcdutil.Health, error) {
	return etcdutil.ObserveHealth(ctx, b.cluster, etcdutil.HealthOptions{SkipHTTP: true})
}

// readMemberName returns the name of the server's etcd member, or "" if it runs none.
func (m machine) readMemberName(ctx context.Context) (string, error) {
	if hasMember, err := m.installation.HasEtcdMember(ctx, m.Host); err != nil || !hasMember {
		return "", err
	}
	name, err := host.ReadFile(ctx, m.Host, m.installation.ServerPath("db/etcd/name"), maxServerFileSize)
	return string(name), err
}

// etcdMember is an observation of embedded etcd, and of one server's member in it.
type etcdMember struct {
	etcdutil.Member
	cluster *etcdutil.Cluster
	health  etcdutil.Health
}

// observeMember returns nil if the machine runs no etcd member.
func (m machine) observeMember(ctx context.Context) (*etcdMember, error) {
	if !m.isServer {
		return nil, nil
	}
	selected, err := m.selectBackend(ctx)
	b, isEtcd := selected.(etcdBackend)
	if !isEtcd {
		return nil, err
	}
	name, err := m.readMemberName(ctx)
	if err != nil || name == "" {
		return nil, err
	}
	health, err := b.observeHealth(ctx)
	if err != nil {
		return nil, err
	}
	index := slices.IndexFunc(health.Members, func(member etcdutil.Member) bool { return member.Name == name })
	if index < 0 {
		return nil, upgrade.Errorf(upgrade.Blocked, etcdutil.ReasonNodeWithoutMember, "etcd has no member %s", name).
			On(m.Name).WithHint("let the server rejoin, or remove it from the cluster and from Upgrade.Servers")
	}
	return &etcdMember{health.Members[index], b.cluster, health}, nil
}

// checkHealth requires every member to be healthy, except that of server, whose restart may be what it needs.
func (b etcdBackend) checkHealth(ctx context.Context, _ upgrade.State, server machine) (upgrade.Decision, error) {
	ownName, err := server.readMemberName(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	health, err := b.observeHealth(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	findings := health.Findings()
	if own, err := health.Find(ownName); err == nil && own.State != etcdutil.MemberServing {
		findings = slices.DeleteFunc(findings, func(f upgrade.Finding) bool { return strings.HasSuffix(f.Subject, own.String()) })
	}
	return mergeFindings(upgrade.Done("passed"), findings, nil, b.AcceptRisks)
}

func (b etcdBackend) fetchValue(ctx context.Context, _ machine, key string) ([]byte, error) {
	return fetchEtcdValue(ctx, b.cluster, key)
}

func fetchEtcdValue(ctx context.Context, cluster *etcdutil.Cluster, key string) ([]byte, error) {
	health, err := etcdutil.ObserveHealth(ctx, cluster, etcdutil.HealthOptions{SkipHTTP: true})
	if err != nil {
		return nil, err
	}
	for _, member := range health.Voters() {
		if member.State == etcdutil.MemberServing {
			return fetchMemberValue(ctx, cluster, member, key)
		}
	}
	return nil, upgrade.Errorf(upgrade.Blocked, etcdutil.ReasonNoQuorum, "no etcd member can serve a read of the bootstrap data")
}

func fetchMemberValue(ctx context.Context, cluster *etcdutil.Cluster, member etcdutil.Member, key string) (value []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	err = etcdutil.CallMember(cluster, member, func(conn *grpc.ClientConn) error {
		response, err := pb.NewKVClient(conn).Range(ctx, &pb.RangeRequest{Key: []byte(key)})
		if err == nil && len(response.Kvs) > 0 {
			value = response.Kvs[0].Value
		}
		return err
	})
	return value, err
}

func (b etcdBackend) newBackupStep() backupStep {
	return etcdutil.Snapshot{Cluster: b.cluster, Path: b.BackupPath, TimeLimit: backupTimeout}
}

func (b etcdBackend) newLock() locker { return etcdLock{etcdutil.Lock{Cluster: b.cluster}} }

// etcdLock is the lock that the steps of package etcdutil acquire too.
type etcdLock struct{ etcdutil.Lock }

func (l etcdLock) checkFree(ctx context.Context) error { return etcdutil.CheckUnlocked(ctx, l.Cluster) }

func (l etcdLock) breakLock(ctx context.Context, runID string) error {
	return etcdutil.BreakLock(ctx, l.Cluster, runID)
}

// checkStop returns an error if etcd would lose its quorum without the member, unless it has at most two voters.
// It then describes the outage.
func (e *etcdMember) checkStop() (outage string, err error) {
	if e == nil {
		return "", nil
	}
	verdict, err := etcdutil.JudgeStop(e.health, e.ID)
	if verdict == etcdutil.StopOutage {
		outage = fmt.Sprintf("etcd has no quorum while %s restarts, because it has fewer than three voters", e.Name)
	}
	return outage, err
}
