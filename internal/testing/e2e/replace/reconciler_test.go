package replace

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

// labProvider is the infrastructure provider of a lab cluster.
type labProvider struct {
	t       *testing.T
	cluster *lab.Cluster
}

// register adds the cluster to m under the name "lab", and creates a Replacement of old by a new machine.
func (l labProvider) register(m *managementCluster, old *lab.Node) {
	newNode := l.cluster.AddNode(l.t, lab.NodeOptions{ControlPlane: true})
	l.createSecrets(m, old)
	testutil.NoError(l.t, m.createReplacement(l.t.Context(), "lab", old.Name, newNode.Name, "https://"+newNode.IP+":2380"))
}

func (l labProvider) createSecrets(m *managementCluster, old *lab.Node) {
	t := l.t
	readPKIFile := func(name string) []byte { return []byte(old.ReadFile(t, "/etc/kubernetes/pki/etcd/"+name)) }
	kubeconfig := encodeKubeconfig(t, l.cluster.RESTConfig())
	testutil.NoError(t, m.createClusterSecrets(t.Context(), "lab", kubeconfig, readPKIFile("ca.crt"), readPKIFile("ca.key")))
}

func (l labProvider) handleRequest(cluster, request, name string) error {
	if cluster != "lab" {
		return nil
	}
	switch n := l.cluster.Node(name); request {
	case "Join":
		n.Join(l.t)
	case "TakeOut":
		return deregisterServer(l.t.Context(), l.cluster, n)
	case "Delete":
		n.PowerOff(l.t)
	default:
		return errors.New("unexpected request: the run is rolling back")
	}
	return nil
}

var actingPattern = regexp.MustCompile(`msg="([^"]*)".* kind=acting`)

func TestReconciler_ResumesAfterKillAtEachAction(t *testing.T) {
	t.Parallel()
	m, c := startManagementCluster(t), startCluster(t, 1)
	old, provider := c.Node("cp1"), labProvider{t, c}
	// As in Cluster API, the controller learns the new machine only from its Node, after the join.
	newNode := c.AddNode(t, lab.NodeOptions{ControlPlane: true})
	infra := m.startInfrastructure(t, func(cluster, request, name string) error {
		if request != "Provision" {
			return provider.handleRequest(cluster, request, name)
		}
		newNode.Join(t)
		return m.annotateReplacement(t.Context(), cluster, "example.quorate.io/node", newNode.Name)
	})
	provider.createSecrets(m, old)
	testutil.NoError(t, m.createReplacement(t.Context(), "lab", old.Name, "", ""))

	var plan strings.Builder
	<-m.startController(t, func(line string) bool {
		plan.WriteString(line + "\n")
		return strings.Contains(line, "delete the Node and its pods") || strings.Contains(line, "level=ERROR")
	}, "--dry-run").exited
	journals, err := m.Client().CoreV1().ConfigMaps("default").List(t.Context(), metav1.ListOptions{})
	testutil.NoError(t, err)
	if len(journals.Items) > 0 || !strings.Contains(plan.String(), "request the new machine") {
		t.Fatalf("the dry run left %d journals, and printed:\n%s", len(journals.Items), &plan)
	}

	// The acting event follows the save of the intent, so each kill occurs before or during the action.
	var actions []string
	var previous string
	start := time.Now()
	startReconciler := func() controllerProcess {
		return m.startController(t, func(line string) bool {
			message, _, _ := strings.Cut(line[strings.Index(line, " ")+1:], " reconcileID=")
			if message != previous && !strings.Contains(line, `msg="Starting `) {
				previous = message
				t.Logf("%5.1fs %s", time.Since(start).Seconds(), strings.Split(message, " controller=")[0])
			}
			match := actingPattern.FindStringSubmatch(line)
			if match == nil || slices.Contains(actions, match[1]) {
				return false
			}
			actions = append(actions, match[1])
			return true
		}, "--leader-elect=false")
	}
	running := startReconciler()
	for infra.countReasons()[string(upgrade.ReasonSucceeded)] == 0 {
		select {
		case <-running.exited:
			running = startReconciler()
		case <-time.After(100 * time.Millisecond):
		}
		if time.Since(start) > replacementTimeout || t.Failed() {
			t.Fatalf("the replacement did not succeed; reasons: %v", infra.countReasons())
		}
	}
	running.kill()
	expectInOrder(t, actions,
		"acquire the cluster lock", "request the new machine", "cordon", "evict", "deregister cp1", "remove cp1",
		"deletion of machine cp1", "delete node cp1", "release")
	expectMachines(t, c, "cp2")
	testutil.ExpectEqual(t, "cp1 is powered on", false, old.IsOn())
}
