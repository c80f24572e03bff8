package backup

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"time"

	bolt "go.etcd.io/bbolt"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/etcddb"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

const (
	// requestTimeout bounds a small request to etcd, and pageTimeout one for a page of keys.
	requestTimeout = 5 * time.Second
	pageTimeout    = time.Minute
	// defectLosesWatchEvents is the [skew.Defect.Name] of releases whose watch can omit deletions.
	defectLosesWatchEvents = "LosesWatchEvents"
)

// allKeys selects every key as both ends of a range.
var allKeys = []byte{0}

// acceptLargeResponses lifts gRPC's limit of 4 MiB, because etcd's own limit on values is configurable.
var acceptLargeResponses = grpc.MaxCallRecvMsgSize(math.MaxInt32)

// Etcd returns the source for an etcd cluster of version 3.5.18 or later. With authentication it needs the root role.
//
// The writer keeps about 100 bytes for each key in memory, and copies each base through an unlinked temporary file in
// $TMPDIR or else /var/tmp. Whenever it connects, it reads all keys once to prove that the cluster continues the archive.
// Users, roles, members and the cluster version are only in bases, so a change of them causes a new base.
func Etcd(cluster *etcdutil.Cluster) Source { return etcdSource{cluster} }

type etcdSource struct{ cluster *etcdutil.Cluster }

func (etcdSource) name() string { return sourceEtcd }

func (s etcdSource) check(ctx context.Context) error {
	_, err := s.readConfiguration(ctx)
	if errors.Is(err, etcdutil.ReasonDenied) || errors.Is(err, etcdutil.ReasonTLS) {
		invalid := *upgrade.AsError(err)
		invalid.Class = upgrade.Invalid
		return &invalid
	}
	return err
}

// etcdConnection is a connection to one member.
type etcdConnection struct {
	conn *grpc.ClientConn
	// health is the observation from which the member was selected.
	health etcdutil.Health
}

// connect calls use with a connection to a serving voter. It prefers a follower, to keep the load off the leader.
func (s etcdSource) connect(ctx context.Context, use func(etcdConnection) error) error {
	health, err := etcdutil.ObserveHealth(ctx, s.cluster, etcdutil.HealthOptions{SkipHTTP: true})
	if err != nil {
		return err
	}
	if health.Kine {
		return upgrade.Invalidf(etcdutil.ReasonKine, "the endpoint is kine").On(s.cluster.String()).
			WithHint("back up its SQL database instead")
	}
	var selected etcdutil.Member
	unavailable := upgrade.Errorf(upgrade.Blocked, etcdutil.ReasonNoQuorum, "no member serves reads").On(s.cluster.String())
	for _, m := range health.Voters() {
		version, _ := skew.ParseEtcd(m.Version)
		switch {
		case m.State != etcdutil.MemberServing:
			if m.Err != nil && m.Err.Reason == etcdutil.ReasonDenied {
				unavailable = m.Err
			}
		case skew.Policy{}.HasDefect(version, defectLosesWatchEvents):
			unavailable = upgrade.BadInput("member %s runs etcd %s, whose watches can lose events", m, m.Version).
				WithHint("upgrade etcd to 3.5.18 or later")
		case selected.ID == 0 || selected.ID == health.Leader:
			selected = m
		}
	}
	if selected.ID == 0 {
		return unavailable
	}
	return etcdutil.CallMember(s.cluster, selected, func(conn *grpc.ClientConn) error {
		return use(etcdConnection{conn, health})
	})
}

func (c etcdConnection) readRange(
	ctx context.Context, request *pb.RangeRequest, timeout time.Duration, options ...grpc.CallOption,
) (*pb.RangeResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return pb.NewKVClient(c.conn).Range(ctx, request, options...)
}

// readConfiguration returns the cluster ID and the configuration's digest, as the metadata of a base.
func (s etcdSource) readConfiguration(ctx context.Context) (metadata map[string]string, err error) {
	err = s.connect(ctx, func(c etcdConnection) error {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		status, err := pb.NewMaintenanceClient(c.conn).Status(ctx, &pb.StatusRequest{})
		if err != nil {
			return err
		}
		auth, err := pb.NewAuthClient(c.conn).AuthStatus(ctx, &pb.AuthStatusRequest{})
		if err != nil {
			return err
		}
		digest := sha256.New()
		_, _ = fmt.Fprintln(digest, auth.Enabled, auth.AuthRevision, status.StorageVersion)
		byID := func(a, b etcdutil.Member) int { return cmp.Compare(a.ID, b.ID) }
		for _, m := range slices.SortedFunc(slices.Values(c.health.Members), byID) {
			_, _ = fmt.Fprintln(digest, m.ID, m.PeerURLs)
		}
		metadata = map[string]string{
			metadataCluster: c.health.ClusterID.String(), metadataConfiguration: fmt.Sprintf("%.8x", digest.Sum(nil)),
		}
		return nil
	})
	return metadata, err
}

func (s etcdSource) isBaseOutdated(ctx context.Context, metadata map[string]string) (bool, error) {
	current, err := s.readConfiguration(ctx)
	return err == nil && current[metadataConfiguration] != metadata[metadataConfiguration], err
}

// writeBase copies the snapshot to a scratch file first. Its revision is known only from its content, and a slow store
// must not prolong etcd's read transaction.
func (s etcdSource) writeBase(ctx context.Context, output io.Writer) (info archive.BaseInfo, err error) {
	// The configuration is read first, so that a concurrent change makes the base outdated.
	if info.Metadata, err = s.readConfiguration(ctx); err != nil {
		return info, err
	}
	snapshot, err := etcddb.CreateScratchFile("")
	if err != nil {
		return info, err
	}
	defer snapshot.Close()
	file, err := etcdutil.WriteSnapshot(ctx, s.cluster, snapshot)
	if err != nil {
		return info, err
	}
	info.Time = time.Now()
	keyspace := newKeyspaceDigest()
	err = snapshot.View(func(tx *bolt.Tx) (err error) {
		if info.Revision, err = etcddb.ReadRevision(tx); err != nil {
			return err
		}
		return snapshotView{tx, snapshot}.forEachChange(ctx, func(change etcdChange, kv *mvccpb.KeyValue) error {
			keyspace.apply(kv, change.isTombstone())
			return nil
		})
	})
	if err != nil {
		return info, fmt.Errorf("read etcd's snapshot: %w", err)
	}
	info.Metadata[metadataKeyspace] = keyspace.String()
	_, err = io.Copy(output, io.NewSectionReader(snapshot, 0, file.Size))
	return info, err
}
