package kubeadm

import (
	"fmt"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// Node upgrades the control plane of one node.
type Node struct {
	// Name is the optional name of the node. If it is set, it is verified against the machine and prefixes the step
	// names, so that one pipeline can hold the steps of several nodes.
	Name string
	// Host gives root access to the machine. The default is the local machine.
	Host host.Host
	Options

	// peerRunsApply means that an earlier node of the same pipeline runs "kubeadm upgrade apply". This node then runs
	// "kubeadm upgrade node", although kubeadm-config still has the old version when [Render] reads it.
	peerRunsApply bool
	// usesLoadBalancer makes clients connect to the server in admin.conf, instead of the node's own apiserver.
	usesLoadBalancer bool
	// cache is shared by the steps of one recipe. It is nil for a step that the caller has built.
	cache *observationCache
}

// Steps returns the steps that upgrade the node. Each step after [Render] requires Render earlier in its pipeline.
func (n Node) Steps() []upgrade.Step {
	n.cache = new(observationCache)
	return []upgrade.Step{
		Preflight{n}, Render{n}, PullImages{n}, Lock{n}, Snapshot{n}, Swap{n, EtcdPatch},
		CheckEtcd{n}, RenewCertificates{n}, Swap{n, Servers}, Swap{n, Controllers}, Finish{n},
	}
}

// Validate checks the fields, as the first step does. It does not access the machine.
func (n Node) Validate() error {
	_, err := n.parseConfig()
	return err
}

func (n Node) host() host.Host {
	if n.Host == nil {
		return host.Local()
	}
	return n.Host
}

func (n Node) machine() Machine { return Machine{Name: n.Name, Host: n.host()} }

func (n Node) formatStepName(name string) string { return addPrefix(n.Name, name) }

// addPrefix returns "prefix: text", or text if either is empty.
func addPrefix(prefix, text string) string {
	if prefix == "" || text == "" {
		return text
	}
	return prefix + ": " + text
}

// wrapWithName prefixes err with the name of a node or an add-on, and keeps its class.
func wrapWithName(name string, err error) error {
	if err == nil || name == "" {
		return err
	}
	return fmt.Errorf("%s: %w", name, err)
}
