package kubeadm

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

func TestWindow_Contains(t *testing.T) {
	for text, expectedByTime := range map[string]map[string]bool{
		"":                    {"2026-03-07T12:00:00Z": true},
		"02:00-06:00":         {"2026-03-04T01:59:59Z": false, "2026-03-04T02:00:00Z": true, "2026-03-04T06:00:00Z": false},
		"sat,SUN 00:00-24:00": {"2026-03-06T23:59:00Z": false, "2026-03-08T23:59:00Z": true, "2026-03-09T00:00:00Z": false},
		"Fri-Mon 22:00-04:00": {
			"2026-03-06T03:00:00Z": false, "2026-03-06T22:00:00Z": true, "2026-03-10T03:59:00Z": true, "2026-03-10T22:00:00Z": false,
		},
		"Sun 04:00-05:00 Europe/Berlin": {"2026-03-22T03:30:00Z": true, "2026-03-29T03:30:00Z": false, "2026-03-29T02:30:00Z": true},
	} {
		window, err := ParseWindow(text)
		testutil.NoError(t, err)
		for at, expected := range expectedByTime {
			testutil.ExpectEqual(t, text+" at "+at, expected, window.Contains(testutil.Must(time.Parse(time.RFC3339, at))))
		}
	}
}

func TestParseWindow_RejectsInvalidText(t *testing.T) {
	for _, text := range []string{
		"Sat", "Saturday 02:00-03:00", "02:00", "02:00-02:00", "25:00-03:00", "02:00-03:00 Mars", "Sat, 1:00-2:00", "1:00-2:00 UTC x",
	} {
		if _, err := ParseWindow(text); !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), text) {
			t.Errorf("%q: got %v", text, err)
		}
	}
}

func TestVisitStep_StartsOnlyInWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // The clock starts at midnight UTC.
		r := Rolling{Window: testutil.Must(ParseWindow("00:10-00:12"))}
		var calls []string
		record := func(name string, duration time.Duration) upgrade.Step {
			return upgrade.Func(name, func(context.Context) error {
				calls = append(calls, name+time.Now().UTC().Format(" Jan 2 15:04"))
				time.Sleep(duration)
				return nil
			})
		}
		// The peer recovers just after the first window, and the first step outlasts the second.
		recovery := time.Now().Add(13 * time.Minute)
		peer := upgrade.Gate("peer", func(context.Context) (upgrade.Findings, error) {
			if time.Now().Before(recovery) {
				return nil, errors.New("the peer is down")
			}
			return nil, nil
		})
		testutil.NoError(t, upgrade.Run(t.Context(), r.newVisitStep("visit", func(context.Context, upgrade.State) ([]upgrade.Step, string, error) {
			return []upgrade.Step{peer, record("first", 5*time.Minute), record("second", 0)}, "", nil
		})))
		testutil.ExpectEqual(t, "the calls", []string{"first Jan 2 00:10", "second Jan 2 00:15"}, calls)
	})
}

func newValidRolling() Rolling {
	return Rolling{ControlPlanes: []Machine{{Name: "cp1", Host: noProgramsHost{}}}, StateDir: "/state"}
}

func TestRolling_InvalidInputIsRejectedBeforeAnyAccess(t *testing.T) {
	r := newValidRolling()
	restart := func(m Machine) []upgrade.Step {
		return r.RestartSteps(m, Restart{Pods: []skew.Component{skew.Kubelet}})
	}
	for expected, steps := range map[string][]upgrade.Step{
		"Rolling.ControlPlanes must not be empty":           Renew{}.Steps(),
		"Rolling.StateDir must be an absolute":              Rolling{ControlPlanes: r.ControlPlanes}.Steps(),
		"Pass.Name is required":                             r.Steps(Pass{}),
		"Pass.ControlPlane or Pass.Worker":                  r.Steps(Pass{Name: "x"}),
		`static pods of the control plane, got ["kubelet"]`: r.Steps(Pass{Name: "x", ControlPlane: restart}),
		"Rolling.Client is required":                        Reboot{Rolling: r, Start: noopHook}.Steps(),
		"Reboot.TimeLimit must not be negative":             Reboot{Rolling: r, Start: noopHook, TimeLimit: -1}.Steps(),
		"exactly one of Reconfigure.Config":                 Reconfigure{Rolling: r}.Steps(),
		`another of kind "KubeletConfiguration"`:            Reconfigure{Rolling: r, Config: []byte("kind: KubeletConfiguration")}.Steps(),
	} {
		if err := upgrade.Run(t.Context(), steps...); !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), expected) {
			t.Errorf("got %v, expected %q", err, expected)
		}
	}
}

func TestCluster_WindowPrecedesEachNode(t *testing.T) {
	c := newValidCluster(2)
	c.Workers, c.InstallKubelet = []Machine{{Name: "w1", Host: noProgramsHost{}}}, noopHook
	c.Window = testutil.Must(ParseWindow("01:00-02:00"))
	var waiting []string
	for _, step := range c.Steps() {
		if strings.Contains(step.Name(), windowStepName) && !testutil.Must(step.Next(t.Context(), upgrade.State{})).IsDone() {
			waiting = append(waiting, strings.Replace(step.Name(), windowStepName, "wait", 1))
		}
	}
	testutil.ExpectEqual(t, "the steps that wait", []string{
		"wait", "etcd patch 1/2: wait", "etcd patch 2/2: wait", "control plane 1/2: wait", "control plane 2/2: wait",
		"wait before cp1", "wait before cp2", "wait before w1",
	}, waiting)
}
