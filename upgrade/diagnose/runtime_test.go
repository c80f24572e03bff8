package diagnose_test

import (
	"context"
	"net"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// fakeHostWithRuntime is a fakeHost that connects every Unix socket to listener.
type fakeHostWithRuntime struct {
	fakeHost
	listener *bufconn.Listener
}

func (d fakeHostWithRuntime) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if network != "unix" {
		return d.fakeHost.Dial(ctx, network, address)
	}
	return d.listener.DialContext(ctx)
}

func TestObserve_RuntimeWithoutRuntimeConfig(t *testing.T) {
	// A server without services returns Unimplemented, as containerd 1.x does for this call.
	server, listener := grpc.NewServer(), bufconn.Listen(1<<16)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	m := newKubeletMachine(nil, "", "")
	m.Host = fakeHostWithRuntime{m.Host.(fakeHost), listener}
	c := newKubeadmCluster("v1.34.3", "", m)
	assertFindings(t, filterUpgradeLayer(observeReport(t, c, diagnose.Upgrade{To: mustParseVersion("1.34.9")})))
	assertFindings(t, filterUpgradeLayer(observeReport(t, c, diagnose.Upgrade{To: mustParseVersion("1.35.12")})),
		"warning RuntimeOutdated container runtime on w1")
}
