package kubeutil

import (
	"context"
	"errors"
	"fmt"
	"net"
	"reflect"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"

	"github.com/quorate-go/quorate/upgrade"
)

// pageSize is the default limit of a list request. With it, 150,000 pods take 15 s at client-go's default rate limit.
const pageSize = 2000

// ValidateClient rejects a nil client, including a typed nil pointer.
func ValidateClient(client kubernetes.Interface) error {
	if v := reflect.ValueOf(client); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		return upgrade.BadInput("Client is required, got nil")
	}
	return nil
}

// ValidateClientAndNode rejects a nil client and an invalid node name.
func ValidateClientAndNode(client kubernetes.Interface, node string) error {
	if err := ValidateClient(client); err != nil {
		return err
	}
	return ValidateNodeName(node)
}

// GetNode returns the named Node, or nil if it does not exist.
func GetNode(ctx context.Context, client kubernetes.Interface, name string) (*corev1.Node, error) {
	node, err := client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
	return IgnoreNotFound(node, err, "node "+name)
}

// GetLease returns the Lease of the named node, or nil if it does not exist.
func GetLease(ctx context.Context, client kubernetes.Interface, node string) (*coordinationv1.Lease, error) {
	lease, err := client.CoordinationV1().Leases(corev1.NamespaceNodeLease).Get(ctx, node, metav1.GetOptions{})
	return IgnoreNotFound(lease, err, "the Lease of node "+node)
}

// IgnoreNotFound converts the result of a Get: NotFound becomes a nil object, and other errors name description.
func IgnoreNotFound[T any](object *T, err error, description string) (*T, error) {
	switch {
	case apierrors.IsNotFound(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("read %s: %w", description, err)
	}
	return object, nil
}

// ForEachItem calls visit for each item of a paginated list, and returns the list's resource version.
// Each item is a shallow copy, so retaining one does not retain its page. resource is used in errors.
func ForEachItem[T any, L runtime.Object](
	ctx context.Context, resource string, list func(context.Context, metav1.ListOptions) (L, error),
	opts metav1.ListOptions, visit func(*T),
) (string, error) {
	var resourceVersion string
	pages := pager.ListPager{PageSize: pageSize}
	pages.PageFn = func(ctx context.Context, opts metav1.ListOptions) (runtime.Object, error) {
		page, err := list(ctx, opts)
		if err == nil {
			resourceVersion = any(page).(metav1.ListInterface).GetResourceVersion()
		}
		return page, err
	}
	err := pages.EachListItemWithAlloc(ctx, opts, func(item runtime.Object) error {
		visit(any(item).(*T))
		return nil
	})
	if err != nil {
		return "", fmt.Errorf("list %s: %w", resource, err)
	}
	return resourceVersion, nil
}

// ForEachNode calls visit for each Node, and returns the list's resource version.
func ForEachNode(ctx context.Context, client kubernetes.Interface, visit func(*corev1.Node)) (string, error) {
	return ForEachItem(ctx, "nodes", client.CoreV1().Nodes().List, metav1.ListOptions{}, visit)
}

// ListPods returns the pods bound to a node, and the list's resource version.
func ListPods(ctx context.Context, client kubernetes.Interface, node string) ([]*corev1.Pod, string, error) {
	list, err := client.CoreV1().Pods("").List(ctx, SelectByNode(node, ""))
	if err != nil {
		return nil, "", fmt.Errorf("list the pods of node %s: %w", node, err)
	}
	var pods []*corev1.Pod
	for i := range list.Items {
		// The fake clientset, which callers use in tests, ignores field selectors.
		if list.Items[i].Spec.NodeName == node {
			pods = append(pods, &list.Items[i])
		}
	}
	return pods, list.ResourceVersion, nil
}

// SelectByNode returns the options that list or watch the pods of a node, starting at resourceVersion.
func SelectByNode(node, resourceVersion string) metav1.ListOptions {
	selector := fields.OneTermEqualSelector("spec.nodeName", node)
	return metav1.ListOptions{FieldSelector: selector.String(), ResourceVersion: resourceVersion}
}

// SelectByName returns the options that list or watch one object, starting at resourceVersion.
func SelectByName(name, resourceVersion string) metav1.ListOptions {
	selector := fields.OneTermEqualSelector("metadata.name", name)
	return metav1.ListOptions{FieldSelector: selector.String(), ResourceVersion: resourceVersion}
}

// RemoveLocalPort strips the addresses from a network error, because the local port differs between attempts.
func RemoveLocalPort(err error) error {
	if opErr, ok := errors.AsType[*net.OpError](err); ok {
		return opErr.Err
	}
	return err
}
