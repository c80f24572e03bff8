package diagnose

import (
	"cmp"
	"context"
	"time"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/podflags"
	"github.com/quorate-go/quorate/skew"
)

// etcdState is etcd's health as one client observed it.
type etcdState struct {
	health etcdutil.Health
	err    error
	// machine names the machine whose apiserver supplied config. Both are zero if the client is Cluster.Etcd.
	machine string
	config  *etcdutil.Config
}

// observeEtcdFromMachine connects to etcd from m, with the endpoints and client certificate in apiServerFlags.
func (o *observer) observeEtcdFromMachine(ctx context.Context, m Machine, apiServerFlags skew.Flags) {
	config, err := podflags.ParseEtcd(apiServerFlags).LoadConfig(ctx, m.Host)
	if err != nil {
		o.recordEtcdState(&etcdState{err: err, machine: m.Name})
		return
	}
	config.Timeout = (o.timeout / 3).Round(time.Millisecond)
	o.observeEtcd(ctx, config, m.Name)
}

func (o *observer) observeEtcd(ctx context.Context, config etcdutil.Config, machine string) {
	state := &etcdState{machine: machine, config: &config}
	var cluster *etcdutil.Cluster
	if cluster, state.err = etcdutil.New(config); state.err == nil {
		state.health, state.err = etcdutil.ObserveHealth(ctx, cluster, etcdutil.HealthOptions{})
	}
	o.recordEtcdState(state)
}

// retryEtcdWithAllMembers repeats a failed observation with the client URLs of all etcd pods,
// because kubeadm configures each apiserver with only its local member.
func (o *observer) retryEtcdWithAllMembers(ctx context.Context) {
	if o.etcd == nil || o.etcd.err == nil || o.etcd.config == nil {
		return
	}
	config := *o.etcd.config
	config.Endpoints = nil
	for _, p := range o.listComponentPods() {
		if p.component == skew.Etcd {
			config.Endpoints = append(config.Endpoints, parsePodFlags(p.pod)["advertise-client-urls"])
		}
	}
	if len(config.Endpoints) > 1 {
		o.observeEtcd(ctx, config, o.etcd.machine)
	}
}

// recordEtcdState stores candidate if it shows more members or more fault tolerance than o.etcd.
// The lower machine name wins a tie, so that the result does not depend on timing.
func (o *observer) recordEtcdState(candidate *etcdState) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.etcd == nil || cmp.Or(candidate.computeScore()-o.etcd.computeScore(), cmp.Compare(o.etcd.machine, candidate.machine)) > 0 {
		o.etcd = candidate
	}
}

func (e *etcdState) computeScore() int {
	if e.err != nil {
		return -1
	}
	return len(e.health.Members) + e.health.FaultTolerance()
}
