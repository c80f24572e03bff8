package backup_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"sync/atomic"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/backup"
)

// processVariable is the environment variable that holds the processConfig of a child process, as JSON.
const processVariable = "QUORATE_BACKUP_PROCESS"

func TestMain(m *testing.M) {
	if text := os.Getenv(processVariable); text != "" {
		var config processConfig
		if err := json.Unmarshal([]byte(text), &config); err != nil {
			log.Fatal(err)
		}
		if err := config.run(context.Background()); err != nil {
			log.Fatal(err)
		}
		return
	}
	if flag.Parse(); flag.Lookup("test.bench").Value.String() == "" {
		backup.SetMinSpoolCompactionSize(1 << 10)
	}
	os.Exit(m.Run())
}

// processConfig describes a process that exports to ExportPath if that is set, and otherwise runs a writer.
type processConfig struct {
	Directory, Identity, ExportPath string
	Endpoints                       []string
	// FaultPath is a file whose content, if it exists, is a fault of the store.
	FaultPath                                                   string
	FlushInterval, BaseInterval, RefreshInterval, TakeoverDelay time.Duration
}

// processStatus is a line of a writer process's output.
type processStatus struct {
	backup.Status
	Error string
	// SyncTime is the time before which every acknowledged write is durable.
	SyncTime time.Time
}

func (c processConfig) run(ctx context.Context) error {
	identity, err := age.ParseX25519Identity(c.Identity)
	if err != nil {
		return err
	}
	store := controlledStore{archive.Directory(c.Directory), c.FaultPath}
	if c.ExportPath != "" {
		a := archive.Archive{Store: store, Identities: []age.Identity{identity}}
		_, err := backup.ExportFile(ctx, a, archive.Target{}, c.ExportPath)
		return err
	}
	cluster, err := etcdutil.New(etcdutil.Config{Endpoints: c.Endpoints})
	if err != nil {
		return err
	}
	previousTime := time.Now()
	return backup.Writer{
		Source: backup.Etcd(cluster), Store: store, Recipients: []age.Recipient{identity.Recipient()},
		FlushInterval: c.FlushInterval, BaseInterval: c.BaseInterval, RefreshInterval: c.RefreshInterval,
		TakeoverDelay: c.TakeoverDelay,
		OnStatus: func(status backup.Status) {
			// Lag was computed after the previous call, so this is a lower bound even if the process was suspended.
			line := processStatus{Status: status, Error: fmt.Sprint(status.Err), SyncTime: previousTime.Add(-status.Lag)}
			_ = json.NewEncoder(os.Stdout).Encode(line)
			previousTime = time.Now()
		},
	}.Run(ctx)
}

// The contents of processConfig.FaultPath.
const (
	storeLosesRequests  = "requests"
	storeLosesResponses = "responses"
)

// controlledStore fails Create according to the file at faultPath.
type controlledStore struct {
	archive.Directory
	faultPath string
}

func (s controlledStore) Create(ctx context.Context, name string, content io.Reader) error {
	switch fault, _ := os.ReadFile(s.faultPath); string(fault) {
	case storeLosesRequests:
		return errOutage
	case storeLosesResponses:
		_ = s.Directory.Create(ctx, name, content)
		return errOutage
	}
	return s.Directory.Create(ctx, name, content)
}

func (f *etcdFixture) newProcessConfig() processConfig {
	return processConfig{Directory: string(f.store.Directory), Identity: f.identity.String(), Endpoints: f.etcd.Endpoints()}
}

func (c processConfig) newCommand(tb testing.TB) *exec.Cmd {
	cmd := exec.CommandContext(tb.Context(), testutil.Must(os.Executable()))
	cmd.Env = append(os.Environ(), processVariable+"="+string(testutil.Must(json.Marshal(c))))
	cmd.SysProcAttr = testutil.NewParentDeathAttributes()
	return cmd
}

// writerProcess is a writer in a child process.
type writerProcess struct {
	testing.TB
	process *os.Process
	status  atomic.Pointer[processStatus]
	// exited is closed when the process has exited. otherOutput then has the lines that are not a status.
	exited      chan struct{}
	otherOutput string
}

func startWriterProcess(tb testing.TB, config processConfig) *writerProcess {
	cmd := config.newCommand(tb)
	output := testutil.Must(cmd.StdoutPipe())
	cmd.Stderr = cmd.Stdout
	testutil.NoError(tb, cmd.Start())
	p := &writerProcess{TB: tb, process: cmd.Process, exited: make(chan struct{})}
	p.status.Store(&processStatus{})
	go func() {
		defer close(p.exited)
		for lines := bufio.NewScanner(output); lines.Scan(); {
			if status := new(processStatus); json.Unmarshal(lines.Bytes(), status) == nil {
				p.status.Store(status)
			} else {
				p.otherOutput += lines.Text() + "\n"
			}
		}
		_ = cmd.Wait() // Tests kill writers.
	}()
	tb.Cleanup(p.kill)
	return p
}

func (p *writerProcess) kill() {
	_ = p.process.Kill()
	<-p.exited
}

var errStillRunning = errors.New("the writer is still running")

func (p *writerProcess) checkExited(context.Context) error {
	select {
	case <-p.exited:
		return nil
	default:
		return errStillRunning
	}
}

// waitForSync waits until the writer reports that every write before this call is durable.
func (p *writerProcess) waitForSync() (status processStatus) {
	p.Helper()
	start := time.Now()
	etcdtest.WaitUntil(p, "the writer to catch up", func(ctx context.Context) error {
		if p.checkExited(ctx) == nil {
			p.Fatalf("the writer has exited:\n%s", p.otherOutput)
		}
		if status = *p.status.Load(); !status.SyncTime.After(start) || status.Lineage == 0 {
			return fmt.Errorf("status is %+v", status)
		}
		return nil
	})
	return status
}
