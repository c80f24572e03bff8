package fencers_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/eviction/fenceagent"
	"github.com/quorate-go/quorate/eviction/redfish"
	"github.com/quorate-go/quorate/internal/testing/bmctest"
	"github.com/quorate-go/quorate/internal/testing/e2e/fencers"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

var machine = eviction.Machine{Name: "w1", UID: "uid"}

func TestMain(m *testing.M) {
	_ = os.Setenv("no_proxy", "127.0.0.1") // fence_redfish would use a proxy from the environment.
	m.Run()
}

// newFencer returns a fencer for agent, with the given options replaced.
func newFencer(agent fenceagent.Agent, changes map[string]string) *fenceagent.Fencer {
	agent.Options = maps.Clone(agent.Options)
	maps.Copy(agent.Options, changes)
	return &fenceagent.Fencer{
		ConfirmDelay: time.Millisecond, Lookup: func(context.Context, eviction.Machine) (fenceagent.Agent, error) { return agent, nil },
	}
}

func startRedfish(tb testing.TB, power bmctest.PowerSwitch) fenceagent.Agent {
	testutil.Must(fencers.Install(tb.Context()))
	_, port, _ := net.SplitHostPort(bmctest.StartRedfish(tb, power).Listener.Addr().String())
	return fenceagent.Agent{Program: "/usr/sbin/fence_redfish", Options: map[string]string{
		"ip": "127.0.0.1", "ipport": port, "ssl_insecure": "true", "username": bmctest.Username, "password": bmctest.Password,
	}}
}

func expectFailure(t *testing.T, name string, fencer *fenceagent.Fencer) {
	t.Helper()
	proof, proofErr := fencer.IsOff(t.Context(), machine)
	testutil.ExpectEqual(t, "proof with "+name, eviction.Proof{}, proof)
	for _, err := range []error{proofErr, fencer.PowerOff(t.Context(), machine)} {
		if t.Logf("%s: %v", name, err); !errors.Is(err, eviction.ReasonFencerFailed) || strings.Contains(err.Error(), "s3c") {
			t.Errorf("%s: expected FencerFailed without the password", name)
		}
	}
}

func TestFencer_DebianAgents(t *testing.T) {
	for name, start := range map[string]func(testing.TB, bmctest.PowerSwitch) fenceagent.Agent{
		"fence_ipmilan": fencers.StartIPMI, "fence_redfish": startRedfish,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var power bmctest.Switch
			agent := start(t, &power)
			fencer := newFencer(agent, nil)
			wrongPassword := newFencer(agent, map[string]string{"password": "s3cret", "verbose_level": "1"})
			expectFailure(t, "a wrong password while on", wrongPassword)
			testutil.ExpectEqual(t, "Off", false, testutil.Must(fencer.IsOff(t.Context(), machine)).Off)
			for range 2 {
				testutil.NoError(t, fencer.PowerOff(t.Context(), machine))
				testutil.ExpectEqual(t, "power", false, power.IsOn())
			}
			expected := eviction.Proof{Machine: machine, Off: true, StaysOff: true, Evidence: agent.Program + " reports the status OFF"}
			testutil.ExpectEqual(t, "proof", expected, testutil.Must(fencer.IsOff(t.Context(), machine)))
			expectFailure(t, "a wrong password while off", wrongPassword)
			_, closedPort, _ := net.SplitHostPort(testutil.ReserveAddress(t))
			expectFailure(t, "an unreachable BMC", newFencer(agent, map[string]string{"ipport": closedPort, "power_timeout": "2"}))
		})
	}
}

// Given ssl_insecure=false, the agent itself would skip the verification.
func TestFencer_FalseFlagKeepsVerification(t *testing.T) {
	t.Parallel()
	fencer := newFencer(startRedfish(t, new(bmctest.Switch)), map[string]string{"ssl_insecure": "false"})
	if _, err := fencer.IsOff(t.Context(), machine); !strings.Contains(fmt.Sprint(err), "CERTIFICATE_VERIFY_FAILED") {
		t.Errorf("IsOff = %v, expected an untrusted certificate", err)
	}
}

// The agents run only their action "metadata".
func TestFencer_RejectsUnsuitableAgents(t *testing.T) {
	t.Parallel()
	testutil.Must(fencers.Install(t.Context()))
	for program, expected := range map[string]string{
		"fence_scsi": "must control power", "fence_kdump": "must have the action status", "fence_ipmilan": "not a parameter",
		"fence_crosslink": "must read the power state", "fence_evacuate": "must read the power state", "fence_sbd": "must read the power state",
		"fence_dummy": "must read the power state",
	} {
		agent := fenceagent.Agent{Program: "/usr/sbin/" + program, Options: map[string]string{"pasword": "x"}}
		_, err := newFencer(agent, nil).IsOff(t.Context(), machine)
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), expected) {
			t.Errorf("%s: got %v, expected BadInput with %q", program, err, expected)
		}
	}
}

// BenchmarkIsOff measures one reading of a machine that is on, after the agent's metadata has been cached.
func BenchmarkIsOff(b *testing.B) {
	service := bmctest.StartRedfish(b, new(bmctest.Switch))
	native := &redfish.Fencer{Lookup: func(context.Context, eviction.Machine) (redfish.BMC, error) {
		return redfish.BMC{URL: service.URL, Username: bmctest.Username, Password: bmctest.Password, TLS: service.NewTLSConfig()}, nil
	}}
	for name, isOff := range map[string]eviction.Fencer{
		"redfish":       native.IsOff,
		"fence_redfish": newFencer(startRedfish(b, new(bmctest.Switch)), nil).IsOff,
		"fence_ipmilan": newFencer(fencers.StartIPMI(b, new(bmctest.Switch)), nil).IsOff,
	} {
		testutil.Must(isOff(b.Context(), machine))
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				testutil.ExpectEqual(b, "Off", false, testutil.Must(isOff(b.Context(), machine)).Off)
			}
		})
	}
}
