package kubeadm

import (
	"context"
	"errors"
	"time"

	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/kubeutil"
	"github.com/quorate-go/quorate/manifests"
	"github.com/quorate-go/quorate/upgrade"
)

// connectTimeout is how long [Rolling.Connect] waits for one node before it tries the next.
const connectTimeout = 10 * time.Second

// ControlPlane is the configuration of a control-plane node, as its files define it at the time of the observation.
type ControlPlane struct {
	// Manifests are the node's static pod manifests.
	Manifests manifests.Dir
	// CertificatesDir is kubeadm's certificatesDir.
	CertificatesDir string
	// Config has the credentials of the node's admin.conf, and connects to its own apiserver through its Host.
	Config *rest.Config
	// Client uses Config. It opens a new connection for each request, and so needs no closing.
	Client kubernetes.Interface
	// Etcd has the endpoints and credentials of the node's apiserver, and connects through its Host.
	Etcd etcdutil.Config
}

// ObserveControlPlane reads the files of a control-plane node. It needs no running component.
func ObserveControlPlane(ctx context.Context, m Machine) (ControlPlane, error) {
	n := Node{Name: m.Name, Host: m.Host}
	pods, err := n.observeStaticPods(ctx)
	if err != nil {
		return ControlPlane{}, err
	}
	result := ControlPlane{Manifests: pods.dir, CertificatesDir: pods.getCertificatesDirectory()}
	if result.Config, err = n.loadRESTConfig(ctx, pods.info); err != nil {
		return ControlPlane{}, err
	}
	if result.Client, err = n.newClientset(ctx, pods.info); err != nil {
		return ControlPlane{}, err
	}
	result.Etcd, err = parseEtcdFlags(pods.server).LoadConfig(ctx, n.host())
	return result, err
}

// Connect returns Client or, if that is nil, a client of the first control-plane node whose apiserver is ready.
func (r Rolling) Connect(ctx context.Context) (kubernetes.Interface, error) {
	if r.Client != nil {
		return r.Client, nil
	}
	var errs []error
	for _, m := range r.ControlPlanes {
		nodeCtx, cancel := context.WithTimeout(ctx, connectTimeout)
		client, err := r.newNode(m).connectToReadyAPIServer(nodeCtx)
		if cancel(); err == nil {
			return client, nil
		}
		errs = append(errs, wrapWithName(m.Name, err))
	}
	if len(errs) == 0 {
		return nil, r.validateMachines()
	}
	return nil, errors.Join(errs...)
}

// connectToReadyAPIServer returns a client of the node's own apiserver, if that passes /readyz.
func (n Node) connectToReadyAPIServer(ctx context.Context) (kubernetes.Interface, error) {
	pods, err := n.observeStaticPods(ctx)
	if err != nil {
		return nil, err
	}
	client, err := n.newClientset(ctx, pods.info)
	if err != nil {
		return nil, err
	}
	return client, kubeutil.CheckReadyz(ctx, client.CoreV1().RESTClient())
}

// controlPlanePods holds the manifests of a control-plane node, and what follows from them.
type controlPlanePods struct {
	info   nodeInfo
	dir    manifests.Dir
	server manifests.Manifest
}

// observeStaticPods is like [Node.discoverNode], but reads only files.
func (n Node) observeStaticPods(ctx context.Context) (pods controlPlanePods, err error) {
	if pods.info, err = n.readKubeletPaths(ctx); err != nil {
		return pods, err
	}
	if pods.dir, err = manifests.ObserveDir(ctx, n.staticPods(pods.info)); err != nil {
		return pods, err
	}
	file, err := pods.dir.Find(apiServer)
	if err != nil {
		return pods, err
	}
	pods.server, pods.info.Name, pods.info.Address = file.Manifest, n.Name, file.Manifest.Pod().Annotations[addressAnnotation]
	if pods.info.Address == "" {
		return pods, upgrade.Invalidf(ReasonNotControlPlane, "the manifest has no annotation %s", addressAnnotation).On(file.Path)
	}
	return pods, nil
}

// getCertificatesDirectory returns the directory that kubeadm mounts into the apiserver as its certificatesDir.
func (p controlPlanePods) getCertificatesDirectory() string {
	for _, volume := range p.server.Pod().Spec.Volumes {
		if volume.Name == "k8s-certs" && volume.HostPath != nil {
			return volume.HostPath.Path
		}
	}
	return getCertificatesDirectory(nil)
}

// hasPod reports whether a manifest defines the pod, even if that manifest is invalid.
func (p controlPlanePods) hasPod(name string) bool {
	_, err := p.dir.Find(name)
	return !errors.Is(err, manifests.ReasonManifestMissing)
}
