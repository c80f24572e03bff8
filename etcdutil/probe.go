package etcdutil

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/upgrade"
)

// maxHTTPResponseSize bounds the bytes read from /version and /metrics.
const maxHTTPResponseSize = 4 << 20

var errMemberRemoved = errors.New("member has been removed from its cluster")

var (
	alarmPattern          = regexp.MustCompile(`(?:memberID:\s*(\d+)\s+)?alarm:\s*([A-Z]+)`)
	clusterVersionPattern = regexp.MustCompile(`"etcdcluster":\s*"(\d+\.\d+)`)
	seriesPattern         = regexp.MustCompile(`^\d+\.\d+`)
	quotaPattern          = regexp.MustCompile(`\netcd_server_quota_backend_bytes (\S+)`)
)

// probeResult holds the responses received from one endpoint so far.
type probeResult struct {
	endpoint       endpoint
	status         *pb.StatusResponse
	members        []*pb.Member // nil for a learner, which rejects MemberList.
	serving        bool
	lock           *Holder
	lockReadDenied bool
	clusterVersion string
	quota          int64
	err            *upgrade.Error
	isFinal        bool // The probe has finished.
}

func (p probeResult) clusterID() ID { return ID(p.status.GetHeader().GetClusterId()) }

func (p probeResult) memberID() ID { return ID(p.status.GetHeader().GetMemberId()) }

func (p probeResult) isKine() bool {
	return len(p.members) == 1 && p.members[0].ID == 0 && p.members[0].Name == "kine"
}

// probeEndpoint queries one endpoint. It calls reportPartial as soon as it has the member list, so that the other
// members are probed while this one waits for a quorum.
func (c *Cluster) probeEndpoint(ctx context.Context, e endpoint, withHTTP bool, reportPartial func(probeResult)) probeResult {
	p := probeResult{endpoint: e}
	err := c.callEndpoint(e, func(conn *memberConn) error { return conn.queryMember(ctx, &p, reportPartial) })
	p.serving, p.isFinal = err == nil, true
	switch {
	case err == nil:
	case p.status == nil:
		p.err = c.classifyProbeError(ctx, e, err)
	case isTimeout(err):
		p.err = newBlockedError(ReasonStalled, "read timed out after %s", c.config.Timeout)
	case classifyCallError(err, "").Reason == ReasonDenied:
		p.err = classifyCallError(err, e.String())
	default:
		p.err = newBlockedError(ReasonStalled, "%w", err)
	}
	if withHTTP && p.status != nil && !p.isKine() {
		c.fetchHTTPDetails(ctx, &p)
	}
	return p
}

// queryMember fills in p, and returns nil if the member is serving. It tests that by reading the cluster lock's key.
// The read blocks during a defragmentation, so a member that is being defragmented does not count as serving.
// reportPartial receives p before that read, so that the caller has the member's status even if the read times out.
func (conn *memberConn) queryMember(ctx context.Context, p *probeResult, reportPartial func(probeResult)) (err error) {
	// MemberList comes first, because a removed member of some versions panics on a Status request.
	if p.members, err = conn.listMembers(ctx); err != nil && !isUnsupportedForLearner(err) {
		return err
	}
	if p.status, err = conn.maintenance.Status(ctx, &pb.StatusRequest{}); err != nil {
		return err
	}
	if p.members == nil { // A learner serves only serializable reads.
		_, err = conn.readLockHolder(ctx, clientv3.WithSerializable())
		return p.checkRead(err)
	}
	reportPartial(*p)
	if p.status.Leader == 0 && !p.isKine() {
		return rpctypes.ErrNoLeader
	}
	p.lock, err = conn.readLockHolder(ctx)
	p.lockReadDenied = errors.Is(err, rpctypes.ErrPermissionDenied)
	if err := p.checkRead(err); err != nil {
		return err
	}
	members, err := conn.listMembers(ctx) // After a linearizable read, the local member list is up to date.
	if err == nil {
		p.members = members
	}
	return err
}

// listMembers returns the member's local member list, or errMemberRemoved if the member is not in it.
func (conn *memberConn) listMembers(ctx context.Context) ([]*pb.Member, error) {
	resp, err := conn.members.MemberList(ctx, &pb.MemberListRequest{})
	if err != nil {
		return nil, err
	}
	if _, isListed := mapLearnerFlags(resp.Members)[resp.GetHeader().GetMemberId()]; !isListed {
		return nil, errMemberRemoved
	}
	return resp.Members, nil
}

// checkRead returns nil if a read that returned err shows the member to be serving. That includes a denied read,
// because etcd checks permissions only after it has confirmed the read index with a quorum.
func (p probeResult) checkRead(err error) error {
	switch {
	case err != nil && !errors.Is(err, rpctypes.ErrPermissionDenied):
		return err
	case p.status.Leader == 0 && !p.isKine():
		return rpctypes.ErrNoLeader
	}
	return nil
}

// parseAlarms extracts the alarms from the status, because the Alarm request needs a quorum.
func (p probeResult) parseAlarms() []Alarm {
	var alarms []Alarm
	for _, text := range p.status.GetErrors() {
		if match := alarmPattern.FindStringSubmatch(text); match != nil {
			id, _ := strconv.ParseUint(match[1], 10, 64)
			alarms = append(alarms, Alarm{Member: ID(id), Type: AlarmType(match[2])})
		}
	}
	return alarms
}

// extractSeries returns the major.minor prefix of version, or "" if it has none.
func extractSeries(version string) string { return seriesPattern.FindString(version) }

// fetchHTTPDetails sets the cluster version and the quota of p. A value that cannot be fetched remains zero.
func (c *Cluster) fetchHTTPDetails(ctx context.Context, p *probeResult) {
	fetchValue := func(path string, pattern *regexp.Regexp) string {
		if match := pattern.FindSubmatch(c.fetchHTTP(ctx, p.endpoint, path)); match != nil {
			return string(match[1])
		}
		return ""
	}
	// Since 3.6 the storage version follows the cluster version within seconds.
	p.clusterVersion = cmp.Or(fetchValue("/version", clusterVersionPattern), extractSeries(p.status.StorageVersion))
	if p.status.DbSizeQuota == 0 {
		quota, _ := strconv.ParseFloat(fetchValue("/metrics", quotaPattern), 64)
		p.quota = max(0, int64(quota))
	}
}

// fetchHTTP returns the response body of a GET request, or nil on an error. It avoids http.Transport, which writes to
// the standard logger if the port serves only gRPC.
func (c *Cluster) fetchHTTP(ctx context.Context, e endpoint, path string) []byte {
	raw, err := c.dialEndpoint(ctx, e)
	if err != nil {
		return nil
	}
	defer raw.Close()
	defer context.AfterFunc(ctx, func() { _ = raw.Close() })()
	connection := raw
	if e.usesTLS() {
		config := c.newTLSConfig(e)
		config.NextProtos = nil
		connection = tls.Client(raw, config)
	}
	request := &http.Request{URL: &url.URL{Host: "localhost", Path: path}, Close: true}
	if request.Write(connection) != nil {
		return nil
	}
	response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(connection, maxHTTPResponseSize)), request)
	if err != nil {
		return nil
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return body
}
