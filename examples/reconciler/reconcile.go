package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/go-logr/logr"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"

	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
	"github.com/quorate-go/quorate/upgrade/telemetry"
	"github.com/quorate-go/quorate/upgrade/workload"
)

const finalizer = "example.quorate.io/run"

type reconciler struct {
	client.Client
	management kubernetes.Interface
	recorder   *telemetry.Recorder
	dryRun     bool
}

// Reconcile advances one Replacement by at most one action.
func (r reconciler) Reconcile(ctx context.Context, req ctrl.Request) (ctrl.Result, error) {
	object := new(Replacement)
	if err := r.Get(ctx, req.NamespacedName, object); err != nil || object.Spec.Paused {
		r.recorder.Forget(req.String()) // A run that is no longer ticked would be reported as stuck.
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if object.Status.Phase.Ended() || object.DeletionTimestamp != nil && !controllerutil.ContainsFinalizer(object, finalizer) {
		return ctrl.Result{}, r.updateIfChanged(ctx, object, controllerutil.RemoveFinalizer(object, finalizer))
	}
	start := time.Now()
	status, err := r.tick(ctx, object)
	switch {
	case apierrors.IsConflict(err): // The cache is stale.
		return ctrl.Result{RequeueAfter: 100 * time.Millisecond}, nil
	case err != nil:
		status = upgrade.Status{Reason: upgrade.AsError(err).Reason, Message: err.Error()}
	case time.Since(start) >= workload.DefaultTimeout && !status.Phase.Ended():
		err = status.Err // A slow failure is returned as an error, so that newRetryLimiter applies to its retry.
	}
	original := object.clone()
	object.Status.Phase = status.Phase
	if meta.SetStatusCondition(&object.Status.Conditions, kubejournal.Condition("Replaced", object.Generation, status)) && !r.dryRun {
		err = cmp.Or(err, r.Status().Patch(ctx, object, client.MergeFrom(original)))
	}
	if err == nil && status.Phase.Ended() {
		err = r.updateIfChanged(ctx, object, controllerutil.RemoveFinalizer(object, finalizer))
	}
	if err != nil {
		return ctrl.Result{}, err
	}
	return ctrl.Result{RequeueAfter: status.RequeueAfter}, nil
}

func (r reconciler) updateIfChanged(ctx context.Context, object *Replacement, isChanged bool) error {
	if !isChanged || r.dryRun {
		return nil
	}
	return r.Update(ctx, object)
}

// tick connects to the workload cluster, and ticks the object's pipeline once.
func (r reconciler) tick(ctx context.Context, object *Replacement) (status upgrade.Status, err error) {
	config, err := workload.LoadConfig(ctx, r.management, object.Namespace, object.Spec.Cluster)
	if err != nil {
		return status, err
	}
	config.Leaving = object.Spec.Old
	cluster, err := workload.Connect(ctx, config)
	if err != nil {
		return status, err
	}
	defer cluster.Close()

	journal := kubejournal.ConfigMap{
		Client: r.management, Namespace: object.Namespace, Name: object.Name + "-journal",
		Owner: *metav1.NewControllerRef(object, replacementKind), Finalizer: finalizer,
	}
	pipeline := upgrade.Pipeline{
		Name: "replacement " + object.Name, Steps: r.buildSteps(object, cluster), Journal: journal,
		OnEvent: upgrade.Log(slog.New(logr.ToSlogHandler(ctrl.LoggerFrom(ctx)))),
		OnTelemetry: func(e upgrade.Event) {
			e.Pipeline = client.ObjectKeyFromObject(object).String() // The pipeline's name is unique only in its namespace.
			r.recorder.RecordEvent(e)
		},
	}
	switch {
	case r.dryRun:
		plan, err := pipeline.Plan(ctx)
		fmt.Println(plan)
		return status, err
	case object.DeletionTimestamp != nil:
		return journal.WindDown(ctx, pipeline), nil
	}
	if err := r.updateIfChanged(ctx, object, controllerutil.AddFinalizer(object, finalizer)); err != nil {
		return status, err
	}
	if object.Spec.PauseAfterStep && object.Status.Phase == upgrade.PhaseRunning {
		// An Invalid error means that no run is in phase Running, so there is nothing to pause.
		if err := upgrade.Pause(ctx, journal); err != nil && upgrade.ClassOf(err) != upgrade.Invalid {
			return status, err
		}
	}
	if status = journal.Tick(ctx, pipeline); status.Reason == upgrade.ReasonPauseRequested && !object.Spec.PauseAfterStep {
		status.RequeueAfter, err = time.Millisecond, upgrade.Resume(ctx, journal)
	}
	return status, err
}
