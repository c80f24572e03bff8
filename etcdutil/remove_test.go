package etcdutil_test

import (
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/upgrade"
)

func TestRemove_LastMemberRestartsAfterCrash(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Size: 2}, func(t *testing.T, e *etcdtest.Cluster) {
		remaining, removed, removing := e.Leader(), e.Followers()[0], false
		p := newPipeline(etcdutil.Remove{Cluster: newCluster(t, e), Member: removed.Name})
		p.OnEvent = func(event upgrade.Event) {
			removing = event.Kind == upgrade.EventActing && strings.HasPrefix(event.Message, "remove ") ||
				removing && event.Kind == upgrade.EventProgress
		}
		for status := p.Tick(t.Context()); !removing; status = p.Tick(t.Context()) {
			if status.Phase.Ended() {
				t.Fatalf("the run ended before the removal: %+v", status)
			}
			time.Sleep(status.RequeueAfter)
		}
		remaining.Kill()
		removed.Kill()
		remaining.Start()
		waitForStates(t, newCluster(t, e, remaining), buildServingStates(remaining))
	})
}
