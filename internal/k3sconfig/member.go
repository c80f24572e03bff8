package k3sconfig

import (
	"context"
	"slices"

	"github.com/quorate-go/quorate/etcdutil"
)

// CheckMemberRemoval returns nil if cluster has no member of that name, or keeps its quorum without that member.
func CheckMemberRemoval(ctx context.Context, cluster *etcdutil.Cluster, name string) error {
	health, err := etcdutil.ObserveHealth(ctx, cluster, etcdutil.HealthOptions{SkipHTTP: true})
	if err != nil {
		return err
	}
	if index := slices.IndexFunc(health.Members, func(m etcdutil.Member) bool { return m.Name == name }); index >= 0 {
		return etcdutil.JudgeRemove(health, health.Members[index].ID)
	}
	return nil
}
