package etcdsoak

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// The faults of a runner process.
const (
	faultKill         = "SIGKILL"
	faultPause        = "SIGSTOP, and a second runner"
	faultSecondRunner = "second runner"
	faultReplace      = "SIGSTOP after an intent, until replaced"
	faultBreakLock    = "SIGSTOP after an intent, until the lock is broken"
)

const (
	// leaseExpiry exceeds every action's timeout. The runners' clock advances by it instead of waiting.
	leaseExpiry     = 20 * time.Minute
	takeoverTimeout = 5 * time.Minute
)

// takeoverSchedule injects faults into the runner processes that upgrade one cluster.
// Only the test's goroutine accesses its fields. Other goroutines use runOnTestGoroutine.
type takeoverSchedule struct {
	*environment
	config runnerConfig
	calls  chan func()

	// pendingFaults are injected in order, each at a random save.
	pendingFaults, injectedFaults []string
	runners                       map[int]*os.Process
	// stalled is a runner that is stopped between an intent and its action.
	stalled       *os.Process
	stalledAction string
	// restarting is the member that a runner has stopped, and not yet started.
	restarting *etcdtest.Member
}

// RunTakeover runs one schedule in which separate runner processes upgrade three members. The runners share a journal,
// and are killed, suspended and replaced. TestMain must call [ExecRunner].
func RunTakeover(t *testing.T, r *rand.Rand) soak.Report {
	versions := pickRandom(r, [2]string{testbin.Etcd35, testbin.Etcd36}, [2]string{testbin.Etcd36, testbin.Etcd37})
	k := &takeoverSchedule{calls: make(chan func()), runners: map[int]*os.Process{}}
	k.environment = startEnvironment(t, r, etcdtest.Options{Size: 3, Version: versions[0]}, nil, false)
	server := httptest.NewServer(k)
	t.Cleanup(server.Close)
	k.config = runnerConfig{
		TestURL: server.URL, JournalPath: filepath.Join(t.TempDir(), "journal"), Version: versions[1],
		Endpoints: k.Endpoints(), HasFileLock: r.IntN(4) == 0, UsesTick: r.IntN(2) == 0,
	}
	for range 1 + r.IntN(2) {
		fault := pickRandom(r, faultKill, faultKill, faultPause, faultSecondRunner, faultReplace, faultReplace, faultBreakLock)
		k.pendingFaults = append(k.pendingFaults, fault)
	}
	t.Logf("file lock: %t; by Tick: %t; faults: %q", k.config.HasFileLock, k.config.UsesTick, k.pendingFaults)
	k.startLoad()

	if err := k.runUntilEnded(); err != nil {
		t.Fatalf("the run failed although no server had a fault: %v", err)
	}
	k.checkVoters(nil, k.initialMembers)
	for _, m := range k.initialMembers {
		if version := k.fetchStatus(m).Version; version != versions[1] {
			t.Errorf("%s runs %s, expected %s", m.Name, version, versions[1])
		}
	}
	return soak.Report{Result: upgrade.ReasonSucceeded, Faults: k.injectedFaults, Steps: []string{"etcdutil.Upgrade"}}
}

// runUntilEnded starts a runner whenever none is running, and returns the result in the journal.
func (k *takeoverSchedule) runUntilEnded() *upgrade.Error {
	timeout := time.After(takeoverTimeout)
	for !k.t.Failed() {
		if len(k.runners) == 0 || len(k.runners) == 1 && k.stalled != nil {
			run, err := upgrade.Inspect(k.t.Context(), upgrade.FileJournal(k.config.JournalPath))
			switch hasEnded := err == nil && run.Phase.Ended(); {
			case hasEnded && k.stalled == nil:
				return run.Failure
			case hasEnded || k.stalled != nil && k.config.HasFileLock && err == nil:
				k.resumeStalled()
			default:
				k.config.ClockOffset += leaseExpiry
				k.startRunner()
			}
		}
		select {
		case call := <-k.calls:
			call()
		case <-timeout:
			k.t.Fatalf("the run did not end within %s", takeoverTimeout)
		}
	}
	k.t.FailNow()
	return nil
}

// runOnTestGoroutine runs f on the test's goroutine and waits for it, unless the test has ended.
func (k *takeoverSchedule) runOnTestGoroutine(f func()) {
	done := make(chan struct{})
	select {
	case k.calls <- func() { defer close(done); f() }:
		<-done
	case <-k.t.Context().Done():
	}
}

func (k *takeoverSchedule) startRunner() {
	config, err := json.Marshal(k.config)
	testutil.NoError(k.t, err)
	var output bytes.Buffer
	cmd := exec.CommandContext(k.t.Context(), os.Args[0])
	cmd.Env, cmd.Stderr = append(cmd.Environ(), runnerVariable+"="+string(config)), &output
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	testutil.NoError(k.t, cmd.Start())
	k.runners[cmd.Process.Pid] = cmd.Process
	var waiter sync.WaitGroup
	waiter.Go(func() {
		err := cmd.Wait()
		if k.t.Logf("runner %d (%v):\n%s", cmd.Process.Pid, err, &output); cmd.ProcessState.ExitCode() > 0 {
			k.t.Errorf("runner %d has crashed", cmd.Process.Pid)
		}
		k.runOnTestGoroutine(func() { delete(k.runners, cmd.Process.Pid) })
	})
	k.t.Cleanup(waiter.Wait)
}

func (k *takeoverSchedule) resumeStalled() {
	if k.stalled != nil {
		testutil.NoError(k.t, k.stalled.Signal(syscall.SIGCONT))
		k.stalled = nil
	}
}

// ServeHTTP handles the runners' /saved and /restart requests.
func (k *takeoverSchedule) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	query := request.URL.Query()
	if request.URL.Path == "/saved" {
		pid, _ := strconv.Atoi(query.Get("pid"))
		k.runOnTestGoroutine(func() {
			k.injectFault(k.runners[pid], query.Get("action"))
			fmt.Fprint(w, k.config.ClockOffset)
		})
		return
	}
	m, downtime := k.Member(query.Get("member")), 50*time.Millisecond
	k.runOnTestGoroutine(func() {
		if k.stopMember(m); k.stalled != nil && !strings.HasSuffix(k.stalledAction, query.Get("id")) {
			// Resume the stalled runner while another member is stopped, when its action would lose the quorum.
			k.resumeStalled()
			downtime = time.Second
		}
	})
	select {
	case <-request.Context().Done(): // The hook ends with its runner, and leaves the member stopped.
	case <-time.After(downtime):
		k.runOnTestGoroutine(func() {
			k.withMutex(func() { m.Version = query.Get("version"); testutil.NoError(k.t, m.Launch(k.t.Context())) })
		})
	}
	k.runOnTestGoroutine(func() { k.restarting = nil })
}

// stopMember checks the invariants of a restart, and begins it.
func (k *takeoverSchedule) stopMember(m *etcdtest.Member) {
	if k.restarting != nil {
		k.t.Errorf("a stale runner has acted: %s is stopped while the restart of %s is in flight", m.Name, k.restarting.Name)
	}
	k.restarting = m
	k.withMutex(func() {
		for _, other := range k.initialMembers {
			if other != m && !other.Running() {
				k.t.Errorf("quorum lost through the library: %s is stopped while %s is down", m.Name, other.Name)
			}
		}
		k.killMember(m)
	})
}

// injectFault may inject the next fault into a runner that has just saved its journal. action is the ID of the intent
// in that save, or "".
func (k *takeoverSchedule) injectFault(runner *os.Process, action string) {
	if len(k.pendingFaults) == 0 || len(k.runners) > 1 || runner == nil {
		return
	}
	fault := k.pendingFaults[0]
	needsIntent := fault == faultReplace || fault == faultBreakLock
	if needsIntent && !strings.HasPrefix(action, "restart") || !needsIntent && k.r.IntN(3) > 0 {
		return
	}
	k.t.Logf("FAULT of runner %d: %s", runner.Pid, fault)
	k.pendingFaults, k.injectedFaults = k.pendingFaults[1:], append(k.injectedFaults, fault)
	// A signal to a runner that has exited fails, and is then not needed.
	schedule := func(delay time.Duration, f func()) { time.AfterFunc(delay, func() { k.runOnTestGoroutine(f) }) }
	delay := time.Duration(k.r.IntN(100)) * time.Millisecond
	switch fault {
	case faultKill:
		schedule(delay, func() { _ = runner.Kill() })
	case faultSecondRunner:
		k.startRunner()
	case faultPause:
		schedule(delay, func() { _ = runner.Signal(syscall.SIGSTOP); k.startRunner() })
		schedule(delay+time.Duration(500+k.r.IntN(2500))*time.Millisecond, func() { _ = runner.Signal(syscall.SIGCONT) })
	default:
		testutil.NoError(k.t, runner.Signal(syscall.SIGSTOP))
		k.stalled, k.stalledAction = runner, action
		if fault == faultBreakLock {
			k.breakLock(k.t)
			k.config.JournalPath += ".new"
		}
	}
}
