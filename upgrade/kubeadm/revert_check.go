package kubeadm

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// revertConnectTimeout is how long a revert waits for an apiserver before it tries the next.
const revertConnectTimeout = 3 * time.Second

// revertCheck proves that no apiserver of the cluster has run the new minor version without emulation.
// It reads the manifests of the listed machines, and learns of other apiservers from the API.
type revertCheck struct {
	options Options
	// rolling lists the machines.
	rolling Rolling
	// isWholeCluster means that the caller has declared the list complete.
	isWholeCluster bool
}

// revertState is what the manifests of one node show.
type revertState struct {
	node Node
	info nodeInfo
	// server is the apiserver. If the image's tag has no version, it has the emulated version, or else zero.
	server skew.Instance
	// revertVersion is zero unless a pod is in a reversible upgrade.
	revertVersion skew.Version
	// flagFindings name the settings with which an emulating pod can store objects that the old binaries cannot read.
	flagFindings upgrade.Findings
}

func (c revertCheck) decide(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	var states []revertState
	var target skew.Version
	for _, m := range c.rolling.ControlPlanes {
		state, err := Node{Name: m.Name, Host: m.Host, Options: c.options}.observeRevertState(ctx)
		if err != nil {
			return upgrade.Decision{}, wrapWithName(m.Name, err)
		}
		states, target = append(states, state), cmp.Or(target, state.revertVersion)
	}
	done := upgrade.Done("no apiserver has left %s", target.Series())
	switch to := c.options.To; {
	case !target.IsZero():
	case to.IsZero() || states[0].server.Version.Minor >= to.Minor:
		return upgrade.Decision{}, upgrade.Invalidf(skew.ReasonNotReversible,
			"no reversible upgrade is in progress on %s, whose apiserver has version %s", states[0].info.Name, states[0].server.Version).
			WithHint("the node may already be reverted; to return from a committed upgrade, restore a backup taken before it")
	default:
		target, done = c.options.previousSeries(), upgrade.Done("nothing to revert")
	}
	servers, err := c.observeCluster(ctx, states, target)
	if err != nil {
		return upgrade.Decision{}, err
	}
	var findings upgrade.Findings
	// A manifest takes precedence, because it also describes a pod that is down, and a mirror pod can be stale.
	for _, state := range states {
		findings = append(findings, state.flagFindings...)
		if !state.server.Version.IsZero() {
			servers = slices.DeleteFunc(servers, func(server skew.Instance) bool { return server.Node == state.server.Node })
		}
		if !slices.ContainsFunc(servers, func(server skew.Instance) bool { return server.Node == state.server.Node }) {
			servers = append(servers, state.server)
		}
	}
	return done, append(findings, c.options.Policy.CheckRevert(servers, target)...).Err()
}

func (n Node) observeRevertState(ctx context.Context) (state revertState, err error) {
	info, dir, err := n.discoverNode(ctx)
	if err == nil {
		err = n.validateStateDir(info.ManifestDir)
	}
	if err != nil {
		return state, err
	}
	state = revertState{node: n, info: info, server: skew.Instance{Component: skew.APIServer, Node: info.Name}}
	for _, pod := range emulatingPods {
		file, err := dir.Find(pod)
		if err != nil {
			return state, err
		}
		state.revertVersion = cmp.Or(state.revertVersion, podflags.ParseRevertVersion(file.Manifest.Pod()))
		flags, instance := podflags.Parse(file.Manifest.Pod(), pod), skew.Instance{Component: skew.Component(pod), Node: info.Name}
		state.flagFindings = append(state.flagFindings, n.Policy.CheckReversibleFlags(instance, flags)...)
		if pod == apiServer {
			state.server.Emulated = flags.EmulatedVersion()
			state.server.Version = cmp.Or(parseImageVersion(file.Manifest, pod), state.server.Emulated)
		}
	}
	return state, nil
}

// observeCluster checks kubeadm-config and the list of machines, and returns the apiservers that the API knows.
// If no apiserver responds, it returns none, and succeeds only if no control-plane node is missing from states.
func (c revertCheck) observeCluster(ctx context.Context, states []revertState, target skew.Version) (skew.Cluster, error) {
	var errs []error
	for _, viaLoadBalancer := range []bool{false, true} {
		for _, state := range states {
			n := state.node
			n.usesLoadBalancer = viaLoadBalancer
			client, cluster, err := n.connectAndReadConfiguration(ctx, state.info)
			if err != nil {
				errs = append(errs, err)
				continue
			}
			if err := cmp.Or(checkRecordedVersion(cluster, target), c.checkInventory(ctx, client)); err != nil {
				return nil, err
			}
			return n.observeAPIServers(ctx, state.info)
		}
	}
	return nil, cmp.Or(ctx.Err(), c.checkAllListed(ctx, states, errors.Join(errs...)))
}

func (n Node) connectAndReadConfiguration(ctx context.Context, info nodeInfo) (kubernetes.Interface, object, error) {
	ctx, cancel := context.WithTimeout(ctx, revertConnectTimeout)
	defer cancel()
	client, err := n.newClientset(ctx, info)
	if err != nil {
		return nil, nil, err
	}
	cluster, err := fetchClusterConfiguration(ctx, client.CoreV1())
	return client, cluster, err
}

func (c revertCheck) checkInventory(ctx context.Context, client kubernetes.Interface) error {
	if !c.isWholeCluster {
		return nil
	}
	nodes, err := listNodes(ctx, client)
	if err != nil {
		return err
	}
	return c.rolling.checkInventory(ctx, nodes)
}

// checkAllListed uses the members of a stacked etcd, which kubeadm names after their nodes, as the list of
// control-plane nodes. With an external etcd it relies on isWholeCluster. apiErr is why the API could not be used.
func (c revertCheck) checkAllListed(ctx context.Context, states []revertState, apiErr error) error {
	pods, err := states[0].node.observeStaticPods(ctx)
	if err != nil {
		return err
	}
	unlisted := "other control-plane nodes"
	if pods.hasPod(etcd) {
		_, health, err := c.rolling.connectToEtcdWithQuorum(ctx)
		if err != nil {
			return err
		}
		index := slices.IndexFunc(health.Members, func(m etcdutil.Member) bool {
			return !slices.ContainsFunc(states, func(state revertState) bool { return state.info.Name == m.Name })
		})
		if index < 0 {
			return nil
		}
		unlisted = "the node of etcd member " + health.Members[index].String()
	} else if c.isWholeCluster {
		return nil
	}
	return upgrade.Errorf(upgrade.Blocked, skew.ReasonVersionUnknown,
		"cannot check that %s did not commit the upgrade: %w", unlisted, apiErr).
		WithHint("restore one apiserver, or revert with a list of all control-plane nodes (Cluster.RevertSteps, upgrade-cluster)")
}
