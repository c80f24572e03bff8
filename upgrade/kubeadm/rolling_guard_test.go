package kubeadm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// observeServing returns a client of cluster, and an observation in which servingCount members are serving.
func observeServing(t *testing.T, cluster *etcdtest.Cluster, servingCount int) (client *etcdutil.Cluster, health etcdutil.Health) {
	t.Helper()
	client = testutil.Must(etcdutil.New(etcdutil.Config{Endpoints: cluster.Endpoints()}))
	etcdtest.WaitUntil(t, fmt.Sprint(servingCount, " serving members"), func(ctx context.Context) (err error) {
		if health, err = etcdutil.ObserveHealth(ctx, client, etcdutil.HealthOptions{}); err != nil {
			return err
		}
		serving := slices.DeleteFunc(health.Voters(), func(m etcdutil.Member) bool { return m.State != etcdutil.MemberServing })
		if leader, _ := health.Member(health.Leader); len(serving) != servingCount || leader.State != etcdutil.MemberServing {
			return fmt.Errorf("the members are %+v", health.Members)
		}
		return nil
	})
	return client, health
}

func TestPrepareMemberStop_TwoVotersReportOutageWithoutTransfer(t *testing.T) {
	client, health := observeServing(t, etcdtest.Start(t, etcdtest.Options{Size: 2}), 2)
	for _, member := range health.Members {
		decision, err := prepareMemberStop(t.Context(), upgrade.State{}, client, health, member.Name)
		if err != nil || !decision.IsDone() || !strings.Contains(decision.Message, "the API is down") {
			t.Errorf("%s: got %+v and %v, expected Done with the outage", member.Name, decision, err)
		}
	}
}

func TestPrepareMemberStop_ThreeVoters(t *testing.T) {
	cluster := etcdtest.Start(t, etcdtest.Options{Size: 3})
	client, health := observeServing(t, cluster, 3)
	for _, member := range append(health.Voters(), etcdutil.Member{Name: "node-without-member"}) {
		// Another election makes the observation stale. The step then observes that no transfer is needed.
		etcdtest.WaitUntil(t, "a transfer from the leader only", func(ctx context.Context) error {
			client, health = observeServing(t, cluster, 3)
			decision, err := prepareMemberStop(ctx, upgrade.State{}, client, health, member.Name)
			if isTransfer := strings.Contains(decision.Action.Summary, "move the leadership"); isTransfer != (member.ID == health.Leader) {
				return fmt.Errorf("%s: got %+v and %w", member.Name, decision, err)
			}
			return err
		})
	}
	cluster.Member("m1").Kill()
	client, health = observeServing(t, cluster, 2)
	for _, name := range []string{"m2", "m3"} {
		if _, err := prepareMemberStop(t.Context(), upgrade.State{}, client, health, name); !errors.Is(err, etcdutil.ReasonQuorumAtRisk) {
			t.Errorf("%s: got %v, expected %v", name, err, etcdutil.ReasonQuorumAtRisk)
		}
	}
}
