package kubeadm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// An apiserver that is shutting down fails each connection that it has accepted but not yet read a request from.
// A load balancer cannot retry such a connection, but it can retry a refused one. So the node starts to reject new
// connections shortly before its apiserver stops.

const (
	// firewallRuleTimeout is when the kernel expires the rule, so that a node recovers if the runner is killed.
	firewallRuleTimeout = 5 * time.Second
	// handshakeDelay lets the connections that were accepted before the rule send their first request.
	// The swap's guards and the kubelet's reaction add to it.
	handshakeDelay = 250 * time.Millisecond
	// maxFirewallAttempts limits how often an expired rule is added again before the apiserver is stopped without it.
	maxFirewallAttempts = 3

	// deleteTableScript succeeds whether or not the table exists.
	deleteTableScript = "add table " + firewallTable + "\ndelete table " + firewallTable + "\n"
)

// formatRejectScript returns the nft script that rejects new TCP connections to server.
func formatRejectScript(server netip.AddrPort) string {
	family := "ip6"
	if server.Addr().Is4() {
		family = "ip"
	}
	return deleteTableScript + fmt.Sprintf(`add table %[1]s
add set %[1]s stopping { type inet_service; flags timeout; }
add element %[1]s stopping { %[2]d timeout %[3]s }
add chain %[1]s input { type filter hook input priority -10; }
add rule %[1]s input %[4]s daddr %[5]s tcp dport @stopping tcp flags & (syn | ack) == syn reject with tcp reset
`, firewallTable, server.Port(), firewallRuleTimeout, family, server.Addr().WithZone(""))
}

func (n Node) runNft(ctx context.Context, script string) error {
	_, err := n.host().Run(ctx, host.Command{Path: "nft", Args: []string{script}})
	if host.Answered(err) {
		return upgrade.Errorf(upgrade.Transient, ReasonFirewallFailed, "continuing without the nftables rule: %w", err)
	}
	return err
}

// rejectConnections returns Done while the node rejects new connections to address, or if the rule cannot be added.
func (n Node) rejectConnections(s upgrade.State, address string) upgrade.Decision {
	server, err := netip.ParseAddrPort(address)
	last, _ := s.Attempt(rejectConnectionsAction)
	isActive := last.Outcome == upgrade.OutcomeReturned && s.Now.Sub(last.Started) < firewallRuleTimeout
	hasNftFailed := last.Err != nil && last.Err.Reason == ReasonFirewallFailed
	if err != nil || isActive || hasNftFailed || last.Count >= maxFirewallAttempts {
		return upgrade.Done("")
	}
	return upgrade.Do(upgrade.Action{
		ID: rejectConnectionsAction, Summary: "reject new connections to " + apiServer, Repeatable: true,
		Run: func(ctx context.Context) error {
			if err := n.runNft(ctx, formatRejectScript(server)); err != nil {
				return err
			}
			return syncutil.Sleep(ctx, handshakeDelay)
		},
	})
}

// acceptConnections returns Done once the table of the last [Node.rejectConnections] is deleted.
// It ignores a failure of nft, because the rule expires by itself.
func (n Node) acceptConnections(s upgrade.State) upgrade.Decision {
	addition, wasAdded := s.Attempt(rejectConnectionsAction)
	removal, _ := s.Attempt(acceptConnectionsAction)
	if !wasAdded || removal.Outcome == upgrade.OutcomeReturned && !removal.Started.Before(addition.Started) {
		return upgrade.Done("")
	}
	return upgrade.Do(upgrade.Action{
		ID: acceptConnectionsAction, Summary: "delete the nftables table " + firewallTable, Repeatable: true,
		Run: func(ctx context.Context) error {
			if err := n.runNft(ctx, deleteTableScript); !errors.Is(err, ReasonFirewallFailed) {
				return err
			}
			return nil
		},
	})
}
