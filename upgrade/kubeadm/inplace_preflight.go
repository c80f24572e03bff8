package kubeadm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/quorate-go/quorate/eviction"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/internal/steputil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/diagnose"
)

// kubeletPreflightStep rejects a [Kubelet] that would violate the skew policy, lose an edit or fail to start.
type kubeletPreflightStep struct {
	kubelet Kubelet
	cluster Cluster
	// nodeClient has the node's own credentials.
	nodeClient kubernetes.Interface
}

func (p kubeletPreflightStep) Name() string {
	return p.kubelet.Node.formatStepName(kubeletPreflightStepName + p.cluster.targetVersion())
}

func (p kubeletPreflightStep) NodeName() string { return p.kubelet.Node.Name }

func (p kubeletPreflightStep) Next(ctx context.Context, s upgrade.State) (upgrade.Decision, error) {
	k, c, m := p.kubelet, p.cluster, p.kubelet.Node.machine()
	if err := k.checkRole(ctx); err != nil {
		return upgrade.Decision{}, err
	}
	node, err := c.fetchNode(ctx, m.Name)
	if err == nil {
		err = checkBootID(ctx, m, node)
	}
	if err != nil || c.hasTargetKubelet(node) {
		return upgrade.Done("the kubelet already runs %s", c.To), err
	}
	if running := getKubeletVersion(node); running.Minor > c.To.Minor {
		return upgrade.Decision{}, upgrade.Invalidf(skew.ReasonVersionDowngrade, "kubelet %s is newer than %s", running, c.To)
	}
	if err := cmp.Or(checkNoRotation(ctx, m), c.checkKubeadmVersion(ctx, m), k.checkSkew(ctx, p.nodeClient)); err != nil {
		return upgrade.Decision{}, err
	}
	if !k.IsControlPlane {
		if _, _, err := k.Node.dryRunWorkerUpgrade(ctx, s); err != nil {
			return upgrade.Decision{}, err
		}
	}
	decision, err := k.diagnoseKubelet(ctx, p.nodeClient)
	if err != nil || k.Client == nil {
		return decision, err
	}
	findings, err := eviction.CheckDrains(ctx, k.Client, []string{m.Name}, k.Drain)
	return steputil.MergeFindings(decision, findings, err)
}

// checkRole verifies IsControlPlane, on which the guards depend, against the machine's static pods.
func (k Kubelet) checkRole(ctx context.Context) error {
	_, err := k.Node.observeStaticPods(ctx)
	isWorker := errors.Is(err, manifests.ReasonManifestMissing) || errors.Is(err, fs.ErrNotExist)
	switch {
	case err != nil && !isWorker:
		return err
	case isWorker == k.IsControlPlane:
		return upgrade.BadInput("Kubelet.IsControlPlane is %t, but must be %t: it states whether %s has a manifest of %s",
			k.IsControlPlane, !isWorker, k.Node.Name, apiServer)
	}
	return nil
}

// diagnoseKubelet reports the settings with which the new kubelet would not start. It omits the findings about other
// components, most of which a worker's credentials cannot read.
func (k Kubelet) diagnoseKubelet(ctx context.Context, client kubernetes.Interface) (upgrade.Decision, error) {
	n := k.Node
	config, err := n.parseConfig()
	if err != nil {
		return upgrade.Decision{}, err
	}
	cluster := diagnose.Cluster{Client: client, Machines: []diagnose.Machine{{Name: n.Name, Host: n.host()}}}
	description := n.describeUpgrade(n.To, &config.Node)
	description.SkipBudgets = true
	observation, err := diagnose.Observe(ctx, cluster, diagnose.Options{Upgrade: description})
	if err != nil {
		return upgrade.Decision{}, err
	}
	var findings upgrade.Findings
	for _, finding := range observation.Report().Findings {
		isAboutKubelet := strings.HasPrefix(finding.Subject, kubelet)
		isUnchecked := finding.Reason == diagnose.ReasonNotChecked && (isAboutKubelet || finding.Subject == "machine "+n.Name)
		if isAboutKubelet && finding.Class == upgrade.Invalid || isUnchecked || finding.Reason == diagnose.ReasonMachineUnreachable {
			findings = append(findings, finding.Finding)
		}
	}
	return findings.Decide()
}

// checkSkew checks the target against each apiserver to which the kubelet may connect.
func (k Kubelet) checkSkew(ctx context.Context, client kubernetes.Interface) error {
	config, err := k.Node.loadKubeletConfig(ctx)
	if err != nil {
		return err
	}
	addresses, err := k.listAPIServerAddresses(ctx, client)
	if err != nil {
		return err
	}
	// A kubelet.conf with an apiserver's own address bypasses the load balancer.
	if index := slices.IndexFunc(addresses, func(address string) bool { return config.Host == "https://"+address }); index >= 0 {
		addresses = addresses[index : index+1]
	}
	instances := skew.Cluster{{Component: skew.Kubelet, Node: k.Node.Name, Version: k.Node.To}}
	for _, address := range addresses {
		direct, err := k.connectToAPIServer(ctx, address)
		var server skew.Instance
		if err == nil {
			server, err = queryAPIServerInstance(ctx, direct)
		}
		if err != nil {
			return wrapPeerDown(fmt.Errorf("%s at %s: %w", apiServer, address, err))
		}
		server.Component, server.Node = skew.APIServer, address
		instances = append(instances, server)
	}
	var findings upgrade.Findings
	for _, violation := range instances.Violations() {
		findings = append(findings, violation.Finding())
	}
	return findings.Err()
}

// checkPeers returns nil if every apiserver of the cluster is ready.
func (k Kubelet) checkPeers(ctx context.Context, client kubernetes.Interface) error {
	addresses, err := k.listAPIServerAddresses(ctx, client)
	for _, address := range addresses {
		direct, err := k.connectToAPIServer(ctx, address)
		if err == nil {
			err = kubeutil.CheckReadyz(ctx, direct.CoreV1().RESTClient())
		}
		if err != nil {
			return wrapPeerDown(fmt.Errorf("%s at %s: %w", apiServer, address, err))
		}
	}
	return err
}

// listAPIServerAddresses returns at least one address. A control-plane node reads the mirror pods, which include an
// apiserver that is down. A worker may read only the Endpoints of the Service kubernetes.
func (k Kubelet) listAPIServerAddresses(ctx context.Context, client kubernetes.Interface) (addresses []string, err error) {
	if k.IsControlPlane {
		var pods *corev1.PodList
		if pods, err = listAPIServerPods(ctx, client.CoreV1()); err != nil {
			return nil, err
		}
		for _, pod := range pods.Items {
			if address := pod.Annotations[addressAnnotation]; address != "" && kubeutil.IsMirrorPod(&pod) {
				addresses = append(addresses, address)
			}
		}
	} else if addresses, err = listEndpointAddresses(ctx, client); err != nil {
		return nil, err
	}
	if len(addresses) == 0 {
		return nil, wrapPeerDown(errors.New("the cluster lists no apiserver"))
	}
	return addresses, nil
}

func listEndpointAddresses(ctx context.Context, client kubernetes.Interface) (addresses []string, err error) {
	endpoints, err := client.CoreV1().Endpoints(metav1.NamespaceDefault).Get(ctx, "kubernetes", metav1.GetOptions{})
	if err != nil {
		return nil, fmt.Errorf("read the apiservers' Endpoints: %w", err)
	}
	for _, subset := range endpoints.Subsets {
		for _, address := range slices.Concat(subset.Addresses, subset.NotReadyAddresses) {
			for _, port := range subset.Ports {
				addresses = append(addresses, net.JoinHostPort(address.IP, strconv.Itoa(int(port.Port))))
			}
		}
	}
	return addresses, nil
}
