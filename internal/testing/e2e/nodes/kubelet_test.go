package nodes

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"

	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// simulatedCluster is a real apiserver, controller manager and scheduler, with fake kubelets.
type simulatedCluster struct {
	cluster
	informers informers.SharedInformerFactory

	mu sync.Mutex
	// running holds the containers that actually run on each machine, regardless of the apiserver's state.
	running map[string]map[types.UID]*corev1.Pod
	// duplicates names, by app, each pod that was started while another of its name ran.
	duplicates map[string][]string
	// minRunning is, by app, the minimum number of containers that remained after one was stopped.
	minRunning map[string]int
}

func startSimulatedCluster(t *testing.T, managerArgs ...string) *simulatedCluster {
	server := lab.StartAPIServer(t, lab.APIServerOptions{})
	server.StartControllers(t, append([]string{
		"--node-monitor-grace-period=3s", "--node-monitor-period=500ms", "--node-eviction-rate=100",
		"--controllers=nodelifecycle,taint-eviction-controller,deployment,replicaset,statefulset," +
			"disruption,attachdetach,persistentvolume-binder,podgc,garbagecollector",
	}, managerArgs...)...)
	s := &simulatedCluster{
		cluster:   cluster{api: api{server.Client(), server.RESTConfig()}, volumeDirectory: t.TempDir(), isDetachBlocked: new(atomic.Bool)},
		informers: informers.NewSharedInformerFactory(server.Client(), 0),
		running:   map[string]map[types.UID]*corev1.Pod{}, duplicates: map[string][]string{}, minRunning: map[string]int{},
	}
	s.startDriver(t)
	testutil.NoError(t, s.informers.Core().V1().Pods().Informer().AddIndexers(cache.Indexers{"node": func(pod any) ([]string, error) {
		return []string{pod.(*corev1.Pod).Spec.NodeName}, nil
	}}))
	s.informers.Core().V1().Nodes().Informer()
	s.informers.Coordination().V1().Leases().Informer()
	s.informers.Start(t.Context().Done())
	t.Cleanup(s.informers.Shutdown)
	s.informers.WaitForCacheSync(t.Context().Done())
	return s
}

// listRunning returns the containers of an app on all machines. The caller holds mu.
func (s *simulatedCluster) listRunning(app string) (pods []*corev1.Pod) {
	for _, containers := range s.running {
		for _, pod := range containers {
			if pod.Labels["app"] == app {
				pods = append(pods, pod)
			}
		}
	}
	return pods
}

func (s *simulatedCluster) getMinRunning(app string) (minReady int, stopped bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	minReady, stopped = s.minRunning[app]
	return minReady, stopped
}

func (s *simulatedCluster) listDuplicates(app string) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.duplicates[app])
}

// fakeKubelet simulates one machine. A fault takes effect between two syncs.
type fakeKubelet struct {
	*simulatedCluster
	name string

	syncMu                          sync.Mutex
	isOff, isPartitioned, hasBooted bool
	wasUnreachable                  bool
	renewed                         time.Time
}

// addKubelet registers a node, which exists until the test ends.
func (s *simulatedCluster) addKubelet(t *testing.T, name string) *fakeKubelet {
	node := nodetest.NewNode(name, corev1.ConditionTrue)
	node.Annotations = map[string]string{"volumes.kubernetes.io/controller-managed-attach-detach": "true"}
	node.Status.Capacity = corev1.ResourceList{corev1.ResourcePods: resource.MustParse("110")}
	lease := nodetest.NewLease(name, time.Now())
	lease.Spec.LeaseDurationSeconds = new(int32(4))
	create(t, s.CoordinationV1().Leases(corev1.NamespaceNodeLease).Create, lease)
	create(t, s.CoreV1().Nodes().Create, node)

	k := &fakeKubelet{simulatedCluster: s, name: name}
	k.PowerOff(t)
	k.PowerOn(t)
	var syncLoop wait.Group
	syncLoop.Start(func() { wait.UntilWithContext(t.Context(), k.sync, 50*time.Millisecond) })
	t.Cleanup(func() {
		syncLoop.Wait()
		k.PowerOff(t)
		_ = s.CoreV1().Nodes().Delete(context.Background(), name, metav1.DeleteOptions{}) // The test may have deleted it.
	})
	return k
}

func (k *fakeKubelet) runBetweenSyncs(change func()) {
	k.syncMu.Lock()
	defer k.syncMu.Unlock()
	change()
}

func (k *fakeKubelet) Partition(testing.TB)    { k.runBetweenSyncs(func() { k.isPartitioned = true }) }
func (k *fakeKubelet) EndPartition(testing.TB) { k.runBetweenSyncs(func() { k.isPartitioned = false }) }
func (k *fakeKubelet) PowerOn(testing.TB) {
	k.runBetweenSyncs(func() { k.isOff, k.isPartitioned, k.hasBooted = false, false, true })
}

func (k *fakeKubelet) PowerOff(testing.TB) {
	k.runBetweenSyncs(func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.isOff, k.running[k.name] = true, map[types.UID]*corev1.Pod{}
	})
}

// wasEverUnreachable reports whether the controller manager has ever marked the node unreachable, which can happen on a busy machine.
func (k *fakeKubelet) wasEverUnreachable(t *testing.T) (result bool) {
	k.runBetweenSyncs(func() { result = k.wasUnreachable || kubeutil.IsKubeletNotReporting(k.getNode(t, k.name)) })
	return result
}

func (k *fakeKubelet) listContainers() map[types.UID]*corev1.Pod {
	k.mu.Lock()
	defer k.mu.Unlock()
	return maps.Clone(k.running[k.name])
}

// sync runs one iteration of the kubelet's loop. The next iteration retries what fails.
func (k *fakeKubelet) sync(ctx context.Context) {
	k.syncMu.Lock()
	defer k.syncMu.Unlock()
	node, err := k.informers.Core().V1().Nodes().Lister().Get(k.name)
	if k.isOff || k.isPartitioned || err != nil {
		return
	}
	if now := time.Now(); now.Sub(k.renewed) > 900*time.Millisecond {
		patch := fmt.Appendf(nil, `{"spec": {"renewTime": %q}}`, now.UTC().Format(metav1.RFC3339Micro))
		if _, err := k.CoordinationV1().Leases(corev1.NamespaceNodeLease).Patch(ctx, k.name, types.MergePatchType, patch,
			metav1.PatchOptions{}); err == nil {
			k.renewed = now
		}
	}
	bound, _ := k.informers.Core().V1().Pods().Informer().GetIndexer().ByIndex("node", k.name)
	orphaned := k.listContainers()
	for _, object := range bound {
		if pod := object.(*corev1.Pod); pod.DeletionTimestamp == nil {
			_, runs := orphaned[pod.UID]
			delete(orphaned, pod.UID)
			k.startPod(ctx, node, pod, runs)
		}
	}
	for _, pod := range orphaned {
		k.stopPod(pod)
	}
	for _, object := range bound {
		if pod := object.(*corev1.Pod); pod.DeletionTimestamp != nil {
			_ = k.CoreV1().Pods(pod.Namespace).Delete(ctx, pod.Name, metav1.DeleteOptions{
				GracePeriodSeconds: new(int64), Preconditions: metav1.NewUIDPreconditions(string(pod.UID)),
			})
		}
	}
	k.postStatus(ctx, node.DeepCopy())
}

func (k *fakeKubelet) listVolumeNames(pod *corev1.Pod) (names []corev1.UniqueVolumeName) {
	for _, claim := range kubeutil.ListClaimNames(pod) {
		names = append(names, corev1.UniqueVolumeName("kubernetes.io/csi/"+driverName+"^"+k.volumeDirectory+"/"+claim))
	}
	return names
}

func (k *fakeKubelet) startPod(ctx context.Context, node *corev1.Node, pod *corev1.Pod, runs bool) {
	if runs && kubeutil.IsPodReady(pod) {
		return
	}
	for _, name := range k.listVolumeNames(pod) {
		if !runs && !slices.ContainsFunc(node.Status.VolumesAttached, func(v corev1.AttachedVolume) bool { return v.Name == name }) {
			return
		}
	}
	// The informer may be stale. A real kubelet lists its pods when it boots.
	latest, err := k.CoreV1().Pods(pod.Namespace).Get(ctx, pod.Name, metav1.GetOptions{})
	if err != nil || latest.UID != pod.UID || latest.DeletionTimestamp != nil {
		return
	}
	k.mu.Lock()
	app := pod.Labels["app"]
	for _, other := range k.listRunning(app) {
		if other.Name == pod.Name && other.Spec.NodeName != k.name {
			k.duplicates[app] = append(k.duplicates[app], fmt.Sprintf("%s on %s and %s", pod.Name, other.Spec.NodeName, k.name))
		}
	}
	k.running[k.name][pod.UID] = pod
	k.mu.Unlock()
	up := nodetest.NewPod("", "", "").Status
	latest.Status.Phase, latest.Status.Conditions, latest.Status.StartTime = up.Phase, up.Conditions, up.StartTime
	_, _ = k.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, latest, metav1.UpdateOptions{})
}

func (k *fakeKubelet) stopPod(pod *corev1.Pod) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.running[k.name], pod.UID)
	app := pod.Labels["app"]
	if minReady, ok := k.minRunning[app]; !ok || len(k.listRunning(app)) < minReady {
		k.minRunning[app] = len(k.listRunning(app))
	}
}

func (k *fakeKubelet) postStatus(ctx context.Context, node *corev1.Node) {
	var inUse []corev1.UniqueVolumeName
	for _, pod := range k.listContainers() {
		inUse = append(inUse, k.listVolumeNames(pod)...)
	}
	slices.Sort(inUse)
	if !k.hasBooted && !kubeutil.IsKubeletNotReporting(node) && slices.Equal(inUse, node.Status.VolumesInUse) {
		return
	}
	now := metav1.Now()
	k.wasUnreachable = k.wasUnreachable || kubeutil.IsKubeletNotReporting(node)
	node.Status.VolumesInUse = inUse
	node.Status.Conditions = []corev1.NodeCondition{
		{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: now, LastTransitionTime: now},
	}
	if _, err := k.CoreV1().Nodes().UpdateStatus(ctx, node, metav1.UpdateOptions{}); err == nil {
		k.hasBooted = false
	}
}
