package kubeadm_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/kubeadm"
)

// BenchmarkOperations upgrades a new cluster in each case. Its requests are calls on the hosts,
// which include every connection to an apiserver or etcd that is made from a node.
func BenchmarkOperations(b *testing.B) {
	for _, megabytes := range []int{10, 100} {
		startNode := func(b *testing.B) *lab.Node {
			c := lab.Start(b, lab.Options{ClusterConfiguration: ecdsaKeysConfig})
			for i := range megabytes {
				filler := &corev1.Secret{
					ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("filler-", i)},
					StringData: map[string]string{"x": strings.Repeat("x", 1e6)},
				}
				_, err := c.Client().CoreV1().Secrets("default").Create(b.Context(), filler, metav1.CreateOptions{})
				testutil.NoError(b, err)
			}
			return c.Node("cp1")
		}
		for _, driver := range measure.Interfaces {
			b.Run(fmt.Sprintf("Node/MB=%d/%s", megabytes, driver.Name), func(b *testing.B) {
				n, calls := startNode(b), new(atomic.Int64)
				node := kubeadm.Node{Host: lab.CountingHost{Host: n.Host(), Calls: calls}, Options: newRecipeOptions(b, n)}
				driver.Measure(b, calls.Load, node.Steps()...)
			})
		}
		b.Run(fmt.Sprintf("Node/MB=%d/example", megabytes), func(b *testing.B) {
			cmd := newUpgradeCommand(b, startNode(b))
			measure.Process(b, nil, cmd.Cmd, cmd.Start)
		})
	}

	for _, workers := range []int{1, 10} {
		for _, driver := range measure.Interfaces {
			b.Run(fmt.Sprintf("Cluster/workers=%d/%s", workers, driver.Name), func(b *testing.B) {
				c, calls := lab.Start(b, lab.Options{Workers: workers, ClusterConfiguration: ecdsaKeysConfig}), new(atomic.Int64)
				newMachines := func(nodes []*lab.Node) (all []kubeadm.Machine) {
					for _, n := range nodes {
						all = append(all, kubeadm.Machine{Name: n.Name, Host: lab.CountingHost{Host: n.Host(), Calls: calls}})
					}
					return all
				}
				config, api := c.RESTConfig(), new(measure.Transport)
				config.Wrap(api.Wrap)
				steps := kubeadm.Cluster{
					Client: kubernetes.NewForConfigOrDie(config), Options: newRecipeOptions(b, c.Node("cp1")), MaxUnavailable: 3,
					ControlPlanes: newMachines(c.ControlPlanes()), Workers: newMachines(c.Workers()),
					InstallKubelet: kubeadm.ShellOnNode(lab.SwitchKubeletScript(b, lab.New)),
				}.Steps()
				driver.Measure(b, calls.Load, steps...)
				b.ReportMetric(float64(api.Load()), "client-requests")
			})
		}
	}

	b.Run("Node/Plan", func(b *testing.B) {
		n, calls := lab.Start(b, lab.Options{ClusterConfiguration: ecdsaKeysConfig}).Node("cp1"), new(atomic.Int64)
		node := kubeadm.Node{Host: lab.CountingHost{Host: n.Host(), Calls: calls}, Options: newRecipeOptions(b, n)}
		measure.Call(b, calls.Load, func(ctx context.Context) error {
			_, err := upgrade.Pipeline{Steps: node.Steps()}.Plan(ctx)
			return err
		})
	})
}
