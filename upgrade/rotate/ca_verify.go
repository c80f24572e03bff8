package rotate

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

const apiServicesPath = "/apis/apiregistration.k8s.io/v1/apiservices"

// newPendingError reports a state that a component is expected to reach by itself. The step waits for it.
func newPendingError(format string, args ...any) error {
	return upgrade.Errorf(upgrade.Blocked, upgrade.ReasonProgressing, format, args...)
}

// verifyTrust proves that every server accepts a client certificate of the target CA.
func (r Rotation) verifyTrust(ctx context.Context, a authority) error {
	return errors.Join(
		r.forEachEndpoint(ctx, a.credential, func(e endpoint) error { return e.expectAccepted(ctx, a.target, true) }),
		r.verifyAuthenticationBundle(ctx, a.credential, a.addTarget))
}

// verifySwitch proves that no server presents a certificate of the retiring CA, and that the apiservers' clients work.
func (r Rotation) verifySwitch(ctx context.Context, a authority) error {
	err := r.forEachEndpoint(ctx, a.credential, func(e endpoint) error {
		result, err := e.probe(ctx, a.target)
		switch {
		case err != nil:
			return err
		case !result.isAccepted:
			return newPendingError("%s rejects the CA %q", e.name, a.target.Certificate.Subject.CommonName)
		case a.retiring.HasIssued(result.serverChain[0]):
			return newPendingError("%s still presents a certificate of the CA %q", e.name, a.retiring.Certificate.Subject.CommonName)
		}
		return nil
	})
	switch {
	case err != nil:
		return err
	case a.credential == ClusterCA:
		return errors.Join(r.forEachAPIServer(ctx, r.verifyKubeletAccess), r.verifyPodBundles(ctx, a.addTarget))
	case a.credential == FrontProxyCA:
		return r.forEachAPIServer(ctx, verifyAggregatedAPIs)
	}
	return nil
}

// checkSwitched rejects a Complete while a file of the cluster is not as a successful Start leaves it.
func (r Rotation) checkSwitched(ctx context.Context, a authority) error {
	trust, trustErr := r.listTrustChanges(ctx, a)
	leaves, err := r.listSwitchChanges(ctx, a)
	if err := errors.Join(trustErr, err); err != nil {
		return err
	}
	if changes := slices.Concat(trust, leaves); len(changes) > 0 {
		return upgrade.Invalidf(ReasonCredentialInUse, "not switched to the new CA: %s", joinSubjects(changes)).
			WithHint("run the phase start again")
	}
	return r.verifySwitch(ctx, a)
}

// verifyRejection proves that every server rejects the retiring CA. The accepted probe shows that the issuer is the cause.
func (r Rotation) verifyRejection(ctx context.Context, a authority) error {
	return r.forEachEndpoint(ctx, a.credential, func(e endpoint) error {
		return errors.Join(e.expectAccepted(ctx, a.target, true), e.expectAccepted(ctx, a.retiring, false))
	})
}

// verifyDrop proves that the bundles for pods no longer hold the retiring CA, and that the apiservers' clients work.
func (r Rotation) verifyDrop(ctx context.Context, a authority) error {
	err := r.verifyAuthenticationBundle(ctx, a.credential, a.removeRetiring)
	if a.credential == ClusterCA {
		err = errors.Join(err, r.verifyPodBundles(ctx, a.removeRetiring))
	}
	return errors.Join(err, r.verifySwitch(ctx, a))
}

func (r Rotation) forEachAPIServer(ctx context.Context, visit func(context.Context, kubernetes.Interface) error) error {
	return forEachMachine(r.ControlPlanes, func(m kubeadm.Machine) error {
		observed, err := kubeadm.ObserveControlPlane(ctx, m)
		if err != nil {
			return err
		}
		return visit(ctx, observed.Client)
	})
}

// verifyKubeletAccess sends a request to the control-plane kubelets, as for logs. An apiserver fails the first request
// in which it loads a new client certificate, so this also keeps that failure from a user's request.
func (r Rotation) verifyKubeletAccess(ctx context.Context, client kubernetes.Interface) error {
	for _, m := range r.ControlPlanes {
		err := client.CoreV1().RESTClient().Get().Resource("nodes").Name(m.Name).SubResource("proxy").Suffix("healthz").Do(ctx).Error()
		if err != nil {
			return fmt.Errorf("request /healthz of the kubelet of %s: %w", m.Name, kubeutil.RemoveLocalPort(err))
		}
	}
	return nil
}

// verifyAggregatedAPIs sends a request to each available aggregated API.
func verifyAggregatedAPIs(ctx context.Context, client kubernetes.Interface) error {
	var paths []string
	err := forEachRawObject(ctx, client, apiServicesPath, func(raw json.RawMessage) error {
		var service struct {
			Spec struct {
				Service        *struct{}
				Group, Version string
			}
			Status struct{ Conditions []metav1.Condition }
		}
		err := json.Unmarshal(raw, &service)
		if service.Spec.Service != nil && meta.IsStatusConditionTrue(service.Status.Conditions, "Available") {
			paths = append(paths, "/apis/"+service.Spec.Group+"/"+service.Spec.Version)
		}
		return err
	})
	for _, apiPath := range paths {
		if _, requestErr := client.CoreV1().RESTClient().Get().AbsPath(apiPath).DoRaw(ctx); requestErr != nil {
			err = errors.Join(err, fmt.Errorf("request %s: %w", apiPath, kubeutil.RemoveLocalPort(requestErr)))
		}
	}
	return err
}
