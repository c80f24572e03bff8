package kubeadm

import (
	"context"
	"io"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/upgrade/host"
)

// fixedContentHost is a machine on which every file has the same content.
type fixedContentHost struct {
	host.Host
	content string
}

func (h fixedContentHost) Open(context.Context, string) (io.ReadCloser, error) {
	return io.NopCloser(strings.NewReader(h.content)), nil
}

func TestNode_LoadRESTConfigErrorOmitsTokens(t *testing.T) {
	const user = "{name: a, user: {token: hunter2}}"
	n := Node{Host: fixedContentHost{content: "apiVersion: v1\nkind: Config\nusers: [" + user + ", " + user + "]\n"}}
	_, err := n.loadRESTConfig(t.Context(), nodeInfo{})
	if err == nil || !strings.Contains(err.Error(), "duplicate name") || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("got %v, expected an error about the duplicate user, without its token", err)
	}
}
