package manifests_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/manifests"
)

// BenchmarkOperations works on one of a node's static pods. Its requests are calls on the host.
func BenchmarkOperations(b *testing.B) {
	c := getSharedCluster(b)
	n, calls := c.Node("w1"), new(atomic.Int64)
	node := manifests.Node{Host: lab.CountingHost{Host: n.Host(), Calls: calls}}
	for _, size := range []int{4, 40} {
		for i := range size {
			name := fmt.Sprintf("pod%02d", i)
			if _, err := n.Host().Stat(b.Context(), manifestDir+name+".yaml"); err != nil {
				n.WriteFile(b, manifestDir+name+".yaml", formatRarelyProbedManifest(name, "one"))
			}
		}
		lab.WaitUntil(b, "the pods", func(ctx context.Context) error {
			return n.Command(ctx, "sh", "-c", fmt.Sprintf("test $(pgrep -fc '^pause pod') = %d", size)).Run()
		})
		run := func(name string, f func(*testing.B)) { b.Run(fmt.Sprintf("pods=%d/%s", size, name), f) }
		run("ObserveDir", func(b *testing.B) {
			measure.Call(b, calls.Load, func(ctx context.Context) error { _, err := manifests.ObserveDir(ctx, node); return err })
		})
		run("ObservePods", func(b *testing.B) {
			measure.Call(b, calls.Load, func(ctx context.Context) error { _, err := manifests.ObservePods(ctx, node); return err })
		})
		for i, via := range measure.Interfaces {
			name, next := fmt.Sprintf("pod%02d", i), fmt.Sprint("of", size)
			run("Pull/"+via.Name, func(b *testing.B) {
				via.Measure(b, calls.Load, manifests.Pull{Node: node, Images: []string{lab.PauseImage}})
			})
			run("Swap/"+via.Name, func(b *testing.B) {
				via.Measure(b, calls.Load, manifests.Swap{Node: node, BackupDir: "/var/backups", Pods: []manifests.Replacement{{
					Name: name, New: manifests.Use([]byte(formatRarelyProbedManifest(name, next))),
				}}})
			})
			run("WaitMirror/"+via.Name, func(b *testing.B) {
				via.Measure(b, nil, manifests.WaitMirror{
					Mirror:   manifests.Mirror{Client: c.Client().CoreV1(), Pod: name, Node: n.Name},
					Revision: manifests.Revision{Annotations: map[string]string{"revision": next}},
				})
			})
		}
	}
}

// formatRarelyProbedManifest returns a revision with a long probe period, because each probe starts a process.
func formatRarelyProbedManifest(name, rev string) string {
	return strings.Replace(formatManifest(name, "pause", rev), "periodSeconds: 2", "periodSeconds: 10", 1)
}
