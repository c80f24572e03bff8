package k3s

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/quorate-go/quorate/upgrade"
)

// slot is a position in the order of the machines. Step names contain its label.
type slot struct {
	*recipe
	index int
	// label is the name of machines[index], unless isDynamic is set.
	label string
	// isDynamic means that the server is selected when the slot's first step runs, and is then stored in its baseline.
	isDynamic bool
}

// listSlots makes the servers' slots dynamic if the datastore may be etcd, whose leader is upgraded last.
func (r *recipe) listSlots() []slot {
	slots := make([]slot, len(r.machines))
	for i, m := range r.machines {
		slots[i] = slot{recipe: r, index: i, label: m.Name, isDynamic: m.isServer && r.Datastore == nil && len(r.servers) > 1}
		if slots[i].isDynamic {
			slots[i].label = fmt.Sprintf(serverSlotFormat, i+1)
		}
	}
	return slots
}

// loadBaseline returns the memo that recordBaseline saved in this slot, or nil if it has not run.
func (t slot) loadBaseline(s upgrade.State) map[string]string {
	attempt, _ := s.ForStep(fmt.Sprintf(stepRecordBaseline, t.label)).Attempt(actionRecordBaseline)
	return attempt.Memo
}

// loadBaseline returns the baseline of the machine's slot, or nil if no slot has begun with this machine.
func (m machine) loadBaseline(s upgrade.State) map[string]string {
	if t := m.slots[m.index]; !t.isDynamic {
		return t.loadBaseline(s)
	}
	for _, t := range m.slots[:len(m.servers)] {
		if baseline := t.loadBaseline(s); baseline[memoMachine] == m.Name {
			return baseline
		}
	}
	return nil
}

// selectMachine returns the slot's machine, without discovering it. In a plan it is a prediction.
func (t slot) selectMachine(ctx context.Context, s upgrade.State) (machine, error) {
	if !t.isDynamic {
		return t.machines[t.index], nil
	}
	if baseline := t.loadBaseline(s); baseline != nil {
		index := slices.IndexFunc(t.servers, func(m machine) bool { return m.Name == baseline[memoMachine] })
		if index < 0 {
			return machine{}, upgrade.Errorf(upgrade.NeedsOperator, ReasonServerUnlisted,
				"the run has begun to upgrade %s, which is missing from Upgrade.Servers", baseline[memoMachine])
		}
		return t.servers[index], nil
	}
	remaining, err := t.sortRemainingServers(ctx, s)
	if err != nil {
		return machine{}, err
	}
	return remaining[max(0, t.index-(len(t.servers)-len(remaining)))], nil
}

// sortRemainingServers returns the servers that no slot has begun. Those without an apiserver are first,
// as k3s requires, and etcd's leader is last in its group. Otherwise they are in the order of Upgrade.Servers.
func (r *recipe) sortRemainingServers(ctx context.Context, s upgrade.State) ([]machine, error) {
	servers, err := discoverAll(ctx, r.servers)
	if err != nil {
		return nil, err
	}
	servers = slices.DeleteFunc(servers, func(m machine) bool { return m.loadBaseline(s) != nil })
	ranks := map[string]int{}
	for _, server := range servers {
		member, err := server.observeMember(ctx)
		if err != nil {
			return nil, err
		}
		if server.installation.HasAPIServer() {
			ranks[server.Name] += 2
		}
		if member != nil && member.ID == member.health.Leader {
			ranks[server.Name]++
		}
	}
	slices.SortStableFunc(servers, func(a, b machine) int { return cmp.Compare(ranks[a.Name], ranks[b.Name]) })
	return servers, nil
}

// withNodeName returns a function whose decisions name the server of a dynamic slot, once it is selected.
func (t slot) withNodeName(method upgrade.StepFunc) upgrade.StepFunc {
	if method == nil || !t.isDynamic {
		return method
	}
	return func(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
		decision, err := method(ctx, s)
		decision.Node = cmp.Or(t.loadBaseline(s)[memoMachine], decision.Action.Memo[memoMachine])
		return decision, err
	}
}

// bind returns a function that calls method on the slot's machine.
func bind[T any](t slot, method func(machine, context.Context, upgrade.State) (T, error)) func(context.Context, upgrade.State) (T, error) {
	return func(ctx context.Context, s upgrade.State) (result T, err error) {
		m, err := t.selectMachine(ctx, s)
		if err != nil {
			return result, err
		}
		return method(m, ctx, s)
	}
}

// withDiscovery returns a method that calls method on the result of discover.
func withDiscovery[T any](
	method func(machine, context.Context, upgrade.State) (T, error),
) func(machine, context.Context, upgrade.State) (T, error) {
	return func(m machine, ctx context.Context, s upgrade.State) (result T, err error) {
		if m, err = m.discover(ctx); err != nil {
			return result, err
		}
		return method(m, ctx, s)
	}
}
