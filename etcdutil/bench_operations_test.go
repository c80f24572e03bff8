package etcdutil_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// BenchmarkOperations runs every operation on three members with etcd's default timeouts. The members share one disk,
// unless TMPDIR is a RAM disk. --strict-reconfig-check=false avoids etcd's 5-second wait after a member starts.
// Each operation depends on the state that the previous one left, so run all sub-benchmarks of a size together.
func BenchmarkOperations(b *testing.B) {
	for _, mebibytes := range []int{100, 1000} {
		b.Run(fmt.Sprintf("%dMiB", mebibytes), func(b *testing.B) {
			e := etcdtest.Start(b, etcdtest.Options{
				Size: 3, Version: testbin.Etcd35, ProductionSettings: true, Flags: []string{"--strict-reconfig-check=false"},
			})
			o := &operationsBenchmark{
				b: b, e: e, voters: e.Members(), snapshot: filepath.Join(b.TempDir(), "etcd.db"),
				example: testbin.Example(b, "etcd"),
			}
			o.measureRestore(mebibytes)
			o.measureUpgrade(measure.Interfaces[0], testbin.Etcd36)
			o.measureObservation()
			o.measureMaintenance()
			o.measureMembership()
			o.measureUpgrade(measure.Interfaces[1], testbin.Etcd37)
		})
	}
}

type operationsBenchmark struct {
	b                 *testing.B
	e                 *etcdtest.Cluster
	voters            []*etcdtest.Member
	snapshot, example string
	requests          atomic.Int64
}

func (o *operationsBenchmark) newCountingCluster() *etcdutil.Cluster {
	dial := func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &countingConn{Conn: conn, requests: &o.requests}, nil
	}
	return must(etcdutil.New(etcdutil.Config{Endpoints: o.e.Endpoints(o.voters...), Dial: dial}))(o.b)
}

// countingConn counts the requests of HTTP/1 and the HEADERS frames of HTTP/2.
type countingConn struct {
	net.Conn
	requests *atomic.Int64
	unread   []byte
}

func (c *countingConn) Write(p []byte) (int, error) {
	const frameHeader, headersFrame = 9, 1
	if bytes.HasPrefix(p, []byte("GET /")) {
		c.requests.Add(1)
		return c.Conn.Write(p)
	}
	c.unread = append(c.unread, bytes.TrimPrefix(p, []byte("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"))...)
	for len(c.unread) >= frameHeader {
		size := frameHeader + int(c.unread[0])<<16 + int(c.unread[1])<<8 + int(c.unread[2])
		if len(c.unread) < size {
			break
		}
		if c.unread[3] == headersFrame {
			c.requests.Add(1)
		}
		c.unread = c.unread[size:]
	}
	return c.Conn.Write(p)
}

// measureStep measures a step through Run and Tick and, if prepare returns arguments, through the example program.
func (o *operationsBenchmark) measureStep(name string, prepare func() (upgrade.Step, []string), after func()) {
	var args []string
	for _, via := range measure.Interfaces {
		var step upgrade.Step
		step, args = prepare()
		o.b.Run(name+"/"+via.Name, func(b *testing.B) { via.Measure(b, o.requests.Load, step) })
		after()
	}
	if args != nil {
		_, args = prepare()
		o.measureCommand(name, args...)
		after()
	}
}

func (o *operationsBenchmark) measureCommand(name string, args ...string) {
	o.b.Run(name+"/Example", func(b *testing.B) {
		requests := measure.NewMetricCounter(b, http.DefaultClient, "grpc_server_started_total", o.e.Endpoints(o.voters...)...)
		if name == "Add" { // The count would include the requests of the goroutine that starts the member.
			requests = nil
		}
		endpoints := "--endpoints=" + strings.Join(o.e.Endpoints(o.voters...), ",")
		measure.Command(b, requests, exec.CommandContext(b.Context(), o.example, append(args, endpoints)...))
	})
}

func (o *operationsBenchmark) measureRestore(mebibytes int) {
	source := etcdtest.Start(o.b, etcdtest.Options{Version: testbin.Etcd35}).Member("m1")
	writeKeys(o.b, source.Client(), "live/", mebibytes)
	mustRunCommand(o.b, newEtcdctlCommand(o.b, source, "snapshot", "save", o.snapshot))
	destroyMembers(o.b, source)
	o.measureStep("Restore", func() (upgrade.Step, []string) {
		destroyMembers(o.b, o.voters...)
		step := newRestore(o.b, o.e, o.snapshot)
		step.Cluster = o.newCountingCluster()
		return step, nil
	}, func() {})
}

func destroyMembers(b *testing.B, members ...*etcdtest.Member) {
	for _, m := range members {
		m.Kill()
		testutil.NoError(b, os.RemoveAll(m.DataDir))
	}
}

func (o *operationsBenchmark) measureUpgrade(via measure.Interface, release string) {
	step := newUpgrade(o.b, o.e, release)
	step.Cluster = o.newCountingCluster()
	o.b.Run("Upgrade/"+via.Name, func(b *testing.B) { via.Measure(b, o.requests.Load, step) })
}

func (o *operationsBenchmark) measureObservation() {
	for _, hashes := range []bool{false, true} {
		name := fmt.Sprint("Health,hashes=", hashes)
		o.b.Run(name+"/Call", func(b *testing.B) {
			measure.Call(b, o.requests.Load, func(ctx context.Context) error {
				h, err := etcdutil.ObserveHealth(ctx, o.newCountingCluster(), etcdutil.HealthOptions{CompareHashes: hashes})
				return errors.Join(err, h.Findings().Err())
			})
		})
		o.measureCommand(name, "health", fmt.Sprint("--compare-hashes=", hashes))
	}
	o.b.Run("VerifySnapshot/Call", func(b *testing.B) {
		measure.Call(b, nil, func(ctx context.Context) error {
			_, err := etcdutil.VerifySnapshot(ctx, nil, o.snapshot)
			return err
		})
	})
}

func (o *operationsBenchmark) measureMaintenance() {
	client, noop := o.voters[0].Client(), func() {}
	o.measureStep("Lock", func() (upgrade.Step, []string) { return etcdutil.Lock{Cluster: o.newCountingCluster()}, nil }, noop)
	o.measureStep("MoveLeader", func() (upgrade.Step, []string) {
		return etcdutil.MoveLeader{Cluster: o.newCountingCluster()}, []string{"move-leader"}
	}, noop)
	o.measureStep("Snapshot", func() (upgrade.Step, []string) {
		testutil.NoError(o.b, os.Remove(o.snapshot))
		return etcdutil.Snapshot{Cluster: o.newCountingCluster(), Path: o.snapshot}, []string{"snapshot", o.snapshot}
	}, noop)
	o.measureStep("Defragment", func() (upgrade.Step, []string) {
		o.e.FragmentDatabases(10)
		return etcdutil.Defragment{Cluster: o.newCountingCluster(), MinReclaim: 8 << 20}, []string{
			"defrag", "--min-reclaim=8388608",
		}
	}, noop)
	o.measureStep("RecoverSpace", func() (upgrade.Step, []string) {
		leaderID := must(client.Status(o.b.Context(), o.voters[0].ClientURL))(o.b).Leader
		alarm := &pb.AlarmRequest{Action: pb.AlarmRequest_ACTIVATE, Alarm: pb.AlarmType_NOSPACE, MemberID: leaderID}
		must(clientv3.RetryMaintenanceClient(client, client.ActiveConnection()).Alarm(o.b.Context(), alarm))(o.b)
		for _, m := range o.voters {
			m.WaitUntilReady()
		}
		return etcdutil.RecoverSpace{Cluster: o.newCountingCluster()}, []string{"recover-space"}
	}, noop)
}

func (o *operationsBenchmark) measureMembership() {
	newMember := func() *etcdtest.Member {
		m := o.e.NewMember()
		m.Version = o.voters[0].Version
		return m
	}
	for _, via := range measure.Interfaces {
		m := newMember()
		o.b.Run("Add/"+via.Name, func(b *testing.B) {
			via.Measure(b, o.requests.Load, etcdutil.Add{Cluster: o.newCountingCluster(), New: describeNewMember(m)})
		})
		o.b.Run("Remove/"+via.Name, func(b *testing.B) {
			via.Measure(b, o.requests.Load, etcdutil.Remove{Cluster: o.newCountingCluster(), Member: m.Name})
		})
		destroyMembers(o.b, m)
	}

	// The example waits for the member to be started externally. Start it once every voter lists it.
	m, started := newMember(), make(chan error, 1)
	go func() {
		initial := []string{m.Name + "=" + m.PeerURL}
		for _, voter := range o.voters {
			initial = append(initial, voter.Name+"="+voter.PeerURL)
			for o.b.Context().Err() == nil {
				if list, err := voter.Client().MemberList(o.b.Context()); err == nil && len(list.Members) > len(o.voters) {
					break
				}
				time.Sleep(10 * time.Millisecond)
			}
		}
		started <- m.Launch(o.b.Context(), "--initial-cluster="+strings.Join(initial, ","), "--initial-cluster-state=existing")
	}()
	o.measureCommand("Add", "add", m.PeerURL, "--timeout=5m")
	testutil.NoError(o.b, <-started)
	o.measureCommand("Remove", "remove", m.Name)
	destroyMembers(o.b, m)

	var old *etcdtest.Member
	o.measureStep("Replace", func() (upgrade.Step, []string) {
		old, m = o.e.Leader(), newMember()
		return etcdutil.Replace{Cluster: o.newCountingCluster(), Old: old.Name, New: describeNewMember(m)}, nil
	}, func() {
		destroyMembers(o.b, old)
		o.voters = append(slices.DeleteFunc(o.voters, func(v *etcdtest.Member) bool { return v == old }), m)
	})
}
