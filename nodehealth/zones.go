package nodehealth

import (
	"cmp"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/kubeutil"
)

// The defaults of the controller manager's --unhealthy-zone-threshold and --large-cluster-size-threshold.
const (
	unhealthyZonePercent = 55
	largeZoneThreshold   = 50
)

// getZone returns "region/zone", from the labels by which the controller manager groups nodes.
func getZone(node *corev1.Node) string {
	region := cmp.Or(node.Labels[corev1.LabelFailureDomainBetaRegion], node.Labels[corev1.LabelTopologyRegion])
	zone := cmp.Or(node.Labels[corev1.LabelFailureDomainBetaZone], node.Labels[corev1.LabelTopologyZone])
	return strings.Trim(region+"/"+zone, "/")
}

// findPausedZones maps each zone in which the controller manager has stopped evicting to an explanation.
func findPausedZones(nodes []*corev1.Node) map[string]string {
	type nodeCount struct{ total, down int }
	var cluster nodeCount
	zones := map[string]nodeCount{}
	for _, node := range nodes {
		if node == nil {
			continue
		}
		zone := getZone(node)
		count := zones[zone]
		if _, isExcluded := node.Labels["node.kubernetes.io/exclude-disruption"]; !isExcluded {
			count.total++
			cluster.total++
			if kubeutil.ReadyCondition(node).Status != corev1.ConditionTrue {
				count.down++
				cluster.down++
			}
		}
		zones[zone] = count
	}
	paused := map[string]string{}
	for zone, count := range zones {
		isPartialDisruption := count.down > 2 && count.down < count.total && count.down*100 >= count.total*unhealthyZonePercent
		switch {
		case cluster.total > 0 && cluster.down == cluster.total:
			paused[zone] = fmt.Sprintf("Kubernetes has stopped evicting: every node that it counts is down (%d)", cluster.total)
		case isPartialDisruption && count.total <= largeZoneThreshold:
			scope := ""
			if zone != "" {
				scope = " in zone " + zone
			}
			paused[zone] = fmt.Sprintf("Kubernetes has stopped evicting%s: %d of %d nodes are down", scope, count.down, count.total)
		}
	}
	return paused
}
