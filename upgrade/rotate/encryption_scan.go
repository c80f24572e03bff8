package rotate

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math"
	"path"
	"slices"
	"strings"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// scanPageSize bounds a response to 375 MiB, as etcd's default limit for a value is 1.5 MiB.
	scanPageSize     = 250
	secretsKeyPrefix = "secrets/"
)

// store is the apiservers' datastore.
type store struct {
	// node is the control-plane node through which the datastore is reached.
	node    keyNode
	cluster *etcdutil.Cluster
	health  etcdutil.Health
	// keyPrefix is --etcd-prefix, with a final slash.
	keyPrefix string
}

// openStore connects through the first control-plane node. It rejects a cluster that stores encrypted values elsewhere.
func (r Rotation) openStore(ctx context.Context, plan encryptionPlan) (s store, err error) {
	n, err := observeKeyNode(ctx, r.ControlPlanes[0])
	if err != nil {
		return s, err
	}
	s.node = n
	overrides := n.getFlag(skew.APIServer, "etcd-servers-overrides")
	if strings.Contains(overrides, "/secrets#") || overrides != "" && !plan.coversOnlySecrets() {
		return s, upgrade.BadInput("--etcd-servers-overrides can place encrypted resources in a datastore that the rotation does not scan")
	}
	s.keyPrefix = strings.TrimSuffix(path.Join("/", cmp.Or(n.getFlag(skew.APIServer, "etcd-prefix"), "registry")), "/") + "/"
	if s.cluster, err = etcdutil.New(n.Etcd); err != nil {
		return s, err
	}
	if s.health, err = etcdutil.ObserveHealth(ctx, s.cluster, etcdutil.HealthOptions{}); err == nil && !s.health.HasQuorum() {
		err = fmt.Errorf("etcd has no quorum: %w", s.health.Findings().Err())
	}
	return s, err
}

// forEachValue reads every value under keyPrefix+subtree, and passes its key without keyPrefix. Each page is linearizable.
func (s store) forEachValue(ctx context.Context, subtree string, visit func(key string, value []byte)) error {
	leader, _ := s.health.Member(s.health.Leader)
	return etcdutil.CallMember(s.cluster, leader, func(conn *grpc.ClientConn) error {
		start := s.keyPrefix + subtree
		request := &pb.RangeRequest{Key: []byte(start), RangeEnd: []byte(clientv3.GetPrefixRangeEnd(start)), Limit: scanPageSize}
		for {
			page, err := pb.NewKVClient(conn).Range(ctx, request, grpc.MaxCallRecvMsgSize(math.MaxInt32))
			if err != nil {
				return err
			}
			for _, entry := range page.Kvs {
				visit(string(entry.Key[len(s.keyPrefix):]), entry.Value)
			}
			if !page.More || len(page.Kvs) == 0 {
				return nil
			}
			request.Key = append(slices.Clip(page.Kvs[len(page.Kvs)-1].Key), 0)
		}
	})
}

// staleValues are the stored values that must be rewritten before a key is dropped.
type staleValues struct {
	store store
	keys  []string
	// size is their total size in bytes, and scannedCount the number of all values that were read.
	size         int64
	scannedCount int
}

func (v staleValues) String() string { return kubeutil.JoinNames(v.keys, maxListedNames) }

// scanStaleValues finds each value that has the retired key. Unless the phase is Revert, it also finds each
// Secret that lacks the new key, such as one in plain text.
func (r Rotation) scanStaleValues(ctx context.Context, plan encryptionPlan) (stale staleValues, err error) {
	if stale.store, err = r.openStore(ctx, plan); err != nil {
		return stale, err
	}
	retiredPrefixes, secretsPrefix := plan.listWritePrefixes(stageOldOnly), plan.findSecretsPrefix(stageNewOnly)
	if r.Phase == Revert {
		retiredPrefixes, secretsPrefix = plan.listWritePrefixes(stageNewOnly), ""
	}
	subtree := ""
	if plan.coversOnlySecrets() {
		subtree = secretsKeyPrefix
	}
	err = stale.store.forEachValue(ctx, subtree, func(key string, value []byte) {
		hasPrefix := func(prefix string) bool { return bytes.HasPrefix(value, []byte(prefix)) }
		if slices.ContainsFunc(retiredPrefixes, hasPrefix) || strings.HasPrefix(key, secretsKeyPrefix) && !hasPrefix(secretsPrefix) {
			stale.keys, stale.size = append(stale.keys, key), stale.size+int64(len(value))
		}
		stale.scannedCount++
	})
	if err != nil {
		return stale, err
	}
	return stale, stale.store.checkKeyPrefix(ctx)
}

// checkKeyPrefix proves that the scan has read the apiservers' keys, as a scan of a wrong prefix would also find nothing.
func (s store) checkKeyPrefix(ctx context.Context) error {
	const knownKey = "namespaces/kube-system"
	isFound := false
	if err := s.forEachValue(ctx, knownKey, func(string, []byte) { isFound = true }); err != nil || isFound {
		return err
	}
	return upgrade.BadInput("etcd has no key %s%s, so it is not the apiservers' datastore", s.keyPrefix, knownKey)
}
