package diagnose

import (
	"fmt"
	"slices"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// listEtcdTargets returns etcd's target version for each hop that changes its minor, in order.
func (o Observation) listEtcdTargets(inventory skew.Cluster) []skew.Version {
	u := o.upgrade
	if !u.Etcd.IsZero() {
		return []skew.Version{u.Etcd}
	}
	if !o.kubeadmRendersEtcd() {
		return nil
	}
	oldest, newest := inventory.Span(skew.Etcd)
	var targets []skew.Version
	for _, hop := range o.listHops(inventory) {
		to := u.Policy.KubeadmEtcd(hop)
		if tag := o.clusterConfig.etcdImageTag; tag != "" {
			to = parseVersion(skew.Etcd, tag)
		}
		if oldest.Minor < to.Minor && newest.Minor <= to.Minor {
			targets = append(targets, to)
		}
	}
	return slices.Compact(targets)
}

// kubeadmRendersEtcd reports whether the upgrade writes a stacked etcd's manifest.
func (o Observation) kubeadmRendersEtcd() bool {
	return !o.upgrade.KeepEtcd && o.isKubeadmCluster() && containsComponent(o.listComponentPods(), skew.Etcd)
}

// checkPinnedEtcd reports an etcd.local.imageTag that the target's kubeadm cannot use.
func (o Observation) checkPinnedEtcd(inventory skew.Cluster) []fault {
	// From this minor, kubeadm renders flags that etcd before 3.6 does not have, whatever the image.
	const firstMinorWithoutEtcd35, minimumEtcdMinor = 36, 6
	const subject = "etcd.local.imageTag in the ConfigMap kube-system/" + kubeadmConfigMap
	tag := o.clusterConfig.etcdImageTag
	if tag == "" || !o.kubeadmRendersEtcd() {
		return nil
	}
	pinned := parseVersion(skew.Etcd, tag)
	oldest, _ := inventory.Span(skew.Etcd)
	switch {
	case pinned.IsZero():
		return newFaults(LayerUpgrade, "", upgrade.Finding{
			Severity: upgrade.Warning, Reason: skew.ReasonVersionUnknown, Subject: subject,
			Message: fmt.Sprintf("%q is not an etcd version, so etcd's upgrade and flags were not checked", tag),
			Hint:    "use a tag such as 3.6.8-0",
		})
	// kubeadm does not change a member that is newer than the tag.
	case o.upgrade.To.Minor >= firstMinorWithoutEtcd35 && pinned.Minor < minimumEtcdMinor && oldest.Minor <= pinned.Minor:
		return newFaults(LayerUpgrade, "", upgrade.Finding{
			Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: skew.ReasonComponentTooOld, Subject: subject,
			Message: fmt.Sprintf("the tag pins etcd %s, which does not start with the flags that kubeadm v1.%d and later render",
				pinned, firstMinorWithoutEtcd35),
			Hint: "update or remove the tag, or set etcdUpgrade: false",
		})
	}
	return nil
}
