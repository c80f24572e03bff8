package workload

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// connectToFake connects to a fake apiserver that lists pods, and handles port-forwards with handlePortForward.
func connectToFake(t *testing.T, handlePortForward http.HandlerFunc, pods ...corev1.Pod) (*Cluster, error) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "/portforward") {
			handlePortForward(w, r)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, Items: pods})
	}))
	t.Cleanup(server.Close)
	config := Config{REST: &rest.Config{Host: server.URL}, EtcdTLS: new(tls.Config), Leaving: "cp1", Timeout: time.Minute}
	c, err := Connect(t.Context(), config)
	t.Cleanup(c.Close)
	return c, err
}

func newEtcdPod(node, url string, creationTime int64, ready corev1.ConditionStatus) corev1.Pod {
	return corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "etcd-" + node, CreationTimestamp: metav1.Unix(creationTime, 0), Annotations: map[string]string{
			corev1.MirrorPodAnnotationKey: "static", "kubeadm.kubernetes.io/etcd.advertise-client-urls": url,
		}},
		Spec:   corev1.PodSpec{NodeName: node},
		Status: corev1.PodStatus{Conditions: []corev1.PodCondition{{Type: corev1.PodReady, Status: ready}}},
	}
}

func TestConnect_PrefersReadyRemainingPods(t *testing.T) {
	const first, second, third = "https://192.0.2.1:2379", "https://192.0.2.2:2379", "https://192.0.2.3:2379"
	for expected, pods := range map[string][]corev1.Pod{
		first:  {newEtcdPod("cp1", first, 1, "True")},
		second: {newEtcdPod("cp1", first, 1, "True"), newEtcdPod("cp2", second, 2, "True"), newEtcdPod("cp3", third, 3, "False")},
	} {
		if c, err := connectToFake(t, nil, pods...); err != nil || c.Etcd.String() != expected {
			t.Errorf("Connect = %+v, %v, expected the endpoints %s", c, err, expected)
		}
	}
	if _, err := connectToFake(t, nil); !errors.Is(err, ReasonNoEtcdPods) {
		t.Errorf("Connect() without pods = %v, expected reason NoEtcdPods", err)
	}
	if _, err := Connect(t.Context(), Config{}); !errors.Is(err, upgrade.ReasonBadInput) {
		t.Errorf("Connect() with an empty Config = %v, expected reason BadInput", err)
	}
}

func TestDialEtcd_UsesNewestPodAtAddress(t *testing.T) {
	const url = "https://192.0.2.1:2379"
	c, err := connectToFake(t, http.NotFound, newEtcdPod("cp1", url, 1, "True"), newEtcdPod("cp4", url, 2, "True"))
	testutil.NoError(t, err)
	_, err = c.dialEtcd(t.Context(), "tcp", "192.0.2.1:2379")
	if err == nil || !strings.Contains(err.Error(), "etcd-cp4: apiserver returned 404") {
		t.Errorf("dialEtcd() = %v, expected a 404 for pod etcd-cp4", err)
	}
}

func TestDialEtcd_IsCanceledWhileKubeletIsUnresponsive(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	closed := make(chan struct{})
	c, err := connectToFake(t, func(w http.ResponseWriter, _ *http.Request) {
		defer close(closed)
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\n\r\n")
		_, _ = conn.Read(make([]byte, 1))
		cancel()
		_, _ = io.Copy(io.Discard, conn)
	}, newEtcdPod("cp2", "https://192.0.2.1:2379", 1, "True"))
	testutil.NoError(t, err)
	if _, err := c.dialEtcd(ctx, "tcp", "192.0.2.1:2379"); !errors.Is(err, context.Canceled) {
		t.Errorf("dialEtcd() = %v, expected context.Canceled", err)
	}
	<-closed
}
