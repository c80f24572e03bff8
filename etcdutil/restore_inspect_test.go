package etcdutil_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func listMemberNames(members []etcdutil.Member) map[string]etcdutil.ID {
	idByName := map[string]etcdutil.ID{}
	for _, m := range members {
		idByName[m.Name] = m.ID
	}
	return idByName
}

// The two old members are a majority of the old cluster. With a new cluster ID they would elect a leader and serve.
func TestRestore_ClusterIDEvictsOldMembers(t *testing.T) {
	runOnEachMinor(t, etcdtest.Options{Size: 3}, func(t *testing.T, e *etcdtest.Cluster) {
		c, m, snapshot := newCluster(t, e), e.Members(), filepath.Join(t.TempDir(), "etcd.db")
		must(m[0].Client().Put(t.Context(), "key", "saved"))(t)
		before := assertSteadyState(t, c, m...)
		mustRunSteps(t, etcdutil.Snapshot{Cluster: c, Path: snapshot})
		for _, member := range m {
			member.Kill()
		}
		assertEqual(t, "the stored members", listMemberNames(before.Members),
			listMemberNames(must(etcdutil.InspectSnapshot(t.Context(), nil, snapshot, nil))(t).Members))
		assertEqual(t, "the number of members in the database", 3,
			len(must(etcdutil.InspectDataDir(t.Context(), nil, m[0].DataDir))(t).Members))

		restore := newRestore(t, e, snapshot)
		restore.Members, restore.ClusterID = restore.Members[:1], must(etcdutil.ReadClusterID(t.Context(), nil, m[0].DataDir))(t)
		assertEqual(t, "the cluster ID in the WAL", before.ClusterID, restore.ClusterID)
		mustRunSteps(t, restore)

		m[1].Start()
		m[2].Start()
		etcdtest.WaitUntil(t, "the old members to exit", func(context.Context) error {
			if m[1].Running() || m[2].Running() {
				return errors.New("an old member is running")
			}
			return nil
		})
		assertEqual(t, "the cluster ID", before.ClusterID, assertSteadyState(t, newCluster(t, e), m[0]).ClusterID)
		assertEqual(t, "the keys", []string{"key=saved"}, m[0].ListKeys("key"))
	})
}

func TestInspectSnapshot_VisitsChangesAndRejectsCorruption(t *testing.T) {
	e, snapshot := startEtcd(t, etcdtest.Options{}), filepath.Join(t.TempDir(), "etcd.db")
	client := e.Client()
	must(client.Put(t.Context(), "a", "1"))(t)
	must(client.Put(t.Context(), "b", ""))(t)
	revision := must(client.Delete(t.Context(), "a"))(t).Header.Revision
	mustRunSteps(t, etcdutil.Snapshot{Cluster: newCluster(t, e), Path: snapshot})

	var changes []string
	content := must(etcdutil.InspectSnapshot(t.Context(), nil, snapshot, func(key, value []byte) {
		if value == nil {
			changes = append(changes, "delete "+string(key))
		} else {
			changes = append(changes, string(key)+"="+string(value))
		}
	}))(t)
	assertEqual(t, "the changes", []string{"a=1", "b=", "delete a"}, changes)
	assertEqual(t, "the revision", revision, content.Revision)
	assertEqual(t, "the cluster ID of an empty directory", 0, must(etcdutil.ReadClusterID(t.Context(), nil, t.TempDir()))(t))

	testutil.NoError(t, os.Truncate(snapshot, content.Size-1))
	_, err := etcdutil.InspectSnapshot(t.Context(), nil, snapshot, nil)
	assertEqual(t, "a truncated snapshot is rejected", true, errors.Is(err, etcdutil.ReasonBadSnapshot))
}
