package k3s

import (
	"bytes"
	"context"
	"time"

	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

func (m machine) newRestartAction(id string) upgrade.Action {
	action := upgrade.Action{ID: id, Summary: "restart " + m.Name, Run: m.restart}
	if m.isServer && len(m.servers) == 1 {
		action.Outage = "the API is unavailable while the only server restarts"
	}
	return m.newHookAction(action)
}

func (m machine) newHookAction(action upgrade.Action) upgrade.Action {
	return steputil.NewHookAction(action, steputil.HookPolicy{FailureReason: ReasonHookFailed, Subject: m.Name})
}

func (m machine) restart(ctx context.Context) (err error) {
	if m.installation.Program == k3sconfig.K3s {
		err = m.relinkPrograms(ctx)
	}
	if err == nil && m.Restart != nil {
		return m.Restart(ctx, m.Machine)
	}
	if err == nil {
		err = m.restartService(ctx)
	}
	if err != nil && !host.Answered(err) { // A lost connection is retried, unlike an error of a hook.
		return upgrade.Errorf(upgrade.Transient, ReasonHookFailed, "%w", err).On(m.Name)
	}
	return err
}

// restartService returns when the old process has exited. It does not wait for systemd's start job, which has no
// timeout, and which fails if the first start does although systemd then starts the service again.
func (m machine) restartService(ctx context.Context) error {
	if m.installation.IsOpenRC {
		_, err := m.Host.Run(ctx, host.Command{Path: "rc-service", Args: []string{m.Service, "restart"}})
		return err
	}
	runSystemctl := func(args ...string) ([]byte, error) {
		return m.Host.Run(ctx, host.Command{Path: "systemctl", Args: args})
	}
	oldPID, err := runSystemctl("show", "--property=ExecMainPID", m.Service)
	if err != nil {
		return err
	}
	// The reload makes systemd use the unit's files, which are what the run has checked.
	if _, err := runSystemctl("daemon-reload"); err != nil {
		return err
	}
	if _, err := runSystemctl("restart", "--no-block", m.Service); err != nil {
		return err
	}
	for started := time.Now(); ; {
		if pid, err := runSystemctl("show", "--property=ExecMainPID", m.Service); err != nil || !bytes.Equal(pid, oldPID) {
			return err
		}
		if err := syncutil.Sleep(ctx, syncutil.ComputePollInterval(time.Since(started))); err != nil {
			return err
		}
	}
}
