package k3s

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/k3s/standin"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/k3s"
)

var incidents = []scenario{
	{"most nodes lose power, and their pods stay Running", testMassOutage},
	{"an upgraded server stays NotReady, and then restarts with other keys", testFailedMinorUpgrade},
}

func TestIncidents_MySQL_Long(t *testing.T) {
	t.Parallel()
	runScenarios(t, startCluster(t, 0), incidents...)
}

func TestIncidents_EmbeddedEtcd_Long(t *testing.T) {
	t.Parallel()
	runScenarios(t, startEtcdCluster(t, "k3s", standin.Release{Version: lab.Old}, 1), incidents...)
}

// startNodeController runs the real node lifecycle and taint eviction controllers until the test ends.
func (c *cluster) startNodeController(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), lab.Binary(t, lab.Old, "kube-controller-manager"),
		"--kubeconfig="+c.gateway.KubeconfigPath(),
		"--leader-elect=false", "--secure-port=0", "--controllers=node-lifecycle-controller,taint-eviction-controller",
		"--node-monitor-grace-period=15s", "--node-monitor-period=3s")
	cmd.SysProcAttr = testutil.NewParentDeathAttributes()
	testutil.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
}

func (c *cluster) createRunningPod(t *testing.T, name, node, ownerKind string) {
	template := nodetest.NewPod(name, node, ownerKind)
	pod, err := c.client.CoreV1().Pods("default").Create(t.Context(), template, metav1.CreateOptions{})
	testutil.NoError(t, err)
	pod.Status = template.Status
	testutil.NoError(t, selectError(c.client.CoreV1().Pods("default").UpdateStatus(t.Context(), pod, metav1.UpdateOptions{})))
}

func (c *cluster) countPods(t *testing.T) int {
	pods, err := c.client.CoreV1().Pods("default").List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	return len(pods.Items)
}

// reconcileUntil runs a failover with policy until isDone returns true.
func (c *cluster) reconcileUntil(t *testing.T, policy eviction.Policy, description string, isDone func(eviction.Plan) bool) {
	t.Helper()
	failover := &eviction.Failover{Client: c.client, Policy: policy, OnEvent: func(e upgrade.Event) { t.Log(e) }}
	lab.WaitUntil(t, description, func(ctx context.Context) error {
		plan, err := failover.Reconcile(ctx)
		if err == nil && !isDone(plan) {
			return fmt.Errorf("the plan is %+v", plan)
		}
		return err
	})
}

func testMassOutage(t *testing.T, c *cluster) {
	agentNames := []string{"a1", "a2", "a3", "a4"}
	for _, name := range agentNames {
		c.addMachine(t, standin.Options{Name: name, Release: standin.Release{Version: lab.Old}, Args: []string{"agent"}, RenewsLease: true})
		c.createRunningPod(t, "web-"+name, name, "ReplicaSet")
	}
	c.createRunningPod(t, "database-0", "a1", "StatefulSet")
	for _, name := range agentNames {
		c.nodes[name].PowerOff()
	}
	c.startNodeController(t)
	lab.WaitUntil(t, "the explanation of the stranded pods", func(ctx context.Context) error {
		observation, err := nodehealth.Observe(ctx, c.client, nodehealth.Options{})
		if err != nil {
			return err
		}
		findings := nodehealth.Judge(observation).Findings()
		if !findings.Has(nodehealth.ReasonPodsStranded) || !findings.Has(nodehealth.ReasonEvictionPaused) {
			return fmt.Errorf("the findings are %v", findings)
		}
		return nil
	})
	expectDoctor(t, c.nodes["s1"], 1, string(nodehealth.ReasonPodsStranded), string(nodehealth.ReasonEvictionPaused))

	policy := eviction.Policy{Grace: time.Second}
	c.reconcileUntil(t, policy, "a hold", func(plan eviction.Plan) bool { return plan.Holds.Has(eviction.ReasonNotProvenOff) })
	testutil.ExpectEqual(t, "pod count without proof", 5, c.countPods(t))

	isOff := map[string]bool{"a1": true, "a2": true, "a3": true, "a4": true}
	policy.Fencing.IsOff = func(_ context.Context, m eviction.Machine) (eviction.Proof, error) {
		return eviction.Proof{Machine: m, Off: isOff[m.Name], StaysOff: isOff[m.Name]}, nil
	}
	c.reconcileUntil(t, policy, "the release of the pods", func(eviction.Plan) bool { return c.countPods(t) == 0 })

	delete(isOff, "a1")
	testutil.NoError(t, c.nodes["a1"].Restart())
	policy.DeleteAfter = time.Second
	c.nodeNames = slices.DeleteFunc(c.nodeNames, func(name string) bool { return isOff[name] })
	c.reconcileUntil(t, policy, "the return of a1 and the deletion of the others", func(eviction.Plan) bool {
		nodes, err := c.client.CoreV1().Nodes().List(t.Context(), metav1.ListOptions{})
		return err == nil && len(nodes.Items) == len(c.nodeNames) &&
			!slices.ContainsFunc(nodes.Items, func(node corev1.Node) bool { return len(node.Spec.Taints) > 0 })
	})
}

// createTokenSecret stores a token that the current service account key signs.
func (c *cluster) createTokenSecret(t *testing.T) {
	accounts := c.client.CoreV1().ServiceAccounts("default")
	testutil.NoError(t, selectError(accounts.Create(t.Context(), &corev1.ServiceAccount{Name: "app"}, metav1.CreateOptions{})))
	request, err := accounts.CreateToken(t.Context(), "app", &authenticationv1.TokenRequest{}, metav1.CreateOptions{})
	testutil.NoError(t, err)
	testutil.NoError(t, selectError(c.client.CoreV1().Secrets("default").Create(t.Context(), &corev1.Secret{
		Name: "app", Annotations: map[string]string{corev1.ServiceAccountNameKey: "app"}, Type: corev1.SecretTypeServiceAccountToken,
		StringData: map[string]string{corev1.ServiceAccountTokenKey: request.Status.Token},
	}, metav1.CreateOptions{})))
}

// expectFindings checks that a diagnosis through the server from has a separate finding for each of reasons.
func (c *cluster) expectFindings(t *testing.T, from *standin.Machine, reasons ...upgrade.Reason) {
	t.Helper()
	description := diagnose.Cluster{Config: from.RESTConfig()}
	for _, name := range c.nodeNames {
		description.Machines = append(description.Machines, diagnose.Machine{Name: name, Host: c.nodes[name].Host()})
	}
	observation, err := diagnose.Observe(t.Context(), description, diagnose.Options{Timeout: time.Minute})
	testutil.NoError(t, err)
	for _, reason := range reasons {
		if !observation.Findings().Has(reason) {
			t.Errorf("expected %s in:\n%s", reason, observation.Report())
		}
	}
}

func testFailedMinorUpgrade(t *testing.T, c *cluster) {
	s1, s2, isMySQL := c.nodes["s1"], c.nodes["s2"], c.database != nil
	c.createTokenSecret(t)
	if isMySQL {
		u := c.newDefaultUpgrade(t, lab.New)
		u.DatastoreOptions.RenewDeadline = time.Microsecond
		c.expectNoStart(t, u, datastore.ReasonSlow)
	} else {
		c.moveLeader(t, "s2")
	}

	u := c.newDefaultUpgrade(t, lab.New)
	u.Restart = func(_ context.Context, m k3s.Machine) error {
		c.nodes[m.Name].IsNotReady.Store(m.Name == "s1")
		return c.restartService(t, c.nodes[m.Name])
	}
	p := newLoggedPipeline(t, u, nil)
	tickUntil(t, p, nodehealth.ReasonNodeNotReady, "s1")
	expired := p
	expired.StepTimeout = time.Millisecond
	if err := expired.Run(t.Context()); upgrade.ClassOf(err) != upgrade.NeedsOperator || !strings.Contains(err.Error(), u.BackupPath) {
		t.Fatalf("Run() = %v, expected a halt that names the backup", err)
	}
	if err := p.Abort(t.Context()); !errors.Is(err, upgrade.ReasonTooLate) {
		t.Errorf("Abort() = %v, expected reason TooLate", err)
	}
	testutil.ExpectEqual(t, "s1 and s2", []string{lab.New + " cordoned", lab.Old}, c.listInstalledVersions(t)[:2])

	// s1 restarts with another CA and signing key, so clients get "unknown authority" and its tokens stop working.
	original := map[string][]byte{}
	for _, name := range []string{"tls/server-ca.crt", "tls/server-ca.key", "tls/service.key"} {
		original[name] = readFile(t, s1.ServerPath(name))
	}
	restartWith := func(files map[string][]byte) {
		s1.RotateFiles(files)
		testutil.NoError(t, s1.Restart())
	}
	otherCA, otherKey := standin.GenerateCA("other")
	restartWith(map[string][]byte{"tls/server-ca.crt": otherCA, "tls/server-ca.key": otherKey,
		"tls/service.key": standin.GenerateKey()})
	c.expectFindings(t, s2, diagnose.ReasonCertificateUntrusted, diagnose.ReasonCADiffers, diagnose.ReasonSigningKeyDiffers,
		nodehealth.ReasonNodeNotReady)
	c.expectFindings(t, s1, diagnose.ReasonTokenStale)
	expectDoctor(t, s2, 1, string(k3s.ReasonRotationPending))
	restartWith(original)

	// A cordon is reported only for a Node that is Ready.
	s1.IsNotReady.Store(false)
	testutil.NoError(t, upgrade.Run(t.Context(), nodehealth.WaitReady{Client: c.client, Node: "s1"}))
	c.expectFindings(t, s2, nodehealth.ReasonNodeCordoned)
	if isMySQL {
		c.returnToOldMinor(t, p, u)
		return
	}
	testutil.NoError(t, selectError(etcdutil.VerifySnapshot(t.Context(), nil, u.BackupPath)))
	testutil.NoError(t, p.Run(t.Context()))
	c.expectCleanState(t, lab.New, lab.New, lab.New, lab.New)
	c.expectNoStart(t, c.newDefaultUpgrade(t, lab.Old), skew.ReasonVersionDowngrade)
}

// returnToOldMinor follows "Return to the old minor version" in docs/k3s.md, after the halt of p.
func (c *cluster) returnToOldMinor(t *testing.T, p upgrade.Pipeline, u k3s.Upgrade) {
	testutil.NoError(t, p.Abandon(t.Context()))
	tickUntil(t, p, upgrade.ReasonAborted)
	downgrade := newPipeline(c.newDefaultUpgrade(t, lab.Old), new(upgrade.MemoryJournal))
	tickUntil(t, downgrade, skew.ReasonVersionDowngrade)

	lastRevision := testutil.Must(datastore.FetchRevision(t.Context(), c.store))
	for _, name := range c.nodeNames {
		c.nodes[name].PowerOff()
	}
	restored := c.cloneDatabase(t, u.BackupPath, "restored")
	for _, name := range c.nodeNames {
		m := c.nodes[name]
		if selectError(os.Stat(m.Path+".previous")) == nil {
			testutil.NoError(t, os.Rename(m.Path+".previous", m.Path))
		}
		if m.Args[0] == "server" {
			m.Args = []string{"server", "--datastore-endpoint=" + c.database.Endpoint("restored"),
				"--token-file=" + u.BackupPath + ".token"}
		}
		testutil.NoError(t, m.Restart())
	}
	c.expectCleanState(t, lab.Old, lab.Old, lab.Old)
	testutil.NoError(t, selectError(c.client.CoreV1().Secrets("default").Get(t.Context(), "app", metav1.GetOptions{})))
	if revision := testutil.Must(datastore.FetchRevision(t.Context(), restored)); revision <= lastRevision {
		t.Errorf("the restored revision is %d, expected more than %d", revision, lastRevision)
	}
}
