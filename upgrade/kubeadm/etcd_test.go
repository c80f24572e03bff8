package kubeadm

import (
	"fmt"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
)

func TestSelectTransferee_PrefersNewestVersionThenLastName(t *testing.T) {
	for expected, versions := range map[string][4]string{
		"cp4": {"3.5.36", "3.5.36", "3.5.36", "3.5.36"},
		"cp1": {"3.6.5", "3.5.36", "3.5.36", "3.5.36"},
		"cp3": {"3.5.36", "3.6.5", "3.5.36", ""},
	} {
		health := etcdutil.Health{Leader: 2}
		for i, version := range versions {
			member := etcdutil.Member{ID: etcdutil.ID(i + 1), Name: fmt.Sprint("cp", i+1), Version: version, State: etcdutil.MemberServing}
			if version == "" {
				member.State = etcdutil.MemberUnreachable
			}
			health.Members = append(health.Members, member)
		}
		if actual := selectTransferee(health).Name; actual != expected {
			t.Errorf("versions %q: the transferee is %s, expected %s", versions, actual, expected)
		}
	}
}
