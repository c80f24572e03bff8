package etcdutil

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// Server is a process that must not run during a restore. It is confirmed to be stopped if its address refuses
// connections or, if the address does not respond, if Fenced returns true.
type Server struct {
	// Address is the host:port or URL at which the process listens when it runs.
	Address string
	// Host is the machine to dial from. The default is this machine.
	Host host.Host
	// Fenced, if set, reports whether the server's machine is known to be powered off and to remain so.
	Fenced func(ctx context.Context) (bool, error)
}

// listServers returns the servers that must be stopped. servers are those in r's fields, and unlisted are the remaining
// ones in snapshotPeers, the peer URLs of the snapshot's member list.
func (r Restore) listServers(snapshotPeers []string) (servers, unlisted []Server) {
	servers = slices.Concat(r.Retired, r.APIServers)
	for _, m := range r.Members {
		peers, _ := parsePeerURLs(m.PeerURL)
		for _, peer := range peers {
			servers = append(servers, Server{Address: peer.String(), Host: m.Host})
		}
	}
	if r.IgnoreSnapshotMembers {
		return servers, nil
	}
	for _, peer := range parseAdvertisedURLs(snapshotPeers) {
		isPeer := func(s Server) bool {
			e, _ := s.parseAddress()
			return e.address == peer.address
		}
		if !slices.ContainsFunc(servers, isPeer) {
			unlisted = append(unlisted, Server{Address: peer.String(), Host: r.Members[0].Host})
		}
	}
	return servers, unlisted
}

// checkStopped returns nil if every server is confirmed to be stopped, and no member responds at the cluster's endpoints.
func (r Restore) checkStopped(ctx context.Context, snapshotPeers []string) error {
	ctx, cancel := context.WithTimeout(ctx, 10*r.Cluster.config.Timeout)
	defer cancel()
	listed, unlisted := r.listServers(snapshotPeers)
	errs := make([]error, len(listed)+len(unlisted))
	forEachConcurrently(slices.Concat(listed, unlisted), func(i int, server Server) {
		errs[i] = server.checkStopped(ctx, r.Cluster.config.Timeout, i >= len(listed))
	})
	if err := errors.Join(errs...); err != nil {
		return err
	}
	if h, err := r.Cluster.probeCluster(ctx, probeRound{}); err == nil {
		responding := h.filterMembers(func(m Member) bool { return m.Endpoint != "" })
		return newBlockedError(ReasonStillRunning, "%s is still running", formatMembers(responding)).
			WithHint("stop every old member")
	}
	return ctx.Err()
}

func (s Server) parseAddress() (endpoint, error) {
	return parseEndpoint(trimValue(s.Address), "https", "")
}

func (s Server) checkStopped(ctx context.Context, timeout time.Duration, fromSnapshot bool) error {
	e, err := s.parseAddress()
	if err != nil {
		return upgrade.BadInput("Server.Address: %w", err)
	}
	runningHint := "stop every old member and apiserver"
	unknownHint := "make sure that the machine is powered off, and confirm that through Server.Fenced"
	if fromSnapshot {
		runningHint = "the snapshot lists this member; stop it, or set Restore.IgnoreSnapshotMembers to restore a separate copy"
		unknownHint = "the snapshot lists this member; make sure that its machine is powered off, " +
			"and add it to Restore.Retired with Fenced"
	}
	timeoutCtx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	conn, err := defaultToLocalHost(s.Host).Dial(timeoutCtx, e.network(), e.address)
	switch {
	case err == nil:
		_ = conn.Close()
		return newBlockedError(ReasonStillRunning, "server still accepts connections").On(e.address).WithHint(runningHint)
	case (isConnectionRefused(err) || e.network() == "unix" && errors.Is(err, fs.ErrNotExist)) && s.isHostReachable(timeoutCtx):
		return nil
	case s.Fenced != nil:
		if isFenced, err := s.Fenced(ctx); isFenced || err != nil {
			return steputil.RemoveHookOutput(err)
		}
	}
	return newBlockedError(ReasonStillRunning,
		"cannot confirm that the server is stopped: it neither accepts nor refuses connections").
		On(e.address).WithHint(unknownHint)
}

// isHostReachable distinguishes a connection refused by the server's port from one refused by Host itself, such as
// by its SSH port.
func (s Server) isHostReachable(ctx context.Context) bool {
	_, err := defaultToLocalHost(s.Host).Stat(ctx, "/")
	return err == nil
}
