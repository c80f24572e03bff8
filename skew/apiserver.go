package skew

import (
	"fmt"
	"slices"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
)

// Removal is an admission plugin or an API group version that was removed from
// kube-apiserver in the minor In. From that minor on, a flag that names it prevents the start.
type Removal struct {
	// Name is the plugin's name, or "GROUP/VERSION".
	Name   string
	In     Version
	Source string
}

// listEarlyAdmissionRemovals returns the removals from 1.25 up to the first snapshot.
func listEarlyAdmissionRemovals() []Removal {
	const source = "kubernetes/kubernetes: pkg/kubeapiserver/options/plugins.go"
	return []Removal{
		{"PodSecurityPolicy", newKubernetesSeries(25), source},
		{"SecurityContextDeny", newKubernetesSeries(30), source},
		{"PersistentVolumeLabel", newKubernetesSeries(31), source},
	}
}

// listEarlyAPIRemovals returns the removals from 1.29 up to the first snapshot.
func listEarlyAPIRemovals() []Removal {
	const source = "kubernetes/kubernetes: pkg/apis/*/install"
	return []Removal{
		{"flowcontrol.apiserver.k8s.io/v1alpha1", newKubernetesSeries(29), source},
		{"resource.k8s.io/v1alpha2", newKubernetesSeries(31), source},
		{"coordination.k8s.io/v1alpha1", newKubernetesSeries(32), source},
		{"networking.k8s.io/v1alpha1", newKubernetesSeries(34), source},
	}
}

// checkAPIServerFlags reports the removed admission plugins and API versions
// that flags name. kube-apiserver rejects such a name even if the flag disables it.
func (p Policy) checkAPIServerFlags(subject string, flags Flags, to Version) upgrade.Findings {
	var findings upgrade.Findings
	check := func(flag, kind string, removals []Removal) {
		entries := flags.splitList(flag)
		for _, r := range removals {
			// A --runtime-config entry is GROUP/VERSION[/RESOURCE][=BOOL].
			if r.In.Minor <= to.Minor && slices.ContainsFunc(entries, func(entry string) bool {
				key, _, _ := strings.Cut(entry, "=")
				return strings.HasPrefix(strings.TrimSpace(key)+"/", r.Name+"/")
			}) {
				findings = append(findings, newRejection(ReasonFlagRemoved, subject,
					fmt.Sprintf("the %s %s in --%s was removed in %s, and prevents the component from starting", kind, r.Name, flag, r.In),
					fmt.Sprintf("remove %s from --%s", r.Name, flag)))
			}
		}
	}
	plugins := slices.Concat(loadRemovals().AdmissionPlugins, p.Extra.AdmissionPlugins)
	for _, flag := range []string{"enable-admission-plugins", "disable-admission-plugins", "admission-control"} {
		check(flag, "admission plugin", plugins)
	}
	check("runtime-config", "API version", slices.Concat(loadRemovals().APIs, p.Extra.APIs))
	return findings
}
