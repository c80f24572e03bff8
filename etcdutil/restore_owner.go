package etcdutil

import (
	"context"
	"fmt"
	"strings"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// copyOwner recursively sets the owner of target to the user and group of reference. Both paths are absolute.
// If only the group differs, a rejected change is ignored, because the files have mode 0600.
func copyOwner(ctx context.Context, h host.Host, reference, target string) error {
	readOwner, changeOwner := readLocalOwner, changeLocalOwner // A container may have neither ls nor chown.
	if h != host.Local() {
		readOwner = func(name string) (fileOwner, error) { return fetchOwner(ctx, h, name) }
		changeOwner = func(name string, owner fileOwner) error {
			args := []string{"-R", fmt.Sprintf("%d:%d", owner.user, owner.group), name}
			_, err := h.Run(ctx, host.Command{Path: "chown", Args: args})
			return err
		}
	}
	expected, err := readOwner(reference)
	if err != nil {
		return err
	}
	actual, err := readOwner(target)
	if err != nil || actual == expected {
		return err
	}
	if err = changeOwner(target, expected); actual.user == expected.user {
		return ignoreRejection(err)
	}
	return err
}

type fileOwner struct{ user, group int }

// fetchOwner reads a file's owner from ls, whose long format POSIX specifies.
func fetchOwner(ctx context.Context, h host.Host, name string) (owner fileOwner, err error) {
	output, err := h.Run(ctx, host.Command{Path: "ls", Args: []string{"-ldnL", name}})
	if err != nil {
		return owner, err
	}
	var mode, linkCount string
	if _, err := fmt.Sscan(string(output), &mode, &linkCount, &owner.user, &owner.group); err != nil {
		return owner, upgrade.BadInput("expected numeric owners from ls -n, got %q",
			strings.TrimSpace(string(output))).On(name)
	}
	return owner, nil
}
