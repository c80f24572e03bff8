package nodes

import (
	"context"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	admissionv1 "k8s.io/api/admission/v1"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// TestDrain_Controllers drains nodes under a real controller manager and scheduler.
// The subtests run in sequence, because a webhook applies to all of them.
func TestDrain_Controllers(t *testing.T) {
	t.Parallel()
	s := startSimulatedCluster(t, "--node-monitor-grace-period=1h")
	drain := s.installExample(t, "drain")

	t.Run("a budget without a scale subresource is rejected with the controller's message", func(t *testing.T) {
		s.addKubelet(t, "unscalable")
		spec := newPodTemplate("vm")
		spec.Spec.RestartPolicy = corev1.RestartPolicyNever
		job := create(t, s.BatchV1().Jobs("default").Create, &batchv1.Job{
			ObjectMeta: newObjectMeta("vm"), Spec: batchv1.JobSpec{Template: spec},
		})
		pod := &corev1.Pod{ObjectMeta: newObjectMeta("vm"), Spec: spec.Spec}
		pod.Labels, pod.OwnerReferences = spec.Labels, []metav1.OwnerReference{
			*metav1.NewControllerRef(job, batchv1.SchemeGroupVersion.WithKind("Job")),
		}
		s.allowScheduling(t, "vm", "unscalable")
		create(t, s.CoreV1().Pods("default").Create, pod)
		s.waitForReadyPods(t, "vm", 1, "unscalable")
		s.createBudget(t, "vm", "vm", 1)
		s.waitForFinding(t, "unscalable", eviction.ReasonBudgetNeverAllows)
		expectContains(t, drain.run(t, 1, "unscalable"), "budget default/vm", "jobs.batch does not implement the scale subresource")
		s.expectCordoned(t, "unscalable", false)
	})

	t.Run("the result names the pods that can return", func(t *testing.T) {
		s.addKubelet(t, "selected")
		s.createDeployment(t, "tolerant", "selected", 1, func(d *appsv1.DeploymentSpec) {
			d.Template.Spec.Tolerations = []corev1.Toleration{{Operator: corev1.TolerationOpExists}}
		})
		s.createDeployment(t, "pinned", "selected", 1, func(d *appsv1.DeploymentSpec) { d.Template.Spec.NodeName = "selected" })
		s.createDeployment(t, "plain", "selected", 1)
		names := map[string]string{}
		for _, app := range []string{"tolerant", "pinned", "plain"} {
			s.waitForReadyPods(t, app, 1, "selected")
			pods, err := s.listPods(t.Context(), app)
			testutil.NoError(t, err)
			names[app] = "default/" + pods[0].Name
		}
		expected := "off the node: " + names["pinned"] + ", " + names["tolerant"]
		findings, err := eviction.CheckDrains(t.Context(), s, []string{"selected"}, eviction.DrainOptions{})
		if err != nil || len(findings) != 1 || findings[0].Reason != eviction.ReasonPodsMayReturn ||
			!strings.HasSuffix(findings[0].Message, expected) {
			t.Errorf("CheckDrains = %v, %v; expected a warning that ends in %q", findings, err, expected)
		}
		expectContains(t, drain.run(t, 0, "selected"), expected+"\n")
	})

	for node, c := range map[string]struct {
		isAllowed bool
		resources []string
		args      []string
	}{
		"webhook-allows": {isAllowed: true, resources: []string{"pods/eviction"}},
		"webhook-denies": {resources: []string{"pods/eviction"}},
		"policy-engine":  {isAllowed: true, resources: []string{"pods/eviction", "pods/exec"}, args: []string{"--wait-for-budgets"}},
	} {
		t.Run("a webhook moves a pod whose budget never allows an eviction: "+node, func(t *testing.T) {
			s.addKubelet(t, node)
			s.addKubelet(t, node+"-target")
			s.createDeployment(t, node, node, 1)
			s.waitForReadyPods(t, node, 1, node)
			s.allowScheduling(t, node, node+"-target")
			s.createBudget(t, node, node, 0)
			s.waitForFinding(t, node, eviction.ReasonBudgetNeverAllows)
			expectContains(t, drain.run(t, 1, node), "BudgetNeverAllows", "--wait-for-budgets")

			requestCount := s.startEvictionWebhook(t, node, c.isAllowed, c.resources)
			if len(c.args) == 0 {
				drain.run(t, 0, "--dry-run", node)
			} else {
				drain.run(t, 1, node)
			}
			if requestCount.Load() != 0 {
				t.Fatal("a dry run or a rejected drain requested an eviction")
			}
			expectContains(t, drain.run(t, 0, append(c.args, node)...), "node "+node+" is drained")
			s.waitForReadyPods(t, node, 1, node+"-target")
		})
	}

	t.Run("the cordon of two runs without a name stays until both have ended", func(t *testing.T) {
		s.addKubelet(t, "shared")
		newSteps := func(work func(context.Context) error) []upgrade.Step {
			return []upgrade.Step{
				eviction.Drain{Client: s, Node: "shared"}, upgrade.Func("work", work),
				eviction.Uncordon{Client: s, Node: "shared"},
			}
		}
		for _, firstToEnd := range []int{0, 1} {
			var finishers [2]func()
			for i := range finishers {
				working, release, result := make(chan struct{}), make(chan struct{}), make(chan error, 1)
				go func() {
					result <- upgrade.Run(t.Context(), newSteps(func(context.Context) error { close(working); <-release; return nil })...)
				}()
				select {
				case <-working:
				case err := <-result:
					t.Fatalf("run %d ended before its work: %v", i, err)
				}
				finishers[i] = func() { close(release); testutil.NoError(t, <-result) }
			}
			finishers[firstToEnd]()
			s.expectCordoned(t, "shared", true)
			finishers[1-firstToEnd]()
			s.expectCordoned(t, "shared", false)
			if annotations := s.getNode(t, "shared").Annotations; len(annotations) != 1 {
				t.Errorf("annotations = %v, expected only the kubelet's", annotations)
			}
		}
	})

	t.Run("among many attachments a drain waits for its own, and lists one page", func(t *testing.T) {
		s.addKubelet(t, "stateful")
		s.createStatefulSet(t, "store", "stateful")
		s.waitForReadyPods(t, "store", 1, "stateful")
		attachments := s.StorageV1().VolumeAttachments()
		own, err := attachments.List(t.Context(), metav1.ListOptions{})
		testutil.NoError(t, err)
		for i := range 201 {
			name := fmt.Sprint("a-", i) // These sort before the node's own.
			create(t, attachments.Create, &storagev1.VolumeAttachment{Name: name, Spec: storagev1.VolumeAttachmentSpec{
				Attacher: driverName, NodeName: "elsewhere", Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &name},
			}})
		}
		s.isDetachBlocked.Store(true)
		client := s.newInterceptingClient(func(r *http.Request) {
			if strings.HasSuffix(r.URL.Path, "/volumeattachments") && r.URL.RawQuery == "" {
				t.Error("the drain listed all VolumeAttachments")
			}
		})
		p := upgrade.Pipeline{Journal: new(upgrade.MemoryJournal), Steps: []upgrade.Step{eviction.Drain{Client: client, Node: "stateful"}}}
		lab.WaitUntil(t, "the volume to leave the node's status", func(ctx context.Context) error {
			status := p.Tick(ctx)
			attachment, err := attachments.Get(ctx, own.Items[0].Name, metav1.GetOptions{})
			if err == nil && (attachment.DeletionTimestamp == nil || len(s.getNode(t, "stateful").Status.VolumesAttached) > 0) {
				return fmt.Errorf("the drain is at %+v", status)
			}
			return err
		})
		if status := p.Tick(t.Context()); status.Reason != nodehealth.ReasonVolumeAttached {
			t.Errorf("before the detachment: got %+v, expected a wait", status)
		}
		s.isDetachBlocked.Store(false)
		testutil.NoError(t, p.Run(t.Context()))
	})
}

// startEvictionWebhook registers a webhook that deletes each pod whose eviction is requested, as an operator would.
// It returns the number of those requests.
func (s *simulatedCluster) startEvictionWebhook(t *testing.T, app string, isAllowed bool, resources []string) *atomic.Int32 {
	var requestCount atomic.Int32
	var isActive atomic.Bool
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var review admissionv1.AdmissionReview
		if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		isActive.Store(true)
		if request := review.Request; !*request.DryRun {
			requestCount.Add(1)
			// The drain repeats its request.
			_ = s.CoreV1().Pods(request.Namespace).Delete(r.Context(), request.Name, metav1.DeleteOptions{})
		}
		review.Response = &admissionv1.AdmissionResponse{UID: review.Request.UID, Allowed: isAllowed}
		_ = json.NewEncoder(w).Encode(review)
	}))
	t.Cleanup(server.Close)
	configurations := s.AdmissionregistrationV1().ValidatingWebhookConfigurations()
	create(t, configurations.Create, &registrationv1.ValidatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: app},
		Webhooks: []registrationv1.ValidatingWebhook{{
			Name: app + ".lab.test", AdmissionReviewVersions: []string{"v1"}, SideEffects: new(registrationv1.SideEffectClassNoneOnDryRun),
			FailurePolicy: new(registrationv1.Ignore),
			ClientConfig: registrationv1.WebhookClientConfig{
				URL: &server.URL, CABundle: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}),
			},
			Rules: []registrationv1.RuleWithOperations{{
				Operations: []registrationv1.OperationType{registrationv1.Create},
				Rule:       registrationv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: resources},
			}},
		}},
	})
	t.Cleanup(func() { testutil.NoError(t, configurations.Delete(context.Background(), app, metav1.DeleteOptions{})) })
	pods, err := s.listPods(t.Context(), app)
	testutil.NoError(t, err)
	lab.WaitUntil(t, "the apiserver to call the webhook", func(ctx context.Context) error {
		_ = s.PolicyV1().RESTClient().Post().AbsPath("/api/v1/namespaces/default/pods", pods[0].Name, "eviction").
			Param("dryRun", metav1.DryRunAll).
			Body(&policyv1.Eviction{ObjectMeta: newObjectMeta(pods[0].Name)}).MaxRetries(0).Do(ctx).Error() // The budget rejects it.
		if !isActive.Load() {
			return errors.New("no request has arrived")
		}
		return nil
	})
	return &requestCount
}
