package replace

import (
	"fmt"
	"testing"

	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// BenchmarkOperations replaces one of three machines, with hooks and a join that add no delay.
func BenchmarkOperations(b *testing.B) {
	for _, pods := range []int{10, 100} {
		for _, via := range measure.Interfaces {
			b.Run(fmt.Sprintf("pods=%d/%s", pods, via.Name), func(b *testing.B) {
				p := startControlPlane(b, 3, 0)
				for i := range pods - 1 {
					pod := newWorkloadPod(p.oldMember.Name)
					pod.Name += fmt.Sprint("-", i)
					testutil.NoError(b, createNodesAndPods(b.Context(), p.client, "", nil, pod))
				}
				config, requests := p.apiServer.RESTConfig(), new(measure.Transport)
				config.Wrap(requests.Wrap)
				p.client = kubernetes.NewForConfigOrDie(config)
				via.Measure(b, requests.Load, p.buildSteps()...)
			})
		}
	}
}
