package testbin_test

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/quorate-go/quorate/internal/testing/testbin"
)

func TestEtcd_BuildsPinnedRelease(t *testing.T) {
	out, err := exec.Command(testbin.Etcd(testbin.Etcd36).Path(t), "--version").Output()
	if err != nil || !strings.Contains(string(out), "etcd Version: "+testbin.Etcd36) {
		t.Errorf("etcd --version = %q, %v", out, err)
	}
}

func TestBuild_NamesUnknownRelease(t *testing.T) {
	if _, err := testbin.Etcd("2.0.0").Build(t.Context()); err == nil || !strings.Contains(err.Error(), "etcd-2.0.0") {
		t.Errorf("Build = %v, expected an error that names the module", err)
	}
}

func TestCached_CreatesOnceAndDiscardsFailure(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	t.Setenv("HOME", t.TempDir())
	broken := errors.New("broken")
	if _, err := testbin.Cached("thing", func(staged string) error {
		return errors.Join(os.WriteFile(staged, []byte("half"), 0o600), broken)
	}); !errors.Is(err, broken) {
		t.Fatalf("Cached = %v, expected %v", err, broken)
	}
	var calls atomic.Int32
	var group errgroup.Group
	for range 8 {
		group.Go(func() error {
			_, err := testbin.Cached("thing", func(staged string) error {
				calls.Add(1)
				return os.WriteFile(staged, []byte("whole"), 0o600)
			})
			return err
		})
	}
	if err := group.Wait(); err != nil || calls.Load() != 1 {
		t.Errorf("created %d times with error %v, expected once", calls.Load(), err)
	}
}
