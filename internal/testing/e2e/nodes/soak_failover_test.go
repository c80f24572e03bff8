package nodes

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/testing/soak"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/nodehealth"
	"github.com/quorate-go/quorate/upgrade"
)

// failoverDaemon is a Failover that sees only one environment's nodes. It loses its state when its caller is killed.
type failoverDaemon struct {
	*environment
	policy   eviction.Policy
	failover *eviction.Failover
}

func (d *failoverDaemon) restart() {
	d.failover = &eviction.Failover{Client: d.client, Policy: d.policy, Cache: func() (o nodehealth.Observation, err error) {
		if d.isAPIDown.Load() {
			return o, errors.New("the watch has failed")
		}
		for _, m := range d.machines {
			if node, err := d.simulated.informers.Core().V1().Nodes().Lister().Get(m.name); err == nil {
				o.Nodes = append(o.Nodes, node)
			}
			leases := d.simulated.informers.Coordination().V1().Leases().Lister().Leases(corev1.NamespaceNodeLease)
			if lease, err := leases.Get(m.name); err == nil {
				o.Leases = append(o.Leases, lease)
			}
		}
		return o, nil
	}}
}

// reconcileStep is a step that reconciles until its goal is reached.
// A reconciliation with remediations is an action, so faults can be injected into it.
type reconcileStep struct {
	*failoverDaemon
	name string
	goal func(context.Context, eviction.FailoverObservation, eviction.Plan) bool
}

func (r reconcileStep) Name() string { return r.name }

func (r reconcileStep) Next(ctx context.Context, _ upgrade.State) (upgrade.Decision, error) {
	observation, err := r.failover.Observe(ctx)
	plan, planErr := eviction.JudgeFailover(observation, r.policy)
	switch err = errors.Join(err, planErr); {
	case err != nil:
		return upgrade.Decision{}, err
	case len(plan.Remediations) == 0 && r.goal(ctx, observation, plan):
		return upgrade.Done("the goal is reached"), nil
	case len(plan.Remediations) == 0:
		return upgrade.Wait(upgrade.ReasonProgressing, "holds: %s", plan.Holds).After(200 * time.Millisecond), nil
	}
	return upgrade.Do(upgrade.Action{ID: "reconcile", Summary: "reconcile", Repeatable: true, Timeout: 2 * time.Minute,
		Run: func(ctx context.Context) error {
			_, err := r.failover.Reconcile(ctx)
			if ctx.Err() != nil {
				r.restart()
			}
			if err != nil { // A Failover retries errors of every class.
				return upgrade.Errorf(upgrade.Transient, upgrade.AsError(err).Reason, "%w", err)
			}
			return nil
		}}), nil
}

// newHoldStep returns a step that reconciles until each machine has a hold with the reason after its grace period.
func (d *failoverDaemon) newHoldStep(reason upgrade.Reason, machines ...*machine) upgrade.Step {
	return reconcileStep{d, "hold for " + string(reason),
		func(_ context.Context, observation eviction.FailoverObservation, plan eviction.Plan) bool {
			return !slices.ContainsFunc(machines, func(m *machine) bool {
				n, _ := observation.Report.Node(m.name)
				return n.DownFor <= d.policy.Grace || !slices.ContainsFunc(plan.Holds, func(f upgrade.Finding) bool {
					return f.Reason == reason && f.Subject == "node "+m.name
				})
			})
		}}
}

// newRescheduleStep returns a step that reconciles until the apps are Ready on the spare node.
func (d *failoverDaemon) newRescheduleStep(apps ...string) upgrade.Step {
	return reconcileStep{d, "move the pods", func(ctx context.Context, _ eviction.FailoverObservation, _ eviction.Plan) bool {
		return !slices.ContainsFunc(apps, func(app string) bool { return d.newReadyPodsCheck(app, d.apps[app], d.spareNode)(ctx) != nil })
	}}
}

func (d *failoverDaemon) isFenced(t *testing.T, m *machine) bool {
	return !isUnfenced(d.getNode(t, m.name))
}

// expectNotFenced fails if the machine has been fenced or powered off. wasOff means that the scenario itself powered it off.
func (d *failoverDaemon) expectNotFenced(t *testing.T, m *machine, wasOff bool) {
	t.Helper()
	if d.isFenced(t, m) || m.getState().staysOff && !wasOff {
		t.Errorf("node %s is exempt from fencing, but was fenced or powered off", m.name)
	}
}

// policyScenario is a scenario for a Failover. At its end all machines return, and the Failover must remove its marks.
type policyScenario struct {
	steps     []upgrade.Step
	invariant func(*testing.T)
}

func newPolicyScenario(setUp func(*testing.T, *failoverDaemon) policyScenario) scenarioFunc {
	return func(t *testing.T, _ *rand.Rand, s *environment) soak.Fixture {
		d := &failoverDaemon{environment: s, policy: eviction.Policy{Grace: time.Second, Fencing: s.newFencing(t)}}
		p := setUp(t, d)
		d.restart()
		unfenceAll := reconcileStep{d, "unfence the nodes",
			func(_ context.Context, observation eviction.FailoverObservation, _ eviction.Plan) bool {
				hasMissed := func(n nodehealth.Node) bool { return n.Heartbeat == nodehealth.HeartbeatMissed }
				return !slices.ContainsFunc(observation.Report.Nodes, hasMissed) &&
					!slices.ContainsFunc(s.machines, func(m *machine) bool { return m.hardware != nil && d.isFenced(t, m) })
			}}
		invariant := func(t *testing.T) {
			if s.expectNoDuplicatePods(t); p.invariant != nil {
				p.invariant(t)
			}
		}
		return soak.Fixture{
			Steps: func() []upgrade.Step { return p.steps }, Actions: 1, Invariant: invariant,
			Faults: s.listAPIFaults(),
			CheckResult: func(t *testing.T, err error) {
				if !checkSucceeded(t, err) { // A daemon is restarted after an abort.
					testutil.NoError(t, upgrade.Run(t.Context(), p.steps...))
				}
				invariant(t)
				d.policy.Fencing.PowerOff = nil
				d.restart()
				var nodes []string
				for _, m := range s.machines {
					if m.hardware != nil {
						m.updateState(t, setRepaired)
						nodes = append(nodes, m.name)
					}
				}
				testutil.NoError(t, upgrade.Run(t.Context(), unfenceAll))
				for _, name := range nodes {
					s.expectNoMarks(t, name)
				}
				s.waitForApps(t, nodes...)
			},
		}
	}
}

func (d *failoverDaemon) labelNodes(t *testing.T, key string, value string, nodes ...string) {
	for _, node := range nodes {
		d.patchNode(t, node, `{"metadata": {"labels": {"`+key+`": "`+value+`"}}}`)
	}
}

// addStaleNode adds a Node that has no kubelet and no Lease. Its machine is off.
func (d *failoverDaemon) addStaleNode(t *testing.T, name string, conditions ...corev1.NodeCondition) *machine {
	m := &machine{name: d.prefix + name, machineState: machineState{staysOff: true}}
	create(t, d.CoreV1().Nodes().Create, &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: m.name}, Status: corev1.NodeStatus{Conditions: conditions},
	})
	t.Cleanup(func() {
		testutil.NoError(t, d.CoreV1().Nodes().Delete(context.Background(), m.name, metav1.DeleteOptions{}))
	})
	d.machines = append(d.machines, m)
	return m
}

const etcdRole = "node-role.kubernetes.io/etcd"

func listPolicyScenarios() map[string]scenarioFunc {
	return map[string]scenarioFunc{
		// Half the cluster is down, which is no mass outage. The machine keeps running until the Failover powers it off.
		"one of two": newPolicyScenario(func(t *testing.T, d *failoverDaemon) policyScenario {
			apps := []string{d.addDeployment(t, d.target, 1), d.addStatefulSet(t, d.target)}
			d.target.updateState(t, setLost)
			return policyScenario{steps: []upgrade.Step{d.newRescheduleStep(apps...)}}
		}),

		// Two of five are down, and they are a whole zone. Proof for one ends the mass outage for the other.
		"zone outage": newPolicyScenario(func(t *testing.T, d *failoverDaemon) policyScenario {
			d.policy.Fencing.PowerOff = nil
			first, second := d.target, d.addMachine(t, "c")
			d.addMachine(t, "d")
			d.addMachine(t, "e")
			d.labelNodes(t, corev1.LabelTopologyZone, d.prefix+"z", first.name, second.name)
			apps := []string{d.addDeployment(t, first, 1), d.addDeployment(t, second, 1)}
			for _, m := range []*machine{first, second} {
				m.updateState(t, setLost)
			}
			for _, m := range []*machine{first, second} {
				d.waitForNode(t, m.name, "unreachable", kubeutil.IsKubeletNotReporting)
			}
			expectNoEvictions := func(t *testing.T) {
				if !first.getState().staysOff && len(d.listEventReasons(t, first.name))+len(d.listEventReasons(t, second.name)) > 0 {
					t.Error("pods were evicted during a zone outage")
				}
			}
			powerOff := upgrade.Func("power off one machine", func(context.Context) error {
				first.updateState(t, setStaysOff)
				return nil
			})
			held := d.newHoldStep(eviction.ReasonMassOutage, first, second).(reconcileStep)
			isHeld := held.goal
			held.goal = func(ctx context.Context, observation eviction.FailoverObservation, plan eviction.Plan) bool {
				return first.getState().staysOff || isHeld(ctx, observation, plan)
			}
			return policyScenario{[]upgrade.Step{held, powerOff, d.newRescheduleStep(apps...)}, expectNoEvictions}
		}),

		// The caller still reaches the apiserver, although its own kubelet does not.
		"own node": newPolicyScenario(func(t *testing.T, d *failoverDaemon) policyScenario {
			d.policy.Fencing.Self = d.target.name
			d.addStatefulSet(t, d.target)
			d.target.updateState(t, setLost)
			return policyScenario{
				[]upgrade.Step{d.newHoldStep(eviction.ReasonOwnNode, d.target)},
				func(t *testing.T) { d.expectNotFenced(t, d.target, false) },
			}
		}),

		"quorum check": newPolicyScenario(func(t *testing.T, d *failoverDaemon) policyScenario {
			d.policy.Fencing.CanLose = func(context.Context, eviction.Machine) error { return errors.New("only 2 of 3 members respond") }
			d.labelNodes(t, etcdRole, "", d.target.name, d.spareNode)
			d.addStatefulSet(t, d.target)
			d.target.updateState(t, setLost)
			return policyScenario{
				[]upgrade.Step{d.newHoldStep(eviction.ReasonFencingRisksQuorum, d.target)},
				func(t *testing.T) { d.expectNotFenced(t, d.target, false) },
			}
		}),

		// Without CanLose, the proof for one member of two is rejected.
		"two members": newPolicyScenario(func(t *testing.T, d *failoverDaemon) policyScenario {
			d.labelNodes(t, etcdRole, "", d.target.name, d.spareNode)
			d.addStatefulSet(t, d.target)
			d.target.updateState(t, setStaysOff)
			return policyScenario{
				[]upgrade.Step{d.newHoldStep(eviction.ReasonFencingRisksQuorum, d.target)},
				func(t *testing.T) { d.expectNotFenced(t, d.target, true) },
			}
		}),

		// One member of three is off. Two more Nodes belong to machines that were replaced long ago.
		"stale members": newPolicyScenario(func(t *testing.T, d *failoverDaemon) policyScenario {
			db, third := d.addStatefulSet(t, d.target), d.addMachine(t, "c")
			unreachable := corev1.NodeCondition{
				Type: corev1.NodeReady, Status: corev1.ConditionUnknown,
				LastTransitionTime: metav1.NewTime(time.Now().Add(-48 * time.Hour)),
			}
			d.labelNodes(t, etcdRole, "", d.target.name, d.spareNode, third.name, d.addStaleNode(t, "x", unreachable).name,
				d.addStaleNode(t, "y", unreachable).name)
			d.target.updateState(t, setStaysOff)
			return policyScenario{steps: []upgrade.Step{d.newRescheduleStep(db)}}
		}),

		"never joined": newPolicyScenario(func(t *testing.T, d *failoverDaemon) policyScenario {
			m := d.addStaleNode(t, "x")
			return policyScenario{
				steps: []upgrade.Step{
					reconcileStep{
						d, "fence it",
						func(context.Context, eviction.FailoverObservation, eviction.Plan) bool { return d.isFenced(t, m) },
					},
				},
			}
		}),
	}
}
