package replace

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/replace"
)

// controlPlane consists of real etcd processes and a real apiserver. Its machine m1
// is to be replaced. The kubelets and the infrastructure provider are stubs.
type controlPlane struct {
	t                    testing.TB
	etcd                 *etcdtest.Cluster
	apiServer            *lab.APIServer
	client               kubernetes.Interface
	oldMember, newMember *etcdtest.Member
	remainingMembers     []*etcdtest.Member

	selfJoin, isProvisioned bool
	// delay is the latency of the start of a join, of a Node's registration, and of a machine's deletion.
	delay time.Duration
	// failingHook names a hook that returns a Failed error after it has taken effect.
	failingHook atomic.Value

	isOldDead, isDeregistered, isNewNodeRegistered atomic.Bool
	deletionTime                                   atomic.Pointer[time.Time]
	joinGroup                                      sync.WaitGroup
	cancelJoin                                     context.CancelFunc
	launchedID                                     uint64
}

func startControlPlane(t testing.TB, memberCount int, delay time.Duration) *controlPlane {
	p := &controlPlane{t: t, delay: delay, etcd: etcdtest.Start(t, etcdtest.Options{Size: memberCount, Links: true})}
	members := p.etcd.Members()
	p.oldMember, p.remainingMembers, p.newMember = members[0], slices.Clone(members[1:]), p.etcd.NewMember()
	p.apiServer = lab.StartAPIServer(t, lab.APIServerOptions{EtcdServers: p.etcd.Endpoints()})
	config := p.apiServer.RESTConfig()
	config.Timeout = 10 * time.Second
	p.client = kubernetes.NewForConfigOrDie(config)
	for _, m := range members {
		lab.WaitUntil(t, "node "+m.Name, func(ctx context.Context) error { return p.registerNode(ctx, m.Name) })
	}
	var running sync.WaitGroup
	t.Cleanup(func() { running.Wait(); p.joinGroup.Wait() })
	client := p.newMember.Client()
	running.Go(func() {
		retryUntilSuccess(t.Context(), func(ctx context.Context) error {
			if !p.newMember.Running() {
				return errors.New("the new member is not running")
			}
			_, err := client.Get(ctx, "x") // A learner rejects linearizable reads.
			return err
		})
		time.Sleep(p.delay)
		p.isNewNodeRegistered.Store(true)
		retryUntilSuccess(t.Context(), func(ctx context.Context) error { return p.registerNode(ctx, p.newMember.Name) })
	})
	return p
}

// retryUntilSuccess calls f until it succeeds or the context ends.
func retryUntilSuccess(ctx context.Context, f func(context.Context) error) {
	_ = wait.PollUntilContextCancel(ctx, 50*time.Millisecond, true, func(ctx context.Context) (bool, error) {
		if ctx.Err() != nil {
			return true, nil
		}
		// ctx does not cancel an attempt in flight, so that its outcome is known.
		attempt, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
		defer cancel()
		return f(attempt) == nil, nil
	})
}

func (p *controlPlane) registerNode(ctx context.Context, node string) error {
	return createNodesAndPods(ctx, p.apiServer.Client(), "", []string{node}, newMirrorPod("kube-apiserver", node), newWorkloadPod(node))
}

// tryEachMember calls f with a client of each running member, until one succeeds.
func (p *controlPlane) tryEachMember(ctx context.Context, f func(context.Context, *clientv3.Client) error) error {
	err := errors.New("no member is running")
	for _, m := range p.etcd.Members() {
		if !m.Running() {
			continue
		}
		attemptCtx, cancel := context.WithTimeout(ctx, 2*time.Second)
		err = f(attemptCtx, m.Client())
		if cancel(); err == nil {
			break
		}
	}
	return err
}

func (p *controlPlane) waitForEtcdCall(t testing.TB, description string, f func(context.Context, *clientv3.Client) error) {
	lab.WaitUntil(t, description, func(ctx context.Context) error { return p.tryEachMember(ctx, f) })
}

// killOldMachine stops the old machine permanently, and sets its Node's Ready condition to Unknown.
func (p *controlPlane) killOldMachine(t testing.TB) {
	p.isOldDead.Store(true)
	p.oldMember.Kill()
	lab.WaitUntil(t, "the Node status update", func(ctx context.Context) error {
		patch := []byte(`{"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}`)
		_, err := p.client.CoreV1().Nodes().Patch(ctx, p.oldMember.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
		if !apierrors.IsNotFound(err) {
			return err
		}
		return nil
	})
}

func (p *controlPlane) isOldDeleted() bool {
	at := p.deletionTime.Load()
	return at != nil && time.Since(*at) >= p.delay
}

func (p *controlPlane) newEtcdCluster() *etcdutil.Cluster {
	cluster, err := etcdutil.New(etcdutil.Config{Endpoints: p.etcd.Endpoints()})
	testutil.NoError(p.t, err)
	return cluster
}

func (p *controlPlane) injectHookError(hook string) error {
	if p.failingHook.Load() == hook {
		return upgrade.Errorf(upgrade.Failed, etcdutil.ReasonHookFailed, "%s has failed", hook)
	}
	return nil
}

func (p *controlPlane) buildSteps() []upgrade.Step {
	r := p.newReplacement()
	if !p.isProvisioned {
		return r.Steps()
	}
	// As in Cluster API, the machine joins when it boots, and only its Node tells its name.
	r.New, r.Join = "", etcdutil.Newcomer{SelfJoin: true, Stop: p.stopJoin}
	r.Provision = func(ctx context.Context) error {
		return p.startJoin(ctx, etcdutil.Join{Name: p.newMember.Name, PeerURLs: []string{p.newMember.PeerURL}})
	}
	r.Discover = func(context.Context) (replace.NewMachine, error) {
		if !p.isNewNodeRegistered.Load() {
			return replace.NewMachine{}, nil
		}
		return replace.NewMachine{NodeName: p.newMember.Name}, nil
	}
	return r.Steps()
}

func (p *controlPlane) newReplacement() replace.Replacement {
	return replace.Replacement{
		Client: p.client, Etcd: p.newEtcdCluster(), Old: p.oldMember.Name, New: p.newMember.Name,
		Join: etcdutil.Newcomer{
			Name: p.newMember.Name, PeerURL: p.newMember.PeerURL, SelfJoin: p.selfJoin, Start: p.startJoin, Stop: p.stopJoin,
		},
		TakeOut: func(context.Context) error { p.isDeregistered.Store(true); return p.injectHookError("TakeOut") },
		PutBack: func(context.Context) error { p.isDeregistered.Store(false); return nil },
		Delete:  p.deleteOldMachine,
		Gone:    func(context.Context) (bool, error) { return p.isOldDeleted(), nil },
	}
}

func (p *controlPlane) deleteOldMachine(ctx context.Context) error {
	err := p.tryEachMember(ctx, func(ctx context.Context, client *clientv3.Client) error {
		list, err := client.MemberList(ctx)
		if err == nil && slices.Contains(listMemberNames(list.Members, false), p.oldMember.Name) {
			p.t.Errorf("the old machine is deleted while it is a voter")
		}
		return err
	})
	if err == nil {
		p.isOldDead.Store(true)
		p.oldMember.Kill()
		p.deletionTime.CompareAndSwap(nil, new(time.Now()))
	}
	return err
}

// launchNewMember starts the new member. It first clears the data directory, unless that belongs to the member j.ID.
func (p *controlPlane) launchNewMember(ctx context.Context, j etcdutil.Join) error {
	if p.launchedID != uint64(j.ID) {
		p.newMember.Kill()
		if err := os.RemoveAll(p.newMember.DataDir); err != nil {
			return err
		}
	}
	p.launchedID = uint64(j.ID)
	return p.newMember.Launch(ctx, j.Flags()...)
}

func (p *controlPlane) startJoin(ctx context.Context, j etcdutil.Join) error {
	if p.cancelJoin != nil {
		return p.injectHookError("Start")
	}
	joinCtx, cancel := context.WithTimeout(p.t.Context(), replacementTimeout)
	p.cancelJoin = cancel
	p.joinGroup.Go(func() {
		if p.selfJoin {
			time.Sleep(p.delay)
		}
		retryUntilSuccess(joinCtx, func(ctx context.Context) error {
			return p.tryEachMember(ctx, func(ctx context.Context, client *clientv3.Client) error { return p.advanceJoin(ctx, client, j) })
		})
	})
	return errors.Join(ctx.Err(), p.injectHookError("Start"))
}

func (p *controlPlane) stopJoin(context.Context) error {
	if p.cancelJoin != nil {
		p.cancelJoin()
		p.joinGroup.Wait()
		p.cancelJoin = nil
	}
	return nil
}

// advanceJoin keeps the new member running, like a kubelet, and returns nil once it is a voter.
// With selfJoin it also adds and promotes the member, like "kubeadm join".
func (p *controlPlane) advanceJoin(ctx context.Context, client *clientv3.Client, j etcdutil.Join) error {
	errNotVoter := errors.New("the new member is not a voter yet")
	list, err := client.MemberList(ctx)
	if err != nil {
		return err
	}
	i := slices.IndexFunc(list.Members, func(m *pb.Member) bool { return m.PeerURLs[0] == p.newMember.PeerURL })
	switch {
	case i < 0 && p.selfJoin:
		_, err = client.MemberAddAsLearner(ctx, j.PeerURLs)
		return errors.Join(errNotVoter, err)
	case i < 0:
		return errNotVoter
	case !list.Members[i].IsLearner:
		return nil
	}
	peers := []string{j.Name + "=" + p.newMember.PeerURL}
	for _, m := range slices.Delete(slices.Clone(list.Members), i, i+1) {
		peers = append(peers, m.Name+"="+m.PeerURLs[0])
	}
	j.ID, j.InitialCluster = etcdutil.ID(list.Members[i].ID), strings.Join(peers, ",")
	if err = p.launchNewMember(ctx, j); err == nil && p.selfJoin && list.Members[i].Name != "" {
		_, err = client.MemberPromote(ctx, uint64(j.ID))
	}
	return errors.Join(errNotVoter, err)
}
