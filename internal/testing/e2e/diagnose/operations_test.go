package diagnose

import (
	"context"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// BenchmarkOperations observes a real apiserver that has the objects of 50 nodes, and then of 500.
func BenchmarkOperations(b *testing.B) {
	server := lab.StartAPIServer(b, lab.APIServerOptions{Version: lab.Old})
	doctor, planner := testbin.Example(b, "doctor"), testbin.Example(b, "plan")
	var requests measure.Transport
	cluster := diagnose.Cluster{Config: server.RESTConfig(), APIServers: []string{strings.TrimPrefix(server.URL, "https://")}}
	cluster.Config.Wrap(requests.Wrap)
	nodeCount := 0
	for _, nodes := range []int{50, 500} {
		var all errgroup.Group
		all.SetLimit(16)
		for ; nodeCount < nodes; nodeCount++ {
			name := fmt.Sprint("n", nodeCount)
			all.Go(func() error { return createNodeObjects(b.Context(), server.Client(), name) })
		}
		if err := all.Wait(); err != nil {
			b.Fatal(err)
		}
		run := func(name string, f func(*testing.B)) { b.Run(fmt.Sprintf("nodes=%d/%s", nodes, name), f) }
		var report diagnose.Report
		run("Observe", func(b *testing.B) {
			measure.Call(b, requests.Load, func(ctx context.Context) error {
				observation, err := diagnose.Observe(ctx, cluster, defaultOptions)
				report = observation.Report()
				return err
			})
		})
		run("skew.Plan", func(b *testing.B) {
			measure.Call(b, nil, func(context.Context) error {
				_, err := skew.Policy{}.Plan(report.Inventory.Known(), skew.Target{Kubernetes: mustParseVersion("1.37")})
				return err
			})
		})
		for _, via := range measure.Interfaces {
			run("Preflight/"+via.Name, func(b *testing.B) {
				via.Measure(b, requests.Load,
					diagnose.Preflight{Cluster: cluster, Upgrade: diagnose.Upgrade{To: mustParseVersion(lab.New)}})
			})
		}
		for name, args := range map[string][]string{"doctor": nil, "doctor --to": {"--to", lab.New}} {
			run(name, func(b *testing.B) {
				measure.Command(b, server.Requests(b),
					exec.CommandContext(b.Context(), doctor, append(args, "--remote", "--kubeconfig", server.Kubeconfig)...))
			})
		}
	}
	b.Run("plan", func(b *testing.B) {
		measure.Command(b, nil, exec.CommandContext(b.Context(), planner, "--from", "1.27.3", "--to", "1.37"))
	})
}

// createNodeObjects adds a node with a pod of kube-system, and a Deployment with five pods.
// Every fifth Deployment has a budget.
func createNodeObjects(ctx context.Context, client kubernetes.Interface, name string) (err error) {
	recordError := func(_ any, failure error) {
		if err == nil {
			err = failure
		}
	}
	create, labels := metav1.CreateOptions{}, map[string]string{"app": name}
	spec := corev1.PodSpec{NodeName: name, Containers: []corev1.Container{{Name: "main", Image: "example.test/kube-proxy:" + lab.Old}}}
	recordError(client.CoreV1().Nodes().Create(ctx, newReadyNode(name, lab.Old), create))
	recordError(client.CoreV1().Pods(metav1.NamespaceSystem).Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"k8s-app": "kube-proxy"}}, Spec: spec,
	}, create))
	recordError(client.AppsV1().Deployments("default").Create(ctx,
		&appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: appsv1.DeploymentSpec{
			Selector: &metav1.LabelSelector{MatchLabels: labels},
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: spec},
		}}, create))
	for range 5 {
		recordError(client.CoreV1().Pods("default").Create(ctx,
			&corev1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: name + "-", Labels: labels}, Spec: spec}, create))
	}
	if strings.HasSuffix(name, "0") || strings.HasSuffix(name, "5") {
		recordError(client.PolicyV1().PodDisruptionBudgets("default").Create(ctx, &policyv1.PodDisruptionBudget{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec:       policyv1.PodDisruptionBudgetSpec{Selector: &metav1.LabelSelector{MatchLabels: labels}},
		}, create))
	}
	return err
}
