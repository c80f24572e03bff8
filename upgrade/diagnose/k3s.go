package diagnose

import (
	"cmp"
	"context"
	"net"
	"path"
	"slices"
	"strings"
	"sync"

	"github.com/quorate-go/quorate/internal/k3sconfig"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/host"
)

// k3sLeafRoles is like fileRoles for the certificates that k3s and RKE2 renew when they start.
var k3sLeafRoles = map[string]fileRole{
	"serving-kube-apiserver.crt":  {required: true, renewedByRestart: true, layer: LayerAPIServer},
	"client-kube-apiserver.crt":   {required: true, renewedByRestart: true},
	"client-auth-proxy.crt":       {required: true, renewedByRestart: true},
	"client-admin.crt":            {required: true, renewedByRestart: true},
	"client-supervisor.crt":       {required: true, renewedByRestart: true, layer: LayerControllers},
	"client-controller.crt":       {required: true, renewedByRestart: true, layer: LayerControllers},
	"client-scheduler.crt":        {required: true, renewedByRestart: true, layer: LayerControllers},
	"etcd/server-client.crt":      {required: true, renewedByRestart: true, layer: LayerDatastore},
	"etcd/peer-server-client.crt": {required: true, renewedByRestart: true, layer: LayerDatastore},
	"etcd/client.crt":             {required: true, renewedByRestart: true, layer: LayerDatastore},
	k3sKubeletCertificateName:     {required: true, renewedByRestart: true, layer: LayerNodes},
}

const k3sKubeletCertificateName = "agent/client-kubelet.crt"

func (m *machineState) findFileRole(c certificate) fileRole {
	if m.k3s != nil || strings.HasSuffix(c.source, "/server/tls/"+c.name) {
		return cmp.Or(fileRoles[c.name], k3sLeafRoles[c.name])
	}
	return fileRoles[c.name]
}

// k3sArgumentFlags maps each flag that passes arguments to a component to that component.
var k3sArgumentFlags = map[string]skew.Component{
	"kubelet-arg": skew.Kubelet, "kube-proxy-arg": skew.KubeProxy, "kube-apiserver-arg": skew.APIServer,
	"kube-scheduler-arg": skew.Scheduler, "kube-controller-manager-arg": skew.ControllerManager,
	"kube-controller-arg": skew.ControllerManager, "etcd-arg": skew.Etcd,
}

// loadK3s sets m.k3s if the machine has a k3s or RKE2 service. It reports whether the machine needs no kubeadm checks.
func (m *machineState) loadK3s(ctx context.Context, machine Machine) bool {
	var err error
	switch m.k3s, err = k3sconfig.Load(ctx, machine.Host, machine.Service, ""); {
	case err == nil:
	case host.Answered(err):
		m.recordReadError("the configuration of k3s", err)
	default:
		m.err = err
	}
	return m.k3s != nil || m.err != nil
}

// observeK3sMachine reads the certificates of a k3s or RKE2 machine, and probes its apiserver.
// It ignores kubeadm's files, which an earlier installation may have left.
func (o *observer) observeK3sMachine(ctx context.Context, machine Machine, m *machineState) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	if m.k3s.HasAPIServer() {
		localAddress := m.k3s.APIServerAddress()
		localHost, port, _ := net.SplitHostPort(localAddress)
		// Every server has the same local address, so the machine's name identifies its apiserver.
		server := apiServer{address: net.JoinHostPort(cmp.Or(machine.Name, localHost), port), k3sMachine: m, fromManifest: true}
		tasks.Go(func() {
			o.probeAPIServer(ctx, server, func(ctx context.Context, network, _ string) (net.Conn, error) {
				return machine.Host.Dial(ctx, network, localAddress)
			})
		})
	}
	m.verifyExplicitDirectories(ctx, machine)
	m.readArtifacts(ctx, machine, o.upgrade.Artifacts)
	m.readCertificates(ctx, machine.Host, []string{cmp.Or(machine.CertificatesDir, m.k3s.ServerPath("tls"))})
	if machine.Name == "" {
		m.setNameFromCertificate()
	}
}

// listKubeletAndClientFiles returns the [certificate.name] by path of the files outside the certificate directory.
func (m *machineState) listKubeletAndClientFiles() map[string]string {
	if m.k3s != nil {
		return map[string]string{path.Join(m.k3s.DataDir, k3sKubeletCertificateName): k3sKubeletCertificateName}
	}
	namesByPath := map[string]string{kubeletCertificatePath: kubeletCertificateName}
	for _, name := range []string{"admin.conf", "super-admin.conf", "controller-manager.conf", "scheduler.conf", "kubelet.conf"} {
		namesByPath[path.Join(kubernetesDir, name)] = name
	}
	return namesByPath
}

// dropDuplicateK3sProbes removes each discovered apiserver whose node was also probed through its machine.
func (o *observer) dropDuplicateK3sProbes() {
	isProbedLocally := map[string]bool{}
	for _, s := range o.apiServers {
		isProbedLocally[s.node] = isProbedLocally[s.node] || s.k3sMachine != nil
	}
	o.apiServers = slices.DeleteFunc(o.apiServers, func(s *apiServer) bool {
		return isProbedLocally[s.node] && s.k3sMachine == nil && !s.fromCaller
	})
}

// isRKE2Pod reports whether p is a static pod on a machine whose RKE2 configuration was read.
func (o Observation) isRKE2Pod(p componentPod) bool {
	return p.static && slices.ContainsFunc(o.machines, func(m *machineState) bool { return m.k3s != nil && m.name == p.node })
}

// checkK3sFlags checks the arguments that each machine's configuration passes to the components.
func (o Observation) checkK3sFlags(hops, etcdTargets []skew.Version) (faults []fault) {
	for _, m := range o.machines {
		if m.k3s == nil {
			continue
		}
		for flagName, component := range k3sArgumentFlags {
			releases := hops
			if component == skew.Etcd {
				releases = etcdTargets
			}
			if m.k3s.Role == k3sconfig.Server || component == skew.Kubelet || component == skew.KubeProxy {
				flags := skew.ParseFlags(m.k3s.ListComponentArgs(flagName))
				faults = append(faults, o.checkFlags(component, m.name, flags, releases, flagName+" of the service "+m.k3s.Service)...)
			}
		}
	}
	return faults
}
