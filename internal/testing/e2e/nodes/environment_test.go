package nodes

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

const bmcPassword = "hunter2-of-the-bmc"

// hardware is a node of the lab, or a fakeKubelet.
type hardware interface {
	Partition(testing.TB)
	EndPartition(testing.TB)
	PowerOff(testing.TB)
	PowerOn(testing.TB)
}

// machineState holds the failures of a machine. A scenario sets the first three fields, and injected faults set the others.
// isLost is a lasting partition, which isReconnected suspends.
type machineState struct {
	isLost, staysOff, isRebooting                 bool
	isPartitioned, hasPowerFailure, isReconnected bool
}

// machine keeps its hardware in the state that its machineState requires.
type machine struct {
	name string
	hardware

	mu sync.Mutex
	machineState
	isOff, isDisconnected bool
}

func (m *machine) updateState(t *testing.T, change func(*machineState)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change(&m.machineState)
	switch off := m.staysOff || m.isRebooting || m.hasPowerFailure; {
	case off && !m.isOff:
		m.PowerOff(t)
		m.isOff = true
	case !off && m.isOff:
		m.PowerOn(t)
		m.isOff, m.isDisconnected = false, false
	}
	switch cut := m.isPartitioned || m.isLost && !m.isReconnected; {
	case m.isOff || cut == m.isDisconnected:
	case cut:
		m.Partition(t)
		m.isDisconnected = true
	default:
		m.EndPartition(t)
		m.isDisconnected = false
	}
}

func (m *machine) getState() machineState {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.machineState
}

func setLost(c *machineState)     { c.isLost = true }
func setStaysOff(c *machineState) { c.staysOff = true }
func setRepaired(c *machineState) { c.isLost, c.staysOff = false, false }

// environment is the part of a shared cluster that one schedule uses exclusively.
type environment struct {
	cluster
	// simulated is nil on the lab.
	simulated *simulatedCluster
	prefix    string
	// target is the machine under test, and spareNode receives its pods.
	target    *machine
	spareNode string
	machines  []*machine
	// apps holds the replicas of each app, and stateful names those that must never have two running pods.
	apps     map[string]int
	stateful []string
	// maxFaultDuration bounds the duration of a fault.
	maxFaultDuration time.Duration

	// client is the client under test. Faults are injected into it and into the fencer.
	client                               kubernetes.Interface
	isAPIDown, dropsResponses, isBMCDown atomic.Bool
	hadNodeFault                         atomic.Bool // A fault was injected into a machine.
}

func newEnvironment(t *testing.T, c cluster, maxFaultDuration time.Duration) *environment {
	_, campaign, _ := strings.Cut(strings.TrimPrefix(t.Name(), "TestSoak/"), "/")
	s := &environment{
		cluster: c, prefix: strings.NewReplacer("/seed=", "", "_", "-").Replace(campaign) + "-", apps: map[string]int{},
		maxFaultDuration: maxFaultDuration,
	}
	config := rest.CopyConfig(c.config)
	var requests atomic.Int64
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (*http.Response, error) {
			if s.isAPIDown.Load() {
				return nil, errors.New("no route to the apiserver")
			}
			reply, err := next.RoundTrip(r)
			if err == nil && s.dropsResponses.Load() && (r.Method != http.MethodGet || requests.Add(1)%8 == 0) {
				return nil, errors.Join(errors.New("the reply was lost"), reply.Body.Close())
			}
			return reply, err
		})
	})
	s.client = kubernetes.NewForConfigOrDie(config)
	return s
}

// newEnvironment returns an environment with two simulated machines.
func (s *simulatedCluster) newEnvironment(t *testing.T) *environment {
	env := newEnvironment(t, s.cluster, 5*time.Second)
	env.simulated = s
	env.target, env.spareNode = env.addMachine(t, "a"), env.addMachine(t, "b").name
	return env
}

func (s *environment) addMachine(t *testing.T, name string) *machine {
	m := &machine{name: s.prefix + name, hardware: s.simulated.addKubelet(t, s.prefix+name)}
	s.machines = append(s.machines, m)
	return m
}

// newLabEnvironmentPool returns a function that reserves a worker of the lab for a schedule.
func newLabEnvironmentPool(c cluster) func(*testing.T) *environment {
	free := make(chan *lab.Node, len(c.lab.Workers()))
	for _, n := range c.lab.Workers() {
		free <- n
	}
	return func(t *testing.T) *environment {
		s, n := newEnvironment(t, c, 12*time.Second), <-free
		s.target, s.spareNode = &machine{name: n.Name, hardware: n}, "cp1"
		s.machines = []*machine{s.target}
		t.Cleanup(func() {
			defer func() { free <- n }()
			s.target.updateState(t, func(c *machineState) { *c = machineState{} })
			if t.Failed() {
				s.patchNode(t, n.Name,
					`{"metadata": {"annotations": {"`+fenceAnnotation+`": null}}, "spec": {"unschedulable": null, "taints": null}}`)
			}
			n.WaitReady(t)
		})
		return s
	}
}

// addDeployment creates a Deployment on a machine, and returns its app's name.
func (s *environment) addDeployment(t *testing.T, m *machine, replicas int) string {
	app := s.prefix + "web-" + strings.TrimPrefix(m.name, s.prefix)
	s.createDeployment(t, app, m.name, int32(replicas))
	t.Cleanup(func() {
		testutil.NoError(t, s.AppsV1().Deployments("default").Delete(context.Background(), app, metav1.DeleteOptions{}))
	})
	s.registerApp(t, app, m, replicas)
	return app
}

// addStatefulSet creates a StatefulSet with a volume on a machine, and returns its app's name.
func (s *environment) addStatefulSet(t *testing.T, m *machine) string {
	app := s.prefix + "db-" + strings.TrimPrefix(m.name, s.prefix)
	s.createStatefulSet(t, app, m.name)
	t.Cleanup(func() {
		testutil.NoError(t, s.AppsV1().StatefulSets("default").Delete(context.Background(), app, metav1.DeleteOptions{}))
	})
	s.registerApp(t, app, m, 1)
	s.stateful = append(s.stateful, app)
	return app
}

func (s *environment) registerApp(t *testing.T, app string, m *machine, replicas int) {
	s.waitForReadyPods(t, app, replicas, m.name)
	s.allowScheduling(t, app, s.spareNode)
	s.apps[app] = replicas
}

// newFencing reports the true power state, like a BMC that stays off after a command but restarts after a power failure.
func (s *environment) newFencing(t *testing.T) eviction.Fencing {
	findMachine := func(m eviction.Machine) (*machine, error) {
		i := slices.IndexFunc(s.machines, func(own *machine) bool { return own.name == m.Name })
		if i < 0 || s.isBMCDown.Load() {
			return nil, fmt.Errorf("https://admin:%s@bmc.test/%s does not respond", bmcPassword, m.Name)
		}
		return s.machines[i], nil
	}
	return eviction.Fencing{
		Self: s.spareNode, Timeout: time.Minute,
		IsOff: func(_ context.Context, queried eviction.Machine) (eviction.Proof, error) {
			m, err := findMachine(queried)
			if err != nil {
				return eviction.Proof{}, err
			}
			c := m.getState()
			return eviction.Proof{Machine: queried, Off: c.staysOff || c.hasPowerFailure, StaysOff: c.staysOff || !c.hasPowerFailure}, nil
		},
		PowerOff: func(_ context.Context, queried eviction.Machine) error {
			m, err := findMachine(queried)
			if err == nil {
				m.updateState(t, setStaysOff)
			}
			return err
		},
	}
}

func (s *environment) newFlagFault(name string, flag *atomic.Bool) soak.Fault {
	return soak.Fault{Name: name, MaxDuration: s.maxFaultDuration, Inject: func(*testing.T) func() {
		flag.Store(true)
		return func() { flag.Store(false) }
	}}
}

func (s *environment) newMachineFault(name string, flag func(*machineState) *bool) soak.Fault {
	return soak.Fault{Name: name, MaxDuration: s.maxFaultDuration, Inject: func(t *testing.T) func() {
		s.hadNodeFault.Store(true)
		s.target.updateState(t, func(c *machineState) { *flag(c) = true })
		return func() { s.target.updateState(t, func(c *machineState) { *flag(c) = false }) }
	}}
}

func (s *environment) listAPIFaults() []soak.Fault {
	return []soak.Fault{
		s.newFlagFault("apiserver unreachable", &s.isAPIDown), s.newFlagFault("apiserver's replies lost", &s.dropsResponses),
	}
}

func (s *environment) newPowerFault() soak.Fault {
	return s.newMachineFault("node power failure", func(c *machineState) *bool { return &c.hasPowerFailure })
}

func (s *environment) listNodeFaults() []soak.Fault {
	return []soak.Fault{s.newPowerFault(), s.newMachineFault("node partition", func(c *machineState) *bool { return &c.isPartitioned })}
}

// listDeadNodeFaults returns the faults for a target with isLost.
func (s *environment) listDeadNodeFaults() []soak.Fault {
	return append(s.listAPIFaults(), s.newPowerFault(), s.newFlagFault("fencer fails", &s.isBMCDown),
		s.newMachineFault("lost node reconnects", func(c *machineState) *bool { return &c.isReconnected }))
}

// expectNoDuplicatePods fails if a stateful pod has ever had two running instances. On the lab, the writers' log shows it.
func (s *environment) expectNoDuplicatePods(t *testing.T) {
	t.Helper()
	for _, app := range s.stateful {
		var overlaps []string
		if s.simulated != nil {
			overlaps = s.simulated.listDuplicates(app)
		} else {
			log, err := os.ReadFile(filepath.Join(s.volumeDirectory, app, "log"))
			if err != nil && !errors.Is(err, os.ErrNotExist) {
				t.Fatal(err)
			}
			overlaps = slices.DeleteFunc(strings.Split(string(log), "\n"), func(line string) bool {
				return !strings.HasPrefix(line, "overlap")
			})
		}
		if len(overlaps) > 0 {
			t.Errorf("%s had two running instances: %q", app, overlaps)
		}
	}
}

// waitForApps waits until each app has all its pods Ready on these nodes.
func (s *environment) waitForApps(t *testing.T, nodes ...string) {
	t.Helper()
	for app, replicas := range s.apps {
		s.waitForReadyPods(t, app, replicas, nodes...)
	}
	s.expectNoDuplicatePods(t)
}

// expectNoMarks fails if the node has a cordon, a fence, or an annotation or condition of the library.
func (s *environment) expectNoMarks(t *testing.T, name string) {
	t.Helper()
	node := s.getNode(t, name)
	marks := strings.ToLower(fmt.Sprint(node.Annotations, node.Spec.Taints, node.Status.Conditions))
	if node.Spec.Unschedulable || strings.Contains(marks, "quorate") || strings.Contains(marks, corev1.TaintNodeOutOfService) {
		t.Errorf("a mark is left on node %s: cordoned %t, %s", name, node.Spec.Unschedulable, marks)
	}
}
