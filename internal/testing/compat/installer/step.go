package main

import (
	"context"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// setRelease makes an existing file hold a release's name, and can put the old one back.
type setRelease struct {
	host          host.Host
	path, release string
}

func (r setRelease) Name() string { return "set " + r.path + " to " + r.release }

func (r setRelease) Next(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	return r.converge(ctx, "set", r.release)
}

func (r setRelease) Undo(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	set, _ := s.Attempt("set")
	return r.converge(ctx, "reset", set.Memo["old"])
}

func (r setRelease) converge(ctx context.Context, id, expected string) (upgrade.Decision, error) {
	got, err := host.ReadFile(ctx, r.host, r.path, 1<<10)
	if err != nil || string(got) == expected {
		return upgrade.Done("the file contains %s", expected), err
	}
	return upgrade.Do(upgrade.Action{
		ID: id, Summary: "write " + expected, Memo: map[string]string{"old": string(got)}, Repeatable: true,
		Run: func(ctx context.Context) error {
			return r.host.WriteFile(ctx, r.path, strings.NewReader(expected), host.WriteOptions{})
		},
	}), nil
}
