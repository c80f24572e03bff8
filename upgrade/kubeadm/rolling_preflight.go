package kubeadm

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// rollingPreflightStep rejects a run in which a machine is unreachable or is not the node of its name.
type rollingPreflightStep struct{ rolling Rolling }

func (rollingPreflightStep) Name() string { return checkMachinesStepName }

func (p rollingPreflightStep) ObserveTimeout() time.Duration {
	return time.Minute + time.Duration(len(p.rolling.Workers)/maxConcurrentMachines)*machineCheckTimeout
}

func (p rollingPreflightStep) Next(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	r := p.rolling
	if err := r.checkReachable(ctx); err != nil {
		return upgrade.Decision{}, err
	}
	client, err := r.Connect(ctx)
	if err != nil {
		return upgrade.Decision{}, err
	}
	nodes, err := listNodes(ctx, client)
	if err == nil {
		err = r.checkInventory(ctx, nodes)
	}
	return upgrade.Done("every machine is reachable, and is the node of its name"), err
}

// checkReachable returns an [upgrade.Invalid] error unless every machine runs a command.
func (r Rolling) checkReachable(ctx context.Context) error {
	err := forEachMachine(r.listMachines(), func(m Machine) error {
		ctx, cancel := context.WithTimeout(ctx, machineCheckTimeout)
		defer cancel()
		_, err := readBootID(ctx, m.Host)
		return err
	})
	if err == nil || ctx.Err() != nil {
		return err
	}
	return upgrade.Invalidf(ReasonPeerDown, "a machine is unreachable: %v", err). // The class must be Invalid.
											WithHint("restore the machine or the connection to it, then run again")
}

// forEachMachine calls check concurrently, and joins the errors, each prefixed with its machine's name.
func forEachMachine(machines []Machine, check func(Machine) error) error {
	errs := make([]error, len(machines))
	var group errgroup.Group
	group.SetLimit(maxConcurrentMachines)
	for i, m := range machines {
		group.Go(func() error {
			errs[i] = wrapWithName(m.Name, check(m))
			return nil
		})
	}
	return errors.Join(group.Wait(), errors.Join(errs...))
}

// listNodes returns all Node objects by name.
func listNodes(ctx context.Context, client kubernetes.Interface) (map[string]*corev1.Node, error) {
	nodes := map[string]*corev1.Node{}
	_, err := kubeutil.ForEachNode(ctx, client, func(node *corev1.Node) { nodes[node.Name] = node })
	return nodes, err
}

// checkInventory checks that each machine is the node of its name, and that ControlPlanes is complete.
func (r Rolling) checkInventory(ctx context.Context, nodes map[string]*corev1.Node) error {
	var problems []string
	for _, m := range r.listMachines() {
		if nodes[m.Name] == nil {
			problems = append(problems, "the cluster has no node "+m.Name)
		}
	}
	listed := listNames(r.ControlPlanes)
	for name, node := range nodes {
		if _, isControlPlane := node.Labels[kubeutil.ControlPlaneLabel]; isControlPlane && !slices.Contains(listed, name) {
			problems = append(problems, name+" is a control-plane node, but is not in "+r.formatField("ControlPlanes"))
		}
	}
	if len(problems) > 0 {
		slices.Sort(problems)
		return upgrade.Invalidf(ReasonWrongInventory, "%s", strings.Join(problems, "; ")).
			WithHint("check the list of machines, and that the kubeconfig belongs to this cluster")
	}
	return forEachMachine(r.listMachines(), func(m Machine) error { return checkBootID(ctx, m, nodes[m.Name]) })
}

func checkBootID(ctx context.Context, m Machine, node *corev1.Node) error {
	bootID, err := readBootID(ctx, m.Host)
	if err != nil {
		return err
	}
	if expected := node.Status.NodeInfo.BootID; bootID != expected {
		return upgrade.Invalidf(ReasonWrongInventory, "the machine's boot ID is %.40q, but the Node reports %q", bootID, expected).
			WithHint("check the machine's address, that the kubeconfig belongs to this cluster, and that the kubelet is running")
	}
	return nil
}

func readBootID(ctx context.Context, h host.Host) (string, error) {
	output, err := h.Run(ctx, host.Command{Path: "cat", Args: []string{"/proc/sys/kernel/random/boot_id"}})
	return strings.TrimSpace(string(output)), err
}

// newNoRotationStep returns a step that rejects the run during a rotation. It must follow the lock.
func (r Rolling) newNoRotationStep() upgrade.Step {
	return upgrade.Gate(noRotationStepName, func(ctx context.Context) (upgrade.Findings, error) {
		return nil, checkNoRotation(ctx, r.ControlPlanes...)
	})
}
