// Package k3s tests the k3s recipe on the stand-in of package standin, which runs real kine, etcd and kube-apiserver processes.
package k3s

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/datastore/mysql"
	"github.com/quorate-go/quorate/datastore/sqlite"
	"github.com/quorate-go/quorate/internal/testing/e2e/k3s/standin"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/e2e/sqlservers"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/k3s"
)

const tokenPassword, lockName = "0123456789abcdef0123456789abcdef", "quorate-lock"

func readFile(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	testutil.NoError(t, err)
	return data
}

func writeFile(t testing.TB, path string, data []byte) {
	t.Helper()
	testutil.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	testutil.NoError(t, os.WriteFile(path, data, 0o700))
}

// cluster consists of the servers s1, s2 and so on, and the agents a1, a2 and so on.
type cluster struct {
	*standin.Cluster
	// database and store are set if the servers use MySQL.
	database  *sqlservers.Server
	store     *datastore.Store
	nodes     map[string]*standin.Machine
	nodeNames []string
	// tmpfsDirectory holds the machines' files.
	tmpfsDirectory string
	// client and Upgrade.Config connect to gateway, the last server that has an apiserver.
	gateway *standin.Machine
	client  kubernetes.Interface
	// restarts lists every call of restartService, as "s1 v1.37.4".
	restarts []string
}

const tmpfsOptions = "size=1g"

var docker *sqlservers.Docker

func TestMain(m *testing.M) {
	var err error
	if docker, err = sqlservers.Connect(context.Background()); err != nil {
		log.Fatal(err)
	}
	defer docker.Close()
	m.Run()
}

func newCluster(t testing.TB, program string) *cluster {
	c := &cluster{nodes: map[string]*standin.Machine{}, tmpfsDirectory: t.TempDir()}
	testutil.NoError(t, syscall.Mount("tmpfs", c.tmpfsDirectory, "tmpfs", 0, tmpfsOptions))
	t.Cleanup(func() { testutil.NoError(t, syscall.Unmount(c.tmpfsDirectory, syscall.MNT_DETACH)) })
	c.Cluster = standin.New(t, program, c.tmpfsDirectory)
	return c
}

// addMachine installs and starts a machine.
func (c *cluster) addMachine(t testing.TB, opts standin.Options) *standin.Machine {
	m := c.Install(opts)
	c.nodes[m.Name], c.nodeNames = m, append(c.nodeNames, m.Name)
	testutil.NoError(t, m.Restart())
	if m.Args[0] == "server" && !slices.Contains(m.Args, "--disable-apiserver") {
		c.gateway, c.client = m, m.Client()
	}
	return m
}

func openStore(t testing.TB, endpointText string) *datastore.Store {
	endpoint, err := datastore.ParseEndpoint(endpointText, datastore.EndpointOptions{})
	testutil.NoError(t, err)
	store, err := datastore.Open(endpoint, mysql.Driver{}, sqlite.Driver{})
	testutil.NoError(t, err)
	return store
}

// startCluster starts two servers on MySQL. s1 has its endpoint in a flag and its token in the
// environment file. s2 has the token in config.yaml, which overrides the one in its environment.
func startCluster(t testing.TB, agentCount int) *cluster {
	c, release := newCluster(t, "k3s"), standin.Release{Version: lab.Old}
	var err error
	c.database, err = docker.Start(t.Context(), sqlservers.MySQL, sqlservers.Options{Args: []string{"--max-connections=300"}})
	testutil.NoError(t, err)
	endpoint := c.database.Endpoint("k3s")
	c.store = openStore(t, endpoint)
	c.addMachine(t, standin.Options{
		Name: "s1", Release: release, Args: []string{"server", "--datastore-endpoint=" + endpoint},
		Environment: map[string]string{"K3S_TOKEN": tokenPassword},
	})
	c.addMachine(t, standin.Options{
		Name: "s2", Release: release, Args: []string{"server"}, Config: "token: " + tokenPassword + "\n",
		Environment: map[string]string{"K3S_TOKEN": "overridden", "K3S_DATASTORE_ENDPOINT": endpoint},
	})
	for i := range agentCount {
		c.addMachine(t, standin.Options{Name: fmt.Sprint("a", i+1), Release: release, Args: []string{"agent"}})
	}
	return c
}

func (c *cluster) buildBinary(version string) []byte {
	return c.BuildBinary(standin.Release{Version: version})
}

func readBinaryVersion(t testing.TB, binary string) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), binary, "--version").Output()
	testutil.NoError(t, err)
	return strings.Fields(string(out))[2]
}

// restartService restarts the machine, and waits until it is ready or has exited.
func (c *cluster) restartService(t testing.TB, m *standin.Machine) error {
	c.restarts = append(c.restarts, m.Name+" "+readBinaryVersion(t, m.Path))
	if err := m.Restart(); err != nil {
		t.Logf("%s has exited: %v", m.Name, err)
		return errors.New("the service exited")
	}
	return nil
}

// newDefaultUpgrade returns an Upgrade to version that discovers everything, with a new BackupPath. It resets c.restarts.
func (c *cluster) newDefaultUpgrade(t testing.TB, version string) k3s.Upgrade {
	to, err := skew.ParseKubernetes(version)
	testutil.NoError(t, err)
	c.restarts = nil
	u := k3s.Upgrade{
		To: to, Binaries: []k3s.Binary{writeBinary(t, c.buildBinary(version))}, Config: c.gateway.RESTConfig(),
		Drivers: []datastore.Driver{mysql.Driver{}, sqlite.Driver{}}, BackupPath: filepath.Join(t.TempDir(), "backup"),
		// The limits are high, so that an overloaded test machine is not reported as a slow database.
		DatastoreOptions: datastore.HealthOptions{Timeout: time.Minute, RenewDeadline: 10 * time.Minute},
	}
	for _, name := range c.nodeNames {
		if machine := (k3s.Machine{Name: name, Host: c.nodes[name].Host()}); c.nodes[name].Args[0] == "server" {
			u.Servers = append(u.Servers, machine)
		} else {
			u.Agents = append(u.Agents, machine)
		}
	}
	return u
}

// newUpgrade is like newDefaultUpgrade, with a Restart hook, each server's Address and, on MySQL, the Datastore.
func (c *cluster) newUpgrade(t testing.TB, version string) k3s.Upgrade {
	u := c.newDefaultUpgrade(t, version)
	u.Datastore = c.store
	u.Restart = func(_ context.Context, m k3s.Machine) error { return c.restartService(t, c.nodes[m.Name]) }
	for i, server := range u.Servers {
		u.Servers[i].Address = c.nodes[server.Name].Address
	}
	return u
}

func writeBinary(t testing.TB, content []byte) k3s.Binary {
	b := k3s.Binary{Path: filepath.Join(t.TempDir(), "k3s"), SHA256: fmt.Sprintf("%x", sha256.Sum256(content))}
	writeFile(t, b.Path, content)
	return b
}

// listInstalledVersions returns each machine's installed version, followed by " cordoned" if its Node is cordoned.
func (c *cluster) listInstalledVersions(t testing.TB) (states []string) {
	t.Helper()
	for _, name := range c.nodeNames {
		node, err := c.client.CoreV1().Nodes().Get(t.Context(), name, metav1.GetOptions{})
		if !slices.Contains(c.nodes[name].Args, "--disable-agent") {
			testutil.NoError(t, err)
		}
		states = append(states, readBinaryVersion(t, c.nodes[name].Path)+map[bool]string{true: " cordoned"}[node.Spec.Unschedulable])
	}
	return states
}

// expectCleanState checks the installed versions, and that no cordon, lock or staged file remains.
func (c *cluster) expectCleanState(t testing.TB, expected ...string) {
	t.Helper()
	testutil.ExpectEqual(t, "machines", expected, c.listInstalledVersions(t))
	_, err := c.client.CoreV1().ConfigMaps(metav1.NamespaceSystem).Get(t.Context(), lockName, metav1.GetOptions{})
	if !apierrors.IsNotFound(err) {
		t.Errorf("get the lock: %v, expected NotFound", err)
	}
	for _, n := range c.nodes {
		staged, err := filepath.Glob(filepath.Join(filepath.Dir(n.Path), ".*"))
		testutil.NoError(t, err)
		testutil.ExpectEqual(t, "staged files", nil, staged)
	}
}

// forceVersion installs version on a machine and restarts it, without using the recipe.
func (c *cluster) forceVersion(t testing.TB, name, version string) {
	c.nodes[name].InstallBinary(standin.Release{Version: version})
	testutil.NoError(t, c.restartService(t, c.nodes[name]))
	c.waitForKubeletVersion(t, name, version)
}

func (c *cluster) waitForKubeletVersion(t testing.TB, name, version string) {
	lab.WaitUntil(t, name+" at "+version, func(ctx context.Context) error {
		node, err := c.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err == nil && node.Status.NodeInfo.KubeletVersion != version {
			return errors.New(node.Status.NodeInfo.KubeletVersion)
		}
		return err
	})
}
