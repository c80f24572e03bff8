package nodes

import (
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/internal/testing/bmctest"
	"github.com/quorate-go/quorate/internal/testing/e2e/fencers"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// startBMCs gives w1 a Redfish service and w2 an IPMI BMC. It returns the file for --fencers, beside which the file
// "password" holds the password of w1.
func startBMCs(tb testing.TB, w1, w2 bmctest.PowerSwitch) string {
	type object = map[string]any
	agent, path := fencers.StartIPMI(tb, w2), filepath.Join(tb.TempDir(), "fencers.yaml")
	testutil.NoError(tb, os.WriteFile(path, testutil.Must(json.Marshal(object{"nodes": object{
		"w1": object{"redfish": object{
			"url": bmctest.StartRedfish(tb, w1).URL, "username": bmctest.Username, "passwordFile": "password", "insecureSkipVerify": true,
		}},
		"w2": object{"agent": object{"program": agent.Program, "options": agent.Options}},
	}})), 0o600))
	writePassword(tb, path, bmctest.Password)
	return path
}

func writePassword(tb testing.TB, fencersPath, password string) {
	testutil.NoError(tb, os.WriteFile(filepath.Join(filepath.Dir(fencersPath), "password"), []byte(password+"\n"), 0o600))
}

func TestFailover_SelfTest(t *testing.T) {
	t.Parallel()
	server := lab.StartAPIServer(t, lab.APIServerOptions{})
	a := api{server.Client(), server.RESTConfig()}
	for _, node := range []string{"w1", "w2", "unlisted"} {
		a.addNode(t, node, corev1.ConditionTrue)
		a.startHeartbeats(t, node, 0)
	}
	var w1, w2 bmctest.Switch
	failover, path := a.installExample(t, "failover"), startBMCs(t, &w1, &w2)
	flags := []string{"--fencers", path, "--is-off-timeout", "2m"}
	expectContains(t, failover.run(t, 0, append(flags, "--self-test")...), "warning  node unlisted")

	w2.PowerOff(t) // The node keeps sending heartbeats, as if the BMC were that of another machine.
	writePassword(t, path, "expired")
	var findings upgrade.Findings
	testutil.NoError(t, json.Unmarshal([]byte(failover.run(t, 1, append(flags, "--self-test", "--json")...)), &findings))
	var summaries []string
	for _, finding := range findings {
		summaries = append(summaries, finding.Subject+" "+string(finding.Severity)+" "+string(finding.Reason))
	}
	testutil.ExpectEqual(t, "findings",
		[]string{"node w1 critical FencerFailed", "node w2 critical NodeAlive", "node unlisted warning FencerFailed"}, summaries)

	w2.PowerOn(t)
	expectContains(t, failover.run(t, 1, flags...), "status 401")
	address := testutil.ReserveAddress(t)
	running := failover.start(t, append(flags, "--ignore-self-test", "--metrics-address", address)...)
	testutil.ExpectResponse(t, "http://"+address+"/healthz", http.StatusServiceUnavailable, "node w1", "status 401")
	testutil.ExpectResponse(t, "http://"+address+"/metrics", http.StatusOK,
		`quorate_events_total{quorate_event_kind="progress",quorate_phase="Running",quorate_pipeline="failover"`)
	running.stop(t)
}

// Both workers are partitioned, so their pods keep writing until the BMCs cut the power.
func TestFailover_PowersOffThroughBMCs_Long(t *testing.T) {
	options := newFastLabOptions()
	options.Workers, options.ClusterConfiguration = 2, options.ClusterConfiguration+"encryptionAlgorithm: ECDSA-P256\n"
	c := startCluster(t, options)
	c.createWorkloads(t, "w1", "w2")
	address := testutil.ReserveAddress(t)
	failover := c.installExample(t, "failover").start(t, "--fencers", startBMCs(t, c.lab.Node("w1"), c.lab.Node("w2")),
		"--power-off", "--self", "outside", "--grace", "5s", "--brake-percent", "100", "--is-off-timeout", "1m", "--metrics-address", address)
	failover.waitForOutput(t, "watching 3 nodes")
	testutil.ExpectResponse(t, "http://"+address+"/healthz", http.StatusOK, "ok")
	start := time.Now()
	for _, node := range []string{"w1", "w2"} {
		c.lab.Node(node).Partition(t)
	}
	for _, node := range []string{"w1", "w2"} {
		c.waitForReadyPods(t, "db-"+node, 1, "cp1")
		t.Logf("the StatefulSet of %s is Ready on cp1 %v after the partition", node, time.Since(start).Round(time.Second))
		testutil.ExpectEqual(t, "power of "+node, false, c.lab.Node(node).IsOn())
		c.expectWriters(t, "db-"+node, node, "cp1")
		expectContains(t, strings.Join(c.listEventReasons(t, node), " "), "PoweringOff", "Fenced")
	}
	testutil.ExpectResponse(t, "http://"+address+"/metrics", http.StatusOK, `quorate_remediation="power off"`, `quorate_remediation="fence"`)
	c.lab.Node("w1").PowerOn(t)
	c.waitForNode(t, "w1", "unfenced", isUnfenced)
	failover.stop(t)
}
