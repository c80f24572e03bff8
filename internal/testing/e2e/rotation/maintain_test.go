package rotation_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/internal/testing/e2e/apiload"
	"github.com/quorate-go/quorate/internal/testing/e2e/apiload/traffic"
	"github.com/quorate-go/quorate/internal/testing/e2e/history"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade/rotate"
)

const (
	caNames  = "ca,etcd-ca,front-proxy-ca"
	keyNames = "service-account-key,encryption-key"
)

// loadResult holds the duration of both runs of a rotation, and the number of requests that failed during them.
type loadResult struct {
	start, end   time.Duration
	failureCount int
}

// rotateUnderLoad runs "maintain rotate NAMES", calls checkStarted, and runs the command again with endFlag.
// No workload may restart, and only a request that is in transit when a server stops may fail.
func rotateUnderLoad(tb testing.TB, c *lab.Cluster, names, endFlag string, checkStarted func()) (result loadResult) {
	tb.Helper()
	testbin.Example(tb, "maintain") // The build must not count as part of a run.
	load := apiload.Start(tb, c, apiload.Options{Node: c.Node("w1")})
	c.Kubectl(tb, "wait", "--for=condition=Ready", "--namespace", traffic.Namespace, "pods", "--all")
	containers, output := listWorkloadContainers(tb, c), ""
	runPhase := func(flags ...string) time.Duration {
		phaseOutput, duration := runMaintain(tb, c, 0, append([]string{"rotate", names}, flags...)...)
		output += phaseOutput
		report, err := load.Report(tb.Context())
		tb.Logf("rotate %s %s took %s; the load so far: %+v, %v", names, flags, duration, report, err)
		c.ReloadCredentials(tb)
		return duration
	}
	result.start = runPhase()
	checkStarted()
	if endFlag == "--complete" { // After a revert, the original admin.conf is still valid.
		load.SetConfig(tb, c.RESTConfig())
	}
	result.end = runPhase(endFlag)
	if diff := cmp.Diff(containers, listWorkloadContainers(tb, c)); diff != "" || len(containers) == 0 {
		tb.Errorf("expected the containers %q to keep running:\n%s", containers, diff)
	}
	reports := load.Stop(tb)
	reports.ExpectOnlyRestartFailures(tb, strings.Count(output, ": stop kube-apiserver"), strings.Count(output, ": move the leadership"))
	result.failureCount = reports.CountFailures()
	return result
}

// TestMaintain_RotateJoinAndUpgrade_Long rotates the CAs and the service-account key, and encrypts for the first time.
// It then uses kubeadm itself to upgrade, and to add a control-plane node.
func TestMaintain_RotateJoinAndUpgrade_Long(t *testing.T) {
	const secretCount, names = 100, caNames + "," + keyNames
	c := keyCluster{lab.Start(t, lab.Options{ClusterConfiguration: fastKeysConfig})}
	first, old, oldToken := c.Node("cp1"), copyPKI(t, c.Cluster), c.createToken(t)
	c.createSecrets(t, secretCount)
	runMaintain(t, c.Cluster, 2, "rotate", "ca,etcd")
	runMaintain(t, c.Cluster, 0, "rotate", names)
	runMaintain(t, c.Cluster, 0, "rotate", names, "--complete")
	expectDropped(t, c.Cluster, old)
	newToken := c.createToken(t)

	first.Run(t, lab.Binary(t, lab.New, "kubeadm"), "upgrade", "apply", "--config", lab.UpgradeConfig)
	c.waitForAPI(t)
	testutil.ExpectEqual(t, "the apiserver's version", lab.New, testutil.Must(c.Client().Discovery().ServerVersion()).GitVersion)
	t.Log("upgraded", first.Name)
	joined := c.AddNode(t, lab.NodeOptions{ControlPlane: true, Version: lab.New})
	joined.WriteFile(t, firstConfigPath, first.ReadFile(t, firstConfigPath))
	joined.Join(t)
	lab.WaitUntil(t, "the new apiserver", func(ctx context.Context) error { return sendWithToken(ctx, joined, newToken) })
	old.expectAccepted(t, c.Cluster, false, false)
	c.expectToken(t, "the old token", oldToken, false)
	c.expectToken(t, "the new token", newToken, true)
	c.expectSecrets(t, secretCount)
	c.expectNewEncryptionKey(t)
}

// TestMaintain_EncryptFirstTime_Long adds the flag to three apiservers while clients use them.
func TestMaintain_EncryptFirstTime_Long(t *testing.T) {
	c := keyCluster{lab.Start(t, lab.Options{ControlPlanes: 3, Workers: 1, Releases: []string{lab.Old}, ClusterConfiguration: ecdsaKeysConfig})}
	c.createSecrets(t, 50)
	rotateUnderLoad(t, c.Cluster, string(rotate.EncryptionKey), "--complete", func() { c.expectSecrets(t, 50) })
	c.expectSecrets(t, 50)
	c.expectNewEncryptionKey(t)
}

func startClusterWithHistory(t *testing.T) keyCluster {
	c := lab.Start(t, lab.Options{ControlPlanes: 3, Workers: 1, Addons: true, Releases: []string{lab.Old}}) // It has RSA keys.
	history.Apply(t, c)
	return keyCluster{c}
}

// TestMaintain_RevertCAsWithHistory_Long also shows that an administrator's original kubeconfig works throughout.
func TestMaintain_RevertCAsWithHistory_Long(t *testing.T) {
	c := startClusterWithHistory(t).Cluster
	old, manifests := copyPKI(t, c), readManifests(t, c)
	var dropped pkiCopy
	rotateUnderLoad(t, c, caNames, "--revert", func() { dropped = copyPKI(t, c) })
	expectEnded(t, c, dropped, manifests)
	old.expectAccepted(t, c, true, true)
	history.Verify(t, c)
}

// TestMaintain_RotateKeysWithHistory_Long replaces an RSA signing key, and an encryption key that was added by hand.
func TestMaintain_RotateKeysWithHistory_Long(t *testing.T) {
	c := startClusterWithHistory(t)
	oldToken, manifests := c.createToken(t), readManifests(t, c.Cluster)
	c.createSecrets(t, 50)
	rotateUnderLoad(t, c.Cluster, keyNames, "--complete", func() { c.expectToken(t, "the old token after Start", oldToken, true) })
	c.expectToken(t, "the old token", oldToken, false)
	c.expectToken(t, "a new token", c.createToken(t), true)
	c.expectSecrets(t, 50)
	c.expectNewEncryptionKey(t)
	testutil.ExpectEqual(t, "the manifests", manifests, readManifests(t, c.Cluster))
	for _, n := range c.ControlPlanes() {
		if strings.Contains(n.ReadFile(t, "/etc/policies/encryption.yaml"), "name: lab") {
			t.Errorf("%s still has the old key", n.Name)
		}
	}
}

func startFiveNodeCluster(tb testing.TB) *lab.Cluster {
	return lab.Start(tb, lab.Options{ControlPlanes: 3, Workers: 2, Releases: []string{lab.Old}, ClusterConfiguration: ecdsaKeysConfig})
}

// rotateCAs starts and completes the rotation of all CAs on three control-plane nodes and two workers.
func rotateCAs(tb testing.TB) loadResult {
	c := startFiveNodeCluster(tb)
	old, manifests := copyPKI(tb, c), readManifests(tb, c)
	result := rotateUnderLoad(tb, c, caNames, "--complete", func() { old.expectAccepted(tb, c, true, true) })
	expectEnded(tb, c, old, manifests)
	old.expectServersVerified(tb, c)
	return result
}

func TestMaintain_RotateCAsUnderLoad_Long(t *testing.T) { rotateCAs(t) }

func (r loadResult) reportMetrics(b *testing.B) {
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(r.start.Seconds(), "start-s")
	b.ReportMetric(r.end.Seconds(), "complete-s")
	b.ReportMetric(float64(r.failureCount), "failed-requests")
}

func BenchmarkRotateCAs(b *testing.B) { rotateCAs(b).reportMetrics(b) }

func BenchmarkServiceAccountKey(b *testing.B) {
	c := keyCluster{startFiveNodeCluster(b)}
	oldToken := c.createToken(b)
	rotateUnderLoad(b, c.Cluster, string(rotate.ServiceAccountKey), "--complete", func() {}).reportMetrics(b)
	c.expectToken(b, "the old token", oldToken, false)
}
