// Reconciler backs up an etcd for a ConfigMap that requests it with the keys
// "endpoint" and "path", and reports in the ConfigMap's key "conditions".
// It runs in a pod.
//
//	reconciler NAMESPACE NAME
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubejournal"
)

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: reconciler NAMESPACE NAME")
	}
	config, err := rest.InClusterConfig()
	if err != nil {
		log.Fatal(err)
	}
	client := kubernetes.NewForConfigOrDie(config)
	for {
		after, err := reconcile(context.Background(), client, os.Args[1], os.Args[2])
		if err != nil {
			log.Print(err)
			after = time.Second
		}
		if after == 0 {
			return
		}
		time.Sleep(after)
	}
}

// reconcile returns when to call it again, or zero once the backup has ended.
func reconcile(ctx context.Context, client kubernetes.Interface, namespace, name string) (time.Duration, error) {
	request, err := client.CoreV1().ConfigMaps(namespace).Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return 0, err
	}
	cluster, err := etcdutil.New(etcdutil.Config{Endpoints: []string{request.Data["endpoint"]}})
	if err != nil {
		return 0, err
	}
	status := upgrade.Pipeline{
		Name:  "backup",
		Steps: []upgrade.Step{etcdutil.Snapshot{Cluster: cluster, Path: request.Data["path"]}},
		Journal: kubejournal.ConfigMap{
			Client: client, Namespace: namespace, Name: name + "-journal",
			Owner: *metav1.NewControllerRef(request, corev1.SchemeGroupVersion.WithKind("ConfigMap")),
		},
	}.Tick(ctx)

	var conditions []metav1.Condition
	_ = json.Unmarshal([]byte(request.Data["conditions"]), &conditions) // There are none at first.
	if meta.SetStatusCondition(&conditions, kubejournal.Condition("BackedUp", request.Generation, status)) {
		text, _ := json.Marshal(conditions)
		request.Data["conditions"] = string(text)
		_, err = client.CoreV1().ConfigMaps(namespace).Update(ctx, request, metav1.UpdateOptions{})
	}
	return status.RequeueAfter, err
}
