// Package kinetest runs a real kine process for tests, and writes to it as kube-apiserver does.
package kinetest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// SQLite returns the endpoint for the database at path, with the parameters that k3s uses.
func SQLite(path string) string {
	return "sqlite://" + path + "?_journal_mode=WAL&_busy_timeout=30000&_synchronous=NORMAL&_txlock=immediate"
}

// Kine is a running kine process.
type Kine struct {
	// URL is the etcd client endpoint, a Unix socket.
	URL    string
	Client *clientv3.Client
	// Stop kills the process and waits for it to exit. The test's cleanup also calls it.
	Stop func()

	// processCtx ends when the process has exited.
	processCtx context.Context
}

// Start runs kine on a datastore endpoint, and waits until it serves reads.
func Start(tb testing.TB, endpoint string, args ...string) *Kine {
	tb.Helper()
	dir, err := os.MkdirTemp("", "kine") // tb.TempDir exceeds the length limit of a socket path.
	testutil.NoError(tb, err)
	tb.Cleanup(func() { _ = os.RemoveAll(dir) })
	log, err := os.Create(filepath.Join(dir, "log"))
	testutil.NoError(tb, err)
	defer log.Close()

	k := &Kine{URL: "unix://" + filepath.Join(dir, "kine.sock")}
	cmd := exec.Command(testbin.Kine().Path(tb), "--endpoint", endpoint, "--listen-address", k.URL, "--metrics-bind-address", "0")
	cmd.Args = append(cmd.Args, args...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = dir, log, log, testutil.NewParentDeathAttributes()
	testutil.NoError(tb, cmd.Start())
	processCtx, markExited := context.WithCancel(context.Background())
	go func() {
		_ = cmd.Wait()
		markExited()
	}()
	k.processCtx = processCtx
	k.Stop = sync.OnceFunc(func() {
		_ = cmd.Process.Kill()
		<-processCtx.Done()
	})
	tb.Cleanup(k.Stop)

	fastReconnect := grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.2, MaxDelay: 200 * time.Millisecond},
		MinConnectTimeout: time.Minute,
	}
	k.Client, err = clientv3.New(clientv3.Config{
		Endpoints: []string{k.URL}, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{grpc.WithConnectParams(fastReconnect)},
	})
	testutil.NoError(tb, err)
	tb.Cleanup(func() { _ = k.Client.Close() })
	ctx, cancel := context.WithTimeout(processCtx, 2*time.Minute)
	defer cancel()
	if _, err := k.Client.Get(ctx, "/registry/health"); err != nil {
		output, _ := os.ReadFile(log.Name())
		tb.Fatalf("kine is not ready: %v\n%s", err, output)
	}
	return k
}

// Put creates or updates a key, and returns its new revision.
func (k *Kine) Put(ctx context.Context, key, value string) (int64, error) {
	current, err := k.Client.Get(ctx, key)
	if err != nil {
		return 0, err
	}
	var revision int64
	var elseOps []clientv3.Op
	if len(current.Kvs) > 0 {
		revision, elseOps = current.Kvs[0].ModRevision, []clientv3.Op{clientv3.OpGet(key)}
	}
	result, err := k.Client.Txn(ctx).If(clientv3.Compare(clientv3.ModRevision(key), "=", revision)).
		Then(clientv3.OpPut(key, value)).Else(elseOps...).Commit()
	if err != nil {
		return 0, err
	}
	if !result.Succeeded {
		return 0, fmt.Errorf("conflict: %s was modified concurrently", key)
	}
	return result.Header.Revision, nil
}

// MustPut calls Put, and fails the test on an error.
func (k *Kine) MustPut(tb testing.TB, key, value string) int64 {
	tb.Helper()
	revision, err := k.Put(tb.Context(), key, value)
	testutil.NoError(tb, err)
	return revision
}

// StartWrites updates ten keys continuously until stop is called. It returns after the first write.
func (k *Kine) StartWrites(tb testing.TB) (stop func()) {
	tb.Helper()
	k.MustPut(tb, "/churn/0", "first")
	stopCtx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := 0; stopCtx.Err() == nil; i++ {
			if _, err := k.Put(context.Background(), fmt.Sprint("/churn/", i%10), fmt.Sprint(i)); err != nil {
				tb.Errorf("writing to kine: %v", err)
				return
			}
		}
	}()
	stop = func() { cancel(); <-done }
	tb.Cleanup(stop)
	return stop
}

// List returns the revisions, lease and value of each key under /registry/ at revision, or at the latest revision if it is 0.
func (k *Kine) List(tb testing.TB, revision int64) map[string]string {
	tb.Helper()
	result, err := k.Client.Get(tb.Context(), "/registry/", clientv3.WithPrefix(), clientv3.WithRev(revision))
	testutil.NoError(tb, err)
	keys := map[string]string{}
	for _, kv := range result.Kvs {
		var lease string
		if kv.Lease != 0 {
			lease = fmt.Sprint(", lease ", kv.Lease)
		}
		keys[string(kv.Key)] = fmt.Sprintf("created %d, modified %d%s: %q", kv.CreateRevision, kv.ModRevision, lease, kv.Value)
	}
	return keys
}
