package diagnose

import (
	"cmp"
	"maps"
	"net/url"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

func (o Observation) checkDatastore() []fault {
	var faults []fault
	if o.sqlFindings != nil {
		faults = newFaults(LayerDatastore, "", *o.sqlFindings...)
	}
	switch {
	case o.etcd == nil:
	case o.etcd.err != nil:
		faults = append(faults, newEtcdErrorFault(o.etcd.err))
	default:
		stacked, candidates := o.listEtcdNodes()
		faults = append(faults, o.checkEtcdHealth(candidates)...)
		if health := o.etcd.health; !health.Kine && health.HasQuorum() && len(stacked) > 0 {
			faults = slices.Concat(faults, o.findNodesWithoutMember(stacked), o.findMembersWithoutNode(candidates))
		}
	}
	for i := range faults {
		faults[i].affectedLayers = listAffectedLayers(LayerDatastore)
	}
	return faults
}

func newEtcdErrorFault(err error) fault {
	f := upgrade.FindingOf(upgrade.Critical, upgrade.AsError(err))
	f.Subject = strings.TrimSpace("etcd " + f.Subject)
	f.Hint = cmp.Or(f.Hint, "check the etcd process and the network")
	if f.Reason == upgrade.ReasonUnclassified {
		f.Reason, f.Message = etcdutil.ReasonUnreachable, summarizeError(err)
	}
	return newFault(LayerDatastore, "", f).asSymptom(scopeCluster)
}

// checkEtcdHealth assigns a scope to each finding of package etcdutil, and to a member's finding its node among nodes.
func (o Observation) checkEtcdHealth(nodes []etcdutil.Node) []fault {
	health := o.etcd.health
	nodeByMember := map[etcdutil.ID]string{}
	for _, node := range nodes {
		if member, err := health.MemberOf(node); err == nil {
			nodeByMember[member.ID] = node.Name
		}
	}
	var faults []fault
	for _, f := range newFaults(LayerDatastore, "", health.Findings()...) {
		memberIndex := slices.IndexFunc(health.Members, func(m etcdutil.Member) bool { return strings.HasSuffix(f.Subject, m.String()) })
		switch {
		case memberIndex >= 0:
			member := health.Members[memberIndex]
			f.Node = cmp.Or(nodeByMember[member.ID], member.Name, member.ID.String())
			if member.State != etcdutil.MemberServing {
				f = f.asSymptom(scopeInstance)
			}
			if member.State == etcdutil.MemberStalled && !health.HasQuorum() { // The cause is the failure of other members.
				f.Node, f.scope = "", scopeCluster
			}
		case f.Reason == etcdutil.ReasonFaultTolerance && len(health.Members) == 1:
			f = f.withMaxSeverity(upgrade.Info) // A single-member cluster is a valid topology.
		case f.Reason == etcdutil.ReasonNoQuorum, f.Reason == etcdutil.ReasonFaultTolerance:
			f = f.asSymptom(scopeCluster)
		case f.Reason == etcdutil.ReasonKine && o.sqlFindings != nil:
			continue
		}
		faults = append(faults, f)
	}
	return faults
}

// listEtcdNodes returns the nodes that have an etcd pod, and as candidates those plus every control-plane node.
func (o Observation) listEtcdNodes() (stacked, candidates []etcdutil.Node) {
	addresses := map[string][]string{}
	for _, node := range o.nodes.Nodes {
		if kubeutil.IsControlPlane(node) {
			addresses[node.Name] = nil
			for _, address := range node.Status.Addresses {
				addresses[node.Name] = append(addresses[node.Name], address.Address)
			}
		}
	}
	for _, p := range o.listComponentPods() {
		if p.component != skew.Etcd {
			continue
		}
		nodeAddresses := addresses[p.node]
		if peerURL, err := url.Parse(parsePodFlags(p.pod)["initial-advertise-peer-urls"]); err == nil && peerURL.Host != "" {
			nodeAddresses = append(nodeAddresses, peerURL.Hostname())
		}
		addresses[p.node], stacked = nodeAddresses, append(stacked, etcdutil.Node{Name: p.node, Addresses: nodeAddresses})
	}
	for _, name := range slices.Sorted(maps.Keys(addresses)) {
		candidates = append(candidates, etcdutil.Node{Name: name, Addresses: addresses[name]})
	}
	return stacked, candidates
}

// findNodesWithoutMember reports the nodes that have an etcd pod and no member, as an interrupted replacement leaves them.
func (o Observation) findNodesWithoutMember(stacked []etcdutil.Node) []fault {
	var faults []fault
	for _, node := range stacked {
		for _, f := range newFaults(LayerDatastore, node.Name, etcdutil.JudgeNodes(o.etcd.health, []etcdutil.Node{node})...) {
			if f.Reason == etcdutil.ReasonNodeWithoutMember {
				f.scope = scopeMembership
				faults = append(faults, f)
			}
		}
	}
	return faults
}

// findMembersWithoutNode returns at most warnings, because checkEtcdHealth reports such a member if it is down.
func (o Observation) findMembersWithoutNode(candidates []etcdutil.Node) []fault {
	var faults []fault
	for _, f := range newFaults(LayerDatastore, "", etcdutil.JudgeNodes(o.etcd.health, candidates)...) {
		if f.Reason == etcdutil.ReasonMemberWithoutNode && len(o.nodes.Nodes) > 0 {
			faults = append(faults, f.withMaxSeverity(upgrade.Warning))
		}
	}
	return faults
}
