package kubeadm

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

func noopHook(context.Context, Machine) error { return nil }

func newRelease(minor int) skew.Version { return skew.Version{Major: 1, Minor: minor, Patch: 1} }

// newThreeHopCluster returns an upgrade from 1.34 to 1.37.
func newThreeHopCluster(install135, install136 Hook) Cluster {
	return Cluster{
		Client: new(kubernetes.Clientset), Options: Options{To: newRelease(37), StateDir: "/state"}, InstallKubelet: noopHook,
		ControlPlanes: []Machine{{Name: "cp1", Host: noProgramsHost{}}}, Workers: []Machine{{Name: "w1", Host: noProgramsHost{}}},
		Via:  []Hop{{newRelease(35), "kubeadm-1.35", install135}, {newRelease(36), "kubeadm-1.36", install136}},
		Gate: func(context.Context, []string) (upgrade.Findings, error) { return nil, nil },
	}
}

func TestCluster_KubeletsSkipMinors(t *testing.T) {
	for name, c := range map[string]struct {
		kubeletMinor           int
		install135, install136 Hook
		expectedMinors         []int
		expectedError          error
	}{
		"three behind the target":    {34, noopHook, noopHook, []int{37}, nil},
		"four behind":                {33, noopHook, noopHook, []int{36, 37}, nil},
		"five behind":                {32, noopHook, noopHook, []int{35, 37}, nil},
		"four behind, an early hook": {33, noopHook, nil, []int{35, 37}, nil},
		"four behind, no hook":       {33, nil, nil, []int{37}, skew.ReasonComponentTooOld},
		"five behind, a late hook":   {32, nil, noopHook, []int{36, 37}, skew.ReasonComponentTooOld},
	} {
		hops, version := newThreeHopCluster(c.install135, c.install136).listHops(), newRelease(c.kubeletMinor)
		node := &corev1.Node{Status: corev1.NodeStatus{NodeInfo: corev1.NodeSystemInfo{KubeletVersion: version.String()}}}
		var minors []int
		for _, hop := range hops {
			if hop.InstallKubelet != nil && hop.replacesKubelet(version) {
				minors, version = append(minors, hop.To.Minor), hop.To
			}
		}
		err := checkKubeletSkew(hops, map[string]*corev1.Node{"w1": node})
		if diff := cmp.Diff(c.expectedMinors, minors); diff != "" || !errors.Is(err, c.expectedError) {
			t.Errorf("%s: %v\n%s", name, err, diff)
		}
	}
}

func TestCluster_HopStepsHaveUniqueNames(t *testing.T) {
	names := map[string]bool{}
	var add func(steps []upgrade.Step)
	add = func(steps []upgrade.Step) {
		for _, step := range steps {
			if names[step.Name()] {
				t.Errorf("two steps are named %q", step.Name())
			}
			names[step.Name()] = true
			if together, ok := step.(upgrade.Together); ok {
				for _, lane := range together.Lanes {
					add(lane)
				}
			}
		}
	}
	add(newThreeHopCluster(noopHook, noopHook).Steps())
	if !names["v1.35.1: w1: install the kubelet"] || !names["w1: install the kubelet"] {
		t.Errorf("expected an install step for each hop, got %v", names)
	}
}

func TestCluster_ValidateHops(t *testing.T) {
	for expected, change := range map[string]func(*Cluster){
		"Via[0].To is v1.35.1 and the next release is v1.37.1": func(c *Cluster) { c.Via = c.Via[:1] },
		"Via[1].Kubeadm is required":                           func(c *Cluster) { c.Via[1].Kubeadm = "" },
		"with a patch version, got v1.35":                      func(c *Cluster) { c.Via[0].To = c.Via[0].To.Series() },
		"Cluster.InstallKubelet is required":                   func(c *Cluster) { c.InstallKubelet, c.Workers = nil, nil },
	} {
		c := newThreeHopCluster(noopHook, nil)
		change(&c)
		if err := c.Validate(); err == nil || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected %q", err, expected)
		}
	}
}
