package k3s

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/k3s/standin"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/k3s"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

// startEtcdCluster starts three servers with embedded etcd. The last etcdOnlyCount of them have no apiserver.
func startEtcdCluster(t *testing.T, program string, release standin.Release, etcdOnlyCount int) *cluster {
	c := newCluster(t, program)
	for i := range 3 {
		opts := standin.Options{Name: fmt.Sprint("s", i+1), Release: release, Args: []string{"server"},
			Config: "token: " + tokenPassword + "\n"}
		if i > 0 {
			opts.Config += "server: https://" + c.nodes["s1"].Address + "\n"
		} else if program == "k3s" {
			opts.Args = append(opts.Args, "--cluster-init")
		}
		if program == "rke2" { // As RKE2 v1.32 did, it sets a flag that the next release neither accepts nor sets.
			opts.GeneratedAPIServerArgs = []string{"--cloud-provider=external"}
		}
		if i >= 3-etcdOnlyCount {
			opts.Args = append(opts.Args, "--disable-apiserver")
		}
		c.addMachine(t, opts)
	}
	return c
}

// connectEtcd returns a client with the endpoints of all servers.
func (c *cluster) connectEtcd(t *testing.T) *etcdutil.Cluster {
	config := testutil.Must(c.nodes["s1"].EtcdConfig())
	for _, name := range []string{"s2", "s3"} {
		config.Endpoints = append(config.Endpoints, testutil.Must(c.nodes[name].EtcdConfig()).Endpoints...)
	}
	etcd, err := etcdutil.New(config)
	testutil.NoError(t, err)
	return etcd
}

func (c *cluster) observeEtcd(t *testing.T) etcdutil.Health {
	health, err := etcdutil.ObserveHealth(t.Context(), c.connectEtcd(t), etcdutil.HealthOptions{})
	testutil.NoError(t, err)
	return health
}

func (c *cluster) moveLeader(t *testing.T, name string) {
	testutil.NoError(t, upgrade.Run(t.Context(), etcdutil.MoveLeader{Cluster: c.connectEtcd(t), To: c.nodes[name].MemberName()}))
}

// expectEtcd checks that every member serves at version, and that the lock is free.
func (c *cluster) expectEtcd(t *testing.T, version string) {
	t.Helper()
	health := c.observeEtcd(t)
	for _, member := range health.Members {
		testutil.ExpectEqual(t, "state of "+member.Name, "serving "+version, string(member.State)+" "+member.Version)
	}
	testutil.ExpectEqual(t, "lock", nil, health.Lock)
}

func TestUpgrade_EmbeddedEtcd_Long(t *testing.T) {
	t.Parallel()
	runScenarios(t, startEtcdCluster(t, "k3s", standin.Release{Version: oldBuild, Etcd: testbin.Etcd35}, 2),
		scenario{"members have k3s's names, and are all listed", testMemberListing},
		scenario{"no server stops while another is down", testQuorumGuard},
		scenario{"a repeated restart keeps the quorum", testRepeatedRestart},
		scenario{"a newer minor version of etcd is a point of no return", testEtcdMinorUpgrade},
		scenario{"a patch upgrade is rolled back after a crash at every point", testEtcdRollback},
	)
}

func TestUpgrade_EmbeddedEtcdOverSSH_Long(t *testing.T) {
	t.Parallel()
	runScenarios(t, startEtcdCluster(t, "k3s", standin.Release{Version: oldBuild}, 2),
		scenario{"upgrade-k3s upgrades over SSH", testExampleOnEtcd},
		scenario{"deleting a Node needs the quorum and the lock", testDeleteNode},
	)
}

func testMemberListing(t *testing.T, c *cluster) {
	for _, member := range c.observeEtcd(t).Members {
		if !regexp.MustCompile(`^s\d-[0-9a-f]{8}$`).MatchString(member.Name) || member.Learner {
			t.Errorf("expected a voter with a node's name and a suffix, got %+v", member)
		}
	}
	expectDoctor(t, c.nodes["s1"], 0, "3 of 3 voters serve")
	u := c.newDefaultUpgrade(t, newBuild)
	u.Servers = u.Servers[:2]
	c.expectNoStart(t, u, k3s.ReasonServerUnlisted, "s3")
	c.expectNoStart(t, c.newDefaultUpgrade(t, newBuild), skew.ReasonMinorSkipped, "3.7")
	withDropIn(t, c.nodes["s2"], "token: stale", func() {
		c.expectNoStart(t, c.newDefaultUpgrade(t, oldRebuild), datastore.ReasonTokenMismatch, "s2")
	})
}

// tickUntilEvent ticks p until events contains text.
func tickUntilEvent(t *testing.T, p upgrade.Pipeline, events *[]string, text string) {
	t.Helper()
	lab.WaitUntil(t, text, func(context.Context) error {
		for !containsEvent(*events, text) {
			if status := p.Tick(t.Context()); status.Phase.Ended() {
				t.Fatalf("the run ended before %q: %+v", text, status)
			} else if status.RequeueAfter > 0 && !containsEvent(*events, text) {
				return errors.New(status.Message)
			}
		}
		return nil
	})
}

func testQuorumGuard(t *testing.T, c *cluster) {
	c.moveLeader(t, "s1")
	var events []string
	p := newLoggedPipeline(t, c.newUpgrade(t, oldRebuild), &events)
	logEvent := p.OnEvent
	p.OnEvent = func(e upgrade.Event) {
		if logEvent(e); strings.HasSuffix(e.Message, "cordon node s2") { // The server of a slot is selected at run time.
			testutil.ExpectEqual(t, "node of "+e.String(), "s2", e.Node)
		}
	}
	tickUntilEvent(t, p, &events, "cordon node s2")
	// The Node of s3 is still Ready, so only etcd shows the failure.
	c.nodes["s3"].PowerOff()
	tickUntil(t, p, etcdutil.ReasonUnreachable, "s3")
	if err := etcdutil.CheckUnlocked(t.Context(), c.connectEtcd(t)); !errors.Is(err, etcdutil.ReasonLocked) {
		t.Errorf("CheckUnlocked() = %v, expected the run to hold etcd's lock", err)
	}
	testutil.NoError(t, p.Abort(t.Context()))
	tickUntil(t, p, upgrade.ReasonAborted)
	testutil.ExpectEqual(t, "restarts", nil, c.restarts)
	testutil.NoError(t, c.nodes["s3"].Restart())
	c.expectCleanState(t, oldBuild, oldBuild, oldBuild)
}

// s2 has no apiserver, so its version is that of its Node, which the failed restart leaves unreadable.
func testRepeatedRestart(t *testing.T, c *cluster) {
	const reasonConnectionDown upgrade.Reason = "ConnectionDown"
	c.moveLeader(t, "s1")
	s2, s3, u := c.nodes["s2"], c.nodes["s3"], c.newUpgrade(t, oldRebuild)
	callCount := 0
	u.Restart = func(context.Context, k3s.Machine) error {
		callCount++
		s2.SetKubeletStopped(true)
		s3.PowerOff()
		lab.WaitUntil(t, "the removal of the version", func(ctx context.Context) error {
			return selectError(c.client.CoreV1().Nodes().Patch(ctx, "s2", types.MergePatchType,
				[]byte(`{"status":{"nodeInfo":{"kubeletVersion":""}}}`), metav1.PatchOptions{}, "status"))
		})
		return upgrade.Errorf(upgrade.Transient, reasonConnectionDown, "connection lost")
	}
	p := newLoggedPipeline(t, u, nil)
	tickUntil(t, p, etcdutil.ReasonQuorumAtRisk)
	testutil.ExpectEqual(t, "calls of Restart", 1, callCount)
	s2.SetKubeletStopped(false)
	testutil.NoError(t, errors.Join(s3.Restart(), os.Rename(s2.Path+".previous", s2.Path), p.Abandon(t.Context())))
	tickUntil(t, p, upgrade.ReasonAborted)
	testutil.NoError(t, upgrade.Run(t.Context(), eviction.Uncordon{Client: c.client, Node: "s2", Owner: "k3s upgrade"}))
	c.expectCleanState(t, oldBuild, oldBuild, oldBuild)
}

func testEtcdMinorUpgrade(t *testing.T, c *cluster) {
	c.moveLeader(t, "s2")
	u := c.newUpgrade(t, oldRebuild)
	restart, isFirstRestart := u.Restart, true
	u.Restart = func(ctx context.Context, m k3s.Machine) error {
		health := c.observeEtcd(t)
		if leader, _ := health.Member(health.Leader); leader.Name == c.nodes[m.Name].MemberName() {
			t.Errorf("%s restarts while it is the leader", m.Name)
		}
		if isFirstRestart {
			isFirstRestart = false
			return errors.New("the service manager failed")
		}
		return restart(ctx, m)
	}
	p := newLoggedPipeline(t, u, nil)
	if err := p.Run(t.Context()); upgrade.ClassOf(err) != upgrade.NeedsOperator ||
		!strings.Contains(err.Error(), "minor version of etcd") {
		t.Fatalf("Run() = %v, expected a halt that names etcd", err)
	}
	testutil.NoError(t, p.Run(t.Context()))
	// Of the two servers without an apiserver, s2 was the leader.
	testutil.ExpectEqual(t, "restarts", []string{"s3 " + oldRebuild, "s2 " + oldRebuild, "s1 " + oldRebuild}, c.restarts)
	testutil.NoError(t, selectError(etcdutil.VerifySnapshot(t.Context(), nil, u.BackupPath)))
	c.expectCleanState(t, oldRebuild, oldRebuild, oldRebuild)
	c.expectEtcd(t, testbin.Etcd36)
}

func testEtcdRollback(t *testing.T, c *cluster) {
	u := c.newUpgrade(t, lab.Old+"+k3s3")
	steptest.Rollback(t, steptest.World{
		// Without its last step, the first server is not committed.
		Steps: func() []upgrade.Step {
			steps := u.Steps()
			return steps[:slices.IndexFunc(steps, func(s upgrade.Step) bool { return s.Name() == "put server 1 back in service" })]
		},
		Done: func(t *testing.T) { t.Error("the run succeeded") },
		Undone: func(t *testing.T, left *upgrade.Left) {
			testutil.ExpectEqual(t, "point of no return", "", left.NoReturn)
			testutil.ExpectEqual(t, "restarted versions", 2, len(slices.Compact(c.restarts)))
			c.expectCleanState(t, oldRebuild, oldRebuild, oldRebuild)
			c.expectEtcd(t, testbin.Etcd36)
		},
	})
}

func testExampleOnEtcd(t *testing.T, c *cluster) {
	backupPath := c.runExample(t, newBuild, "save a snapshot", "restart s3")
	testutil.NoError(t, selectError(etcdutil.VerifySnapshot(t.Context(), nil, backupPath)))
	c.expectCleanState(t, newBuild, newBuild, newBuild)
	c.expectEtcd(t, testbin.Etcd37)
	if commands := readCommands(t, c.nodes["s1"]); !strings.Contains(commands, "systemctl restart --no-block k3s\n") {
		t.Errorf("expected a restart that does not block, got:\n%s", commands)
	}
}

// markUnreachable does for a stopped server what the node lifecycle controller would.
func (c *cluster) markUnreachable(t *testing.T, name string) {
	const status = `{"status":{"conditions":[{"type":"Ready","status":"Unknown","lastHeartbeatTime":"2020-01-01T00:00:00Z"}]}}`
	testutil.NoError(t, selectError(c.client.CoreV1().Nodes().Patch(t.Context(), name, types.StrategicMergePatchType, []byte(status),
		metav1.PatchOptions{}, "status")))
}

func testDeleteNode(t *testing.T, c *cluster) {
	etcd, fencing := c.connectEtcd(t), eviction.Fencing{IsOff: eviction.ConfirmDestroyed}
	newDeletion := func(steps ...upgrade.Step) upgrade.Pipeline {
		return upgrade.Pipeline{Steps: steps, Journal: new(upgrade.MemoryJournal), OnEvent: func(e upgrade.Event) { t.Log(e) }}
	}
	newSteps := func(name string) []upgrade.Step {
		return k3s.DeleteNode{Client: c.client, Target: eviction.Target{Node: name}, Fencing: fencing, Etcd: etcd}.Steps()
	}
	c.moveLeader(t, "s1")
	c.nodes["s3"].PowerOff()
	c.markUnreachable(t, "s3")
	tickUntil(t, newDeletion(eviction.DeleteNode{Client: c.client, Target: eviction.Target{Node: "s3"}, Fencing: fencing}),
		eviction.ReasonNodeHasEtcdMember, c.nodes["s3"].MemberName())

	// The kubelet of s2 is silent while its member serves. Without that member, s1 would need s3 for a quorum.
	c.nodes["s2"].SetKubeletStopped(true)
	c.markUnreachable(t, "s2")
	unsafe := newDeletion(newSteps("s2")...)
	tickUntil(t, unsafe, etcdutil.ReasonQuorumAtRisk)
	deletion := newDeletion(newSteps("s3")...)
	tickUntil(t, deletion, etcdutil.ReasonLocked)
	testutil.NoError(t, unsafe.Abort(t.Context()))
	tickUntil(t, unsafe, upgrade.ReasonAborted)
	c.nodes["s2"].SetKubeletStopped(false)

	testutil.NoError(t, deletion.Run(t.Context()))
	if _, err := c.client.CoreV1().Nodes().Get(t.Context(), "s3", metav1.GetOptions{}); !apierrors.IsNotFound(err) {
		t.Errorf("get Node s3: %v, expected NotFound", err)
	}
	testutil.ExpectEqual(t, "member count", 2, len(c.observeEtcd(t).Members))
	c.expectEtcd(t, testbin.Etcd37)

	// Once k3s has removed a member by annotation, the Node has none, and needs no guard.
	request := fmt.Appendf(nil, `{"metadata":{"annotations":{%q:"true"}}}`, c.Annotation("remove"))
	testutil.NoError(t, selectError(c.client.CoreV1().Nodes().Patch(t.Context(), "s2", types.MergePatchType, request,
		metav1.PatchOptions{})))
	lab.WaitUntil(t, "the removal of s2", func(ctx context.Context) error {
		node, err := c.client.CoreV1().Nodes().Get(ctx, "s2", metav1.GetOptions{})
		if err == nil && node.Annotations[c.Annotation("removed-node-name")] != c.nodes["s2"].MemberName() {
			return fmt.Errorf("annotations are %v", node.Annotations)
		}
		return err
	})
	c.nodes["s2"].PowerOff()
	c.markUnreachable(t, "s2")
	testutil.NoError(t, newDeletion(eviction.DeleteNode{Client: c.client, Target: eviction.Target{Node: "s2"},
		Fencing: fencing}).Run(t.Context()))
	testutil.ExpectEqual(t, "member count", 1, len(c.observeEtcd(t).Members))
}

func TestUpgrade_RKE2_Long(t *testing.T) {
	t.Parallel()
	const oldVersion, brokenVersion, newVersion = lab.Old + "+rke2r1", oldPatch + "+rke2r1", lab.New + "+rke2r1"
	c := startEtcdCluster(t, "rke2", standin.Release{Version: oldVersion}, 1)
	c.expectNoStart(t, c.newDefaultUpgrade(t, newVersion), upgrade.ReasonBadInput, "Upgrade.Install is required")
	var installed []string
	newUpgrade := func(u k3s.Upgrade) k3s.Upgrade {
		u.Binaries, installed = nil, nil
		u.Install = func(_ context.Context, m k3s.Machine, version skew.Version) error {
			installed = append(installed, m.Service+" on "+m.Name+" "+version.String())
			c.nodes[m.Name].InstallBinary(standin.Release{Version: version.String()})
			return nil
		}
		return u
	}

	// The old pods keep running when the new service exits.
	if err := newLoggedPipeline(t, newUpgrade(c.newUpgrade(t, brokenVersion)),
		nil).Run(t.Context()); upgrade.ClassOf(err) != upgrade.Failed {
		t.Errorf("Run() = %v, expected class Failed", err)
	}
	testutil.ExpectEqual(t, "installations", []string{"rke2-server on s3 " + brokenVersion,
		"rke2-server on s3 " + oldVersion}, installed)
	c.expectCleanState(t, oldVersion, oldVersion, oldVersion)

	// Each server is ready at the new version before one of its static pods is.
	c.moveLeader(t, "s1")
	c.nodes["s3"].HeldStaticPod.Store("kube-proxy")
	c.nodes["s2"].HeldStaticPod.Store("kube-scheduler")
	var events []string
	p := newLoggedPipeline(t, newUpgrade(c.newDefaultUpgrade(t, newVersion)), &events)
	tickUntilEvent(t, p, &events, "kube-proxy has no manifest")
	c.nodes["s3"].HeldStaticPod.Store("")
	tickUntilEvent(t, p, &events, "kube-scheduler has not been replaced")
	testutil.ExpectEqual(t, "machines", []string{oldVersion, newVersion + " cordoned", newVersion}, c.listInstalledVersions(t))
	c.nodes["s2"].HeldStaticPod.Store("")
	testutil.NoError(t, p.Run(t.Context()))
	c.expectCleanState(t, newVersion, newVersion, newVersion)
	c.expectEtcd(t, testbin.Etcd37)
}
