package etcdsoak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/url"
	"os"
	"sync/atomic"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/syncutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// runnerVariable is the environment variable that holds the [runnerConfig] of a runner process, as JSON.
const runnerVariable = "QUORATE_SOAK_RUNNER"

// runnerConfig describes a process that upgrades etcd, and calls the test over HTTP for each save and each restart.
type runnerConfig struct {
	TestURL, JournalPath, Version string
	Endpoints                     []string
	HasFileLock, UsesTick         bool
	// ClockOffset is added to the process's clock. The response to each save updates it.
	ClockOffset time.Duration
}

// ExecRunner runs the runner and exits, if [RunTakeover] started this process. Call it first in TestMain.
func ExecRunner() {
	text := os.Getenv(runnerVariable)
	if text == "" {
		return
	}
	var r runnerProcess
	err := json.Unmarshal([]byte(text), &r.runnerConfig)
	if err == nil {
		err = r.runPipeline(context.Background())
	}
	log.Printf("the runner ended with: %v", err)
	os.Exit(0)
}

type runnerProcess struct {
	runnerConfig
	clockOffset atomic.Int64
	// proposedAction is the ID of the action whose intent the next save records, or "".
	proposedAction string
}

func (r *runnerProcess) runPipeline(ctx context.Context) error {
	cluster, err := etcdutil.New(etcdutil.Config{Endpoints: r.Endpoints, Timeout: time.Second})
	to, versionErr := skew.ParseEtcd(r.Version)
	if err := errors.Join(err, versionErr); err != nil {
		return err
	}
	step := etcdutil.Upgrade{
		Cluster: cluster, To: to, Available: func(context.Context, etcdutil.Member, skew.Version) error { return nil },
		Restart: func(ctx context.Context, m etcdutil.Member, release skew.Version) error {
			_, err := r.callTest(ctx, "restart",
				url.Values{"member": {m.Name}, "id": {m.ID.String()}, "version": {release.String()}})
			return err
		},
	}
	r.clockOffset.Store(int64(r.ClockOffset))
	ctx = syncutil.WithWallClock(ctx, func() time.Time { return time.Now().Add(time.Duration(r.clockOffset.Load())) })
	pipeline := upgrade.Pipeline{
		Name: "takeover", Journal: r, OnEvent: func(e upgrade.Event) { log.Print(e) },
		Steps: []upgrade.Step{upgrade.Wrap(step,
			func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
				d, err := call(ctx, s)
				r.proposedAction = d.Action.ID
				return d, err
			})},
	}
	if r.HasFileLock {
		pipeline.Journal = lockingJournal{r, upgrade.FileJournal(r.JournalPath)}
	}
	for r.UsesTick {
		status := pipeline.Tick(ctx)
		if status.Phase.Ended() || upgrade.ClassOf(status.Err) == upgrade.NeedsOperator {
			return status.Err
		}
		time.Sleep(min(status.RequeueAfter, 250*time.Millisecond))
	}
	return pipeline.Run(ctx)
}

type lockingJournal struct {
	upgrade.Journal
	upgrade.Locker
}

// Load implements [upgrade.Journal]. Like a ConfigMap, this journal has no lock.
func (r *runnerProcess) Load(ctx context.Context) ([]byte, string, error) {
	return upgrade.FileJournal(r.JournalPath).Load(ctx)
}

// Save implements [upgrade.Journal]. The test may signal the process before it responds.
func (r *runnerProcess) Save(ctx context.Context, data []byte, revision string) (string, error) {
	action := r.proposedAction
	r.proposedAction = ""
	revision, err := upgrade.FileJournal(r.JournalPath).Save(ctx, data, revision)
	if err != nil {
		return "", err
	}
	response, err := r.callTest(ctx, "saved", url.Values{"action": {action}})
	if offset, parseErr := time.ParseDuration(response); parseErr == nil {
		r.clockOffset.Store(int64(offset))
	}
	return revision, err
}

func (r *runnerProcess) callTest(ctx context.Context, method string, query url.Values) (string, error) {
	query.Set("pid", fmt.Sprint(os.Getpid()))
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, r.TestURL+"/"+method+"?"+query.Encode(), nil)
	if err != nil {
		return "", err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = errors.New(string(body))
	}
	return string(body), err
}
