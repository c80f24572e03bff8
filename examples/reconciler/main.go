// Command reconciler is a controller that replaces control-plane machines in any number of clusters
// concurrently. See docs/providers.md.
package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/pflag"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric"
	"golang.org/x/time/rate"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/workqueue"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	registry "sigs.k8s.io/controller-runtime/pkg/metrics"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/predicate"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/examples/internal/kubeconfig"
	"github.com/quorate-go/quorate/examples/internal/monitoring"
	"github.com/quorate-go/quorate/upgrade/telemetry"
	"github.com/quorate-go/quorate/upgrade/workload"
)

const usage = `reconciler [flags]

Reconciles the Replacement objects of a management cluster (see install.yaml).
Each object replaces one control-plane machine with a new one.`

func main() {
	workerCount := pflag.Int("workers", 64, "number of Replacements to reconcile concurrently")
	leaderElect := pflag.Bool("leader-elect", true, "reconcile only while this process is the leader")
	leaseNamespace := pflag.String("leader-elect-namespace", "default", "namespace of the leader election Lease")
	metricsAddress := pflag.String("metrics-address", "0", "host:port at which to serve /metrics and /healthz, or 0 to disable them")
	dryRun := pflag.Bool("dry-run", false, "log each plan and change nothing")
	loadConfig := kubeconfig.AddFlags()

	cli.Main(usage, func(ctx context.Context, args []string) error {
		switch {
		case len(args) > 0:
			return cli.Usagef("expected no arguments, got %q", args)
		case *workerCount < 1:
			return cli.Usagef("--workers must be at least 1, got %d", *workerCount)
		}
		config, err := loadConfig()
		if err != nil {
			return err
		}
		config.QPS = -1 // The worker count and API Priority and Fairness limit the load.
		ctrl.SetLogger(logr.FromSlogHandler(slog.NewTextHandler(os.Stdout, nil)))
		manager, err := ctrl.NewManager(config, ctrl.Options{
			Scheme: newScheme(), Metrics: metrics.Options{BindAddress: *metricsAddress},
			LeaderElection: *leaderElect && !*dryRun, LeaderElectionID: "quorate-reconciler",
			LeaderElectionNamespace: *leaseNamespace, LeaderElectionReleaseOnCancel: true,
		})
		if err != nil {
			return err
		}
		management, err := kubernetes.NewForConfig(config)
		if err != nil {
			return err
		}
		if _, err := manager.GetRESTMapper().RESTMapping(replacementKind.GroupKind()); err != nil {
			return fmt.Errorf("discover the Replacement API; apply install.yaml to install it: %w", err)
		}
		recorder, err := addMonitoring(manager, *metricsAddress)
		if err != nil {
			return err
		}
		err = ctrl.NewControllerManagedBy(manager).For(&Replacement{}).
			WithEventFilter(predicate.GenerationChangedPredicate{}).
			WithOptions(controller.Options{MaxConcurrentReconciles: *workerCount, RateLimiter: newRetryLimiter(*workerCount)}).
			Complete(reconciler{Client: manager.GetClient(), management: management, recorder: recorder, dryRun: *dryRun})
		if err != nil {
			return err
		}
		return manager.Start(ctx)
	})
}

// addMonitoring adds the runs' metrics and a health check to the manager's metrics server.
func addMonitoring(manager ctrl.Manager, address string) (*telemetry.Recorder, error) {
	if address == "0" {
		return telemetry.New(telemetry.Options{})
	}
	err := manager.AddMetricsServerExtraHandler("/healthz", monitoring.NewHealthHandler(func(ctx context.Context) error {
		return manager.GetAPIReader().List(ctx, new(ReplacementList), client.Limit(1))
	}))
	if err != nil {
		return nil, err
	}
	// Each Replacement has its own pipeline, so only the gauges, which end with their run, keep that attribute.
	withoutPipeline := metric.Stream{AttributeFilter: attribute.NewDenyKeysFilter("quorate.pipeline")}
	return monitoring.NewRecorder(registry.Registry,
		metric.NewView(metric.Instrument{Name: "quorate.events"}, withoutPipeline),
		metric.NewView(metric.Instrument{Name: "quorate.*.duration"}, withoutPipeline))
}

// newRetryLimiter returns the rate limiter for failed reconciles. An unresponsive cluster occupies a worker for
// [workload.DefaultTimeout]. The shared rate limits all such retries together to a quarter of the workers.
func newRetryLimiter(workerCount int) workqueue.TypedRateLimiter[ctrl.Request] {
	interval := 4 * workload.DefaultTimeout / time.Duration(workerCount)
	return workqueue.NewTypedMaxOfRateLimiter(
		&workqueue.TypedBucketRateLimiter[ctrl.Request]{Limiter: rate.NewLimiter(rate.Every(interval), 1)},
		workqueue.NewTypedItemExponentialFailureRateLimiter[ctrl.Request](time.Second, time.Minute),
	)
}
