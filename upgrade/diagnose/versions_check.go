package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// checkVersions applies the skew policy to the running versions and to the upgrade.
func (o Observation) checkVersions() []fault {
	inventory := o.Inventory()
	known := inventory.Known()
	faults := slices.Concat(o.reportUnknownVersions(inventory), o.checkRunningVersions(known))
	if o.upgrade.hasTarget() {
		faults = slices.Concat(faults, newSkewFaults(o.checkHops(known), upgrade.Critical), o.checkEtcdHop(known))
	}
	return faults
}

// newSkewFaults converts findings of package skew. It omits those about unknown versions, which reportUnknownVersions replaces.
func newSkewFaults(findings upgrade.Findings, limit upgrade.Severity) []fault {
	findings = slices.DeleteFunc(findings, func(f upgrade.Finding) bool { return f.Reason == skew.ReasonVersionUnknown })
	return limitSeverity(newFaults(LayerUpgrade, "", findings...), limit)
}

// reportUnknownVersions reports the instances without a version. Only an apiserver or a kubelet can block
// an upgrade in this way, because the other components are never visible on a managed or k3s cluster.
func (o Observation) reportUnknownVersions(inventory skew.Cluster) []fault {
	apiServerSeverity, kubeletSeverity := upgrade.Info, upgrade.Info
	if o.upgrade.hasTarget() {
		// If only the load balancer is routable, all apiservers but one remain unknown, so that is only a warning.
		apiServerSeverity, kubeletSeverity = upgrade.Warning, upgrade.Unknown
		oldest, _ := inventory.Span(skew.APIServer)
		if oldest.IsZero() || slices.ContainsFunc(o.apiServers, func(s *apiServer) bool { return s.hasResponded() && s.version.IsZero() }) {
			apiServerSeverity = upgrade.Unknown
		}
	}
	unknown := slices.DeleteFunc(slices.Clone(inventory), func(instance skew.Instance) bool { return !instance.Version.IsZero() })
	var faults []fault
	report := func(layer Layer, severity upgrade.Severity, components ...skew.Component) {
		if instances := unknown.Of(components...); len(instances) > 0 {
			f := upgrade.Finding{
				Severity: severity, Reason: skew.ReasonVersionUnknown, Subject: strings.ReplaceAll(instances.String(), "\n", "; "),
				Message: "the version could not be read, so its skew was not checked",
			}
			if severity == upgrade.Unknown {
				f.Hint = "make the component reachable; if it is permanently down, remove it from the cluster"
			}
			faults = append(faults, newFault(layer, "", f).asSymptom(scopeObserver))
		}
	}
	report(LayerAPIServer, apiServerSeverity, skew.APIServer)
	if o.nodesRead {
		report(LayerNodes, kubeletSeverity, skew.Kubelet)
	} else if o.endpoint == nil && o.upgrade.hasTarget() { // With an API client, reportFailedReads covers the nodes.
		report(LayerUpgrade, upgrade.Warning, skew.Kubelet)
	}
	report(LayerUpgrade, upgrade.Info, skew.Etcd, skew.ControllerManager, skew.Scheduler, skew.KubeProxy)
	return faults
}

// isEtcdVersionFromTag reports whether no member reported its version. An image tag may not be the patch in the image.
func (o Observation) isEtcdVersionFromTag() bool {
	return o.etcd == nil || len(o.etcd.health.Members) == 0
}

// checkRunningVersions checks the present skew, known defects and the end of life.
func (o Observation) checkRunningVersions(known skew.Cluster) []fault {
	policy, limit := o.upgrade.Policy, upgrade.Critical
	if o.upgrade.hasTarget() {
		limit = upgrade.Warning // The upgrade may fix the violation.
	}
	// An upgrade is the fix for the running release's end of life, so only its target is checked.
	oldest, _ := known.Span(skew.APIServer)
	faults := newSkewFaults(policy.CheckEndOfLife(cmp.Or(o.upgrade.To, oldest), o.time), upgrade.Warning)
	if o.isEtcdVersionFromTag() {
		faults = append(faults, newSkewFaults(policy.Check(known.Of(skew.Etcd)), upgrade.Info)...)
		known = slices.DeleteFunc(slices.Clone(known), func(instance skew.Instance) bool { return instance.Component == skew.Etcd })
	}
	return append(faults, newSkewFaults(policy.Check(known), limit)...)
}

// checkEtcdHop checks etcd's next hop only, because the patch that precedes a later one is not known yet.
func (o Observation) checkEtcdHop(known skew.Cluster) []fault {
	u, targets := o.upgrade, o.listEtcdTargets(known)
	if !u.Etcd.IsZero() && findInstance(known, skew.Etcd) < 0 {
		return []fault{newFault(LayerDatastore, "", upgrade.Finding{
			Severity: upgrade.Unknown, Reason: skew.ReasonVersionUnknown, Subject: "etcd",
			Message: fmt.Sprintf("no member's version could be read, so the upgrade to %s was not checked", u.Etcd),
			Hint:    "set Cluster.Etcd, or add a control-plane machine to Cluster.Machines",
		}).asSymptom(scopeObserver)}
	}
	if len(targets) == 0 {
		return nil
	}
	limit := upgrade.Critical
	if u.Etcd.IsZero() && (o.isEtcdVersionFromTag() || !u.Kubeadm.IsZero()) {
		limit = upgrade.Warning
	}
	return newSkewFaults(u.Policy.CheckEtcdUpgrade(known, targets[0]), limit)
}
