package etcdsoak

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// NewSnapshotSetup returns a setup in which a run locks a three-member cluster, transfers the leadership and overwrites
// an earlier snapshot. If disk is not nil, the snapshot's disk can fill up.
func NewSnapshotSetup(disk DiskFactory) func(*testing.T, *rand.Rand) soak.Fixture {
	return func(t *testing.T, r *rand.Rand) soak.Fixture {
		s := newEnvironment(t, r, etcdtest.Options{Size: 3}, nil)
		dir := t.TempDir()
		var reasons []upgrade.Reason
		if disk != nil {
			var fill func() func()
			dir, fill = disk(t)
			s.diskFillers, reasons = append(s.diskFillers, fill), append(reasons, etcdutil.ReasonSnapshotNotSaved)
		}
		path := filepath.Join(dir, "backups", "etcd.db")
		s.FragmentDatabases(2) // Lengthen the stream, so that a fault can occur during it.
		s.saveSnapshot(path)
		previousRevision, acknowledged := s.readSnapshotRevision(path), s.putKey("key")
		fixture := s.addCompetingRunFault(s.newFixture(4, func(c *etcdutil.Cluster) []upgrade.Step {
			return []upgrade.Step{
				etcdutil.Lock{Cluster: c}, etcdutil.MoveLeader{Cluster: c},
				etcdutil.Snapshot{Cluster: c, Path: path, Replace: true},
			}
		}, func(err error) {
			s.checkVoters(err, s.initialMembers)
			if actual := s.readSnapshotRevision(path); actual < acknowledged && (err == nil || actual != previousRevision) {
				t.Errorf("the snapshot lacks acknowledged writes: got revision %d, expected at least %d", actual, acknowledged)
			}
			if diff := cmp.Diff([]string{"etcd.db"}, listFileNames(t, filepath.Dir(path))); diff != "" {
				t.Errorf("files are left behind:\n%s", diff)
			}
		}, reasons...))
		return s.addLossFault(pickRandom(r, s.initialMembers...), fixture)
	}
}

// saveSnapshot saves a snapshot with etcdctl.
func (s *environment) saveSnapshot(path string) {
	testutil.NoError(s.t, os.MkdirAll(filepath.Dir(path), 0o700))
	m := s.initialMembers[0]
	m.WaitUntilReady()
	args := []string{"snapshot", "save", path, "--endpoints=" + m.ClientURL, "--dial-timeout=1m"}
	if s.PKI != nil {
		args = append(args, "--cacert="+s.PKI.CA, "--cert="+s.PKI.Cert, "--key="+s.PKI.Key)
	}
	s.runProgram(testbin.Etcdctl(m.Version), args...)
}

// readSnapshotRevision verifies a snapshot with etcdutl, and returns its revision.
func (s *environment) readSnapshotRevision(path string) int64 {
	var status struct{ Revision int64 }
	output := s.runProgram(testbin.Etcdutl(testbin.Etcd37), "snapshot", "status", path, "-w=json")
	testutil.NoError(s.t, json.Unmarshal(output, &status))
	return status.Revision
}

func (s *environment) runProgram(program testbin.Program, args ...string) []byte {
	out, err := exec.CommandContext(s.t.Context(), program.Path(s.t), args...).Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		s.t.Fatalf("%s: %v: %s", args, err, exit.Stderr)
	}
	testutil.NoError(s.t, err)
	return out
}

func (s *environment) putKey(key string) (revision int64) {
	s.callAnyMember("a write", func(ctx context.Context, client *clientv3.Client) error {
		resp, err := client.Put(ctx, key, "value")
		if err == nil {
			revision = resp.Header.Revision
		}
		return err
	})
	return revision
}

func listFileNames(t *testing.T, dir string) (names []string) {
	entries, err := os.ReadDir(dir)
	testutil.NoError(t, err)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}
