package rollout_test

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/measure"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// BenchmarkOperations measures the example. The benchmark of the same name in ../kubeadm measures kubeadm.Cluster.
func BenchmarkOperations(b *testing.B) {
	for _, workers := range []int{1, 10} {
		b.Run(fmt.Sprintf("Cluster/workers=%d/example", workers), func(b *testing.B) {
			c := lab.Start(b, lab.Options{Workers: workers, ClusterConfiguration: ecdsaKeysConfig})
			i := newInstaller(b, c)
			delete(i.inventory, "here")
			maps.Copy(i.inventory, object{
				"workers": formatNodes(b, c.Workers()), "maxUnavailable": 3,
				"onNode": object{"installKubelet": lab.SwitchKubeletScript(b, lab.New)},
			})
			cmd := i.newCommand(b)
			measure.Process(b, nil, cmd.Cmd, cmd.Start)
			expectUpgraded(b, c)
		})
	}
}

// BenchmarkThreeControlPlanes upgrades identical clusters under load with three tools, and reports the time and the
// failed requests of each. The pattern ThreeControlPlanes/upgrade omits the slow kubeadm case.
func BenchmarkThreeControlPlanes(b *testing.B) {
	tools := []struct {
		name    string
		prepare func(b *testing.B, c *lab.Cluster) (upgrade func())
	}{
		{"upgrade-cluster", func(b *testing.B, c *lab.Cluster) func() {
			i := newInstaller(b, c)
			return func() { i.run(b, 0, nil) }
		}},
		{"upgrade-node", func(b *testing.B, c *lab.Cluster) func() {
			program := testbin.Example(b, "upgrade-node")
			return func() {
				for _, n := range c.ControlPlanes() {
					n.Run(b, program, "--to", lab.New, "--kubeadm", lab.Binary(b, lab.New, "kubeadm"),
						"--kubeadm-config", lab.UpgradeConfig, "--state-dir", "/var/lib/quorate")
				}
			}
		}},
		{"kubeadm", func(b *testing.B, c *lab.Cluster) func() {
			return func() {
				verb := "apply"
				for _, n := range c.ControlPlanes() {
					cmd := n.Command(b.Context(), lab.Binary(b, lab.New, "kubeadm"), "upgrade", verb, "--config", lab.UpgradeConfig)
					out, err := cmd.CombinedOutput()
					if verb = "node"; err != nil {
						b.Fatalf("kubeadm on %s: %v\n%s", n.Name, err, out)
					}
				}
			}
		}},
	}
	for _, tool := range tools {
		b.Run(tool.name, func(b *testing.B) {
			if b.N != 1 {
				b.Fatal("a cluster can be upgraded once: use -benchtime=1x")
			}
			c := lab.Start(b, lab.Options{ControlPlanes: 3})
			upgrade := tool.prepare(b, c)
			c.WaitSystemPods(b)
			report := startLoad(b, c)
			b.ResetTimer()
			upgrade()
			b.StopTimer()
			report()
			expectUpgraded(b, c)
		})
	}
}

// startLoad sends requests through the load balancer, without retries. The returned function stops them and reports metrics.
func startLoad(b *testing.B, c *lab.Cluster) (report func()) {
	const items, size = 10, 900 << 10
	for i := range items {
		big := &corev1.ConfigMap{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("big-", i)}, Data: map[string]string{"x": strings.Repeat("x", size)},
		}
		_, err := c.Client().CoreV1().ConfigMaps("kube-public").Create(b.Context(), big, metav1.CreateOptions{})
		testutil.NoError(b, err)
	}
	newClient := func(keepAlive bool) *http.Client {
		tlsConfig, err := rest.TLSConfigFor(c.RESTConfig())
		testutil.NoError(b, err)
		tlsConfig.NextProtos = nil
		transport := &http.Transport{
			DialContext: c.Dial, TLSClientConfig: tlsConfig, DisableCompression: true, DisableKeepAlives: !keepAlive, ForceAttemptHTTP2: keepAlive,
		}
		b.Cleanup(transport.CloseIdleConnections)
		return &http.Client{Transport: transport, Timeout: 20 * time.Second}
	}
	const api = "https://" + lab.Endpoint + "/api/v1/namespaces/"
	singleUse, persistent := newClient(false), newClient(true)
	read := func(client *http.Client) func() error {
		return func() error { return discardResponse(client.Get(api + "default")) }
	}
	loads := []struct {
		name         string
		send         func() error
		sent, failed int
		stop         func()
	}{
		{name: "fresh-reads", send: read(singleUse)},
		{name: "kept-reads", send: read(persistent)},
		{name: "writes", send: func() error {
			body := strings.NewReader(`{"metadata": {"generateName": "write-"}}`)
			return discardResponse(persistent.Post(api+"default/configmaps", "application/json", body))
		}},
		{name: "slow-lists", send: func() error { // 9 MB in two seconds
			response, err := singleUse.Get(api + "kube-public/configmaps")
			for chunk := 0; err == nil && chunk < 20; chunk++ {
				time.Sleep(100 * time.Millisecond)
				_, _ = io.CopyN(io.Discard, response.Body, items*size/20) // discardResponse reports a truncated body.
			}
			return discardResponse(response, err)
		}},
	}
	for i := range loads {
		load := &loads[i]
		load.stop = startLoop(b, 100*time.Millisecond, func() {
			load.sent++
			if err := load.send(); err != nil {
				load.failed++
				b.Logf("%s %s: %v", time.Now().Format(time.StampMilli), load.name, err)
			}
		})
	}
	return func() {
		sent := 0
		for i := range loads {
			loads[i].stop()
			sent += loads[i].sent
			b.ReportMetric(float64(loads[i].failed), "failed-"+loads[i].name)
		}
		b.ReportMetric(float64(sent), "requests")
	}
}

func discardResponse(response *http.Response, err error) error {
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode >= http.StatusMultipleChoices {
		body, _ := io.ReadAll(io.LimitReader(response.Body, 1000)) // The body only adds detail to the error.
		return fmt.Errorf("status %s: %s", response.Status, bytes.TrimSpace(body))
	}
	_, err = io.Copy(io.Discard, response.Body)
	return err
}
