package main

import (
	"cmp"
	"context"
	"fmt"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
	"github.com/quorate-go/quorate/upgrade/workload"
)

// A hook writes its request to requestAnnotation. The infrastructure
// provider performs the request, and then copies it to responseAnnotation.
const (
	requestAnnotation  = "example.quorate.io/asked"
	responseAnnotation = "example.quorate.io/done"
)

// nodeAnnotation stands for a Machine's status.nodeRef. The infrastructure
// provider sets it to the name of the provisioned machine's Node.
const nodeAnnotation = "example.quorate.io/node"

func (r reconciler) buildSteps(object *Replacement, cluster *workload.Cluster) []upgrade.Step {
	spec := object.Spec
	deleteRequest := "Delete " + spec.Old
	replacement := replace.Replacement{
		Client: cluster.Client, Etcd: cluster.Etcd, Old: spec.Old, New: spec.New,
		Join:    etcdutil.Newcomer{Name: spec.New, PeerURL: spec.PeerURL, SelfJoin: true},
		TakeOut: r.newConfirmedHook(object, "TakeOut "+spec.Old),
		PutBack: r.newConfirmedHook(object, "PutBack "+spec.Old),
		Delete:  func(ctx context.Context) error { return r.sendRequest(ctx, object, deleteRequest) },
		Gone: func(context.Context) (bool, error) {
			return object.Annotations[responseAnnotation] == deleteRequest, nil
		},
	}
	// A provisioned machine has the object's name, so that a repeated request creates no second machine.
	replacement.Join.Stop = r.newConfirmedHook(object, "StopJoin "+cmp.Or(spec.New, object.Name))
	if spec.New == "" {
		replacement.Provision = func(ctx context.Context) error { return r.sendRequest(ctx, object, "Provision "+object.Name) }
		replacement.Discover = func(context.Context) (replace.NewMachine, error) {
			return replace.NewMachine{NodeName: object.Annotations[nodeAnnotation]}, nil
		}
	} else {
		replacement.Join.Start = func(ctx context.Context, _ etcdutil.Join) error { return r.sendRequest(ctx, object, "Join "+spec.New) }
	}
	return replacement.Steps()
}

// sendRequest writes request to the object's annotation, and does not wait for a response.
func (r reconciler) sendRequest(ctx context.Context, object *Replacement, request string) error {
	patch := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:%q}}}`, requestAnnotation, request)
	if err := r.Patch(ctx, object, client.RawPatch(types.MergePatchType, patch)); err != nil {
		return upgrade.Errorf(upgrade.Transient, etcdutil.ReasonHookFailed, "%w", err)
	}
	return nil
}

// newConfirmedHook returns a hook that sends request and, until the response arrives, fails as Blocked so that it is retried.
func (r reconciler) newConfirmedHook(object *Replacement, request string) func(context.Context) error {
	return func(ctx context.Context) error {
		if err := r.sendRequest(ctx, object, request); err != nil || object.Annotations[responseAnnotation] == request {
			return err
		}
		return upgrade.Errorf(upgrade.Blocked, upgrade.ReasonProgressing, "waiting for the infrastructure provider to confirm %q", request)
	}
}
