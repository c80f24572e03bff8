package etcdutil_test

import (
	"context"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/upgrade"
)

// The removed member is the only endpoint, and each tick has a new Cluster, as in a reconciler.
func TestRemove_RemovedMemberIsNotQueried(t *testing.T) {
	e := startEtcd(t, etcdtest.Options{Size: 3})
	removed := e.Followers()[0]
	var dialCount atomic.Int32
	config := etcdutil.Config{Endpoints: e.Endpoints(removed), Timeout: 10 * time.Second}
	config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		if strings.HasSuffix(removed.ClientURL, "/"+address) {
			dialCount.Add(1)
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	p, removing := newPipeline(), false
	p.OnEvent = func(event upgrade.Event) {
		removing = removing || event.Kind == upgrade.EventActing && strings.HasPrefix(event.Message, "remove ")
	}
	for status := (upgrade.Status{}); status.Phase != upgrade.PhaseSucceeded; time.Sleep(status.RequeueAfter) {
		cluster := must(etcdutil.New(config))(t)
		p.Steps, removing = []upgrade.Step{etcdutil.Remove{Cluster: cluster, Member: removed.Name}}, false
		if status = p.Tick(t.Context()); status.Phase == upgrade.PhaseFailed {
			t.Fatal(status.Err)
		}
		if removing && status.Err == nil {
			dialCount.Store(0)
			assertEqual(t, "member count", 2,
				len(must(etcdutil.ObserveHealth(t.Context(), cluster, etcdutil.HealthOptions{}))(t).Members))
		}
	}
	assertEqual(t, "dials of the removed member", 0, dialCount.Load())
}
