package diagnose

import (
	"slices"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// listHops returns the releases of the remaining hops, ending with [Upgrade.To].
// The hop to the newest apiserver's minor is among them, because it may be incomplete.
func (o Observation) listHops(inventory skew.Cluster) []skew.Version {
	_, newest := inventory.Span(skew.APIServer)
	via := slices.DeleteFunc(slices.Clone(o.upgrade.Via), func(v skew.Version) bool { return v.Minor < newest.Minor })
	return append(via, o.upgrade.To)
}

func includesMinor(hops []skew.Version, minor int) bool {
	return slices.ContainsFunc(hops, func(v skew.Version) bool { return v.Minor == minor })
}

// checkHops checks the first hop against the whole cluster, and each later one
// against apiservers at the release before it.
func (o Observation) checkHops(known skew.Cluster) upgrade.Findings {
	u := o.upgrade
	var findings upgrade.Findings
	cluster := known
	for _, hop := range o.listHops(known) {
		kubeadm := u.Kubeadm
		if hop != u.To && !kubeadm.IsZero() {
			kubeadm = hop
		}
		findings = append(findings, u.Policy.CheckUpgrade(cluster, hop, kubeadm)...)
		cluster = skew.Cluster{{Component: skew.APIServer, Version: hop}}
	}
	return findings
}

// validateVia returns an error unless u.Via is Kubernetes versions in ascending order of minor, below u.To.
func (u Upgrade) validateVia() error {
	hops := append(slices.Clone(u.Via), u.To)
	for i, hop := range u.Via {
		if hop.Major != 1 {
			return upgrade.BadInput("Upgrade.Via[%d] must be a Kubernetes version, got %s", i, hop)
		}
		if next := hops[i+1]; hop.Minor >= next.Minor {
			return upgrade.BadInput("Upgrade.Via[%d] must be of an older minor than the next release %s, got %s", i, next, hop)
		}
	}
	return nil
}
