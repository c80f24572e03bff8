package skew_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/skew"
)

// findIllegalPairs is a reference model of the skew policy that shares no code with the package.
// It returns the indexes of each pair of instances that violates the policy.
func findIllegalPairs(c skew.Cluster) map[[2]int]bool {
	found := map[[2]int]bool{}
	for i, a := range c {
		usesLocalServer := a.Local &&
			slices.ContainsFunc(c, func(b skew.Instance) bool { return b.Component == skew.APIServer && b.Node == a.Node })
		maxBehind := 3
		if a.Version.Minor < 25 {
			maxBehind = 2
		}
		for j, b := range c {
			minorsBehind := b.Version.Minor - a.Version.Minor
			ok := true
			switch {
			case a.Component == skew.Etcd && b.Component == skew.Etcd, a.Component == skew.APIServer && b.Component == skew.APIServer:
				ok = minorsBehind <= 1
			case a.Component == skew.KubeProxy && b.Component == skew.Kubelet && a.Node == b.Node:
				ok = -maxBehind <= minorsBehind && minorsBehind <= maxBehind
			case b.Component != skew.APIServer || a.Component == skew.Etcd || usesLocalServer && a.Node != b.Node:
			case a.Component == skew.Kubelet || a.Component == skew.KubeProxy:
				ok = 0 <= minorsBehind && minorsBehind <= maxBehind
			default:
				ok = minorsBehind == 0 || minorsBehind == 1
			}
			if !ok {
				found[[2]int{i, j}] = true
			}
		}
	}
	return found
}

// newRandomCluster returns a cluster that violates the skew policy in about half of the calls.
func newRandomCluster(r *rand.Rand) skew.Cluster {
	base, etcd, mayViolate := 20+r.IntN(18), 4+r.IntN(3), r.IntN(3) == 0
	var c skew.Cluster
	add := func(component skew.Component, node, major, minor int, local bool) {
		if mayViolate && r.IntN(5) == 0 {
			minor += r.IntN(4) - 2
		}
		version := newVersion(major, minor, r.IntN(40), "", "")
		c = append(c, skew.Instance{Component: component, Node: fmt.Sprint("n", node), Version: version, Local: local})
	}
	midUpgrade, local := r.IntN(2), r.IntN(2) == 0
	for n := range 1 + r.IntN(3) {
		ahead := r.IntN(1 + midUpgrade)
		add(skew.Etcd, n, 3, etcd+r.IntN(1+midUpgrade), false)
		add(skew.APIServer, n, 1, base+ahead, false)
		if !local {
			ahead = 0
		}
		add(skew.ControllerManager, n, 1, base+ahead-r.IntN(2-midUpgrade), local)
		add(skew.Scheduler, n, 1, base+r.IntN(1+ahead), local)
	}
	add(skew.CloudControllerManager, 0, 1, base-r.IntN(2-midUpgrade), false)
	for n := range r.IntN(5) {
		add(skew.Kubelet, n, 1, base-r.IntN(4-midUpgrade), false)
		add(skew.KubeProxy, n, 1, base-r.IntN(4-midUpgrade), false)
	}
	r.Shuffle(len(c), func(i, j int) { c[i], c[j] = c[j], c[i] })
	return c
}

func TestCluster_ViolationsMatchReferenceModel(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	for range 3000 {
		c := newRandomCluster(r)
		expected, actual := map[skew.Instance]bool{}, map[skew.Instance]bool{}
		for pair := range findIllegalPairs(c) {
			expected[c[pair[0]]] = true
		}
		for _, violation := range c.Violations() {
			for _, i := range violation.Instances {
				actual[i] = true
			}
		}
		if diff := cmp.Diff(expected, actual); diff != "" {
			t.Fatalf("%v\n%s", c, diff)
		}
	}
}

func TestPlan_EveryStateSatisfiesPolicy(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 4))
	minimumPatches := map[int]int{5: 32, 6: 11}
	policy := skew.Policy{AllowUnknownVersion: true}
	legalStarts, illegalStarts := 0, 0
	for range 1500 {
		start := newRandomCluster(r)
		newestMinor := 0
		for _, i := range start {
			newestMinor = max(newestMinor, i.Version.Minor)
		}
		to := skew.Target{Kubernetes: newVersion(1, newestMinor+r.IntN(7), 40, "", "")}
		if r.IntN(3) == 0 {
			_, newest := start.Span(skew.Etcd)
			to.Etcd = newVersion(3, newest.Minor+r.IntN(3), 40, "", "")
		}
		c := slices.Clone(start)
		plan, err := policy.Plan(c, to)
		if err != nil || !slices.Equal(c, start) {
			t.Fatalf("%v\nto %v: %v, or Plan modified its input", start, to, err)
		}
		fail := func(format string, args ...any) {
			t.Helper()
			t.Fatalf("%s\nfrom\n%v\nto %v by\n%v", fmt.Sprintf(format, args...), start, to, plan)
		}
		legal := len(findIllegalPairs(c)) == 0
		if legal {
			legalStarts++
		} else {
			illegalStarts++
		}
		for _, hop := range plan.Hops {
			if legal && hop.Component == skew.APIServer {
				if findings := policy.CheckUpgrade(c, hop.To, skew.Version{}); !findings.Healthy() {
					fail("CheckUpgrade rejects the hop %v: %v", hop, findings)
				}
			}
			for _, n := range r.Perm(len(hop.Instances)) {
				index := slices.Index(c, hop.Instances[n])
				if index < 0 {
					fail("the hop's instance %v is not in the cluster", hop.Instances[n])
				}
				from := c[index].Version
				minorDelta := hop.To.Minor - from.Minor
				if minorDelta < 0 || minorDelta == 0 && hop.To.Patch <= from.Patch ||
					minorDelta > 1 && (hop.Component == skew.APIServer || hop.Component == skew.Etcd) {
					fail("the hop %v is a downgrade, changes nothing or skips a minor", hop)
				}
				if hop.Component == skew.Kubelet && minorDelta > 0 && !hop.Drain {
					fail("the hop %v does not drain", hop)
				}
				for _, m := range c {
					if hop.Component == skew.Etcd && minorDelta == 1 && m.Component == skew.Etcd &&
						m.Version.Minor == from.Minor && m.Version.Patch < minimumPatches[from.Minor] {
						fail("the hop %v starts while %v is below the minimum patch", hop, m)
					}
				}
				c[index].Version = hop.To
				if legal && len(findIllegalPairs(c)) > 0 {
					fail("the policy is violated during the hop %v", hop)
				}
			}
		}
		if len(findIllegalPairs(c)) > 0 {
			fail("the final state violates the policy")
		}
		for _, i := range c {
			if i.Component != skew.Etcd && i.Version != to.Kubernetes || i.Component == skew.Etcd && !to.Etcd.IsZero() &&
				i.Version != to.Etcd {
				fail("%v did not reach the target", i)
			}
		}
	}
	if legalStarts < 300 || illegalStarts < 300 {
		t.Errorf("got %d legal and %d illegal initial states, expected at least 300 of each", legalStarts, illegalStarts)
	}
}

func TestPlan_OmitsUnnecessaryHops(t *testing.T) {
	for name, tc := range map[string]struct {
		cluster, to string
		expected    []string
	}{
		"at the target":    {"api=1.34.3 kubelet=1.34.5 etcd=3.6.5 kubectl=1.20.0", "1.34.3", nil},
		"any patch":        {"api=1.34.3", "1.34", nil},
		"new vendor build": {"api=1.34.3+k3s1", "1.34.3+k3s2", []string{"kube-apiserver v1.34.3+k3s2 1"}},
		"partially upgraded": {"api=1.34.3,1.33.4 kcm=1.34.3*,1.33.4* etcd=3.6.5,3.5.32", "1.34.3",
			[]string{"etcd 3.6 1", "kube-apiserver v1.34.3 1", "kube-controller-manager v1.34.3 1"}},
		"kubelets are deferred": {"api=1.29.4 kubelet=1.29.4,1.27.0", "1.32.3",
			[]string{"kube-apiserver v1.30 1", "kubelet v1.30 1", "kube-apiserver v1.31 1", "kube-apiserver v1.32.3 1",
				"kubelet v1.32.3 2"}},
	} {
		plan, err := skew.Policy{}.Plan(parseCluster(tc.cluster), skew.Target{Kubernetes: mustParse(tc.to)})
		var actual []string
		for _, h := range plan.Hops {
			actual = append(actual, fmt.Sprint(h.Component, " ", h.To, " ", len(h.Instances)))
		}
		if diff := cmp.Diff(tc.expected, actual); diff != "" || err != nil {
			t.Errorf("%s: %v\n%s", name, err, diff)
		}
	}
}

func TestPlan_RejectsInvalidTarget(t *testing.T) {
	for _, tc := range []struct {
		cluster, to, etcd string
		expected          error
	}{
		{"api=1.34.3", "1.33.9", "", skew.ReasonVersionDowngrade},
		{"api=1.34.3", "1.34.2", "", skew.ReasonVersionDowngrade},
		{"api=1.33.3 kubelet=1.35.0", "1.34.2", "", skew.ReasonVersionDowngrade},
		{"api=1.33.3 etcd=3.6.5", "1.34.2", "3.5.36", skew.ReasonVersionDowngrade},
		{"api=1.21.3 etcd=3.4.13", "1.22.2", "3.5.0", skew.ReasonKnownBadRelease},
		{"api=1.33.3 kubelet=", "1.34.2", "", skew.ReasonVersionUnknown},
		{"api=1.37.4", "1.99.0", "", skew.ReasonNewerThanTables},
		{"api=1.37.4 etcd=3.7.5", "1.37.4", "3.99.0", skew.ReasonNewerThanTables},
		{"", "1.34.2", "", skew.ReasonVersionUnknown},
	} {
		_, err := skew.Policy{}.Plan(parseCluster(tc.cluster), skew.Target{Kubernetes: mustParse(tc.to), Etcd: mustParse(tc.etcd)})
		if !errors.Is(err, tc.expected) {
			t.Errorf("%+v: got %v", tc, err)
		}
	}
}
