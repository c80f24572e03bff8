package kubeadm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes/fake"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// fakeWorker is a machine whose reboot takes effect only after several reads of its boot ID, as with a cloud's API.
type fakeWorker struct {
	host.Host
	t      *testing.T
	client *fake.Clientset
	// startErr is the result of the hook. If isStuck is set, the machine never goes down.
	startErr error
	isStuck  bool

	startCount, bootCount, remainingReads int
	hasMarker                             bool
}

func newFakeWorker(t *testing.T) *fakeWorker {
	return &fakeWorker{t: t, client: fake.NewSimpleClientset(nodetest.NewNode("w1", corev1.ConditionTrue), nodetest.NewLease("w1", time.Unix(0, 0)))}
}

func (w *fakeWorker) fetchNode() *corev1.Node {
	return testutil.Must(w.client.CoreV1().Nodes().Get(w.t.Context(), "w1", metav1.GetOptions{}))
}

func (w *fakeWorker) listSteps() []upgrade.Step {
	start := func(context.Context, Machine) error {
		if !eviction.IsRebooting(w.fetchNode(), time.Now()) {
			w.t.Error("the node is not marked at its reboot")
		}
		w.startCount, w.remainingReads = w.startCount+1, 4
		return w.startErr
	}
	return nodeReboot{Reboot{Rolling: Rolling{Client: w.client}, Start: start, TimeLimit: time.Hour}, Machine{"w1", w}, false}.listSteps()
}

func (w *fakeWorker) Run(ctx context.Context, command host.Command) ([]byte, error) {
	if command.Path == "date" {
		return []byte("0"), nil
	}
	if w.remainingReads--; w.remainingReads == 0 && !w.isStuck {
		w.bootCount, w.hasMarker = w.bootCount+1, false
		node := w.fetchNode()
		node.Status.NodeInfo.BootID = fmt.Sprint(w.bootCount)
		testutil.Must(w.client.CoreV1().Nodes().Update(ctx, node, metav1.UpdateOptions{}))
	}
	return fmt.Append(nil, w.bootCount), nil
}

func (w *fakeWorker) WriteFile(context.Context, string, io.Reader, host.WriteOptions) error {
	w.hasMarker = true
	return nil
}

func (w *fakeWorker) Stat(context.Context, string) (host.File, error) {
	if !w.hasMarker {
		return host.File{}, fs.ErrNotExist
	}
	return host.File{}, nil
}

func TestNodeReboot_StartsOnceAfterEveryCrash(t *testing.T) {
	for name, startErr := range map[string]error{"hook returns": nil, "connection is lost": io.ErrUnexpectedEOF} {
		t.Run(name, func(t *testing.T) {
			steptest.Run(t, func(t *testing.T) steptest.World {
				w := newFakeWorker(t)
				w.startErr = startErr
				return steptest.World{Steps: w.listSteps, Done: func(t *testing.T) {
					testutil.ExpectEqual(t, "the calls and the boots", []int{1, 1}, []int{w.startCount, w.bootCount})
					testutil.ExpectEqual(t, "the mark", "", w.fetchNode().Annotations[eviction.RebootAnnotation])
				}}
			})
		})
	}
}

func TestNodeReboot_FailedHookHaltsAndIsNotRepeated(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newFakeWorker(t)
		w.startErr, w.isStuck = errors.New("permission denied"), true
		pipeline := upgrade.Pipeline{Steps: w.listSteps(), Journal: new(upgrade.MemoryJournal)}
		for range 2 {
			if err := pipeline.Run(t.Context()); !errors.Is(err, ReasonNodeNotReturned) || upgrade.ClassOf(err) != upgrade.NeedsOperator {
				t.Fatalf("got %v", err)
			}
		}
		w.isStuck, w.remainingReads = false, 1 // The operator reboots the machine.
		testutil.NoError(t, pipeline.Run(t.Context()))
		testutil.ExpectEqual(t, "the calls", 1, w.startCount)
	})
}

// observedJournal calls onSave before each save.
type observedJournal struct {
	upgrade.Journal
	onSave func(data []byte)
}

func (j observedJournal) Save(ctx context.Context, data []byte, revision string) (string, error) {
	j.onSave(data)
	return j.Journal.Save(ctx, data, revision)
}

func TestNodeReboot_KillAfterMarkerHaltsEarly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newFakeWorker(t)
		w.isStuck = true
		// recordAtKill is the last record before the marker, which a runner that is killed after it leaves behind.
		var recordAtKill []byte
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		first := upgrade.Pipeline{Steps: w.listSteps(), Journal: observedJournal{new(upgrade.MemoryJournal), func(data []byte) {
			if w.hasMarker {
				cancel()
			} else {
				recordAtKill = slices.Clone(data)
			}
		}}}
		if err := first.Run(ctx); !errors.Is(err, upgrade.ReasonPaused) {
			t.Fatalf("got %v, expected a pause", err)
		}
		journal := new(upgrade.MemoryJournal)
		testutil.Must(journal.Save(t.Context(), recordAtKill, ""))
		err := upgrade.Pipeline{Steps: w.listSteps(), Journal: journal}.Run(t.Context())
		if !errors.Is(err, ReasonNodeNotReturned) || !strings.Contains(err.Error(), "within "+failedStartTimeout.String()) {
			t.Errorf("got %v, expected a halt after %s", err, failedStartTimeout)
		}
		testutil.ExpectEqual(t, "the calls", 1, w.startCount)
	})
}
