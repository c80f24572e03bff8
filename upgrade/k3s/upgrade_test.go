package k3s

import (
	"context"
	"errors"
	"strings"
	"testing"

	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// The steps are tested against real servers in internal/testing/e2e/k3s.

func newValidUpgrade() Upgrade {
	return Upgrade{
		To:         skew.Version{Major: 1, Minor: 34, Patch: 3},
		Binaries:   []Binary{{Path: "k3s", SHA256: testDigest}},
		Config:     &rest.Config{Host: "https://127.0.0.1:1"},
		Servers:    []Machine{{Name: "s1", Host: host.Local(), Address: "127.0.0.1:1"}},
		Datastore:  new(datastore.Store),
		BackupPath: "backup",
		Restart:    func(context.Context, Machine) error { return nil },
	}
}

func TestUpgrade_RejectsInvalidFields(t *testing.T) {
	const password = "hunter2"
	install := func(context.Context, Machine, skew.Version) error { return nil }
	testutil.NoError(t, newValidUpgrade().Validate())
	for expected, modify := range map[string]func(*Upgrade){
		"Upgrade.To must be":                            func(u *Upgrade) { *u = Upgrade{} },
		`got "v1.34"`:                                   func(u *Upgrade) { u.To = u.To.Series() },
		"Upgrade.Binaries must not be empty":            func(u *Upgrade) { u.Binaries = nil },
		"Binaries[0].SHA256 must be 64 hexadecimal":     func(u *Upgrade) { u.Binaries[0].SHA256 = "" },
		"Binaries[0].SHA256 must not exceed 64 KiB":     func(u *Upgrade) { u.Binaries[0].SHA256 += strings.Repeat(" ", 64<<10) },
		"Upgrade.Servers must not be empty":             func(u *Upgrade) { u.Servers = nil },
		"Upgrade.Config is required":                    func(u *Upgrade) { u.Config = nil },
		`DrainMode must be empty`:                       func(u *Upgrade) { u.DrainMode = "evict" },
		`Service must be the name of a service`:         func(u *Upgrade) { u.Servers[0].Service = "--now" },
		"Binaries[0].ImagesSHA256 is required":          func(u *Upgrade) { u.Binaries[0].ImagesPath = "images.tar" },
		"Binaries must be empty if Upgrade.Install":     func(u *Upgrade) { u.Install = install },
		`suffix such as +rke2r1`:                        func(u *Upgrade) { u.Install, u.Binaries = install, nil },
		"Upgrade.BackupPath is required":                func(u *Upgrade) { u.BackupPath = "" },
		"PodSelector":                                   func(u *Upgrade) { u.Drain.PodSelector = "==" },
		`Name must be a valid Node name, got "S 1"`:     func(u *Upgrade) { u.Servers[0].Name = "S 1" },
		"Agents[0].Host is required":                    func(u *Upgrade) { u.Agents = []Machine{{Name: "a1"}} },
		`Servers[0].Path must be absolute, got "k3s"`:   func(u *Upgrade) { u.Servers[0].Path = "k3s" },
		`DataDir must be absolute, got "data"`:          func(u *Upgrade) { u.Servers[0].DataDir = "data" },
		`host:port, got "https://127.0.0.1"`:            func(u *Upgrade) { u.Servers[0].Address = "https://127.0.0.1" },
		"host:port without credentials":                 func(u *Upgrade) { u.Servers[0].Address = "admin:" + password + "@127.0.0.1:1" },
		`Agents[0].Name must be unique, got "s1" twice`: func(u *Upgrade) { u.Agents = u.Servers },
		"one line for k3s": func(u *Upgrade) {
			u.Binaries[0].SHA256 = testDigest + "  k3s-armhf\n" + testDigest + "  k3s-arm64\n"
		},
		"Servers[1].Address must be unique": func(u *Upgrade) {
			u.Servers = append(u.Servers, Machine{Name: "s2", Host: host.Local(), Address: "127.0.0.1:1"})
		},
	} {
		u, journal := newValidUpgrade(), new(upgrade.MemoryJournal)
		modify(&u)
		if u.Validate() == nil {
			t.Errorf("Validate() = nil, expected %q", expected)
			continue
		}
		err := upgrade.Pipeline{Steps: u.Steps(), Journal: journal}.Run(t.Context())
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), expected) ||
			strings.Contains(err.Error(), password) {
			t.Errorf("Run() = %v, expected BadInput with %q and no password", err, expected)
		}
		if data, _, _ := journal.Load(t.Context()); len(data) > 0 {
			t.Errorf("the run that failed with %q was saved in the journal", err)
		}
	}
}
