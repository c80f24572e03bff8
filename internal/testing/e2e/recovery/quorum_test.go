package recovery_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestRecover_LostQuorum_Long(t *testing.T) {
	c := lab.Start(t, lab.Options{ControlPlanes: 3, Workers: 1, Releases: []string{lab.Old}, ClusterConfiguration: ecdsaKeysConfig})
	o := newRemoteOperator(t, c)
	runStages(t,
		stage{"restores the only survivor", func(t *testing.T) { testOnlySurvivor(t, o) }},
		stage{"evicts the old members that return", func(t *testing.T) { testReturningMembers(t, o) }},
		stage{"rejoins an old and a wiped node", func(t *testing.T) { testRejoin(t, o) }},
		stage{"selects the most advanced survivor, with kills", func(t *testing.T) { testMostAdvancedSurvivor(t, o) }},
	)
}

func testOnlySurvivor(t *testing.T, o *operator) {
	survivor := o.Node("cp2")
	createMarker(t, survivor, "acknowledged")
	o.Node("cp1").PowerOff(t)
	o.Node("cp3").PowerOff(t)
	diagnosis, _ := survivor.Command(t.Context(), testbin.Example(t, "doctor"), "--kubeconfig", "/etc/kubernetes/admin.conf").CombinedOutput()
	expectContains(t, string(diagnosis), "recover --survivor")
	local := *o
	local.node = survivor
	local.expectRejected(t, "--survivor --fenced cp1", "neither listed nor fenced: cp3 at", "--fenced")

	o.run(t, "--survivor --fenced cp1,cp3", "the data is that of cp2", "are fenced")

	expectMarkers(t, survivor, map[string]bool{"acknowledged": true})
	testutil.ExpectEqual(t, "the kept data directories", 1, len(listKeptData(t, survivor)))
	createMarker(t, survivor, "after-recovery")
	expectRecovered(t, survivor)
}

// The two old members are a majority of the old cluster.
func testReturningMembers(t *testing.T, o *operator) {
	returning := []*lab.Node{o.Node("cp1"), o.Node("cp3")}
	for _, n := range returning {
		powerOn(t, n)
	}
	for _, n := range returning {
		expectEvicted(t, n)
	}
	testutil.ExpectEqual(t, "the number of members", 1, len(observeEtcd(t, o.Node("cp2")).Members))
}

// expectEvicted waits until n's old member has exited because it was told that it has been removed, and checks that
// the member has served no client since n booted.
func expectEvicted(t *testing.T, n *lab.Node) {
	t.Helper()
	const readLogs = `find /var/log/pods/kube-system_etcd-*/etcd -name '*.log' -newer /run/lab-booted -exec cat {} +`
	var log string
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	err := testutil.Poll(ctx, "the eviction of the member on "+n.Name, 20*time.Second, func(ctx context.Context) error {
		output, _ := n.Command(ctx, "sh", "-c", readLogs).Output()
		if log = string(output); !strings.Contains(log, "permanently removed") || n.Command(ctx, "pgrep", "-x", "etcd").Run() == nil {
			return errors.New("the member has not been evicted")
		}
		return nil
	})
	if err != nil || strings.Contains(log, "ready to serve client requests") {
		t.Errorf("the old member on %s was not evicted before it served (error: %v); its log ends with:\n%s", n.Name, err, log[max(0, len(log)-6000):])
	}
}

// powerOn boots n, and marks the time for [expectEvicted].
func powerOn(t *testing.T, n *lab.Node) {
	t.Helper()
	n.PowerOn(t)
	n.Run(t, "touch", "/run/lab-booted")
}

func testRejoin(t *testing.T, o *operator) {
	wipeNode(t, o.Node("cp3"))
	o.run(t, "--rejoin", "etcd has a quorum on cp2, and is joined by cp1, cp3", "etcd has 3 voters")
	for _, n := range o.ControlPlanes() {
		expectMarkers(t, n, map[string]bool{"acknowledged": true, "after-recovery": true})
	}
	testutil.ExpectEqual(t, "the kept data directories", 1, len(listKeptData(t, o.Node("cp1"))))
	expectRecovered(t, o.ControlPlanes()...)
	testutil.ExpectEqual(t, "a repeated rejoin has stopped pods", false, strings.Contains(o.run(t, "--rejoin"), "stop the control plane on"))
}

// cp1 misses a write. cp3 is then lost permanently, and cp2 reboots, so that its member serves no client and its kubelet
// has not seen an apiserver. The partition keeps the two survivors from forming a quorum.
func testMostAdvancedSurvivor(t *testing.T, o *operator) {
	stale, advanced := o.Node("cp1"), o.Node("cp2")
	stale.Run(t, "nft", "add table inet peers; "+
		"add chain inet peers input { type filter hook input priority 0; }; add rule inet peers input iif eth0 tcp dport 2380 drop; "+
		"add rule inet peers input iif eth0 tcp sport 2380 drop")
	createMarker(t, advanced, "missed-by-cp1")
	expectMarkers(t, advanced, map[string]bool{"missed-by-cp1": true})
	o.expectRejected(t, "--survivor", "EtcdHasQuorum")
	time.Sleep(time.Second) // etcd persists the commit index with its next batch.
	o.Node("cp3").PowerOff(t)
	advanced.PowerOff(t)
	advanced.PowerOn(t)

	output := o.runUntil(t, "--survivor --fenced cp3", "no control-plane pod runs")
	stale.Run(t, "nft", "delete table inet peers")
	output += o.runWithKills(t, "--survivor --fenced cp3")

	expectContains(t, output, "the data is that of cp2", "etcd has 2 voters")
	for _, n := range []*lab.Node{stale, advanced} {
		expectMarkers(t, n, map[string]bool{"missed-by-cp1": true})
		testutil.ExpectEqual(t, "the kept data directories of "+n.Name, 2, len(listKeptData(t, n)))
	}
	expectRecovered(t, stale, advanced)
}
