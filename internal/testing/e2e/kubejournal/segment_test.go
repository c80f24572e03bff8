package kubejournal_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
)

func (m managementCluster) listSegments(t *testing.T, journalName string) []corev1.ConfigMap {
	t.Helper()
	list, err := m.configMaps().List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	return slices.DeleteFunc(list.Items, func(c corev1.ConfigMap) bool {
		return !strings.HasPrefix(c.Name, journalName+"-segment-")
	})
}

// meteredTransport counts requests and the bytes of their bodies. It fails those that shouldFail selects.
type meteredTransport struct {
	next                    http.RoundTripper
	requestCount, byteCount atomic.Int64
	shouldFail              func(*http.Request) bool
	// repeatsUpdate replaces the response to the next update with one that makes client-go send it again.
	repeatsUpdate bool
}

func (m *meteredTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	m.requestCount.Add(1)
	m.byteCount.Add(request.ContentLength)
	if m.shouldFail != nil && m.shouldFail(request) {
		return nil, errors.New("the runner was killed")
	}
	response, err := m.next.RoundTrip(request)
	if err == nil && m.repeatsUpdate && request.Method == http.MethodPut {
		m.repeatsUpdate, response.StatusCode = false, http.StatusGatewayTimeout
		response.Header.Set("Retry-After", "0")
	}
	return response, err
}

func installTransport(server *lab.APIServer, j *kubejournal.ConfigMap) *meteredTransport {
	config, transport := server.RESTConfig(), new(meteredTransport)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { transport.next = next; return transport })
	j.Client = kubernetes.NewForConfigOrDie(config)
	return transport
}

// buildRollout returns batches of 50 workers. Each worker has five actions, whose memos do not compress.
func buildRollout(workerCount int, callCount *atomic.Int64) (steps []upgrade.Step) {
	addMemo := func(ctx context.Context, s upgrade.State, call upgrade.StepFunc) (upgrade.Decision, error) {
		d, err := call(ctx, s)
		d.Action.Memo = map[string]string{"uid": rand.Text()}
		return d, err
	}
	var branches [][]upgrade.Step
	for worker := range workerCount {
		var branch []upgrade.Step
		for _, verb := range []string{"cordon", "evict", "configure", "install", "uncordon"} {
			call := upgrade.Func(fmt.Sprintf("worker-%04d: %s", worker, verb), func(context.Context) error {
				callCount.Add(1)
				return nil
			})
			branch = append(branch, upgrade.Wrap(call, addMemo))
		}
		branches = append(branches, branch)
	}
	for batch := range slices.Chunk(branches, 50) {
		steps = append(steps, upgrade.Together{Title: fmt.Sprint("batch ", len(steps)), Lanes: batch, Concurrent: true})
	}
	return steps
}

func TestConfigMap_Segments(t *testing.T) {
	server, m := startManagementCluster(t, lab.APIServerOptions{})

	t.Run("hold 5,000 workers at linear cost", func(t *testing.T) {
		measureCosts := func(workerCount int) (requestCount, byteCount int64) {
			j, callCount := m.newJournal(t, fmt.Sprint("workers-", workerCount)), new(atomic.Int64)
			j.Finalizer = "example.test/run"
			transport := installTransport(server, &j)
			p := upgrade.Pipeline{Journal: j, Steps: append(buildRollout(workerCount, callCount), upgrade.Approval("end"))}
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			p.OnEvent = func(e upgrade.Event) {
				if e.Reason == upgrade.ReasonApprovalRequired {
					cancel()
				}
			}
			expectReason(t, p.Run(ctx), upgrade.ReasonPaused)
			requestCount, byteCount = transport.requestCount.Load(), transport.byteCount.Load()

			status := j.WindDown(t.Context(), p)
			if status.Reason != upgrade.ReasonAborted || callCount.Load() != int64(5*workerCount) {
				t.Fatalf("expected %d calls and an aborted run, got %d and %.300v", 5*workerCount, callCount.Load(), status)
			}
			segments := m.listSegments(t, j.Name)
			hasFinalizer := func(c corev1.ConfigMap) bool { return len(c.Finalizers) > 0 }
			if slices.ContainsFunc(segments, hasFinalizer) || len(segments) == 0 {
				t.Errorf("expected segments without finalizers, got %d segments", len(segments))
			}
			t.Logf("%d workers: %d requests, %d bytes sent, %d segments", workerCount, requestCount, byteCount,
				len(segments))
			testutil.NoError(t, p.ClearEnded(t.Context()))
			if count := len(m.listSegments(t, j.Name)); count > 0 {
				t.Errorf("%d segments are left after ClearEnded", count)
			}
			return requestCount, byteCount
		}
		smallRequests, smallBytes := measureCosts(500)
		if requests, bytes := measureCosts(5000); requests > 12*smallRequests || bytes > 12*smallBytes {
			t.Errorf("ten times the workers cost more than 12 times the requests or bytes")
		}
	})

	generateText := func(size int) string {
		var text strings.Builder
		for text.Len() < size {
			text.WriteString(rand.Text())
		}
		return text.String()
	}
	expectRecord := func(t *testing.T, j kubejournal.ConfigMap, expected string) {
		t.Helper()
		if data, _, err := j.Load(t.Context()); err != nil || string(data) != expected {
			t.Fatalf("expected a record of %d bytes, got %d bytes and error %v", len(expected), len(data), err)
		}
	}

	t.Run("survive a save that conflicts with its own retry", func(t *testing.T) {
		j, second := m.newJournal(t, "retried"), generateText(300<<10)
		revision := mustSave(t, j, generateText(200<<10), "")
		installTransport(server, &j).repeatsUpdate = true
		_, err := j.Save(t.Context(), []byte(second), revision)
		expectReason(t, err, upgrade.ReasonJournalBusy)
		if segments := m.listSegments(t, j.Name); len(segments) < 2 {
			t.Errorf("expected the segments of both records, got %d", len(segments))
		}
		expectRecord(t, j, second)
	})

	t.Run("survive a save that is killed before its commit", func(t *testing.T) {
		j, first, second := m.newJournal(t, "killed"), generateText(200<<10), generateText(2<<20)
		revision, killed := mustSave(t, j, first, ""), j
		installTransport(server, &killed).shouldFail = func(request *http.Request) bool {
			return request.Method == http.MethodPut
		}
		_, err := killed.Save(t.Context(), []byte(second), revision)
		expectReason(t, err, upgrade.ReasonJournalUnavailable)
		expectRecord(t, j, first)
		installTransport(server, &j)
		mustSave(t, j, first+first, revision)
		expectRecord(t, j, first+first)
		if count := len(m.listSegments(t, j.Name)); count != 1 {
			t.Errorf("expected 1 segment, got %d", count)
		}
	})

	t.Run("fail the load if one is missing", func(t *testing.T) {
		j := m.newJournal(t, "missing")
		mustSave(t, j, generateText(200<<10), "")
		testutil.NoError(t, m.configMaps().Delete(t.Context(), m.listSegments(t, j.Name)[0].Name, metav1.DeleteOptions{}))
		_, _, err := j.Load(t.Context())
		expectReason(t, err, upgrade.ReasonJournalDamaged)
	})

	t.Run("leave another ConfigMap of their name unchanged", func(t *testing.T) {
		j, record := m.newJournal(t, "taken"), generateText(200<<10)
		installTransport(server, &j)
		_, err := m.configMaps().Create(t.Context(), &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: "taken-segment-0"},
		}, metav1.CreateOptions{})
		testutil.NoError(t, err)
		mustSave(t, j, record, "")
		expectRecord(t, j, record)
		m.getConfigMap(t, "taken-segment-0")
	})
}
