package k3s

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/postgres"
	"github.com/quorate-go/quorate/internal/testing/e2e/k3s/standin"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/nodetest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
	"github.com/quorate-go/quorate/upgrade/k3s"
	"github.com/quorate-go/quorate/upgrade/steptest"
)

const oldBuild, oldRebuild, newBuild = lab.Old + "+k3s1", lab.Old + "+k3s2", lab.New + "+k3s1"

type scenario struct {
	name string
	test func(*testing.T, *cluster)
}

// runScenarios runs the scenarios in order. Each depends on the state that the previous one leaves.
func runScenarios(t *testing.T, c *cluster, scenarios ...scenario) {
	for _, s := range scenarios {
		if !t.Run(s.name, func(t *testing.T) { s.test(t, c) }) {
			return
		}
	}
}

// newLoggedPipeline returns a pipeline with a new journal, which logs its events and appends their text to *events.
func newLoggedPipeline(t *testing.T, u k3s.Upgrade, events *[]string) upgrade.Pipeline {
	p := newPipeline(u, new(upgrade.MemoryJournal))
	p.OnEvent = func(e upgrade.Event) {
		if t.Log(time.Now().Format(time.TimeOnly), e); events != nil {
			*events = append(*events, e.String())
		}
	}
	return p
}

func containsEvent(events []string, text string) bool {
	return slices.ContainsFunc(events, func(event string) bool { return strings.Contains(event, text) })
}

// expectNoStart checks that u stops with reason before any machine restarts, and ends the run.
func (c *cluster) expectNoStart(t *testing.T, u k3s.Upgrade, reason upgrade.Reason, expectedTexts ...string) {
	t.Helper()
	before, startCounts := c.listInstalledVersions(t), c.listStartCounts()
	p := newPipeline(u, new(upgrade.MemoryJournal))
	tickUntil(t, p, reason, expectedTexts...)
	if status, err := upgrade.Inspect(t.Context(), p.Journal); err == nil && status.Phase == upgrade.PhaseRunning {
		testutil.NoError(t, p.Abort(t.Context()))
		tickUntil(t, p, upgrade.ReasonAborted)
	}
	testutil.ExpectEqual(t, "start counts", startCounts, c.listStartCounts())
	c.expectCleanState(t, before...)
}

func (c *cluster) listStartCounts() (counts []int) {
	for _, m := range c.Machines() {
		counts = append(counts, m.StartCount())
	}
	return counts
}

// expectStartFailure checks that the stand-in agrees with a predicted failure.
func expectStartFailure(t *testing.T, m *standin.Machine, expectedText string) {
	t.Helper()
	if err := m.Restart(); err == nil || !strings.Contains(err.Error(), expectedText) {
		t.Errorf("Restart() of %s = %v, expected %q", m.Name, err, expectedText)
	}
}

func readCommands(t *testing.T, m *standin.Machine) string {
	return string(readFile(t, filepath.Join(m.StateDirectory(), "commands")))
}

func TestUpgrade_MySQLConfiguration_Long(t *testing.T) {
	t.Parallel()
	runScenarios(t, startCluster(t, 1),
		scenario{"a copy of the database is rejected", testWrongDatabase},
		scenario{"the configuration is checked", testConfigurationChecks},
		scenario{"the data directory is checked", testDataDirectory},
		scenario{"a server that would not start is detected", testRestartPrediction},
		scenario{"a server without a Node must be listed", testAgentlessServer},
	)
}

// cloneDatabase restores a backup of the cluster into another database, whose revision is then ahead of the cluster's.
func (c *cluster) cloneDatabase(t *testing.T, backupPath, name string) *datastore.Store {
	clone := openStore(t, c.database.Endpoint(name))
	testutil.NoError(t, upgrade.Run(t.Context(),
		datastore.Restore{Store: clone, Backup: backupPath, StopServers: func(context.Context) error { return nil }}))
	return clone
}

func testWrongDatabase(t *testing.T, c *cluster) {
	backupPath := filepath.Join(t.TempDir(), "backup")
	testutil.NoError(t, upgrade.Run(t.Context(), datastore.Backup{Store: c.store, Path: backupPath}))
	u := c.newUpgrade(t, lab.New)
	u.Datastore = c.cloneDatabase(t, backupPath, "ahead")
	c.expectNoStart(t, u, k3s.ReasonWrongDatastore, "lacks the cluster lock")

	db := c.database.DB("k3s")
	defer db.Close()
	for _, statement := range []string{"CREATE DATABASE stale", "CREATE TABLE stale.kine LIKE kine",
		"INSERT INTO stale.kine SELECT * FROM kine"} {
		testutil.NoError(t, selectError(db.ExecContext(t.Context(), statement)))
	}
	testutil.NoError(t, selectError(c.client.CoreV1().ConfigMaps("default").Create(t.Context(),
		&corev1.ConfigMap{Name: "later"}, metav1.CreateOptions{})))
	u = c.newUpgrade(t, lab.New)
	u.Datastore = openStore(t, c.database.Endpoint("stale"))
	c.expectNoStart(t, u, k3s.ReasonWrongDatastore, "its revision is")
	testutil.ExpectEqual(t, "a backup of the stale copy exists", false, selectError(os.Stat(u.BackupPath)) == nil)

	// s2 would restart on the copy.
	withDropIn(t, c.nodes["s2"], "datastore-endpoint: "+c.database.Endpoint("stale"), func() {
		c.expectNoStart(t, c.newDefaultUpgrade(t, lab.New), k3s.ReasonWrongDatastore, "/stale")
	})
	walPath := c.nodes["s2"].ServerPath("db/etcd/member/wal")
	testutil.NoError(t, os.MkdirAll(walPath, 0o700))
	c.expectNoStart(t, c.newUpgrade(t, lab.New), k3s.ReasonWrongDatastore, "embedded etcd", walPath)
	testutil.NoError(t, os.RemoveAll(c.nodes["s2"].ServerPath("db/etcd")))
}

func selectError[T any](_ T, err error) error { return err }

func testConfigurationChecks(t *testing.T, c *cluster) {
	u := c.newDefaultUpgrade(t, lab.New)
	u.Servers[0].Path = filepath.Join(t.TempDir(), "k3s")
	writeFile(t, u.Servers[0].Path, c.buildBinary(lab.Old))
	c.expectNoStart(t, u, upgrade.ReasonBadInput, "the service k3s uses", c.nodes["s1"].Path)

	u = c.newDefaultUpgrade(t, lab.New)
	u.Drivers = nil
	c.expectNoStart(t, u, upgrade.ReasonBadInput, "no driver for mysql")

	withDropIn(t, c.nodes["a1"], "kubelet-arg+: [pod-infra-container-image=pause]", func() {
		c.expectNoStart(t, c.newDefaultUpgrade(t, lab.New), skew.ReasonFlagRemoved, "kubelet-arg of the service k3s-agent")
	})
	withDropIn(t, c.nodes["s1"], "kube-apiserver-arg: [insecure-port=0]", func() {
		c.expectNoStart(t, c.newDefaultUpgrade(t, lab.New), skew.ReasonFlagRemoved, "kube-apiserver-arg")
	})
}

func testDataDirectory(t *testing.T, c *cluster) {
	directory := filepath.Join(c.nodes["a1"].DataDir, "data")
	program := filepath.Join(directory, "current/bin/k3s")
	for expectedText, mount := range map[string]struct {
		flags uintptr
		size  string
	}{"MiB free": {0, "size=1m"}, "cannot be executed": {syscall.MS_NOEXEC, "size=100m"}} {
		testutil.NoError(t, syscall.Mount("tmpfs", directory, "tmpfs", mount.flags, mount.size))
		writeFile(t, program, []byte("#!/bin/sh\n"))
		c.expectNoStart(t, c.newDefaultUpgrade(t, lab.New), k3s.ReasonDataDirUnusable, expectedText)
		testutil.NoError(t, syscall.Unmount(directory, syscall.MNT_DETACH))
	}
}

func testRestartPrediction(t *testing.T, c *cluster) {
	s1 := c.nodes["s1"]
	// The rotation rewrites server/token, so that only the configured token is stale.
	s1.RotateToken("rotated")
	c.expectNoStart(t, c.newDefaultUpgrade(t, lab.New), datastore.ReasonTokenMismatch, "s1", "the service's configuration")
	s1.RotateToken(tokenPassword)

	withFileContent(t, s1.ServerPath("cred/passwd"), []byte("edited\n"), func() {
		c.expectNoStart(t, c.newDefaultUpgrade(t, lab.New), k3s.ReasonBootstrapConflict, "cred/passwd")
		expectStartFailure(t, s1, "newer than datastore")
	})
	s1.WriteFile("/etc/rancher/k3s/token", "stale\n")
	withDropIn(t, s1, "token-file: /etc/rancher/k3s/token\ntoken: "+tokenPassword, func() {
		c.expectNoStart(t, c.newDefaultUpgrade(t, lab.New), datastore.ReasonTokenMismatch, "/etc/rancher/k3s/token")
		expectStartFailure(t, s1, "different token")
	})
	testutil.NoError(t, s1.Restart())

	original := readFile(t, s1.ServerPath("tls/request-header-ca.crt"))
	addedCA, _ := standin.GenerateCA("added")
	s1.RotateFiles(map[string][]byte{"tls/request-header-ca.crt": slices.Concat(original, addedCA)})
	c.expectNoStart(t, c.newDefaultUpgrade(t, lab.New), k3s.ReasonRotationPending, "request-header-ca.crt")
	s1.RotateFiles(map[string][]byte{"tls/request-header-ca.crt": original})
}

func testAgentlessServer(t *testing.T, c *cluster) {
	u, gateway := c.newDefaultUpgrade(t, lab.New), c.gateway
	s3 := c.addMachine(t, standin.Options{
		Name: "s3", Release: standin.Release{Version: lab.Old}, Args: []string{"server", "--disable-agent"},
		Config: "token: " + tokenPassword + "\ndatastore-endpoint: " + c.database.Endpoint("k3s"),
	})
	c.gateway, c.client = gateway, gateway.Client()
	lab.WaitUntil(t, "the Lease of s3", func(ctx context.Context) error {
		leases, err := c.client.CoordinationV1().Leases(metav1.NamespaceSystem).List(ctx,
			metav1.ListOptions{LabelSelector: corev1.LabelHostname + "=s3"})
		if err == nil && len(leases.Items) == 0 {
			return errors.New("it does not exist")
		}
		return err
	})
	c.expectNoStart(t, u, k3s.ReasonServerUnlisted, "s3")

	// Only s3 is outdated for another build of the running release.
	s3.InstallBinary(standin.Release{Version: lab.Old, Etcd: "3.5.37"})
	var events []string
	testutil.NoError(t, newLoggedPipeline(t, c.newDefaultUpgrade(t, lab.Old), &events).Run(t.Context()))
	testutil.ExpectEqual(t, "start count of s3", 2, s3.StartCount())
	testutil.ExpectEqual(t, "s3 has no Node", true, containsEvent(events, "s3 has no Node"))
	c.expectCleanState(t, lab.Old, lab.Old, lab.Old, lab.Old)
}

func TestUpgrade_SQLite_Long(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "k3s")
	c.addMachine(t, standin.Options{Name: "s1", Release: standin.Release{Version: oldBuild}, Args: []string{"server"}, OpenRC: true})
	runScenarios(t, c,
		scenario{"doctor needs no flags", testDoctorOnSQLite},
		scenario{"a single node is not drained", testSingleNode},
		scenario{"an earlier build is a downgrade", testEarlierBuild},
		scenario{"an air-gapped machine gets its images", testAirGap},
		scenario{"upgrade-k3s upgrades over SSH", testExampleOnSQLite},
	)
}

// The backup of SQLite and the hook Upgrade.Install have their own actions, which the other crash tests do not reach.
func TestUpgrade_InstallHookResumesAfterCrashes_Long(t *testing.T) {
	t.Parallel()
	c := newCluster(t, "k3s")
	s1 := c.addMachine(t, standin.Options{Name: "s1", Release: standin.Release{Version: oldBuild}, Args: []string{"server"}})
	u := c.newUpgrade(t, oldRebuild)
	u.Binaries, u.Install = nil, func(_ context.Context, _ k3s.Machine, version skew.Version) error {
		s1.InstallBinary(standin.Release{Version: version.String()})
		return nil
	}
	expectVersion := func(t *testing.T, version string) {
		c.expectCleanState(t, version)
		c.waitForKubeletVersion(t, "s1", version)
		c.expectLinks(t, s1)
		testutil.NoError(t, selectError(datastore.VerifyBackup(t.Context(), u.BackupPath)))
	}
	steptest.Rollback(t, steptest.World{
		Steps: func() []upgrade.Step {
			steps := u.Steps()
			return steps[:len(steps)-1]
		},
		Done:   func(t *testing.T) { t.Error("the run succeeded") },
		Undone: func(t *testing.T, _ *upgrade.Left) { expectVersion(t, oldBuild) },
	})
	u.BackupPath += "-again"
	steptest.Forward(t, steptest.World{Steps: u.Steps, Done: func(t *testing.T) { expectVersion(t, oldRebuild) }})
}

func TestUpgrade_PostgreSQL_Long(t *testing.T) {
	t.Parallel()
	database, err := docker.Start(t.Context(), sqlservers.PostgreSQL, sqlservers.Options{})
	testutil.NoError(t, err)
	c := newCluster(t, "k3s")
	c.addMachine(t, standin.Options{
		Name: "s1", Release: standin.Release{Version: oldBuild}, Args: []string{"server",
			"--datastore-endpoint=" + database.Endpoint("k3s")},
	})
	u := c.newDefaultUpgrade(t, newBuild)
	u.Drivers = []datastore.Driver{postgres.Driver{}}
	testutil.NoError(t, newLoggedPipeline(t, u, nil).Run(t.Context()))
	c.expectCleanState(t, newBuild)
	testutil.NoError(t, selectError(datastore.VerifyBackup(t.Context(), u.BackupPath)))
}

func testSingleNode(t *testing.T, c *cluster) {
	s1 := c.nodes["s1"]
	// No drain would evict this pod.
	barePod := nodetest.NewPod("bare", "s1", "ReplicaSet")
	barePod.OwnerReferences = nil
	testutil.NoError(t, selectError(c.client.CoreV1().Pods("default").Create(t.Context(), barePod, metav1.CreateOptions{})))
	// An earlier installation of kubeadm has left its files, a leaf certificate has expired, and SELinux is enabled.
	s1.WriteFile("/var/lib/kubelet/config.yaml", "kind: KubeletConfiguration\n")
	s1.WriteFile("/sys/fs/selinux/enforce", "1")
	testutil.NoError(t, s1.IssueCertificate("client-scheduler", time.Now().Add(-time.Hour)))

	// To has no suffix, so the old process reports it too. Only the machine can dial Address, which is in no certificate.
	u := c.newDefaultUpgrade(t, oldRebuild)
	u.To.Suffix, u.Servers[0].Address = "", strings.Replace(s1.Address, "127.0.0.1", standin.PrivateHostname, 1)
	u.Config.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
		if address != s1.Address {
			return nil, errors.New("no route to host")
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}
	var events []string
	testutil.NoError(t, newLoggedPipeline(t, u, &events).Run(t.Context()))
	c.client = s1.Client()
	c.expectCleanState(t, oldRebuild)
	c.waitForKubeletVersion(t, "s1", oldRebuild)
	testutil.ExpectEqual(t, "the Node was cordoned", false, containsEvent(events, "cordon node"))
	testutil.ExpectEqual(t, "the expiry was reported", true, containsEvent(events, "client-scheduler.crt"))
	for _, expected := range []string{"chcon --reference=" + s1.Path + " " + filepath.Dir(s1.Path) + "/.k3s.next",
		"rc-service k3s restart"} {
		if commands := readCommands(t, s1); !strings.Contains(commands, expected) {
			t.Errorf("expected %q in the commands:\n%s", expected, commands)
		}
	}
	observation, err := diagnose.Observe(t.Context(), diagnose.Cluster{Machines: []diagnose.Machine{{Name: "s1",
		Host: s1.Host()}}}, diagnose.Options{})
	testutil.NoError(t, err)
	testutil.ExpectEqual(t, "the certificate is still expired", false,
		strings.Contains(observation.Report().String(), "client-scheduler.crt"))

	// The backup has the pod, and no copy of the database remains.
	restored := openStore(t, "sqlite://"+filepath.Join(t.TempDir(), "state.db"))
	testutil.NoError(t, upgrade.Run(t.Context(),
		datastore.Restore{Store: restored, Backup: u.BackupPath, StopServers: func(context.Context) error { return nil }}))
	if _, revision, err := datastore.FetchKey(t.Context(), restored, "/registry/pods/default/bare"); revision == 0 {
		t.Errorf("the backup lacks the pod: %v", err)
	}
	testutil.ExpectEqual(t, "saved token", readFile(t, s1.ServerPath("token")), readFile(t, u.BackupPath+".token"))
	for _, directory := range []string{s1.ServerPath("db"), filepath.Dir(u.BackupPath)} {
		testutil.ExpectEqual(t, "temporary copies", nil, testutil.Must(filepath.Glob(directory+"/.quorate*")))
	}
}

func testEarlierBuild(t *testing.T, c *cluster) {
	c.expectNoStart(t, c.newDefaultUpgrade(t, oldBuild), skew.ReasonVersionDowngrade, "earlier build")
}

func testAirGap(t *testing.T, c *cluster) {
	const image, version = "rancher/mirrored-coredns-coredns:1.14.0", lab.Old + "+k3s3"
	s1, u := c.nodes["s1"], c.newUpgrade(t, version)
	archive := writeBinary(t, []byte("images"))
	u.DrainMode, u.Binaries[0].ImagesPath, u.Binaries[0].ImagesSHA256 = k3s.DrainCordonOnly, archive.Path, archive.SHA256
	restart := u.Restart
	pods := func() typedcorev1.PodInterface { return s1.Client().CoreV1().Pods(metav1.NamespaceSystem) }
	u.Restart = func(ctx context.Context, m k3s.Machine) error {
		testutil.ExpectEqual(t, "archive", "images", string(readFile(t, filepath.Join(s1.DataDir, "agent/images", version+"-k3s"))))
		testutil.NoError(t, restart(ctx, m))
		// The release deploys an add-on whose image is not in the archive.
		template := nodetest.NewPod("coredns", "s1", "ReplicaSet")
		template.Namespace = metav1.NamespaceSystem
		pod, err := pods().Create(ctx, template, metav1.CreateOptions{})
		testutil.NoError(t, err)
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{
			Name: pod.Spec.Containers[0].Name, Image: image, State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "ImagePullBackOff"}},
		}}
		return selectError(pods().UpdateStatus(ctx, pod, metav1.UpdateOptions{}))
	}
	var events []string
	p := newLoggedPipeline(t, u, &events)
	tickUntil(t, p, k3s.ReasonPodNotStarted, image)
	testutil.ExpectEqual(t, "machines", []string{version + " cordoned"}, c.listInstalledVersions(t))

	// This pod can be scheduled only after the uncordon.
	unscheduled := nodetest.NewPod("traefik", "", "ReplicaSet")
	unscheduled.Namespace, unscheduled.Spec.Containers[0].Image = metav1.NamespaceSystem, "traefik"
	testutil.NoError(t, selectError(pods().Create(t.Context(), unscheduled, metav1.CreateOptions{})))
	testutil.NoError(t, pods().Delete(t.Context(), "coredns", metav1.DeleteOptions{GracePeriodSeconds: new(int64)}))
	tickUntilEvent(t, p, &events, "not started with traefik")
	testutil.ExpectEqual(t, "machines", []string{version}, c.listInstalledVersions(t))
	testutil.NoError(t, pods().Delete(t.Context(), "traefik", metav1.DeleteOptions{GracePeriodSeconds: new(int64)}))
	testutil.NoError(t, p.Run(t.Context()))
	c.expectCleanState(t, version)
	if pod, err := c.client.CoreV1().Pods("default").Get(t.Context(), "bare", metav1.GetOptions{}); err != nil ||
		pod.DeletionTimestamp != nil {
		t.Errorf("a cordon has evicted the pod: %v", err)
	}
}
