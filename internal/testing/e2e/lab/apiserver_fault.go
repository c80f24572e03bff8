package lab

import (
	"context"
	"errors"
	"regexp"
	"testing"
)

var apiServerImagePattern = regexp.MustCompile(`(?m)^(\s+image: )\S+$`)

// BreakAPIServer gives the node's apiserver an image that lacks its binary, and waits until the old process has exited.
func (n *Node) BreakAPIServer(tb testing.TB) {
	tb.Helper()
	const manifest = "/etc/kubernetes/manifests/kube-apiserver.yaml"
	n.WriteFile(tb, manifest, apiServerImagePattern.ReplaceAllString(n.ReadFile(tb, manifest), "${1}"+PauseImage))
	WaitUntil(tb, "the exit of the apiserver on "+n.Name, func(ctx context.Context) error {
		if n.Command(ctx, "pgrep", "-f", "^kube-apiserver").Run() == nil {
			return errors.New("it is running")
		}
		return ctx.Err()
	})
}
