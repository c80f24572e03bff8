package nodetest

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/kubeutil"
)

// ListMarks returns the cordons, the library's annotations and the library's taints on all Nodes, one per line, sorted.
func ListMarks(tb testing.TB, client kubernetes.Interface) (lines []string) {
	tb.Helper()
	nodes, err := client.CoreV1().Nodes().List(tb.Context(), metav1.ListOptions{})
	if err != nil {
		tb.Fatal(err)
	}
	for _, node := range nodes.Items {
		for _, entry := range node.ManagedFields {
			if node.Spec.Unschedulable && kubeutil.OwnsField(entry, "unschedulable") {
				lines = append(lines, fmt.Sprintf("node %s: spec.unschedulable has the field manager %s", node.Name, entry.Manager))
			}
		}
		if node.Spec.Unschedulable {
			lines = append(lines, fmt.Sprintf("node %s: unschedulable", node.Name))
		}
		for key, value := range node.Annotations {
			if strings.Contains(key, "quorate") {
				lines = append(lines, fmt.Sprintf("node %s: annotation %s=%s", node.Name, key, value))
			}
		}
		for _, taint := range node.Spec.Taints {
			if strings.Contains(taint.ToString(), "quorate") {
				lines = append(lines, fmt.Sprintf("node %s: taint %s", node.Name, taint.ToString()))
			}
		}
	}
	slices.Sort(lines)
	return lines
}
