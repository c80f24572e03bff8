// Package apiload puts a lab cluster under a load of reads, writes and watches, from outside and from a pod.
// No request is retried, so each failure that a client would see is counted.
//
//	load := apiload.Start(t, c, apiload.Options{Node: c.Node("w1")})
//	// Run the operation.
//	load.Stop(t).ExpectNoFailure(t)
package apiload

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/testing/e2e/apiload/traffic"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const (
	image       = "lab.test/apiload:1"
	accountName = "apiload"
	maxDuration = 30 * time.Minute
)

// Options configure a load.
type Options struct {
	// Node, if set, runs a second generator in a pod, with client-go's in-cluster configuration and a projected token.
	Node *lab.Node
	// ThroughService makes the pod use the Service "kubernetes", which needs [lab.Options.Addons].
	// By default it uses the load balancer.
	ThroughService bool
	// Config is the administrator's configuration. The default is [lab.Cluster.RESTConfig].
	Config *rest.Config
}

// Load is a running load.
type Load struct {
	// Outside is the generator in the test's process. Its credentials can be replaced while it runs.
	Outside *traffic.Generator

	cluster     *lab.Cluster
	client      kubernetes.Interface
	pod         *corev1.Pod
	stopOutside func()
}

// Result holds the report of each generator: "outside" and, with [Options.Node], "pod".
type Result map[string]traffic.Report

// Start starts the generators, and waits until each has sent every kind of request.
func Start(tb testing.TB, c *lab.Cluster, opts Options) *Load {
	tb.Helper()
	if opts.Config == nil {
		opts.Config = c.RESTConfig()
	}
	l := &Load{cluster: c, client: testutil.Must(kubernetes.NewForConfig(opts.Config))}
	l.createAccount(tb)
	if opts.Node != nil {
		l.startPod(tb, opts)
	}
	l.Outside = testutil.Must(traffic.New(opts.Config, l.createConfigMap(tb)))
	ctx, cancel := context.WithTimeout(tb.Context(), maxDuration)
	var running sync.WaitGroup
	running.Go(func() { l.Outside.Run(ctx) })
	l.stopOutside = func() { cancel(); running.Wait() }
	tb.Cleanup(l.stopOutside)
	l.waitForProgress(tb, nil)
	return l
}

func (l *Load) createAccount(tb testing.TB) {
	tb.Helper()
	ctx, options, metadata := tb.Context(), metav1.CreateOptions{}, metav1.ObjectMeta{Name: accountName}
	check := func(_ any, err error) {
		if !apierrors.IsAlreadyExists(err) {
			testutil.NoError(tb, err)
		}
	}
	check(l.client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: traffic.Namespace}}, options))
	check(l.client.CoreV1().ServiceAccounts(traffic.Namespace).Create(ctx, &corev1.ServiceAccount{ObjectMeta: metadata}, options))
	check(l.client.RbacV1().RoleBindings(traffic.Namespace).Create(ctx, &rbacv1.RoleBinding{
		ObjectMeta: metadata, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "cluster-admin"},
		Subjects: []rbacv1.Subject{{Kind: "ServiceAccount", Name: accountName, Namespace: traffic.Namespace}},
	}, options))
}

func (l *Load) createConfigMap(tb testing.TB) (name string) {
	tb.Helper()
	name = "load-" + strings.ToLower(rand.Text()[:8])
	configMap := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: name}}
	_, err := l.client.CoreV1().ConfigMaps(traffic.Namespace).Create(tb.Context(), configMap, metav1.CreateOptions{})
	testutil.NoError(tb, err)
	return name
}

func (l *Load) startPod(tb testing.TB, opts Options) {
	tb.Helper()
	program, err := testbin.Command(tb.Context(), "internal/testing/e2e/apiload/cmd/apiload")
	testutil.NoError(tb, err)
	opts.Node.ImportImage(tb, lab.Image{Names: []string{image}, Programs: []string{program}})
	name := l.createConfigMap(tb)
	env := []corev1.EnvVar{{Name: "CONFIG_MAP", Value: name}}
	if !opts.ThroughService {
		address, port, _ := net.SplitHostPort(lab.Endpoint)
		env = append(env, corev1.EnvVar{Name: "KUBERNETES_SERVICE_HOST", Value: address}, corev1.EnvVar{Name: "KUBERNETES_SERVICE_PORT", Value: port})
	}
	pods := l.client.CoreV1().Pods(traffic.Namespace)
	_, err = pods.Create(tb.Context(), &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: corev1.PodSpec{
			NodeName: opts.Node.Name, ServiceAccountName: accountName, RestartPolicy: corev1.RestartPolicyNever,
			TerminationGracePeriodSeconds: new(int64(0)), Tolerations: []corev1.Toleration{{Operator: corev1.TolerationOpExists}},
			Containers: []corev1.Container{{Name: "apiload", Image: image, ImagePullPolicy: corev1.PullNever, Env: env}},
		},
	}, metav1.CreateOptions{})
	testutil.NoError(tb, err)
	lab.WaitUntil(tb, "the address of the load's pod", func(ctx context.Context) (err error) {
		if l.pod, err = pods.Get(ctx, name, metav1.GetOptions{}); err == nil && l.pod.Status.PodIP == "" {
			err = fmt.Errorf("the pod's status is %+v", l.pod.Status)
		}
		return err
	})
}

// SetConfig replaces the credentials with which the test's process connects, as after a CA rotation.
func (l *Load) SetConfig(tb testing.TB, config *rest.Config) {
	tb.Helper()
	testutil.NoError(tb, l.Outside.SetConfig(config))
	l.client = testutil.Must(kubernetes.NewForConfig(config))
}

// Report returns the counts so far. The pod is never restarted, so this fails if its process has exited.
func (l *Load) Report(ctx context.Context) (Result, error) {
	result := Result{"outside": l.Outside.Report()}
	if l.pod == nil {
		return result, nil
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+net.JoinHostPort(l.pod.Status.PodIP, "8080"), nil)
	if err != nil {
		return nil, err
	}
	response, err := (&http.Transport{DialContext: l.cluster.Dial, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return nil, err
	}
	var report traffic.Report
	err = errors.Join(json.NewDecoder(response.Body).Decode(&report), response.Body.Close())
	result["pod"] = report
	return result, err
}

// waitForProgress waits until each generator has read, written and received an event since baseline.
func (l *Load) waitForProgress(tb testing.TB, baseline Result) (result Result) {
	tb.Helper()
	lab.WaitUntil(tb, "successful requests of the load", func(ctx context.Context) (err error) {
		result, err = l.Report(ctx)
		for source, report := range result {
			if before := baseline[source]; report.Reads == before.Reads || report.Writes == before.Writes || report.Events == before.Events {
				err = errors.Join(err, fmt.Errorf("%s: %+v", source, report))
			}
		}
		return err
	})
	return result
}

// Stop waits until requests succeed, so that none is still blocked, and ends the load. It logs and returns the counts.
func (l *Load) Stop(tb testing.TB) Result {
	tb.Helper()
	baseline, err := l.Report(tb.Context())
	testutil.NoError(tb, err)
	result := l.waitForProgress(tb, baseline)
	l.stopOutside()
	if l.pod != nil {
		testutil.NoError(tb, l.client.CoreV1().Pods(traffic.Namespace).Delete(tb.Context(), l.pod.Name, metav1.DeleteOptions{}))
	}
	for source, report := range result {
		tb.Logf("load from %s: %d reads, %d writes, %d watches with %d events; %d failed; the slowest took %s",
			source, report.Reads, report.Writes, report.Watches, report.Events, report.FailureCount, report.MaxLatency)
	}
	return result
}

// CountFailures returns the number of failed requests of all generators.
func (r Result) CountFailures() (count int) {
	for _, report := range r {
		count += report.FailureCount
	}
	return count
}

// ExpectNoFailure reports each generator that had a failed request as an error of the test.
func (r Result) ExpectNoFailure(tb testing.TB) {
	tb.Helper()
	for source, report := range r {
		if report.FailureCount > 0 {
			tb.Errorf("%d requests from %s failed, by status %v:\n%s",
				report.FailureCount, source, report.FailuresByCode, strings.Join(report.Failures, "\n"))
		}
	}
}

// ExpectOnlyRestartFailures is like [Result.ExpectNoFailure], except for the two failures that the servers cause in a
// request that is in transit. It allows each generator one per operation and event, and logs them.
func (r Result) ExpectOnlyRestartFailures(tb testing.TB, apiServerStopCount, leaderTransferCount int) {
	tb.Helper()
	remaining := Result{}
	for source, report := range r {
		allowedCounts := map[string]int{
			// Raft's leader drops each proposal that a follower forwards during a transfer, and sends no response.
			"write: etcdserver: request timed out": leaderTransferCount,
			// The apiserver rejects requests from the moment at which it sends GOAWAY.
			"read: apiserver is shutting down": apiServerStopCount, "write: apiserver is shutting down": apiServerStopCount,
		}
		report.Failures = slices.DeleteFunc(slices.Clone(report.Failures), func(failure string) bool {
			for text, count := range allowedCounts {
				if count > 0 && strings.Contains(failure, text) {
					tb.Logf("%s: %s", source, failure)
					allowedCounts[text], report.FailureCount = count-1, report.FailureCount-1
					return true
				}
			}
			return false
		})
		remaining[source] = report
	}
	remaining.ExpectNoFailure(tb)
}
