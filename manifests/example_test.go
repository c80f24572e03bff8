package manifests_test

import (
	"fmt"

	"github.com/quorate-go/quorate/manifests"
)

func ExampleParse() {
	_, err := manifests.Parse([]byte(`
apiVersion: v1
kind: Pod
metadata: {name: etcd}
spec:
  containers:
  - {name: etcd, image: "etcd:3.6.5", volumeMounts: [{name: data, mountPath: /data}]}
`))
	fmt.Println(err)
	// Output: spec.containers[0].volumeMounts[0].name: Not found: "data" [ManifestInvalid]
}

func ExampleSetImage() {
	current, _ := manifests.Parse([]byte(`
apiVersion: v1
kind: Pod
metadata: {name: etcd}
spec:
  containers:
  - {name: proxy, image: "proxy:1"}
  - {name: etcd, image: "etcd:3.5.21"}
`))
	next, err := manifests.SetImage("etcd:3.5.32")(current)
	fmt.Println(next.Images(), next.Equivalent(current), err)
	// Output: [proxy:1 etcd:3.5.32] false <nil>
}
