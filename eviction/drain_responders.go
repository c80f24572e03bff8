package eviction

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/kubeutil"
)

// readPods sets o.Pods and o.responders for the pods of the named node, or of all nodes if node is empty.
func (o *DrainObservation) readPods(ctx context.Context, client kubernetes.Interface, node string) (err error) {
	var opts metav1.ListOptions
	if node != "" {
		opts = kubeutil.SelectByNode(node, "")
	}
	responders := map[types.UID]string{}
	listPage := func(ctx context.Context, opts metav1.ListOptions) (*corev1.PodList, error) {
		return readPodPage(ctx, client, opts, responders)
	}
	o.podsVersion, err = kubeutil.ForEachItem(ctx, "pods", listPage, opts, func(pod *corev1.Pod) {
		// The fake clientset, which callers use in tests, ignores field selectors.
		if node == "" || pod.Spec.NodeName == node {
			o.Pods = append(o.Pods, pod)
		}
	})
	o.responders = responders
	return err
}

// readPodPage lists one page of pods, and adds their eviction responders to responders. It requests JSON,
// because the typed client drops spec.evictionResponders, which k8s.io/api has only from v0.37.
func readPodPage(
	ctx context.Context, client kubernetes.Interface, opts metav1.ListOptions, responders map[types.UID]string,
) (*corev1.PodList, error) {
	api, _ := client.CoreV1().RESTClient().(*rest.RESTClient)
	if api == nil { // The fake clientset has no REST client.
		return client.CoreV1().Pods("").List(ctx, opts)
	}
	result := api.Get().Resource("pods").VersionedParams(&opts, scheme.ParameterCodec).
		SetHeader("Accept", runtime.ContentTypeJSON).Do(ctx)
	var page corev1.PodList
	if err := result.Into(&page); err != nil {
		return nil, err
	}
	body, _ := result.Raw() // Into has returned its error.
	parsed, err := parseResponders(body)
	maps.Copy(responders, parsed)
	return &page, err
}

// parseResponders returns the names of each pod's eviction responders in a PodList, joined by commas.
func parseResponders(body []byte) (map[types.UID]string, error) {
	if !bytes.Contains(body, []byte(`"evictionResponders"`)) {
		return nil, nil
	}
	var list struct {
		Items []struct {
			Metadata metav1.ObjectMeta `json:"metadata"`
			Spec     struct {
				Responders []corev1.LocalObjectReference `json:"evictionResponders"`
			} `json:"spec"`
		} `json:"items"`
	}
	if err := json.Unmarshal(body, &list); err != nil {
		return nil, err
	}
	responders := map[types.UID]string{}
	for _, pod := range list.Items {
		var names []string
		for _, responder := range pod.Spec.Responders {
			names = append(names, responder.Name)
		}
		slices.Sort(names)
		responders[pod.Metadata.UID] = strings.Join(names, ", ")
	}
	return responders, nil
}
