package kubeadm

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

const (
	// fenceDialTimeout is how long the address of a fenced machine is given to accept a connection.
	fenceDialTimeout = time.Second
	// quorumTimeout covers an election and a slow disk, which must not be mistaken for the loss of the quorum.
	quorumTimeout = 10 * time.Second
)

// inspectMembers observes the old etcd cluster, describes the wiped nodes, and returns a plan without Nodes.
// For [Restore.Rejoin] it moves a node of the current cluster to the front of nodes.
func (r Restore) inspectMembers(ctx context.Context, nodes []inspectedNode) (plan restorePlan, err error) {
	var intact []restoreNode
	for _, n := range nodes {
		if !n.IsWiped {
			intact = append(intact, n.restoreNode)
		}
	}
	health, observerIndex, err := r.observeOldCluster(ctx, intact)
	if err != nil {
		return plan, err
	}
	if err := r.checkQuorum(health); err != nil {
		return plan, err
	}
	if r.Rejoin {
		nodes[0], nodes[observerIndex] = nodes[observerIndex], nodes[0]
	}
	if err := r.describeWipedNodes(ctx, nodes); err != nil {
		return plan, err
	}
	for _, n := range nodes[1:] {
		if err := checkSameCluster(n.trustedCAs, nodes[0].trustedCAs, nodes[0].Name); err != nil {
			return plan, wrapWithName(n.Name, err)
		}
	}
	if r.Rejoin {
		return plan, markCurrentMembers(ctx, nodes, health)
	}
	plan.HadQuorum, plan.LastRevision = health.HasQuorum(), getHighestRevision(health)
	clusterID, err := etcdutil.ReadClusterID(ctx, nodes[0].host(), nodes[0].DataDir)
	if err != nil {
		return plan, err
	}
	saved, _ := decodeBundle(r.Bundle) // It is zero if there is none.
	plan.ClusterID = cmp.Or(health.ClusterID, clusterID, saved.ClusterID)
	err = r.addOldMembers(ctx, &plan, nodes, health.Members)
	return plan, err
}

// observeOldCluster observes etcd from each node. It returns the most advanced observation with the index of its node:
// one with a quorum, and then the one with the highest revision. It returns the zero Health if no member responds.
func (r Restore) observeOldCluster(ctx context.Context, nodes []restoreNode) (best etcdutil.Health, bestIndex int, err error) {
	observations := make([]etcdutil.Health, len(nodes))
	err = forEachNode(nodes, func(index int, n restoreNode) error {
		config, err := n.Etcd.LoadConfig(ctx, n.host())
		if err != nil {
			return err
		}
		// With an expired certificate a healthy cluster would appear to have no quorum.
		if config.TLS != nil && len(config.TLS.Certificates) > 0 && time.Now().After(config.TLS.Certificates[0].Leaf.NotAfter) {
			return upgrade.BadInput("the certificate has expired").On(n.Etcd.TLS.Cert).WithHint("renew the certificates first")
		}
		if r.mayHaveQuorum(len(nodes)) {
			config.Timeout = quorumTimeout
		}
		client, err := etcdutil.New(config)
		if err != nil {
			return err
		}
		observations[index], _ = etcdutil.ObserveHealth(ctx, client, etcdutil.HealthOptions{SkipHTTP: true})
		_, err = n.host().Stat(ctx, "/") // A lost connection to the machine says nothing about its member.
		return err
	})
	for index, h := range observations {
		if h.HasQuorum() && !best.HasQuorum() || h.HasQuorum() == best.HasQuorum() && getHighestRevision(h) > getHighestRevision(best) {
			best, bestIndex = h, index
		}
	}
	return best, bestIndex, err
}

// mayHaveQuorum reports whether the nodes that are neither wiped nor fenced outnumber the fenced control-plane machines.
func (r Restore) mayHaveQuorum(intactCount int) bool {
	fencedWorkerCount := len(r.Workers) - len(r.excludeFenced(r.Workers))
	return intactCount > len(r.Fenced)-fencedWorkerCount
}

func getHighestRevision(h etcdutil.Health) (revision int64) {
	for _, m := range h.Members {
		revision = max(revision, m.Revision)
	}
	return revision
}

// checkQuorum rejects a cluster whose state does not fit the source.
func (r Restore) checkQuorum(h etcdutil.Health) error {
	switch {
	case r.Rejoin && !h.HasQuorum():
		return upgrade.Invalidf(etcdutil.ReasonNoQuorum, "etcd has no quorum on the listed nodes, so none can rejoin").
			WithHint("start the failed members, or restore from a survivor or a backup")
	case r.Rejoin || !h.HasQuorum():
		return nil
	case r.Survivor:
		return upgrade.Invalidf(ReasonHasQuorum, "etcd has a quorum, so it needs no recovery").
			WithHint("to add missing nodes, set Restore.Rejoin instead")
	case !r.RollBack:
		return upgrade.Invalidf(ReasonHasQuorum,
			"etcd has a quorum at revision %d, and a restore would discard the writes since the snapshot",
			getHighestRevision(h)).WithHint("to roll the data back on purpose, set Restore.RollBack")
	case h.Lock != nil:
		return upgrade.Invalidf(etcdutil.ReasonLocked, "%w", h.Lock).
			WithHint("abort or abandon that run, or break its lock with `etcd unlock " + h.Lock.RunID + "`")
	}
	return nil
}

// addOldMembers sets the plan's FencedMembers and OldMemberIDs. If no member has responded with its member list, it reads
// those in the data directories.
func (r Restore) addOldMembers(ctx context.Context, plan *restorePlan, nodes []inspectedNode, members []etcdutil.Member) (err error) {
	var listed []restoreNode
	readsDatabases, hasData := len(members) == 0, false
	for _, n := range nodes {
		listed, hasData = append(listed, n.restoreNode), hasData || n.HasData
		if !readsDatabases || !n.HasData {
			continue
		}
		stored, err := etcdutil.InspectDataDir(ctx, n.host(), n.DataDir)
		if err != nil && !errors.Is(err, etcdutil.ReasonBadSnapshot) { // A corrupt database is a reason for a restore.
			return wrapWithName(n.Name, err)
		}
		members = append(members, stored.Members...)
	}
	if r.Survivor && !hasData {
		return upgrade.Invalidf(ReasonSourceUnusable, "none of the nodes %s has etcd data",
			strings.Join(listRestoreNames(listed), ", ")).
			WithHint("restore from a backup")
	}
	for _, m := range members {
		plan.OldMemberIDs = append(plan.OldMemberIDs, m.ID)
	}
	plan.FencedMembers, err = r.selectFencedMembers(listed, members)
	return err
}

// selectFencedMembers returns the peer URLs of the members that are not on nodes. Each of them must be fenced.
func (r Restore) selectFencedMembers(nodes []restoreNode, members []etcdutil.Member) (fenced []string, err error) {
	var unknown []string
	for _, m := range members {
		for _, peerURL := range m.PeerURLs {
			hostname, _ := parseURLAddress(peerURL)
			switch {
			case slices.ContainsFunc(nodes, func(n restoreNode) bool { return slices.Contains(m.PeerURLs, n.PeerURL) }):
			case r.isFenced(hostname) || m.Name != "" && r.isFenced(m.Name):
				fenced = append(fenced, peerURL)
			default:
				unknown = append(unknown, fmt.Sprintf("%s at %s", cmp.Or(m.Name, m.ID.String()), hostname))
			}
		}
	}
	if len(unknown) > 0 {
		return nil, upgrade.Invalidf(ReasonWrongInventory, "old etcd members are neither listed nor fenced: %s",
			strings.Join(slices.Compact(slices.Sorted(slices.Values(unknown))), ", ")).
			WithHint("list each machine as a control-plane node, or power it off and add its name or address to Restore.Fenced")
	}
	return slices.Compact(slices.Sorted(slices.Values(fenced))), nil
}

// listFencedServers returns the etcd member and the apiserver of each fenced machine, as seen from seed.
func listFencedServers(seed restoreNode, peerURLs []string) (servers []etcdutil.Server) {
	_, apiPort, _ := net.SplitHostPort(seed.Info.Address)
	isFenced := func(context.Context) (bool, error) { return true, nil }
	for _, peerURL := range peerURLs {
		hostname, peerAddress := parseURLAddress(peerURL)
		servers = append(servers, etcdutil.Server{Address: peerAddress, Host: seed.host(), Fenced: isFenced},
			etcdutil.Server{Address: net.JoinHostPort(hostname, apiPort), Host: seed.host(), Fenced: isFenced})
	}
	return servers
}

// checkFenced rejects a fenced machine that accepts connections, so that the control plane is not stopped in vain.
func checkFenced(ctx context.Context, servers []etcdutil.Server) error {
	machines := make([]Machine, len(servers))
	for i, server := range servers {
		machines[i] = Machine{Name: server.Address, Host: server.Host}
	}
	return forEachMachine(machines, func(m Machine) error {
		dialCtx, cancel := context.WithTimeout(ctx, fenceDialTimeout)
		defer cancel()
		conn, err := m.Host.Dial(dialCtx, "tcp", m.Name)
		if err != nil {
			return ctx.Err()
		}
		_ = conn.Close()
		return upgrade.Invalidf(etcdutil.ReasonStillRunning, "the machine is listed as fenced, but accepts connections").
			WithHint("power it off, or list it as a control-plane node and remove it from Restore.Fenced")
	})
}

// markCurrentMembers sets IsMember for the nodes whose members belong to the cluster of h. Each other intact node must
// have the keys and the minor versions of nodes[0], which it may have missed while it was fenced.
func markCurrentMembers(ctx context.Context, nodes []inspectedNode, h etcdutil.Health) error {
	for i := range nodes {
		n := &nodes[i]
		member, err := h.Find(n.PeerURL)
		n.IsMember = err == nil && member.State != etcdutil.MemberUnstarted
		switch {
		case n.IsMember && (n.IsWiped || !n.HasData):
			return upgrade.Invalidf(etcdutil.ReasonPeerURLTaken, "%s has lost its data, but is still the etcd member %s", n.Name, member).
				WithHint("remove the member with `etcd remove " + member.ID.String() + "`, and run again")
		case !n.IsMember && !n.IsWiped:
			if err := cmp.Or(n.checkDataIsOlder(ctx, h), n.checkUpToDate(ctx, nodes[0])); err != nil {
				return wrapWithName(n.Name, err)
			}
		}
	}
	return nil
}

// checkDataIsOlder rejects a node whose data is ahead of the cluster that it would join. A restored cluster is always
// ahead, but the node that ran "kubeadm init" bootstraps an empty one if it loses its data directory.
func (n inspectedNode) checkDataIsOlder(ctx context.Context, h etcdutil.Health) error {
	if !n.HasData {
		return nil
	}
	stored, err := etcdutil.InspectDataDir(ctx, n.host(), n.DataDir)
	if err != nil && !errors.Is(err, etcdutil.ReasonBadSnapshot) {
		return err
	}
	if revision := getHighestRevision(h); stored.Revision > revision {
		return upgrade.Invalidf(ReasonWrongInventory, "its data is at revision %d, ahead of the cluster with a quorum at revision %d",
			stored.Revision, revision).
			WithHint("if a member has lost its data and started an empty cluster, wipe its node with kubeadm reset, and restore the survivor")
	}
	return nil
}

// checkStillNotMembers fails if one of nodes has joined etcd since the plan, which was made without the cluster lock.
func checkStillNotMembers(ctx context.Context, seed restoreNode, nodes []restoreNode) error {
	_, health, err := seed.observeEtcd(ctx, seed.Etcd)
	for _, n := range nodes {
		if member, findErr := health.Find(n.PeerURL); findErr == nil && member.State != etcdutil.MemberUnstarted {
			return upgrade.Invalidf(etcdutil.ReasonPeerURLTaken, "%s has become the etcd member %s during the run", n.Name, member).
				WithHint("run again")
		}
	}
	return err
}

func (n inspectedNode) checkUpToDate(ctx context.Context, seed inspectedNode) error {
	newOutdatedError := func(subject string) error {
		return upgrade.Invalidf(ReasonWrongInventory, "%s differs from that of %s", subject, seed.Name).
			WithHint("correct that, or have the node rebuilt from " + seed.Name + " by wiping it with kubeadm reset")
	}
	for _, pod := range []string{apiServer, etcd} {
		if parseImageRelease(n.Images[pod]).Series() != parseImageRelease(seed.Images[pod]).Series() {
			return newOutdatedError("the minor version of " + n.Images[pod])
		}
	}
	server, _ := seed.dir.Find(apiServer)
	ownServer, _ := n.dir.Find(apiServer)
	for _, flag := range []string{"client-ca-file", "etcd-cafile", "service-account-key-file", "encryption-provider-config"} {
		expected, expectedErr := readOptionalFile(ctx, seed.host(), resolveFlagPath(server.Manifest, flag))
		actual, err := readOptionalFile(ctx, n.host(), resolveFlagPath(ownServer.Manifest, flag))
		if err := cmp.Or(expectedErr, err); err != nil {
			return err
		}
		if !bytes.Equal(expected, actual) {
			return newOutdatedError("the file of the apiserver's --" + flag)
		}
	}
	return nil
}

// readOptionalFile returns nil if name is empty or the file does not exist.
func readOptionalFile(ctx context.Context, h host.Host, name string) ([]byte, error) {
	if name == "" {
		return nil, nil
	}
	content, err := host.ReadFile(ctx, h, name, maxFileSize)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return content, err
}

// parseImageRelease returns the release in the tag of a Kubernetes or etcd image, or the zero Version.
func parseImageRelease(image string) skew.Version {
	version, err := skew.ParseEtcd(skew.ImageTag(image))
	if err != nil || version.Major != 3 {
		version, _ = skew.ParseKubernetes(skew.ImageTag(image))
	}
	return version.Release()
}
