package etcdutil_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdload"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// The benchmarks run etcd with its default timeouts and with fsync. The load starts a write every 2 ms, without
// waiting for earlier responses.
const (
	loadInterval = 2 * time.Millisecond
	// healthInterval is the minimum age of a peer connection before etcd accepts a membership change.
	healthInterval = 5 * time.Second
)

func benchmarkEachMinor(b *testing.B, bench func(*testing.B, etcdtest.Options)) {
	for _, version := range minorVersions {
		b.Run(version, func(b *testing.B) {
			for range b.N {
				bench(b, etcdtest.Options{Size: 3, Version: version, ProductionSettings: true})
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

func reportDuration(b *testing.B, unit string, d time.Duration) {
	b.ReportMetric(d.Seconds()*1000, unit)
}

func newEtcdctlCommand(b *testing.B, m *etcdtest.Member, args ...string) *exec.Cmd {
	return exec.CommandContext(b.Context(), testbin.Etcdctl(m.Version).Path(b), append(args, "--endpoints="+m.ClientURL)...)
}

func mustRunCommand(b *testing.B, cmd *exec.Cmd) {
	if out, err := cmd.CombinedOutput(); err != nil {
		b.Fatalf("%v: %s", err, out)
	}
}

func measureDuration(f func()) time.Duration {
	start := time.Now()
	f()
	return time.Since(start)
}

// runUnderLoad writes through each client during change and for the duration after, and checks that no write is lost.
func runUnderLoad(b *testing.B, clients []*clientv3.Client, after time.Duration, change func()) []etcdload.Result {
	var stopCount []func() etcdload.Result
	for _, client := range clients {
		must(client.Put(b.Context(), "warm", "up"))(b)
		stopCount = append(stopCount, etcdload.Start(b.Context(), client, loadInterval*time.Duration(len(clients))))
	}
	change()
	time.Sleep(after)
	results := make([]etcdload.Result, len(stopCount))
	var group sync.WaitGroup
	for i, stop := range stopCount {
		group.Go(func() { results[i] = stop() })
	}
	group.Wait()
	for i, result := range results {
		assertEqual(b, "writes lost", 0, must(result.CountLost(b.Context(), clients[i]))(b))
	}
	return results
}

// BenchmarkRemoveLeader measures the longest gap between the writes of a client of the two remaining members.
func BenchmarkRemoveLeader(b *testing.B) {
	benchmarkEachMinor(b, func(b *testing.B, opts etcdtest.Options) {
		libraryCluster, etcdctlCluster := etcdtest.Start(b, opts), etcdtest.Start(b, opts)
		time.Sleep(healthInterval)
		measureGap := func(e *etcdtest.Cluster, remove func(leader, other *etcdtest.Member, id uint64)) time.Duration {
			leader, rest := e.Leader(), e.Followers()
			id := must(leader.Client().Status(b.Context(), leader.ClientURL))(b).Leader
			return runUnderLoad(b, []*clientv3.Client{e.Client(rest...)}, 2500*time.Millisecond,
				func() { remove(leader, rest[0], id) })[0].LongestGap
		}
		quorate := measureGap(libraryCluster, func(leader, other *etcdtest.Member, _ uint64) {
			mustRunSteps(b, etcdutil.Remove{Cluster: newCluster(b, libraryCluster, other), Member: leader.Name})
		})
		etcdctlGap := measureGap(etcdctlCluster, func(_, other *etcdtest.Member, id uint64) {
			mustRunCommand(b, newEtcdctlCommand(b, other, "member", "remove", strconv.FormatUint(id, 16)))
		})
		reportDuration(b, "quorate-gap-ms", quorate)
		reportDuration(b, "etcdctl-gap-ms", etcdctlGap)
		b.ReportMetric(float64(etcdctlGap)/float64(quorate), "times-shorter")
	})
}

// writeKeys writes the given number of MiB under prefix.
func writeKeys(b *testing.B, client *clientv3.Client, prefix string, mebibytes int) {
	value := make([]byte, 31<<10)
	must(rand.NewChaCha8([32]byte{}).Read(value))(b)
	var group errgroup.Group
	group.SetLimit(4)
	for i := range mebibytes {
		group.Go(func() error {
			var puts []clientv3.Op
			for j := range 32 {
				puts = append(puts, clientv3.OpPut(fmt.Sprint(prefix, i, "/", j), string(value)))
			}
			_, err := client.Txn(b.Context()).Then(puts...).Commit()
			return err
		})
	}
	testutil.NoError(b, group.Wait())
}

// BenchmarkDefragment uses databases with 512 MiB of live keys, and one client for each member. "others-gap" is the
// longest gap for a client of the members that are not being defragmented, and "own-gap" is the longest gap for the
// client of a single member. The members share one disk, unless TMPDIR is a RAM disk.
func BenchmarkDefragment(b *testing.B) {
	benchmarkEachMinor(b, func(b *testing.B, opts etcdtest.Options) {
		e := etcdtest.Start(b, opts)
		writeKeys(b, e.Leader().Client(), "live/", 512)
		var clients []*clientv3.Client
		for _, m := range e.Members() {
			clients = append(clients, m.Client())
		}
		measure := func(name string, defragment func()) time.Duration {
			writeKeys(b, clients[0], "filler/", 16)
			revision := must(clients[0].Delete(b.Context(), "filler/", clientv3.WithPrefix()))(b).Header.Revision
			must(clients[0].Compact(b.Context(), revision, clientv3.WithCompactPhysical()))(b)
			e.WaitForFreePages(8 << 20)
			var duration time.Duration
			results := runUnderLoad(b, clients, 100*time.Millisecond, func() { duration = measureDuration(defragment) })
			gap := computeClusterGap(results)
			reportDuration(b, name+"-others-gap-ms", gap)
			slowest := slices.MaxFunc(results, func(x, y etcdload.Result) int { return int(x.LongestGap - y.LongestGap) })
			reportDuration(b, name+"-own-gap-ms", slowest.LongestGap)
			reportDuration(b, name+"-ms", duration)
			return gap
		}
		etcdctlGap := measure("etcdctl", func() {
			mustRunCommand(b, newEtcdctlCommand(b, e.Leader(), "defrag", "--cluster", "--command-timeout=5m"))
		})
		step := etcdutil.Defragment{Cluster: newCluster(b, e), MinReclaim: 8 << 20}
		quorate := measure("quorate", func() { mustRunSteps(b, step) })
		b.ReportMetric(float64(etcdctlGap)/float64(quorate), "times-shorter")
	})
}

// computeClusterGap returns the longest interval in which no member acknowledged a write.
func computeClusterGap(results []etcdload.Result) (longest time.Duration) {
	var times []time.Time
	for _, result := range results {
		times = append(times, result.Times...)
	}
	slices.SortFunc(times, time.Time.Compare)
	for i := 1; i < len(times); i++ {
		longest = max(longest, times[i].Sub(times[i-1]))
	}
	return longest
}

// BenchmarkReplace replaces the leader. The baseline sends the same requests with clientv3, and retries each until etcd
// accepts it.
func BenchmarkReplace(b *testing.B) {
	for _, size := range []int{1, 3} {
		b.Run(fmt.Sprint("voters=", size), func(b *testing.B) {
			benchmarkEachMinor(b, func(b *testing.B, opts etcdtest.Options) {
				opts.Size = size
				libraryCluster, baselineCluster := etcdtest.Start(b, opts), etcdtest.Start(b, opts)
				if size > 1 {
					time.Sleep(healthInterval)
				}
				step := etcdutil.Replace{
					Cluster: newCluster(b, libraryCluster), Old: libraryCluster.Leader().Name,
					New: describeNewMember(libraryCluster.NewMember()),
				}
				quorate := measureDuration(func() { mustRunSteps(b, step) })
				baseline := measureDuration(func() { replaceWithClient(b, baselineCluster) })
				reportDuration(b, "quorate-ms", quorate)
				reportDuration(b, "bare-ms", baseline)
			})
		})
	}
}

func replaceWithClient(b *testing.B, e *etcdtest.Cluster) {
	old, remaining := e.Leader(), e.Followers()
	m := e.NewMember()
	transferee := append(remaining, m)[0]
	added := must(old.Client().MemberAddAsLearner(b.Context(), []string{m.PeerURL}))(b)
	var initial []string
	for _, member := range e.Members() {
		initial = append(initial, member.Name+"="+member.PeerURL)
	}
	testutil.NoError(b, m.Launch(b.Context(), "--initial-cluster="+strings.Join(initial, ","), "--initial-cluster-state=existing"))
	retry := func(call func(context.Context) error) { etcdtest.WaitUntil(b, "etcd to accept", call) }
	retry(func(ctx context.Context) error {
		_, err := old.Client().MemberPromote(ctx, added.Member.ID)
		return err
	})
	transferee.WaitUntilReady()
	transfereeID := must(transferee.Client().Status(b.Context(), transferee.ClientURL))(b).Header.MemberId
	must(old.Client().MoveLeader(b.Context(), transfereeID))(b)
	retry(func(ctx context.Context) error {
		_, err := transferee.Client().MemberRemove(ctx, added.Header.MemberId)
		return err
	})
}

// BenchmarkHealth observes five members with a timeout of one second: all healthy, and then with two unresponsive.
func BenchmarkHealth(b *testing.B) {
	benchmarkEachMinor(b, func(b *testing.B, opts etcdtest.Options) {
		opts.Size = 5
		e := etcdtest.Start(b, opts)
		leader, followers := e.Leader(), e.Followers()
		measure := func(name string, tolerance int) {
			c := must(etcdutil.New(etcdutil.Config{Endpoints: e.Endpoints(), Timeout: time.Second}))(b)
			reportDuration(b, "quorate-"+name+"-ms", measureDuration(func() {
				assertEqual(b, "fault tolerance", tolerance,
					must(etcdutil.ObserveHealth(b.Context(), c, etcdutil.HealthOptions{}))(b).FaultTolerance())
			}))
			// etcdctl needs both commands to report the same information.
			for _, command := range []string{"health", "status"} {
				cmd := newEtcdctlCommand(b, leader, "endpoint", command, "--cluster", "--command-timeout=1s", "--dial-timeout=1s")
				reportDuration(b, "etcdctl-"+command+"-"+name+"-ms",
					measureDuration(func() { assertEqual(b, "success", tolerance > 0, cmd.Run() == nil) }))
			}
		}
		measure("healthy", 2)
		followers[0].Pause()
		followers[1].Pause()
		measure("2unresponsive", 0)
	})
}

// BenchmarkSnapshot saves 256 MiB. Unlike the step, etcdctl does not check the digest.
func BenchmarkSnapshot(b *testing.B) {
	for range b.N {
		e, dir := etcdtest.Start(b, etcdtest.Options{ProductionSettings: true}), b.TempDir()
		m := e.Member("m1")
		writeKeys(b, m.Client(), "live/", 256)
		cmd := newEtcdctlCommand(b, m, "snapshot", "save", filepath.Join(dir, "etcdctl.db"))
		reportDuration(b, "etcdctl-ms", measureDuration(func() { mustRunCommand(b, cmd) }))
		reportDuration(b, "quorate-ms", measureDuration(func() {
			mustRunSteps(b, etcdutil.Snapshot{Cluster: newCluster(b, e), Path: filepath.Join(dir, "quorate.db")})
		}))
	}
	b.ReportMetric(0, "ns/op")
}
