package nodes

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const (
	driverName  = "csi.lab.test"
	writerImage = "lab.test/writer:1"
)

func buildProgram(tb testing.TB, name string) string {
	tb.Helper()
	path, err := testbin.Command(tb.Context(), "internal/testing/e2e/nodes/programs/"+name, "CGO_ENABLED=0")
	testutil.NoError(tb, err)
	return path
}

// cluster is a lab with the CSI driver.
type cluster struct {
	api
	lab             *lab.Cluster
	volumeDirectory string
	// isDetachBlocked, while true, keeps the driver from finishing a detachment.
	isDetachBlocked *atomic.Bool
}

func startCluster(tb testing.TB, opts lab.Options) cluster {
	tb.Helper()
	driver, writer, volumes := buildProgram(tb, "csidriver"), buildProgram(tb, "writer"), tb.TempDir()
	l := lab.Start(tb, opts)
	c := cluster{api{l.Client(), l.RESTConfig()}, l, volumes, new(atomic.Bool)}
	c.startDriver(tb)
	for _, n := range l.Nodes() {
		n.AddService(tb, "csi", fmt.Sprintf("exec '%s' %s", driver, driverName))
		n.ImportImage(tb, lab.Image{Names: []string{writerImage}, Programs: []string{writer}})
	}
	return c
}

// startDriver registers the CSI driver, and runs its controller service.
func (c cluster) startDriver(tb testing.TB) {
	tb.Helper()
	create(tb, c.StorageV1().CSIDrivers().Create, &storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: driverName}})
	var attacher wait.Group
	attacher.Start(func() { wait.UntilWithContext(tb.Context(), c.syncAttachments, 200*time.Millisecond) })
	tb.Cleanup(attacher.Wait)
}

// syncAttachments runs one iteration of the driver's controller service. It attaches a volume
// even if it is attached elsewhere. The next iteration retries what fails.
func (c cluster) syncAttachments(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	attachments := c.StorageV1().VolumeAttachments()
	list, err := attachments.List(ctx, metav1.ListOptions{})
	if err != nil {
		return
	}
	for _, a := range list.Items {
		switch {
		case a.DeletionTimestamp != nil && c.isDetachBlocked.Load():
		case a.DeletionTimestamp != nil:
			a.Finalizers = nil
			_, _ = attachments.Update(ctx, &a, metav1.UpdateOptions{})
		case len(a.Finalizers) == 0:
			a.Finalizers = []string{driverName + "/attached"}
			_, _ = attachments.Update(ctx, &a, metav1.UpdateOptions{})
		case !a.Status.Attached:
			a.Status.Attached = true
			_, _ = attachments.UpdateStatus(ctx, &a, metav1.UpdateOptions{})
		}
	}
}

// createStatefulSet creates a StatefulSet with one writer on the given node, with a ReadWriteOnce volume of the same name.
func (c cluster) createStatefulSet(tb testing.TB, app, node string) {
	tb.Helper()
	directory := filepath.Join(c.volumeDirectory, app)
	testutil.NoError(tb, os.Mkdir(directory, 0o755))
	size, once := corev1.ResourceList{
		corev1.ResourceStorage: resource.MustParse("1Mi"),
	}, []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	create(tb, c.CoreV1().PersistentVolumes().Create, &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: app},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: size, AccessModes: once,
			PersistentVolumeSource: corev1.PersistentVolumeSource{
				CSI: &corev1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: directory},
			},
		}})
	lab.WaitUntil(tb, "the volume to be available", func(ctx context.Context) error {
		pv, err := c.CoreV1().PersistentVolumes().Get(ctx, app, metav1.GetOptions{})
		if err == nil && pv.Status.Phase != corev1.VolumeAvailable {
			return fmt.Errorf("it is %s", pv.Status.Phase)
		}
		return err
	})
	create(tb, c.CoreV1().PersistentVolumeClaims("default").Create, &corev1.PersistentVolumeClaim{ObjectMeta: newObjectMeta(app),
		Spec: corev1.PersistentVolumeClaimSpec{
			AccessModes: once, Resources: corev1.VolumeResourceRequirements{Requests: size}, VolumeName: app, StorageClassName: new(""),
		}})
	pod := newPodTemplate(app)
	pod.Spec.Volumes = []corev1.Volume{nodetest.NewClaimVolume(app)}
	pod.Spec.Containers = []corev1.Container{{
		Name: "writer", Image: writerImage, Args: []string{"/data", "$(NODE)"},
		VolumeMounts: []corev1.VolumeMount{{Name: app, MountPath: "/data"}},
		Env: []corev1.EnvVar{
			{Name: "NODE", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "spec.nodeName"}}},
		},
	}}
	c.allowScheduling(tb, app, node)
	create(tb, c.AppsV1().StatefulSets("default").Create, &appsv1.StatefulSet{
		ObjectMeta: newObjectMeta(app), Spec: appsv1.StatefulSetSpec{Selector: newSelector(app), Template: pod},
	})
}

// listAttachedNodes returns the nodes that have a VolumeAttachment for the volume.
func (c cluster) listAttachedNodes(tb testing.TB, volume string) (nodes []string) {
	tb.Helper()
	list, err := c.StorageV1().VolumeAttachments().List(tb.Context(), metav1.ListOptions{})
	testutil.NoError(tb, err)
	for _, a := range list.Items {
		if *a.Spec.Source.PersistentVolumeName == volume {
			nodes = append(nodes, a.Spec.NodeName)
		}
	}
	return nodes
}

// expectWriterLog waits until a volume's log has as many lines as expected, and compares them.
func expectWriterLog(tb testing.TB, directory string, expected ...string) {
	tb.Helper()
	var got []string
	lab.WaitUntil(tb, "the writers of "+directory, func(context.Context) error {
		text, err := os.ReadFile(filepath.Join(directory, "log"))
		if got = slices.Collect(strings.Lines(string(text))); err == nil && len(got) < len(expected) {
			return fmt.Errorf("so far: %q", got)
		}
		return err
	})
	if diff := cmp.Diff(strings.Join(expected, "\n")+"\n", strings.Join(got, "")); diff != "" {
		tb.Errorf("the writers of %s: %s", directory, diff)
	}
}

func (c cluster) expectWriters(tb testing.TB, app string, expected ...string) {
	tb.Helper()
	expectWriterLog(tb, filepath.Join(c.volumeDirectory, app), expected...)
}

func TestWriter_DetectsOverlap(t *testing.T) {
	writer, directory := example{path: buildProgram(t, "writer")}, t.TempDir()
	first := writer.start(t, directory, "a")
	expectWriterLog(t, directory, "a")
	writer.start(t, directory, "b")
	expectWriterLog(t, directory, "a", "overlap b")
	first.stop(t)
	writer.start(t, directory, "c")
	expectWriterLog(t, directory, "a", "overlap b", "c")
}
