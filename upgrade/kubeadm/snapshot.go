package kubeadm

import (
	"context"
	"path"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/upgrade"
)

// Snapshot is the step that saves a verified etcd snapshot as etcd.db in the run directory.
// It does nothing if no static pod changes.
type Snapshot struct{ Node Node }

// Name implements [upgrade.Step].
func (p Snapshot) Name() string { return p.Node.formatStepName(snapshotStepName) }

// Timeout implements [upgrade.TimeoutProvider].
func (Snapshot) Timeout() time.Duration { return etcdutil.Snapshot{}.Timeout() }

// Next implements [upgrade.Step].
func (p Snapshot) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	n := p.Node
	plan, client, err := n.loadPlanAndEtcdClient(ctx, s)
	if err != nil || !plan.changesPods() {
		return upgrade.Done("not needed"), err
	}
	return etcdutil.Snapshot{Cluster: client, Host: n.host(), Path: path.Join(n.runDir(s), snapshotFile), Replace: true}.Next(ctx, s)
}
