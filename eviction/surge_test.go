package eviction

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestSurgeBatch_ReleasesOnlyAfterEvictions(t *testing.T) {
	newPods := func(names ...string) (pods []*corev1.Pod) {
		for _, name := range names {
			pods = append(pods, &corev1.Pod{Name: name})
		}
		return pods
	}
	errRefused := errors.New("refused")
	for name, c := range map[string]struct {
		headroom      int
		toEvict       []string
		expectedCalls []string
		expectedErr   error
	}{
		"headroom":    {1, []string{"a"}, []string{"release x", "evict a", "release y"}, nil},
		"no headroom": {-1, []string{"a", "b"}, []string{"evict a", "evict b", "release x"}, nil},
		"conflict":    {0, []string{"slow", "b"}, []string{"evict b", "release x", "evict slow", "release y"}, nil},
		"failure":     {0, []string{"refused", "b"}, nil, errRefused},
	} {
		synctest.Test(t, func(t *testing.T) {
			var mu sync.Mutex
			var calls []string
			newCall := func(verb string) func(*corev1.Pod) error {
				return func(pod *corev1.Pod) error {
					switch pod.Name {
					case "slow":
						time.Sleep(500 * time.Millisecond)
					case "refused":
						return errRefused
					}
					mu.Lock()
					defer mu.Unlock()
					calls = append(calls, verb+" "+pod.Name)
					return nil
				}
			}
			batch := surgeBatch{toEvict: newPods(c.toEvict...), toRelease: newPods("x", "y", "z"), headroom: c.headroom}
			if err := batch.run(newCall("evict"), newCall("release")); !errors.Is(err, c.expectedErr) {
				t.Errorf("%s: got %v, expected %v", name, err, c.expectedErr)
			}
			testutil.ExpectEqual(t, name, c.expectedCalls, calls)
		})
	}
}
